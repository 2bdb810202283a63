"""Carries out the effects that concern Ray, and tells the core what came of them."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable

from google.protobuf.message import Message

from ray_pg_resize.compat.async_gcs import AsyncGcs, GcsError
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
    | core_pb2.CheckProcess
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
                info = await gcs.read_group(effect.id)
                info.op = effect.op
                return info
            case core_pb2.ReadCluster():
                snapshot = await gcs.read_cluster(full=effect.full)
                snapshot.op = effect.op
                return snapshot
            case core_pb2.ReadActors(actor_ids=actor_ids):
                actors = await (gcs.read_actors(actor_ids) if actor_ids else gcs.live_actors())
                return core_pb2.ActorList(op=effect.op, actors=actors)
            case core_pb2.KillActor():
                await gcs.kill_actor(effect.actor_id)
                return None
            case core_pb2.CheckProcess(process=process):
                died = await gcs.has_died(process.worker_id, process.node_id)
                return core_pb2.ProcessDied(worker_id=process.worker_id) if died else None
        return core_pb2.Done(op=effect.op)

    async def follow_actor_deaths(self) -> None:
        while True:
            try:
                first = True
                async for actors in self._gcs.actor_deaths():
                    if first:
                        # As after any lost stream, the core then counts the actors again.
                        self._tell(core_pb2.StreamChanged(resumed=True))
                    elif actors:
                        self._tell(core_pb2.ActorList(actors=actors))
                    first = False
            except GcsError:
                await asyncio.sleep(0.5)
