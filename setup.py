"""Builds the extension modules and generates the protocol's code."""

import os
from glob import glob
from importlib import resources
from pathlib import Path

from Cython.Build import cythonize
from grpc_tools import protoc
from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_py import build_py

ParallelCompile("RAY_PG_RESIZE_BUILD_JOBS", max=4).install()


class BuildPyWithProtos(build_py):
    def run(self) -> None:
        super().run()
        out = Path("python" if self.editable_mode else self.build_lib)
        well_known = resources.files("grpc_tools") / "_proto"
        arguments = ["-Iprotos", f"-I{well_known}", f"--python_out={out}", f"--pyi_out={out}"]
        if protoc.main(["protoc", *arguments, *glob("protos/**/*.proto", recursive=True)]) != 0:
            raise RuntimeError("protoc failed")
        # Python runs a .pth file only from the top of the wheel, which an editable one has too.
        top = self.get_finalized_command("install").install_lib if self.editable_mode else out
        self.copy_file("python/ray_pg_resize_install.pth", str(top))


def sources(*folders: str) -> list[str]:
    return sorted(
        path for folder in folders for path in glob(f"src/cpp/{folder}/**/*.cc", recursive=True)
    )


# These compile the model into the same object files, so all use the same flags.
shared = {
    "include_dirs": ["src/cpp"],
    "depends": sorted(glob("src/cpp/**/*.h", recursive=True)),
    "extra_compile_args": ["-std=c++17", "-O2", "-g0", "-fvisibility=hidden"],
}
core = Pybind11Extension(
    "ray_pg_resize._core", sources("bindings", "core", "model"), cxx_std=17, **shared
)
view = Pybind11Extension(
    "ray_pg_resize.client._view",
    ["python/ray_pg_resize/client/_view.pyx", *sources("model", "view")],
    cxx_std=17,
    **shared,
)
ids = Extension(
    "ray_pg_resize.protocol.ids",
    ["python/ray_pg_resize/protocol/ids.pyx", "src/cpp/model/ids.cc"],
    language="c++",
    **shared,
)
task = Extension(
    "ray_pg_resize.submission._task",
    ["python/ray_pg_resize/submission/_task.pyx"],
    extra_compile_args=["-g0"],
)
cython_dir = os.path.join("build", "cython")

setup(
    ext_modules=[core, *cythonize([view, ids, task], build_dir=cython_dir, quiet=True)],
    cmdclass={"build_py": BuildPyWithProtos},
)
