"""Carries out what a job's ledger decides, and removes the job's group when the job has ended."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Collection, Sequence
from typing import Any

from ray_pg_resize import errors
from ray_pg_resize._core import check_group
from ray_pg_resize.broker.background import spawn
from ray_pg_resize.broker.desk import QUICK_CALL_S, Call, Desk
from ray_pg_resize.broker.job_ledger import JobLedger
from ray_pg_resize.broker.nodes import Choice, Nodes
from ray_pg_resize.broker.raylets import RayletError, Raylets
from ray_pg_resize.broker.slots import Cut, Tenancy
from ray_pg_resize.client import _view, session
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.client.wishes import Wish
from ray_pg_resize.compat import leases
from ray_pg_resize.compat.async_gcs import AsyncGcs, GcsError
from ray_pg_resize.protos import records_pb2, service_pb2

logger = logging.getLogger("ray_pg_resize")

_ASK_EVERY_S = 0.5
# An owner starts no task on a lease that is half a second old, so two readings miss none.
_READ_WORKERS_EVERY_S = 0.6


def _spec_of(cut: Cut) -> records_pb2.BundleSpec:
    part = records_pb2.Part(resources=dict(cut.resources), label_selector=dict(cut.selector))
    return records_pb2.BundleSpec(parts=[part])


class JobDesk(Desk):
    ledger: JobLedger

    def __init__(
        self,
        group: CachedGroup,
        raylets: Raylets,
        gcs: AsyncGcs,
        nodes: Nodes,
        inherited_nodes: Collection[str] | None,
    ) -> None:
        """``inherited_nodes`` is None unless an earlier broker served the job."""
        self._gcs, self._nodes = gcs, nodes
        self.ledger = JobLedger(group.view, self, inherited_nodes or (), time.monotonic())
        self.ledger.pools.limit = dict(group.sharing.limit.resources)
        self._resizing = asyncio.Lock()
        super().__init__(group, raylets, had_predecessor=inherited_nodes is not None)
        spawn(self._follow_the_job())
        for node_id in inherited_nodes or ():
            spawn(self._follow_inherited(node_id))

    def count_waiting(self) -> tuple[int, int]:
        return self.ledger.waiting

    def _on_news(self, update: records_pb2.Update) -> None:
        pools, view = self.ledger.pools, self.group.view
        pools.limit = dict(self.group.sharing.limit.resources)
        indexes = {each.index for each in update.bundles} | {each.index for each in update.loads}
        if update.whole or update.all_loads:
            indexes.update(pools.slots, view.indexes(True))
        self.ledger.review(indexes, time.monotonic())
        self.advance()

    # For the server.

    def request(self, call: Call) -> None:
        wish = Wish.of(_view.Need(call.request.resources), call.terms)
        if wish.selectors or wish.spread or wish.preferred_nodes:
            spawn(self._request_on_some_nodes(call, wish))
        else:
            self._enter(call, Choice(()))

    async def _request_on_some_nodes(self, call: Call, wish: Wish) -> None:
        choice = await self._nodes.choose(wish)
        if call.cancelled:
            call.reply.set_result(leases.ASK_AGAIN)
        elif choice is None:
            why = f"The node that it names is gone, drains, or cannot hold {wish.need.amounts}."
            call.reply.set_result(leases.unschedulable(why))
        else:
            self._enter(call, choice)

    def _enter(self, call: Call, choice: Choice) -> None:
        request = call.request
        resources = tuple(sorted(each for each in request.resources.items() if each[1]))
        cut = Cut(resources, choice.selector, bool(choice.prefers))
        if cut not in self.ledger.pools.by_cut and (
            why := check_group(self.group.settings, [_spec_of(cut)])
        ):
            return call.reply.set_result(leases.unschedulable(why))
        call.desk = self
        call.lease = lease = Tenancy(
            request.id,
            cut,
            time.monotonic(),
            call,
            is_actor=call.terms.is_actor,
            kind=request.function,
            depth=request.depth,
            pulls=request.key * request.pulls_arguments,
            prefers=choice.prefers,
            insists=choice.has_room,
        )
        self.ledger.request(lease, request.backlog)
        self.advance()

    async def lend(self, lease_id: bytes) -> None:
        """Until it is cancelled."""
        try:
            self.ledger.lend(lease_id, 1, time.monotonic())
            self.advance()
            await asyncio.Event().wait()
        finally:
            self.ledger.lend(lease_id, -1, time.monotonic())
            self.advance()

    def _forwarded(self, lease: Tenancy) -> tuple[bytes, str]:
        assert lease.place is not None
        request, (_, node_id, carrier) = lease.call.request, lease.place
        if lease.is_in_carrier:
            return request.for_carrier(carrier, dict(lease.cut.resources)), carrier
        return request.for_node(node_id), ""

    def _handed_on(self, lease: Tenancy, grant: leases.Reply) -> bytes:
        assert lease.place is not None
        grant.show_cpus(lease.needs.cpus)
        return grant.tagged(lease.id.hex(), lease.place.index)

    def _lost_its_bundle(self, lease: Tenancy) -> bool:
        assert lease.place is not None
        in_one_that_went = lease.is_in_carrier and not self.group.view.is_live(lease.place.index)
        return lease.evicted or in_one_that_went

    # The ledger's effects.

    def ask(self, lease: Any) -> None:
        if lease.is_actor:
            self._loop.call_soon(self._grant_room, lease)
        else:
            super().ask(lease)

    def _grant_room(self, lease: Tenancy) -> None:
        """Nothing else is in the bundle, so no raylet need be asked."""
        assert lease.place is not None
        if self.ledger.grant(lease, time.monotonic()):
            grant = leases.grant_without_a_worker(lease.place.node_id)
            lease.call.reply.set_result(grant.tagged(self.group.id, lease.place.index))
        else:
            self._end(lease)
            self.turn_away(lease)

    def refuse(self, lease: Tenancy) -> None:
        why = f"Job {self.group.settings.job_id} was deleted, and gets no more room."
        lease.call.reply.set_result(leases.unschedulable(why))

    def evict(self, lease: Tenancy) -> None:
        spawn(self._evict(lease, lease.id))

    def add(self, cut: Cut, first_choices: Sequence[str]) -> None:
        spawn(self._add(cut, first_choices))

    async def _add(self, cut: Cut, first_choices: Sequence[str]) -> None:
        specs = [_spec_of(cut)] * len(first_choices)
        answer = await self._change(
            service_pb2.AddBundlesRequest(bundles=specs, first_choices=first_choices)
        )
        self.ledger.pools.added(cut, first_choices, answer.added, time.monotonic())
        self.advance()

    def remove(self, indexes: Sequence[int], *, once_idle: bool) -> None:
        drain_s = math.inf if once_idle else 0
        spawn(
            self._change(service_pb2.RemoveBundlesRequest(indexes=indexes, drain_timeout_s=drain_s))
        )

    async def _change(self, request: Any) -> service_pb2.ChangeReply:
        """In the order of the calls. It is empty if the service refuses."""
        async with self._resizing:
            while True:
                try:
                    return await asyncio.to_thread(self.group.change, request)
                except errors.ServiceUnavailableError:
                    await asyncio.sleep(_ASK_EVERY_S)
                except errors.GroupRemovedError:
                    return service_pb2.ChangeReply()
                except (errors.ResizeError, ValueError) as error:
                    logger.warning("Job %s gets no bundle: %s", self.group.settings.job_id, error)
                    return service_pb2.ChangeReply()

    # What it finds out by itself.

    async def _follow_the_job(self) -> None:
        call, pools, nodes = session.current().client.call, self.ledger.pools, None
        request = service_pb2.GetJobRequest(group_id=self.group.id)
        while not self.group.view.removed:
            await asyncio.sleep(_ASK_EVERY_S * (1 if pools.slots else 2))
            with contextlib.suppress(errors.ResizeError, GcsError):
                if pools.slots or await self._gcs.job_has_ended(self.group.settings.job_id):
                    request.lent_cpus = pools.spare_cpus
                    answer = await asyncio.to_thread(call, request, QUICK_CALL_S)
                    pools.contested = set(answer.contested)
                    over = answer.held.get("CPU", 0) - pools.limit.get("CPU", math.inf)
                    self.ledger.cpus_over_the_limit = max(over, 0)
                    await self._remove_if_over(answer)
            if any(cut.selector and pool.waiting for cut, pool in pools.by_cut.items()):
                before, nodes = nodes, await self._nodes.read(time.monotonic() - _ASK_EVERY_S)
                if before != nodes:
                    self.ledger.turn_away_the_choosy(time.monotonic())
            self.advance()

    async def _remove_if_over(self, job: service_pb2.GetJobReply) -> None:
        """A detached actor or group outlives its job, and stays within the job's settings."""
        job_id = self.group.settings.job_id
        if self.ledger.pools.slots or job.other_groups or not await self._gcs.job_has_ended(job_id):
            return
        if not await self._gcs.has_detached_actors(job_id):
            request = service_pb2.RemoveGroupRequest(group_id=self.group.id)
            await asyncio.to_thread(session.current().client.call, request)

    async def _follow_inherited(self, node_id: str) -> None:
        """Until no task there has its lease from an earlier broker."""
        raylet, readings, any_left = self._raylets[node_id], 0, True
        while (any_left or readings < 2) and not self.group.view.removed:
            with contextlib.suppress(RayletError):
                stats = b""
                if not raylet.dead.is_set():
                    stats = await raylet.call(leases.WORKERS, b"", QUICK_CALL_S)
                running = leases.running_for(self.group.settings.job_id, stats)
                any_left = self.ledger.inherit(node_id, running, time.monotonic())
                if (readings := readings + 1) == 2:
                    self.ledger.pools.unread.discard(node_id)
                self.advance()
            await asyncio.sleep(_READ_WORKERS_EVERY_S)
