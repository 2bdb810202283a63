"""The controller's callback. Serve must start whatever has become of Ray's private names."""

from __future__ import annotations

import logging

import ray

from ray_pg_resize import compat, protocol

logger = logging.getLogger("ray.serve")

#: Holds the mark of the controller in which the integration is on.
ENABLED_KEY = b"serve-controller"

_enabled = False


def enabled_mark(controller_id: str) -> bytes:
    return f"{controller_id} protocol {protocol.PROTOCOL}".encode()


def enable() -> None:
    """Turns the integration on. It must run in Serve's controller, as that starts.

    It does so by itself where the package is installed. Where that comes through ``py_modules``,
    name this in ``RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH``, as ``rserve.start()`` does.
    """
    global _enabled
    actor_id = ray.get_runtime_context().get_actor_id() if ray.is_initialized() else None
    if actor_id is None:
        raise RuntimeError("enable() is for Serve's controller. In a script, call rserve.start().")
    if _enabled:
        return
    try:
        compat.check_ray_version()
        from ray_pg_resize.compat import process, serve_applications, serve_scheduler
        from ray_pg_resize.serve.controller.admission import Admission
        from ray_pg_resize.serve.controller.scheduler import Scheduler
    except compat.UnsupportedRayError as error:
        return logger.error("Elastic deployments will be scheduled as plain ones: %s", error)

    def say_whether_on(on: bool) -> None:
        process.kv_put(ENABLED_KEY, enabled_mark(actor_id) if on else b"off", protocol.NAMESPACE)

    serve_scheduler.install_policy(Scheduler, say_whether_on)
    serve_applications.install_gate(Admission())
    _enabled = True
