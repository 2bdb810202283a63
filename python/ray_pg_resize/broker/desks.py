"""Opens a desk for each group that is asked about, and takes over those of an earlier broker."""

from __future__ import annotations

import asyncio
import contextlib
import time

from ray_pg_resize import errors
from ray_pg_resize.broker.desk import Desk
from ray_pg_resize.broker.group_desk import GroupDesk
from ray_pg_resize.broker.job_desk import JobDesk
from ray_pg_resize.broker.lanes import Place
from ray_pg_resize.broker.nodes import Nodes
from ray_pg_resize.broker.raylets import Raylets
from ray_pg_resize.client import session
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.compat.async_gcs import AsyncGcs
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import records_pb2, service_pb2

_FIND_JOBS_EVERY_S = 60


def _places_in(group_id: str) -> list[Place]:
    """From the service's records, because a view forgets a bundle once it is evicted."""
    request = service_pb2.GetGroupRequest(group_id=group_id)
    return [
        Place(each.index, each.node_ids[0], carrier)
        for each in session.current().client.call(request).update.bundles
        if each.node_ids and each.state != each.REMOVED
        for carrier in [
            each.transfer.carrier
            or each.reused_carrier
            or ids.carrier_id(group_id, each.index, each.generation)
        ]
    ]


def _served_before() -> dict[str, list[Place]]:
    request = service_pb2.ListGroupsRequest(with_submitters=True)
    found = {}
    for summary in session.current().client.call(request).groups:
        group = summary.group
        is_a_jobs = group.settings.role == records_pb2.WORK and group.state != group.REMOVED
        if is_a_jobs or any(each.worker_id == ids.BROKER_ID for each in summary.submitters):
            with contextlib.suppress(errors.GroupRemovedError):
                found[group.id] = _places_in(group.id)
    return found


class Desks:
    def __init__(self, raylets: Raylets, gcs: AsyncGcs) -> None:
        self._raylets, self._gcs, self._nodes = raylets, gcs, Nodes(gcs)
        #: By the group's id, until it is removed.
        self.open: dict[str, Desk] = {}
        self._opening: dict[str, asyncio.Task[Desk | None]] = {}
        #: The nodes on which an earlier broker may have left anything, and since when.
        self.inherited_nodes: set[str] = set()
        self.taken_over_at = time.monotonic()
        #: Those of them that died a moment ago, so that owners may still ask about their workers.
        self.just_lost: set[str] = set()

    def on_nodes_died(self, node_ids: set[str]) -> None:
        if lost := self.inherited_nodes & node_ids:
            self.inherited_nodes -= lost
            self.just_lost |= lost
            asyncio.get_running_loop().call_later(5, self.just_lost.difference_update, lost)

    async def take_over(self) -> None:
        while True:
            with contextlib.suppress(errors.ServiceUnavailableError):
                served = await asyncio.to_thread(_served_before)
                break
            await asyncio.sleep(0.5)
        self.inherited_nodes = {place.node_id for places in served.values() for place in places}
        if any(map(ids.is_work_group, served)):  # A task that is blocked has no bundle.
            await self._nodes.read(time.monotonic())
            self.inherited_nodes.update(self._nodes.all())
        await asyncio.gather(*(self._open(*each) for each in served.items()))
        self.taken_over_at = time.monotonic()

    async def keep_finding_jobs(self) -> None:
        """A driver may die between creating its job's group and asking for a desk."""
        while True:
            await asyncio.sleep(_FIND_JOBS_EVERY_S)
            with contextlib.suppress(errors.ServiceUnavailableError):
                call, request = session.current().client.call, service_pb2.ListGroupsRequest()
                for each in (await asyncio.to_thread(call, request)).groups:
                    if ids.is_work_group(each.group.id) and each.group.state != each.group.REMOVED:
                        await self.of(each.group.id)

    async def of(self, group_id: str) -> Desk | None:
        """None if the group is gone. It waits for a service that is away."""
        if desk := self.open.get(group_id):
            return desk
        if group_id not in self._opening:
            task = self._opening[group_id] = asyncio.create_task(self._open(group_id, None))
            task.add_done_callback(lambda _: self._opening.pop(group_id))
        return await asyncio.shield(self._opening[group_id])

    async def _open(self, group_id: str, inherited: list[Place] | None) -> Desk | None:
        desk = None
        while True:
            try:
                group = await asyncio.to_thread(session.current().group, group_id)
                if group.view.removed or group.settings.manager:
                    return None
                # Before it joins, or its first report would call every bundle idle.
                desk = desk or self._desk_for(group, inherited)
                await asyncio.to_thread(group.join)
            except errors.ServiceUnavailableError:
                await asyncio.sleep(0.5)
            except (errors.GroupRemovedError, ValueError):
                return None
            else:
                self.open[group_id] = desk
                desk.advance()
                return desk

    def _desk_for(self, group: CachedGroup, inherited: list[Place] | None) -> Desk:
        if group.settings.role != records_pb2.WORK:
            return GroupDesk(group, self._raylets, inherited)
        nodes = None if inherited is None else set(self.inherited_nodes)
        return JobDesk(group, self._raylets, self._gcs, self._nodes, nodes)

    def forget_removed(self) -> None:
        self.open = {id: desk for id, desk in self.open.items() if not desk.group.view.removed}
