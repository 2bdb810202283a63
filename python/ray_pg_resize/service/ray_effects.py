"""Carries out the effects that concern Ray, and tells the core what came of them."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from ray_pg_resize.compat.async_gcs import AsyncGcs, GcsError

logger = logging.getLogger(__name__)


class RayEffects:
    def __init__(self, gcs: AsyncGcs, tell: Callable[..., None]) -> None:
        self._gcs = gcs
        self._tell = tell

    async def carry_out(self, kind: str, effect: dict[str, Any]) -> None:
        try:
            await getattr(self, f"_on_{kind}")(**effect)
        except GcsError as error:
            logger.debug("%s failed: %s", kind, error)
            # The core repeats the effects that have no op of its own accord.
            if "op" in effect:
                self._tell("Failed", op=effect["op"])

    async def follow_actor_deaths(self) -> None:
        while True:
            try:
                first = True
                async for actors in self._gcs.actor_deaths():
                    if first:
                        # As after any lost stream, the core then counts the actors again.
                        self._tell("Presence", worker_id="", connected=False, resumed=True)
                    elif actors:
                        self._tell("ActorsSeen", op=0, actors=actors)
                    first = False
            except GcsError:
                await asyncio.sleep(0.5)

    async def _on_CreateNative(self, op: int, id: str, spec: dict[str, Any]) -> None:
        await self._gcs.create_group(id, spec)
        self._tell("Done", op=op)

    async def _on_AwaitNative(self, op: int, id: str) -> None:
        await self._gcs.await_group(id)
        self._tell("Done", op=op)

    async def _on_RemoveNative(self, op: int, id: str) -> None:
        await self._gcs.remove_group(id)
        self._tell("Done", op=op)

    async def _on_MendNative(self, op: int, id: str, node_ids: list[str]) -> None:
        await self._gcs.mend_group(id, node_ids)
        self._tell("Done", op=op)

    async def _on_ReadNative(self, op: int, id: str) -> None:
        self._tell("NativeSeen", op=op, **(await self._gcs.read_group(id))._asdict())

    async def _on_Survey(self, op: int, thorough: bool) -> None:
        waiting = await self._gcs.waiting_groups() if thorough else None
        nodes, reserved = await self._gcs.survey(thorough=thorough)
        self._tell("Picture", op=op, nodes=nodes, reserved=reserved, waiting=waiting)

    async def _on_ReadActors(self, op: int, actor_ids: list[str]) -> None:
        actors = await (self._gcs.read_actors(actor_ids) if actor_ids else self._gcs.live_actors())
        self._tell("ActorsSeen", op=op, actors=actors)

    async def _on_KillActor(self, actor_id: str) -> None:
        await self._gcs.kill_actor(actor_id)

    async def _on_CheckProcess(self, process: dict[str, Any]) -> None:
        if await self._gcs.has_died(process["worker_id"], process["node_id"]):
            self._tell("ProcessDied", worker_id=process["worker_id"])
