"""The gRPC face of the core."""

from __future__ import annotations

from typing import Any

import grpc

from ray_pg_resize.compat.async_gcs import AsyncGcs, GcsError
from ray_pg_resize.protocol import JOB_KEY, SERVICE_NAME, ids
from ray_pg_resize.protos import service_pb2
from ray_pg_resize.service import wire
from ray_pg_resize.service.history import History
from ray_pg_resize.service.host import Host
from ray_pg_resize.service.keeper import BrokerKeeper
from ray_pg_resize.service.metrics import Metrics
from ray_pg_resize.service.streams import Streams
from ray_pg_resize.service.usage import Accountant


class Server:
    def __init__(
        self,
        host: Host,
        gcs: AsyncGcs,
        streams: Streams,
        keeper: BrokerKeeper,
        history: History,
        metrics: Metrics,
        accountant: Accountant,
    ) -> None:
        self._history, self._metrics, self._accountant = history, metrics, accountant
        self._keeper = keeper
        self._host = host
        self._gcs = gcs
        self._streams = streams

    def handler(self) -> Any:
        handlers: dict[str, Any] = {}
        for method in service_pb2.DESCRIPTOR.services_by_name["ResizeService"].methods:
            parse = getattr(service_pb2, method.input_type.name).FromString
            if method.name == "Subscribe":
                handlers[method.name] = grpc.stream_stream_rpc_method_handler(
                    self._streams.subscribe, parse
                )
            else:
                handlers[method.name] = grpc.unary_unary_rpc_method_handler(
                    self._answer,
                    parse,
                    getattr(service_pb2, method.output_type.name).SerializeToString,
                )
        return grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)

    async def _answer(self, request: Any, context: Any) -> Any:
        if isinstance(request, service_pb2.StartBrokerRequest):
            if why := await self._keeper.start():
                await context.abort(grpc.StatusCode.ABORTED, why)
            return service_pb2.StartBrokerReply()
        if isinstance(request, service_pb2.GetHistoryRequest):
            return service_pb2.GetHistoryReply(decisions=self._history.matching(request))
        if isinstance(request, service_pb2.GetUsageRequest):
            return service_pb2.GetUsageReply(rows=await self._accountant.since(request.since_ms))
        if isinstance(request, service_pb2.CreateGroupRequest):
            try:
                await self._look_up_anchor(request)
            except GcsError as error:
                await context.abort(grpc.StatusCode.UNAVAILABLE, f"The GCS is away: {error}")
        job_id = dict(context.invocation_metadata()).get(JOB_KEY, "")
        reply = await self._host.request(request, job_id)
        self._metrics.resizes += bool(reply.change.added or reply.change.removed)
        return await wire.answer_of(reply, context)

    async def _look_up_anchor(self, request: service_pb2.CreateGroupRequest) -> None:
        # The GCS aborts on a job id that it does not know, so a caller's word is not taken for it.
        request.settings.job_id = ""
        if ids.kind_of(request.group_id) == ids.ANCHOR:
            anchor = await self._gcs.read_group(request.group_id)
            if anchor.state not in (anchor.ABSENT, anchor.REMOVED):
                request.settings.job_id = anchor.job_id
                request.settings.ray_namespace = anchor.ray_namespace
