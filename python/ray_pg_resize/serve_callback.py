"""What ray_pg_resize_install.pth has every Serve controller call, in place of the user's callback.

Serve must start whatever is wrong with this package, so nothing of it is imported until then.
"""

import logging
import os
from importlib import import_module


def on_start() -> None:
    if users_callback := os.environ.get("_RAY_PG_RESIZE_USERS_CALLBACK"):
        module, _, name = users_callback.replace(":", ".").rpartition(".")  # As Serve reads it.
        getattr(import_module(module), name)()
    try:
        from ray_pg_resize.serve import enable

        enable()
    except Exception:
        logging.getLogger("ray.serve").exception("Elastic deployments will be plain ones.")
