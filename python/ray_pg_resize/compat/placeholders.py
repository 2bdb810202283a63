"""Refs that are handed out before anything is submitted that could fill them.

Each is the first item of a streaming bell. Its owner fills it by reporting that item to itself, as
the worker of a generator would.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterable
from typing import Any

import ray
from ray.exceptions import RayTaskError

from ray_pg_resize.compat import ray_names, require, tasks, transport
from ray_pg_resize.compat.process import CoreWorker, worker
from ray_pg_resize.compat.signals import Bell, Bells

with ray_names():
    from ray.core.generated import common_pb2, core_worker_pb2, core_worker_pb2_grpc

require(
    CoreWorker,
    "async_delete_object_ref_stream",
    "peek_object_ref_stream",
    "serialize_object_ref",
    "try_read_next_object_ref_stream_n",
)

#: What a placeholder is filled with: ``data``, ``metadata`` and ``nested_inlined_refs``.
Content = Any


def small_result(ref: Any) -> Content | None:
    """The value or error of a finished task, as it is. None if it is in the object store."""
    if not tasks.has_ended(ref):
        return None
    status = worker.core_worker.serialize_object_ref(ref)[2]
    return core_worker_pb2.GetObjectStatusReply.FromString(status).object


def _content(serialized: Any, metadata: bytes) -> Content:
    return core_worker_pb2.RayObject(data=serialized.to_bytes(), metadata=metadata)


def holding(content: Content, refs: Iterable[Any]) -> Content:
    """Has it keep those objects alive."""
    for ref in refs:
        owner = common_pb2.Address.FromString(worker.core_worker.get_owner_address(ref))
        content.nested_inlined_refs.add(object_id=ref.binary(), owner_address=owner)
    return content


def value(small: Any) -> Content:
    serialized = worker.get_serialization_context().serialize(small)
    return holding(_content(serialized, serialized.metadata), serialized.contained_object_refs)


def _error(kind: int, **details: Any) -> Content:
    info = common_pb2.RayErrorInfo(error_type=kind, **details).SerializeToString()
    return _content(worker.get_serialization_context()._serialize_to_msgpack(info), b"%d" % kind)


def raised(name: str, error: BaseException) -> Content:
    """As if the task of that name had raised it."""
    return value(RayTaskError(name, "".join(traceback.format_exception(error)), error))


def cancelled(why: str) -> Content:
    return _error(common_pb2.TASK_CANCELLED, error_message=why)


def group_removed() -> Content:
    return _error(common_pb2.TASK_PLACEMENT_GROUP_REMOVED)


def actor_died(class_name: str, why: str) -> Content:
    context = {
        "class_name": class_name,
        "actor_id": ray.ActorID.nil().binary(),
        "error_message": why,
        "never_started": True,
    }
    return _error(common_pb2.ACTOR_DIED, actor_died_error={"actor_died_error_context": context})


class Placeholders:
    """For one connection to Ray. Any thread may make one."""

    def __init__(self, bells: Bells) -> None:
        self._bells = bells
        self._address = common_pb2.Address.FromString(bells.owner)
        own = transport.join_address(self._address.ip_address, self._address.port)
        self._channel = transport.open_channel(own)
        self._stub = core_worker_pb2_grpc.CoreWorkerServiceStub(self._channel)

    def close(self) -> None:
        self._channel.close()

    def make(self) -> tuple[Bell, bytes]:
        """The bell rings if the placeholder is cancelled. The other is the placeholder's id."""
        bell = self._bells.make(streaming=True)
        return bell, worker.core_worker.peek_object_ref_stream(bell.ref)[0].binary()

    def fill(self, bell: Bell, object_id: bytes, content: Content) -> None:
        """Once for each. One that was cancelled keeps that error."""
        core = worker.core_worker
        item = common_pb2.ReturnObject(
            object_id=object_id,
            data=content.data,
            metadata=content.metadata,
            nested_inlined_refs=content.nested_inlined_refs,
            size=len(content.data),
        )
        request = core_worker_pb2.ReportGeneratorItemReturnsRequest(
            returned_objects=[item], worker_addr=self._address, generator_id=bell.ref.binary()
        )
        try:
            self._stub.ReportGeneratorItemReturns(request, metadata=transport.metadata())
            # Ray releases an unread item over and over, until it is gone. This reads an error too.
            core.try_read_next_object_ref_stream_n(bell.ref, 1)
        finally:
            self._bells.end(bell)
            core.async_delete_object_ref_stream(bell.ref)
