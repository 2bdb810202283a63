"""Runs the autoscaling that processes have begun, and ends that of one which dies."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from ray_pg_resize.broker.autoscaling import Autoscaling
from ray_pg_resize.broker.background import spawn
from ray_pg_resize.broker.desks import Desks
from ray_pg_resize.broker.group_desk import GroupDesk
from ray_pg_resize.broker.record import Record
from ray_pg_resize.client import _view
from ray_pg_resize.protos import broker_pb2, records_pb2


class Autoscalers:
    def __init__(self, desks: Desks, record: Record) -> None:
        self._desks, self._record = desks, record
        # By the autoscaling's id. These outlast their groups.
        self._desk_of: dict[str, GroupDesk] = {}

    def owners(self) -> list[records_pb2.Process]:
        return [each.owner for each in self._record.stored.autoscaled]

    async def resume(self) -> None:
        for settings in list(self._record.stored.autoscaled):
            await self._run(settings)

    async def start(self, settings: broker_pb2.Autoscaled) -> None:
        """It is stored first, so that nothing is added which a successor would not give back."""
        if self._find(settings.id) is None:
            self._record.stored.autoscaled.append(settings)
        await self._record.store()
        await self._run(settings)

    async def _run(self, settings: broker_pb2.Autoscaled) -> None:
        desk = await self._desks.of(settings.group_id)
        if (
            isinstance(desk, GroupDesk)
            and settings.id not in desk.autoscaling
            and self._find(settings.id)
        ):
            desk.autoscaling[settings.id] = Autoscaling(desk.group, desk.ledger, settings)
            self._desk_of[settings.id] = desk

    def _find(self, id: str) -> broker_pb2.Autoscaled | None:
        return next((each for each in self._record.stored.autoscaled if each.id == id), None)

    async def stop(self, id: str, still_to_come: Iterable[_view.Need] | None) -> None:
        """``still_to_come`` is None if its owner has died."""
        desk = self._desk_of.get(id)
        if desk is not None and (running := desk.autoscaling.get(id)):
            await asyncio.to_thread(running.stop, still_to_come)
            desk.autoscaling.pop(id, None)
            self._desk_of.pop(id, None)
            desk.ledger.reconsider()
            desk.advance()
        if settings := self._find(id):
            self._record.stored.autoscaled.remove(settings)
            await self._record.store()

    def on_owner_died(self, worker_id: str) -> None:
        for each in self._record.stored.autoscaled:
            if each.owner.worker_id == worker_id:
                spawn(self.stop(each.id, None))
