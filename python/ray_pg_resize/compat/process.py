"""What Ray knows about this process, and what the process can ask of Ray's own GCS client."""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import math
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import ray

from ray_pg_resize.compat import check_ray_version, ray_names, require
from ray_pg_resize.protocol import JOB_VARIABLE

with ray_names():
    import psutil  # Ray brings it.
    from ray._private import worker as worker_module
    from ray._private.auto_init_hook import auto_init_ray
    from ray._private.client_mode_hook import client_mode_should_convert
    from ray._private.ray_constants import LOG_PREFIX_JOB_ID, RAY_RUNTIME_ENV_HOOK
    from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR
    from ray._private.services import canonicalize_bootstrap_address
    from ray._private.state import state as global_state
    from ray._raylet import CoreWorker  # type: ignore[attr-defined]

    worker: Any = worker_module.global_worker

require(worker_module, "disconnect", "print_to_stdstream", "Worker", "WORKER_MODE")
require(global_state, "actor_table", "get_placement_group_by_name", "placement_group_table")
require(CoreWorker, "get_placement_group_id", "remove_placement_group", "resource_ids")
_table, _table_by_name = (
    global_state.placement_group_table,
    global_state.get_placement_group_by_name,
)

_own_address: list[Any] = [None, b""]
_GROUP_ID_DIGITS = 2 * ray.PlacementGroupID.size()

#: In a runtime environment, it sets the CPU priority of the worker.
NICENESS_VARIABLE = "RAY_worker_niceness"


class RayClientError(RuntimeError):
    """The call needs a process on the cluster."""


def is_ray_client() -> bool:
    if not client_mode_should_convert() and os.environ.get("RAY_ADDRESS", "").startswith("ray://"):
        auto_init_ray()
    return bool(client_mode_should_convert())


def refuse_ray_client() -> None:
    if client_mode_should_convert():
        raise RayClientError(
            "This call does not work over Ray Client (ray://), because it needs a process on the "
            "cluster. Make it in a task or an actor, or run the script with Ray Jobs: ray job "
            "submit -- python your_script.py"
        )


def find_gcs_address(address: str) -> str | None:
    """Where ``ray.init(address)`` would look for the GCS, without trying to reach it."""
    try:
        found: str | None = canonicalize_bootstrap_address(address)
    except ConnectionError:
        return None
    return found


def connect() -> None:
    """Starts Ray if nobody has, as Ray's own calls do."""
    check_ray_version()
    refuse_ray_client()
    auto_init_ray()
    refuse_ray_client()
    worker.check_connected()


def before_disconnect(callback: Callable[[], None]) -> None:
    """Runs ``callback`` in every later ray.shutdown(), while Ray still works."""
    disconnect = worker_module.disconnect

    def disconnect_after_callback(*args: Any, **kwargs: Any) -> None:
        try:
            callback()
        finally:
            disconnect(*args, **kwargs)

    worker_module.disconnect = disconnect_after_callback


def gcs_address() -> str:
    return str(worker.gcs_client.address)


def has_runtime_env() -> bool:
    """Whether an actor that this process created would inherit one."""
    return any(ray.get_runtime_context().runtime_env.values())


def variables_for_a_plain_driver() -> dict[str, str]:
    """For a child that imports what this process does, and whose job has no runtime environment."""
    sources = RAY_JOB_CONFIG_JSON_ENV_VAR, RAY_RUNTIME_ENV_HOOK, JOB_VARIABLE
    return {
        **{name: value for name, value in os.environ.items() if name not in sources},
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }


def _beside_this_node(program: str, logs_option: str) -> Any:
    """That process of this node's session, if it runs on this machine."""
    logs = worker.node.get_logs_dir_path()
    for each in psutil.process_iter(["cmdline"]):
        words = each.info["cmdline"] or []
        if f"{logs_option}={logs}" in words and any(word.endswith(program) for word in words):
            return each
    return None


def runs_a_watching_autoscaler() -> bool:
    """On this machine. Version 2 tells the GCS the same whether it can add nodes or not."""
    found = _beside_this_node("autoscaler/v2/monitor.py", "--logs-dir")
    return found is not None and not any(
        word.startswith("--autoscaling-config") for word in found.info["cmdline"]
    )


def gcs_may_persist() -> bool:
    """False only if the GCS runs on this machine, and is seen to keep its tables in memory."""
    with contextlib.suppress(psutil.Error):
        if found := _beside_this_node("gcs_server", "--log_dir"):
            options = dict(word.partition("=")[::2] for word in found.info["cmdline"])
            config = json.loads(base64.b64decode(options["--config_list"]))
            storage = config.get("gcs_storage", found.environ().get("RAY_gcs_storage", "memory"))
            return storage != "memory" or bool(options.get("--redis_address"))
    return True


def network_interface() -> str | None:
    """The one that has this node's address."""
    own = ray.util.get_node_ip_address()
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, each in interfaces if own in [a.address for a in each]), None)


def in_worker() -> bool:
    return bool(worker.mode == worker_module.WORKER_MODE)


def in_actor() -> bool:
    return in_worker() and not worker.actor_id.is_nil()


def own_actor() -> Any:
    """The instance."""
    return worker.actors[worker.actor_id]


def is_rays_own_job() -> bool:
    """The dashboard's, for one."""
    return worker.connected and _is_internal(worker.current_cluster_and_job)


@functools.lru_cache(maxsize=1)
def _is_internal(_job: object) -> bool:
    return str(worker.namespace).startswith("_ray_internal_")


def serves_the_cluster(module: str) -> bool:
    """Whether a detached actor of that module is for all jobs, and not the one that started it."""
    return module.startswith(("ray.", "ray_pg_resize."))


