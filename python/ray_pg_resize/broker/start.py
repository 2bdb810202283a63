"""Puts the broker together and starts it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import time
from typing import Any

import grpc
from google.protobuf.message import Message

from ray_pg_resize import protocol
from ray_pg_resize.broker.announcer import Announcer
from ray_pg_resize.broker.autoscalers import Autoscalers
from ray_pg_resize.broker.background import spawn
from ray_pg_resize.broker.calls import Calls
from ray_pg_resize.broker.desks import Desks
from ray_pg_resize.broker.job_desk import JobDesk
from ray_pg_resize.broker.raylets import Raylets
from ray_pg_resize.broker.record import Record
from ray_pg_resize.client import _view, session
from ray_pg_resize.compat import leases, transport
from ray_pg_resize.compat.async_gcs import AsyncGcs, GcsError
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import broker_pb2, core_pb2
from ray_pg_resize.service import listening, watchdog
from ray_pg_resize.service.kv import KeyValues
from ray_pg_resize.service.ray_effects import RayEffects

_WAIT_FOR_OLD_PORT_S = 10
_CHECK_NODES_EVERY_S = 0.5


async def _bind(port_text: str, old_port: int) -> tuple[Any, str]:
    bind = functools.partial(listening.bind, protocol.BROKER_PORT_VARIABLE, everywhere=True)
    deadline = time.monotonic() + _WAIT_FOR_OLD_PORT_S
    while old_port and not port_text.strip() and time.monotonic() < deadline:
        with contextlib.suppress(listening.CannotStartError):
            return bind(str(old_port))
        await asyncio.sleep(0.1)
    return bind(port_text)


class _AnyOtherCall(grpc.GenericRpcHandler):
    """Raylets take the broker for a node too, and repeat some calls until they succeed."""

    def service(self, details: grpc.HandlerCallDetails) -> Any:
        async def nothing(_request: bytes, _context: Any) -> bytes:
            return b""

        is_rays = details.method.startswith("/ray.rpc.")
        return grpc.unary_unary_rpc_method_handler(nothing) if is_rays else None


class Broker:
    def __init__(self, gcs: AsyncGcs, record: Record) -> None:
        self._gcs, self._raylets = gcs, Raylets(gcs)
        self._desks = Desks(self._raylets, gcs)
        self._calls = Calls(self._desks, self._raylets)
        self._autoscalers = Autoscalers(self._desks, record)
        self._announcer = Announcer(gcs, record)
        self._news = RayEffects(gcs, self._hear)

    async def serve(self, server: Any) -> None:
        await self._desks.take_over()
        await self._autoscalers.resume()
        as_a_raylet: dict[str, Any] = {
            name: grpc.unary_unary_rpc_method_handler(handler)
            for name, handler in self._calls.handlers().items()
        }
        own: dict[str, Any] = {
            method.name: grpc.unary_unary_rpc_method_handler(
                self._answer,
                getattr(broker_pb2, method.input_type.name).FromString,
                lambda reply: reply.SerializeToString(),
            )
            for method in broker_pb2.DESCRIPTOR.services_by_name["Broker"].methods
        }
        server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(leases.SERVICE, as_a_raylet),
                grpc.method_handlers_generic_handler(protocol.BROKER_SERVICE_NAME, own),
                _AnyOtherCall(),
            ]
        )
        await server.start()
        spawn(server.wait_for_termination())
        spawn(self._news.follow_deaths())
        spawn(self._follow_nodes())
        spawn(self._desks.keep_finding_jobs())
        spawn(self._announcer.repeat_moves())

    async def _answer(self, request: Message, _context: Any) -> Message:
        match request:
            case broker_pb2.AnnounceRequest():
                return broker_pb2.AnnounceReply(
                    node_ids=await self._announcer.announce(request.host)
                )
            case broker_pb2.TakeTicketRequest():
                return broker_pb2.TakeTicketReply(ticket=time.monotonic())
            case broker_pb2.StartAutoscalingRequest():
                await asyncio.shield(self._autoscalers.start(request.autoscaled))
                return broker_pb2.StartAutoscalingReply()
            case broker_pb2.OpenJobRequest():
                await self._desks.of(request.group_id)
                return broker_pb2.OpenJobReply()
            case broker_pb2.LendRequest():
                if isinstance(desk := await self._desks.of(request.group_id), JobDesk):
                    await desk.lend(request.lease_id)
                return broker_pb2.LendReply()
        assert isinstance(request, broker_pb2.StopAutoscalingRequest)
        needs = [_view.Need(each.resources) for each in request.still_to_come]
        await asyncio.shield(self._autoscalers.stop(request.id, needs))
        return broker_pb2.StopAutoscalingReply()

    def _owners(self) -> dict[str, str]:
        """Each one's node, by its worker id."""
        owners = {each.worker_id: each.node_id for each in self._autoscalers.owners()}
        for worker_id, calls in self._calls.by_owner.items():
            owners[worker_id] = next(iter(calls.values())).request.owner_node
        return owners

    def _hear(self, news: Message) -> None:
        if isinstance(news, core_pb2.ProcessDied):
            self._calls.on_owner_died(news.worker_id)
            self._autoscalers.on_owner_died(news.worker_id)
        elif isinstance(news, core_pb2.DeathsMissed):
            owners = [{"worker_id": id, "node_id": node} for id, node in self._owners().items()]
            spawn(self._news.carry_out(core_pb2.CheckProcesses(connected=owners)))

    async def _follow_nodes(self) -> None:
        """Nobody announces the deaths of a dead node's processes."""
        while True:
            await asyncio.sleep(_CHECK_NODES_EVERY_S)
            self._desks.forget_removed()
            owners = self._owners()
            with contextlib.suppress(GcsError):
                if asked := self._raylets.nodes().union(owners.values()):
                    dead = asked - await self._gcs.live_nodes_among(asked)
                    await self._raylets.bury(dead)
                    self._desks.on_nodes_died(dead)
                    for worker_id in [id for id, node_id in owners.items() if node_id in dead]:
                        self._hear(core_pb2.ProcessDied(worker_id=worker_id))


async def start(port_text: str) -> Broker:
    listening.ask_the_kernel_for_room()
    watchdog.start("broker")
    gcs = AsyncGcs()
    record = Record(KeyValues(gcs, protocol.NAMESPACE))
    await record.load()
    port_text = os.environ.get(protocol.BROKER_PORT_VARIABLE) or port_text
    server, address = await _bind(port_text, record.stored.port)
    await record.begin_run(*transport.split_address(address))
    session.begin(session.Session(ids.BROKER_ID, first_sequence=record.stored.run << 40))
    broker = Broker(gcs, record)
    await broker.serve(server)
    return broker
