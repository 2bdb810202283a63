"""Objects that become ready when this package says so, by way of Ray's own connections."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

import ray

from ray_pg_resize.compat import ray_names, require
from ray_pg_resize.compat.process import CoreWorker, worker

with ray_names():
    from ray._common.signature import DUMMY_TYPE
    from ray._raylet import (  # type: ignore[attr-defined]
        STREAMING_GENERATOR_RETURN,
        PythonFunctionDescriptor,
    )
    from ray.core.generated.core_worker_pb2 import GetObjectStatusReply

require(
    CoreWorker,
    "deserialize_and_register_object_ref",
    "get_current_task_attempt_number",
    "submit_task",
)

_NEVER = PythonFunctionDescriptor("ray_pg_resize", "never_runs", "")
_NIL = bytes(ray.ObjectRef.nil().binary())
# Ray keeps a callback for each task that has waited for an object, until the object exists.
_MOST_BEHIND_A_GATE = 1000


def status_of(data: bytes) -> bytes:
    """What an owner would answer when asked for an object that is these bytes."""
    return bytes(
        GetObjectStatusReply(object={"data": data, "metadata": b"RAW"}).SerializeToString()
    )


_EMPTY = status_of(b"")


def borrow(object_id: bytes, owner: Any, status: bytes = b"") -> Any:
    """A ref of which the owner is not told. Without a status, the owner is asked for one."""
    ref: Any = ray.ObjectRef(object_id, owner)
    worker.core_worker.deserialize_and_register_object_ref(
        object_id, ray.ObjectRef(_NIL, skip_adding_local_ref=True), owner, status
    )
    return ref


def is_here(owner: bytes) -> bool:
    """Whether that serialized address is this process's."""
    return bytes(worker.core_worker.get_worker_id().binary()) in owner


def ring(object_id: bytes, owner: bytes) -> None:
    """Makes a bell ready in its owner, from any process."""
    worker.core_worker.cancel_task(borrow(object_id, owner, _EMPTY), False, False)


def bytes_in(ref: Any) -> bytes | None:
    """Of a flag that is ready. None if its owner has forgotten it, or is dead."""
    data, metadata, *_ = worker.core_worker.get_objects([ref], 0)[0]
    return (data.to_pybytes() if data else b"") if metadata == b"RAW" else None


#: Calls back on Ray's thread when a bell or a flag is ready. It is prompt on every release.
on_signal: Callable[[Any, Callable[[Any], None]], object] = getattr(
    ray.ObjectRef, "_on_ready", ray.ObjectRef._on_completed
)


def attempt_number() -> int:
    return int(worker.core_worker.get_current_task_attempt_number())


@contextlib.contextmanager
def while_unpickling() -> Iterator[None]:
    """Lets an unpickler wait. Ray's own thread may need the lock that Ray unpickles under."""
    lock = worker.function_actor_manager.lock
    held = lock._release_save() if lock._is_owned() else None
    try:
        yield
    finally:
        if held:
            lock._acquire_restore(held)


class Flag:
    """An object with no task. Whoever has its id can wait until this process sets it."""

    __slots__ = ("_owner", "ref")

    def __init__(self, owner: bytes) -> None:
        self._owner = owner
        self.ref = borrow(os.urandom(len(_NIL)), owner)

    def set(self, status: bytes = _EMPTY) -> None:
        # Ray takes a status only for an object that no task of this process returns.
        borrow(self.ref.binary(), self._owner, status)


_rays_thread: int | None = None


def on_rays_thread(errand: Callable[[], object]) -> None:
    """Runs it after whatever that thread has been handed so far, and waits a while for that."""
    ready, done = borrow(os.urandom(len(_NIL)), b"", _EMPTY), queue.SimpleQueue[Any]()

    def run(_: Any) -> None:
        global _rays_thread
        _rays_thread = threading.get_native_id()
        try:
            errand()
        finally:
            done.put(ready)

    on_signal(ready, run)
    if threading.get_native_id() != _rays_thread:
        with while_unpickling(), contextlib.suppress(queue.Empty):  # It may yet be that thread.
            done.get(timeout=1)


class _Gate(Flag):
    __slots__ = ("ended", "made")

    def __init__(self, owner: bytes) -> None:
        super().__init__(owner)
        self.made = self.ended = 0


class Bell:
    """A task that waits for ever for its argument, and so asks for no room. Its result is ready
    once it is cancelled, which any process that has the ref can do."""

    __slots__ = ("gate", "ref")

    def __init__(self, ref: Any, gate: _Gate) -> None:
        self.ref, self.gate = ref, gate


class Bells:
    """For one connection to Ray."""

    def __init__(self) -> None:
        self.owner = bytes(worker.core_worker.get_owner_address(ray.put(None)))
        self._lock = threading.Lock()
        # None while no bell waits, because Ray keeps an idle worker that holds a ref.
        self._gate: _Gate | None = None

    def make(self, *, streaming: bool = False) -> Bell:
        with self._lock:
            gate = self._gate = self._gate or _Gate(self.owner)
            gate.made += 1
            if gate.made == _MOST_BEHIND_A_GATE:
                self._gate = None
        returns = STREAMING_GENERATOR_RETURN if streaming else 1
        # No resources, retries, runtime environment, task events or labels.
        (ref,) = worker.core_worker.submit_task(
            *(ray.Language.PYTHON, _NEVER, [DUMMY_TYPE, gate.ref], "ray_pg_resize.never_runs"),
            *(returns, {}, 0, False, None, "DEFAULT", b"", "{}", -1, 1, False, None, None, None),
        )
        return Bell(ref, gate)

    def end(self, bell: Bell, *, rung: bool = False) -> None:
        """Once for each, and only after Ray's thread has done something that was asked later."""
        if not rung:
            worker.core_worker.cancel_task(bell.ref, False, False)
        with self._lock:
            bell.gate.ended += 1
            unused = bell.gate.ended == bell.gate.made
            if unused and bell.gate is self._gate:
                self._gate = None
        if unused:
            bell.gate.set()
