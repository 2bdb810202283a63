"""Carries out the effects that concern Ray, and tells the core what came of them."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable

from google.protobuf.message import Message

from ray_pg_resize.compat.async_gcs import AsyncGcs, GcsError
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import core_pb2

logger = logging.getLogger(__name__)

RayEffect = (
    core_pb2.CreateNative
    | core_pb2.AwaitNative
    | core_pb2.ReadNative
    | core_pb2.RemoveNative
    | core_pb2.ReleaseLeak
    | core_pb2.ReadCluster
    | core_pb2.ReadActors
    | core_pb2.KillActor
    | core_pb2.CheckProcesses
)


class RayEffects:
    def __init__(self, gcs: AsyncGcs, tell: Callable[[Message], None]) -> None:
        self._gcs = gcs
        self._tell = tell

    async def carry_out(self, effect: RayEffect) -> None:
        try:
            news = await self._outcome_of(effect)
        except GcsError as error:
            logger.debug("%s failed: %s", type(effect).__name__, error)
            # The core repeats the effects that have no op of its own accord.
            news = core_pb2.Failed(op=effect.op) if hasattr(effect, "op") else None
        if news is not None:
            self._tell(news)

    async def _outcome_of(self, effect: RayEffect) -> Message | None:
        gcs = self._gcs
        match effect:
            case core_pb2.CreateNative():
                await gcs.create_group(effect.id, effect.spec)
            case core_pb2.AwaitNative():
                await gcs.await_group(effect.id)
            case core_pb2.RemoveNative():
                await gcs.remove_group(effect.id)
            case core_pb2.ReleaseLeak():
                await gcs.release_leak(effect.id, effect.node_ids)
            case core_pb2.ReadNative():
                is_carrier = ids.kind_of(effect.id) == ids.CARRIER
                info = await gcs.read_group(effect.id, with_parts=is_carrier)
                info.op = effect.op
                return info
            case core_pb2.ReadCluster():
                reading = await gcs.read_cluster(full=effect.full, with_backlog=effect.with_backlog)
                reading.op = effect.op
                return reading
            case core_pb2.ReadActors(actor_ids=actor_ids):
                actors = await (gcs.read_actors(actor_ids) if actor_ids else gcs.live_actors())
                return core_pb2.ActorList(op=effect.op, actors=actors)
            case core_pb2.KillActor():
                await gcs.kill_actor(effect.actor_id)
                return None
            case core_pb2.CheckProcesses():
                await self._check(effect)
                return None
        return core_pb2.Done(op=effect.op)

    async def _check(self, effect: core_pb2.CheckProcesses) -> None:
        # Nobody reports the workers of a node that died.
        processes = [*effect.disconnected, *effect.connected]
        live_nodes = await self._gcs.live_nodes_among({each.node_id for each in processes})
        for position, each in enumerate(processes):
            alive = each.node_id in live_nodes and await self._gcs.is_alive(each.worker_id)
            if alive is False or (alive is None and position < len(effect.disconnected)):
                self._tell(core_pb2.ProcessDied(worker_id=each.worker_id))

    async def follow_deaths(self) -> None:
        while True:
            try:
                async for news in self._gcs.deaths():
                    self._tell(news)
            except GcsError as error:
                logger.info("The GCS's news of deaths broke off (%s). Subscribing again.", error)
                await asyncio.sleep(0.5)
