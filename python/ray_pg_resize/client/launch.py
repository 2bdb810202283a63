"""Finds the service's actor, and starts it if there is none."""

from __future__ import annotations

import concurrent.futures
import os
import time
from typing import Any

import ray
from ray.exceptions import RayActorError

from ray_pg_resize import protocol
from ray_pg_resize.compat import process
from ray_pg_resize.compat.gcs import HEAD_RESOURCE
from ray_pg_resize.errors import ServiceUnavailableError
from ray_pg_resize.protos import service_pb2
from ray_pg_resize.service.actor import ResizeService


def find_actor() -> Any:
    try:
        return ray.get_actor(protocol.ACTOR_NAME, namespace=protocol.NAMESPACE)
    except ValueError:
        return None


def has_ever_run() -> bool:
    """Then there may be groups, even if the service's actor has been killed for good."""
    return process.kv_get(protocol.ENDPOINT_KEY, protocol.NAMESPACE, 30) is not None


def _create_actor() -> Any:
    options: dict[str, Any] = {
        "name": protocol.ACTOR_NAME,
        "namespace": protocol.NAMESPACE,
        "lifetime": "detached",
        "num_cpus": 0,
        "resources": {HEAD_RESOURCE: 0.001},
        # Explicit, so that a caller inside a placement group does not capture it.
        "scheduling_strategy": "DEFAULT",
        "max_restarts": -1,
        "max_task_retries": -1,
        # Each unresolved pg.ready() is a call in progress.
        "max_concurrency": 1_000_000,
        "enable_task_events": False,
        # Ray gives a worker about a thirtieth of the CPU share of the GCS, a raylet or a driver,
        # so on a busy head they would starve the service. Undoing that takes a privilege.
        "runtime_env": {"env_vars": {process.NICENESS_VARIABLE: "0"}},
    }
    try:
        actor_class: Any = ray.remote(**options)(ResizeService)
        return actor_class.remote(os.environ.get(protocol.PORT_VARIABLE, ""))
    except ValueError:
        return find_actor()  # The GCS gives the name to one of the processes that race for it.


def start(timeout_s: float) -> service_pb2.Endpoint | None:
    """Where the service listens. None if it did not say in time, or died meanwhile."""
    actor = find_actor() or _create_actor()
    if actor is None:
        return None
    try:
        # Unlike ray.get, this is as quiet inside an async actor as anywhere.
        answer = actor.endpoint.remote().future().result(timeout_s)
    except concurrent.futures.TimeoutError:
        return None
    except RayActorError as error:
        if not getattr(error, "actor_init_failed", False):
            return None
        answer = f"is ray-pg-resize installed on the head node? {error}"
    if isinstance(answer, str):
        ray.kill(actor)  # So that the next call starts afresh, with the cause perhaps removed.
        raise ServiceUnavailableError(f"The ray-pg-resize service cannot start: {answer}.")
    return service_pb2.Endpoint.FromString(answer)


def restart(timeout_s: float = 60) -> service_pb2.Endpoint | None:
    """Returns the new run's endpoint, or None if the cluster has never had a service."""
    deadline, old = time.monotonic() + timeout_s, None
    if (actor := find_actor()) is not None:
        old = start(timeout_s)
        # Not retried, or the new run would be restarted too.
        actor.restart.options(max_task_retries=0).remote()
    elif not has_ever_run():
        return None
    while (left := deadline - time.monotonic()) > 0:
        new = start(left)
        if new is not None and (old is None or new.run_id != old.run_id):
            return new
        time.sleep(0.1)
    raise ServiceUnavailableError(f"The ray-pg-resize service did not return in {timeout_s:g} s.")