def worker_id() -> str:
    return str(worker.core_worker.get_worker_id().hex())


def own_address() -> bytes:
    """Serialized. The first call in a session puts an object, to read its owner."""
    job, address = _own_address
    if job != worker.current_cluster_and_job:
        address = bytes(worker.core_worker.get_owner_address(ray.put(None)))
        _own_address[:] = worker.current_cluster_and_job, address
    return bytes(address)


def native_group_id() -> str:
    """The group that this task or actor names: a carrier, or for a brokered task the anchor."""
    return str(worker.core_worker.get_placement_group_id().hex())


def bundle_tag(holder: str, index: int) -> str:
    """The name of a resource with no units, by which a lease tells its tasks where they are.

    The holder is the group's id, or in a job's WORK group the lease's own.
    """
    return f"bundle_group_{index}_{holder}"


def read_tag(name: str) -> tuple[str, int]:
    """The holder and the index. The first is empty unless it is a tag."""
    found = re.fullmatch(r"bundle_group_(\d+)_(\w+)", name)
    return (found[2], int(found[1])) if found else ("", -1)


def job_id() -> str:
    return str(worker.current_job_id.hex())


def keep_standard_output_from_drivers() -> None:
    """Ray shows a worker's lines to the job that its log last named, and no job has this id."""
    print(f"{LOG_PREFIX_JOB_ID}{ray.JobID.nil().hex()}", flush=True)


def own_tag() -> tuple[str, int] | None:
    tags = (read_tag(name) for name, n in worker.core_worker.resource_ids().items() if not n)
    return next((each for each in tags if each[0]), None)


def own_job_lease() -> bytes:
    """Its id, or nothing unless this is a task in a job's WORK group. Any thread may ask."""
    holder = (own_tag() or ("",))[0]
    return bytes.fromhex(holder) if len(holder) > _GROUP_ID_DIGITS else b""


def correct_retry_notices(sign: str) -> None:
    """Ray retries for free only after a lack of memory, and tells the driver that there was one.

    This takes that out of the notices that have ``sign`` in them.
    """
    show = worker_module.print_to_stdstream

    def correct(line: str) -> str:
        return re.sub(r" failed due to oom\..*?Error: ", " runs again. ", line, count=1)

    def show_corrected(data: Any, *args: Any, **kwargs: Any) -> None:
        if data.get("pid") == "raylet":
            data["lines"] = [correct(line) if sign in line else line for line in data["lines"]]
        show(data, *args, **kwargs)

    worker_module.print_to_stdstream = show_corrected


def current_work() -> bytes:
    """The id of this actor, or else of the task that is running."""
    actor_id = worker.actor_id
    return bytes((worker.current_task_id if actor_id.is_nil() else actor_id).binary())


def is_restarted_actor() -> bool:
    return not worker.actor_id.is_nil() and _was_restarted()


@functools.cache
def _was_restarted() -> bool:
    return bool(global_state.actor_table(worker.actor_id.hex()).get("NumRestarts"))


def is_loading_own_class() -> bool:
    """Ray makes an actor's instance right after that, before it reads any argument. It never makes
    an actor of a worker that has run tasks, so the class has not been loaded there before."""
    return not worker.actor_id.is_nil() and worker.actor_id not in worker.actors


def held_resources() -> dict[str, float]:
    """What this task holds, without the marker that Ray adds in a placement group."""
    held = ray.get_runtime_context().get_assigned_resources()
    return {name: amount for name, amount in held.items() if name != "bundle"}


def present_group_id_as(translate: Callable[[Any], Any]) -> None:
    """Changes the id that the runtime context and get_current_placement_group() see."""
    worker_class: Any = worker_module.Worker
    before = worker_class.placement_group_id.fget
    worker_class.placement_group_id = property(lambda self: translate(before(self)))


def present_tables_as(by_id: Callable[..., Any], by_name: Callable[..., Any]) -> None:
    """Changes what Ray's state module says of groups. Each function is first given Ray's answer."""
    state: Any = global_state
    state.placement_group_table = lambda placement_group_id=None: by_id(
        _table(placement_group_id), placement_group_id
    )
    state.get_placement_group_by_name = lambda *args, **kwargs: by_name(
        _table_by_name(*args, **kwargs)
    )


def group_id_by_name(name: str, namespace: str | None) -> str | None:
    found = _table_by_name(name, namespace or worker.namespace)
    return None if found is None else str(found["placement_group_id"])


def native_table(group_id: Any = None) -> dict[str, Any]:
    return dict(_table(group_id))


def native_groups_in_use() -> set[str]:
    """Those of which a task or actor held anything, at the raylets' last reports."""
    free = ray.available_resources()
    return {
        name[-36:]
        for name, total in ray.cluster_resources().items()
        if "_group_" in name and not math.isclose(free.get(name, 0), total, rel_tol=1e-12)
    }


def remove_native_group(group_id: Any) -> None:
    worker.core_worker.remove_placement_group(group_id)


def kv_get(key: bytes, namespace: str, timeout_s: float) -> bytes | None:
    value = worker.gcs_client.internal_kv_get(key, namespace.encode(), timeout=timeout_s)
    return bytes(value) if value else None


def kv_put(key: bytes, value: bytes, namespace: str) -> None:
    worker.gcs_client.internal_kv_put(key, value, True, namespace.encode())


def local_cluster() -> Any:
    """Ray's test cluster, with no node yet."""
    with ray_names():
        from ray.cluster_utils import Cluster
    return Cluster(shutdown_at_exit=False)
