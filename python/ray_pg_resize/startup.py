"""Acts on RAY_PG_RESIZE_INSTALL and RAY_PG_RESIZE_JOB as soon as the process has imported Ray.

ray_pg_resize_install.pth imports this as Python starts, if either is set.
"""

from __future__ import annotations

import importlib.machinery
import os
import sys
from collections.abc import Callable
from typing import Any

from ray_pg_resize.protocol import INSTALL_VARIABLE, JOB_VARIABLE


def _placement_group(*args: Any, **kwargs: Any) -> Any:
    from ray_pg_resize.api import placement_group  # Most processes never need it.

    return placement_group(*args, **kwargs)


def _job_settings() -> str:
    """A worker follows its job's driver, whatever its node or its runtime environment says."""
    in_worker = "".join(getattr(sys, "argv", ())[:1]).endswith("/workers/default_worker.py")
    return "" if in_worker else os.environ.get(JOB_VARIABLE, "").strip()


def _install() -> None:
    settings = _job_settings()
    try:
        from ray_pg_resize import activation
        from ray_pg_resize.submission import installing, job

        if _installs:
            installing.install(_placement_group, activation.handle_for)
        if settings:
            job.begin_in_driver(settings)
            activation.activate_for_a_job()
    except ImportError as error:  # Ray itself must still work.
        variable = JOB_VARIABLE if settings else INSTALL_VARIABLE
        print(f"{variable} has no effect: {error}", file=sys.stderr)


class _AfterRay:
    """Waits for this package's own imports too, because they import Ray half-way through."""

    def __init__(self) -> None:
        self._depth = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "ray" and not name.startswith("ray_pg_resize."):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = self._counting(spec.loader.exec_module)  # type: ignore[method-assign, assignment]
        return spec

    def _counting(self, execute: Callable[[Any], None]) -> Callable[[Any], None]:
        def execute_and_install(module: Any) -> None:
            self._depth += 1
            try:
                execute(module)
            finally:
                self._depth -= 1
            if self._depth == 0 and "ray" in sys.modules and self in sys.meta_path:
                sys.meta_path.remove(self)
                _install()

        return execute_and_install


_value = os.environ.get(INSTALL_VARIABLE, "").strip().lower()
_installs = _value in ("1", "true", "yes", "on")
if _installs or _job_settings():
    sys.meta_path.insert(0, _AfterRay())
if not _installs and _value not in ("", "0", "false", "no", "off"):
    print(f"{INSTALL_VARIABLE} has no effect: it is {_value!r}, not 1 or 0.", file=sys.stderr)
