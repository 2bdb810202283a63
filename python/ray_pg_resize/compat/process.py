"""What Ray knows about this process, and about the tasks that it has submitted."""

from __future__ import annotations

import binascii
import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import Any

import ray

from ray_pg_resize.compat import ray_names, require

with ray_names():
    from ray._private import worker as worker_module
    from ray._private.auto_init_hook import auto_init_ray
    from ray._private.client_mode_hook import client_mode_should_convert
    from ray._private.services import canonicalize_bootstrap_address
    from ray._private.state import state as global_state
    from ray._raylet import CoreWorker  # type: ignore[attr-defined]

    worker: Any = worker_module.global_worker

require(worker_module, "disconnect", "Worker", "WORKER_MODE")
require(global_state, "get_placement_group_by_name", "placement_group_table")
require(
    CoreWorker,
    "cancel_task",
    "get_all_reference_counts",
    "get_local_object_locations",
    "get_local_ongoing_lineage_reconstruction_tasks",
    "get_objects",
    "get_placement_group_id",
    "object_exists",
)


def refuse_ray_client() -> None:
    if client_mode_should_convert():
        raise RuntimeError(
            "Resizable placement groups do not work over Ray Client (ray://). Run the script on "
            "the cluster with Ray Jobs instead: ray job submit -- python your_script.py"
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


def in_worker() -> bool:
    return bool(worker.mode == worker_module.WORKER_MODE)


def worker_id() -> str:
    return str(worker.core_worker.get_worker_id().hex())


def native_group_id() -> str:
    """The group that Ray runs this task or actor in: in a resizable group, the carrier."""
    return str(worker.core_worker.get_placement_group_id().hex())


def present_group_id_as(translate: Callable[[Any], Any]) -> None:
    """Changes the id that the runtime context and get_current_placement_group() see."""
    worker_module.Worker.placement_group_id = property(  # type: ignore[assignment, method-assign]
        lambda self: translate(self.core_worker.get_placement_group_id())
    )


def group_id_by_name(name: str, namespace: str | None) -> str | None:
    found = global_state.get_placement_group_by_name(name, namespace or worker.namespace)
    return None if found is None else str(found["placement_group_id"])


def native_table(group_id: Any = None) -> dict[str, Any]:
    return dict(global_state.placement_group_table(group_id))


def remove_native_group(group_id: Any) -> None:
    worker.core_worker.remove_placement_group(group_id)


def kv_get(key: bytes, namespace: str, timeout_s: float) -> bytes | None:
    value = worker.gcs_client.internal_kv_get(key, namespace.encode(), timeout=timeout_s)
    return bytes(value) if value else None


def kv_put(key: bytes, value: bytes, namespace: str) -> None:
    worker.gcs_client.internal_kv_put(key, value, True, namespace.encode())


class _Waiter:
    """Stands in for ObjectRef._on_ready, which Ray 2.59 lacks, with a thread that waits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callbacks: dict[Any, list[Callable[[Any], None]]] = {}
        self._thread: threading.Thread | None = None

    def add(self, ref: Any, callback: Callable[[Any], None]) -> None:
        with self._lock:
            self._callbacks.setdefault(ref, []).append(callback)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="rpg-wait", daemon=True)
                self._thread.start()

    def stop(self) -> None:
        with self._lock:
            self._callbacks.clear()
            thread = self._thread
        if thread is not None:
            thread.join()

    def _run(self) -> None:
        while self._wait_once():
            pass

    def _wait_once(self) -> bool:
        with self._lock:
            refs = list(self._callbacks)
            if not refs:
                self._thread = None
                return False
        # Each wait costs time in proportion to its refs, so long lists are waited for in bulk.
        at_once = 1 if len(refs) < 100 else len(refs)
        for ref in ray.wait(refs, num_returns=at_once, timeout=0.02, fetch_local=False)[0]:
            with self._lock:
                callbacks = self._callbacks.pop(ref, [])
            for callback in callbacks:
                callback(None)
        return True


_waiter = _Waiter()
stop_waiting = _waiter.stop

#: Calls back, from any thread, when the task behind a ref has ended. It fetches nothing.
on_ready: Callable[[Any, Callable[[Any], None]], object] = getattr(
    ray.ObjectRef, "_on_ready", _waiter.add
)


def cancel(ref: Any) -> None:
    # Ray refuses an id that it has forgotten, and then nobody can be waiting for it.
    with contextlib.suppress(TypeError, ValueError):
        worker.core_worker.cancel_task(ref, False, False)


def ref_of(object_id: bytes) -> Any:
    return ray.ObjectRef(object_id)


def may_be_rebuilt(object_ids: Iterable[bytes]) -> set[bytes]:
    """The results for which Ray might run a finished task again, if they were lost."""
    core = worker.core_worker
    # Ray knows a result's size while anything refers to it, or to something made from it.
    found = core.get_local_object_locations([ref_of(each) for each in object_ids])
    known = (ref for ref, location in found.items() if (location["object_size"] or 0) > 0)
    # A small result lives in this process, and cannot be lost.
    return {ref.binary() for ref in known if not core.object_exists(ref, True)}


def streamed_results(generator_ids: Iterable[bytes]) -> dict[bytes, list[bytes]]:
    """The ids that each finished generator may have yielded.

    An id is its task's and then a number, which starts at 2 for these. Ray lists only the ids in
    scope, so those that only lineage refers to are looked for below and a little above them.
    """
    last = {generator_id[:-4]: 1 for generator_id in generator_ids}
    for object_id in map(binascii.unhexlify, worker.core_worker.get_all_reference_counts()):
        if (task := object_id[:-4]) in last:
            last[task] = max(last[task], int.from_bytes(object_id[-4:], "little"))
    return {
        task + (1).to_bytes(4, "little"): [
            task + n.to_bytes(4, "little") for n in range(2, highest + 64)
        ]
        for task, highest in last.items()
    }


def is_rebuilding() -> bool:
    return bool(worker.core_worker.get_local_ongoing_lineage_reconstruction_tasks())


def has_failed(ref: Any) -> bool:
    """Whether a finished task ended in an error. It neither fetches nor deserializes a value."""
    if not worker.core_worker.object_exists(ref, True):
        return False
    # An error's metadata is its number, where a value's names its encoding.
    return bool(worker.core_worker.get_objects([ref], 0)[0].metadata.split(b",")[0].isdigit())
