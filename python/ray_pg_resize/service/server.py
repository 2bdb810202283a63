"""The gRPC face of the core."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

import grpc

from ray_pg_resize.compat.async_gcs import AsyncGcs, GcsError
from ray_pg_resize.protocol import SERVICE_NAME, ids
from ray_pg_resize.protos import core_pb2, records_pb2, service_pb2
from ray_pg_resize.service.host import Host

REFUSAL_CODES = {
    core_pb2.Reply.INVALID_ARGUMENT: grpc.StatusCode.INVALID_ARGUMENT,
    core_pb2.Reply.LIMIT: grpc.StatusCode.RESOURCE_EXHAUSTED,
    core_pb2.Reply.GROUP_SCHEDULING: grpc.StatusCode.FAILED_PRECONDITION,
    core_pb2.Reply.INVALID_INDEX: grpc.StatusCode.OUT_OF_RANGE,
    core_pb2.Reply.GROUP_REMOVED: grpc.StatusCode.NOT_FOUND,
    core_pb2.Reply.MANAGED: grpc.StatusCode.PERMISSION_DENIED,
}


class _Subscriber:
    """Holds no events, only how far it has read. So one that is slow costs no memory."""

    def __init__(self) -> None:
        self.cursors: dict[str, service_pb2.GetGroupRequest] = {}
        self.behind: set[str] = set()
        self.woken = asyncio.Event()

    def wake(self, group_id: str) -> None:
        self.behind.add(group_id)
        self.woken.set()


class Server:
    def __init__(self, host: Host, gcs: AsyncGcs) -> None:
        self._host = host
        self._gcs = gcs
        self._subscribers: defaultdict[str, set[_Subscriber]] = defaultdict(set)

    def handler(self) -> Any:
        handlers: dict[str, Any] = {}
        for method in service_pb2.DESCRIPTOR.services_by_name["ResizeService"].methods:
            parse = getattr(service_pb2, method.input_type.name).FromString
            if method.name == "Subscribe":
                handlers[method.name] = grpc.stream_stream_rpc_method_handler(
                    self._subscribe, parse, records_pb2.Update.SerializeToString
                )
            else:
                handlers[method.name] = grpc.unary_unary_rpc_method_handler(
                    self._answer,
                    parse,
                    service_pb2.Answer.SerializeToString,
                )
        return grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)

    def publish(self, group_id: str) -> None:
        for subscriber in self._subscribers.get(group_id, ()):
            subscriber.wake(group_id)

    async def _answer(self, request: Any, context: Any) -> service_pb2.Answer:
        if isinstance(request, service_pb2.CreateGroupRequest):
            try:
                await self._look_up_anchor(request)
            except GcsError as error:
                await context.abort(grpc.StatusCode.UNAVAILABLE, f"The GCS is away: {error}")
        reply = await self._host.request(request)
        if reply.refusal:
            await context.abort(REFUSAL_CODES[reply.refusal], reply.message)
        return reply.answer

    async def _look_up_anchor(self, request: service_pb2.CreateGroupRequest) -> None:
        # The GCS aborts on a job id that it does not know, so a caller's word is not taken for it.
        request.settings.job_id = ""
        if ids.kind_of(request.group_id) == ids.ANCHOR:
            anchor = await self._gcs.read_group(request.group_id)
            if anchor.state not in (anchor.ABSENT, anchor.REMOVED):
                request.settings.job_id = anchor.job_id
                request.settings.ray_namespace = anchor.ray_namespace

    async def _listen(
        self, subscriber: _Subscriber, requests: AsyncIterator[service_pb2.SubscribeRequest]
    ) -> None:
        worker_id = None
        try:
            async for request in requests:
                if worker_id is None:
                    worker_id = request.worker_id
                    resumed = request.resumed
                    self._host.tell(
                        core_pb2.StreamChanged(worker_id=worker_id, connected=True, resumed=resumed)
                    )
                for group_id, since in request.groups.items():
                    subscriber.cursors[group_id] = service_pb2.GetGroupRequest(
                        group_id=group_id,
                        since=since,
                        with_loads=True,
                        report=service_pb2.Report(worker_id=worker_id),
                    )
                    self._subscribers[group_id].add(subscriber)
                    subscriber.wake(group_id)
                for report in request.reports:
                    self._host.tell(report)
        finally:
            if worker_id is not None:
                self._host.tell(core_pb2.StreamChanged(worker_id=worker_id, connected=False))

    def _unsubscribe(self, subscriber: _Subscriber, group_id: str) -> None:
        del subscriber.cursors[group_id]
        self._subscribers[group_id].discard(subscriber)
        if not self._subscribers[group_id]:
            del self._subscribers[group_id]

    async def _subscribe(
        self, requests: AsyncIterator[service_pb2.SubscribeRequest], context: Any
    ) -> AsyncIterator[records_pb2.Update]:
        subscriber = _Subscriber()
        listener = asyncio.create_task(self._listen(subscriber, requests))

        def end(_: object) -> None:
            listener.cancel()
            for group_id in list(subscriber.cursors):
                self._unsubscribe(subscriber, group_id)

        # A generator that is waiting at a yield is not told when its call ends.
        context.add_done_callback(end)
        while True:
            await subscriber.woken.wait()
            subscriber.woken.clear()
            behind, subscriber.behind = subscriber.behind, set()
            for group_id in behind:
                cursor = subscriber.cursors.get(group_id)
                if cursor is None:
                    continue
                update = (await self._answer(cursor, context)).update
                cursor.since, cursor.loads_since = update.group.version, update.load_version
                if update.group.state == update.group.REMOVED and group_id in subscriber.cursors:
                    self._unsubscribe(subscriber, group_id)
                yield update
