"""Carries out what the ledger of a resizable group's any-bundle work decides."""

from __future__ import annotations

import asyncio
import time

from ray_pg_resize import errors
from ray_pg_resize.broker.autoscaling import Autoscaling
from ray_pg_resize.broker.background import spawn
from ray_pg_resize.broker.desk import QUICK_CALL_S, AnyLease, Call, Desk
from ray_pg_resize.broker.lanes import Lease, Place
from ray_pg_resize.broker.ledger import Ledger
from ray_pg_resize.broker.raylets import RayletError, Raylets
from ray_pg_resize.client import _view, session
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.client.wishes import Wish
from ray_pg_resize.compat import leases
from ray_pg_resize.protos import records_pb2


class GroupDesk(Desk):
    ledger: Ledger

    def __init__(self, group: CachedGroup, raylets: Raylets, inherited: list[Place] | None) -> None:
        """``inherited`` is None unless an earlier broker served the group."""
        self.autoscaling: dict[str, Autoscaling] = {}
        labels = session.current().labels_of
        self.ledger = Ledger(
            group.view, self, labels, self._may_come, inherited or (), time.monotonic()
        )
        self._looking: set[str] = set()
        super().__init__(group, raylets, had_predecessor=inherited is not None)

    def count_waiting(self) -> tuple[int, int]:
        blocked = self.ledger.blocked()
        actors = sum(count for wish, count in blocked.items() if wish.is_actor)
        return blocked.total() - actors, actors

    def _may_come(self, need: _view.Need) -> bool:
        return any(each.may_come(need) for each in list(self.autoscaling.values()))

    def advance(self) -> None:
        super().advance()
        for each in self.autoscaling.values():
            each.notice()

    def _on_news(self, update: records_pb2.Update) -> None:
        self.ledger.expect_room()
        self.advance()

    def request(self, call: Call) -> None:
        request, ledger, now = call.request, self.ledger, time.monotonic()
        # Each waiting actor is a queue of its own.
        key = request.id if call.terms.is_actor else request.key
        if (source := ledger.source(key)) is None:
            wish = Wish.of(_view.Need(request.resources), call.terms)
            source = ledger.open_source(key, wish, pulls_arguments=request.pulls_arguments)
        call.desk = self
        call.lease = lease = ledger.request(source, request.backlog, call, call.since, now)
        self.advance()
        if lease.place is None and request.is_nested:
            ledger.expect_lending(request.owner_node, now)
            self.advance()

    def _forwarded(self, lease: Lease) -> tuple[bytes, str]:
        assert lease.place is not None
        return lease.call.request.for_carrier(lease.place.carrier), lease.place.carrier

    def _handed_on(self, lease: Lease, grant: leases.Reply) -> bytes:
        assert lease.place is not None
        return grant.tagged(self.group.id, lease.place.index)

    def _lost_its_bundle(self, lease: Lease) -> bool:
        assert lease.place is not None
        return not self.group.view.is_live(lease.place.index)

    def _end(self, lease: AnyLease) -> None:
        assert lease.place is not None
        for each in self.autoscaling.values():
            each.last_used[lease.place.index] = time.monotonic()
        super()._end(lease)

    # The ledger's effects.

    def refuse(self, lease: Lease) -> None:
        wish = lease.source.lane.wish
        among = "" if wish.among is None else " of those that it was sent to"
        why = (
            f"It had not started when the last bundle{among} that could hold {wish.need.amounts} "
            f"was removed from {self.group.title}."
        )
        # Ray's own error is for work that could go only where it was removed from.
        removed = self.group.view.removed or len(wish.among or ()) == 1
        lease.call.reply.set_result(leases.GROUP_REMOVED if removed else leases.unschedulable(why))

    def evict(self, lease: Lease) -> None:
        spawn(self._evict(lease, lease.call.request.id))

    def look(self, node_id: str) -> None:
        if node_id not in self._looking:
            self._looking.add(node_id)
            spawn(self._look(node_id))

    async def _look(self, node_id: str) -> None:
        raylet, asked_at = self._raylets[node_id], time.monotonic()
        try:
            load = await raylet.call(leases.LOAD, b"", QUICK_CALL_S)
            self.ledger.read(node_id, leases.readings(load), asked_at)
        except RayletError:
            if raylet.dead.is_set():
                self.ledger.read(node_id, {}, asked_at)
        self._looking.remove(node_id)
        self.advance()

    def verify(self) -> None:
        spawn(self._verify())

    async def _verify(self) -> None:
        while True:
            began_at = time.monotonic()
            try:
                if not self.group.view.removed:
                    await asyncio.to_thread(self.group.refresh)
                break
            except errors.GroupRemovedError:
                break
            except errors.ResizeError:
                await asyncio.sleep(0.5)
        self.ledger.verified(began_at, time.monotonic())
        self.advance()
