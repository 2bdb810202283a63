import os
from pathlib import Path

import ray_pg_resize.local  # noqa: F401  It must come before Ray.

pytest_plugins = ["tests.fixtures"]

_paths = os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("site"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))
