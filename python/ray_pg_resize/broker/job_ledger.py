"""Decides, for one job, which of its tasks and actors gets which bundle.

Like the Ledger it has no clock, thread or I/O. Each lease has a bundle of its own, so the service's
limits, order and preemption apply to it. Ray lends the CPUs of a task that is blocked, and a bundle
could lend them only to work that fits inside it. So a task that needs only CPUs takes none from
Ray, and runs beside the bundle that reserves them. While it is blocked, it gives that bundle up.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

from ray_pg_resize.broker.lanes import NOTHING, Place
from ray_pg_resize.broker.pools import Pools, Resizes
from ray_pg_resize.broker.slots import Cut, Pool, Slot, Tenancy
from ray_pg_resize.client import _view

_TIDY_EVERY_S = 0.04
_INSISTS_S = 0.25
# By then the view counts an actor that was just placed.
_ACTOR_ARRIVES_IN_S = 2.0
_BORROWS_AFTER_S = 0.2
_ONE_MORE_PARENT_EVERY_S = 2.0
_FIRST_PATIENCE_WITH_ARGUMENTS_S = 5.0
_MOST_LOOKED_AT = 1000


class Effects(Resizes, Protocol):
    """As the Ledger's."""

    def ask(self, lease: Tenancy) -> None: ...
    def withdraw(self, lease: Tenancy) -> None: ...
    def turn_away(self, lease: Tenancy) -> None: ...
    def refuse(self, lease: Tenancy) -> None: ...
    def evict(self, lease: Tenancy) -> None: ...


class JobLedger:
    def __init__(
        self, view: _view.View, effects: Effects, unread: Collection[str], now: float
    ) -> None:
        """``unread`` are the nodes on which an earlier broker may have left leases."""
        self._view, self._effects = view, effects
        self.pools = Pools(view, effects)
        self.pools.unread = set(unread)
        self._leases: dict[bytes, Tenancy] = {}
        self._asked: dict[Tenancy, None] = {}
        self._blocked: dict[Tenancy, None] = {}
        self._borrowers: dict[Tenancy, None] = {}
        # The calls that lend, by lease id. One may come before an inherited lease is found.
        self._lending: Counter[bytes] = Counter()
        # Requests that are kept from their pools, and when one was last let through.
        self._held_back: dict[Tenancy, None] = {}
        self._let_through_at = now
        # For each function that has blocked tasks, the most bundles that its pool had meanwhile.
        self._widths: dict[bytes, int] = {}
        self._patience_s: dict[bytes, float] = {}
        self._tidy_at = now
        #: How many tasks, and how many actors, wait for room.
        self.waiting = 0, 0
        #: As the service says.
        self.cpus_over_the_limit = 0.0
        self.review(view.indexes(True), now)
        for slot in self.pools.slots.values() if unread else ():
            slot.expects_work_until = 0 if slot.node_id else slot.expects_work_until

    def holds(self) -> set[int]:
        """For any thread: the bundles that are busy besides those in which the view counts work."""
        unread = self.pools.unread
        slots = list(self.pools.slots.values()) if unread else ()
        return {each.index for each in slots if each.pool is None and each.node_id in unread}

    # Inputs.

    def request(self, lease: Tenancy, backlog: int) -> None:
        self._leases[lease.id] = lease
        self._queue(lease)
        assert lease.pool is not None
        lease.pool.backlog = backlog

    def cancel(self, lease: Tenancy, now: float) -> None:
        if lease.place is None and lease.id in self._leases:
            self.end(lease, now)
            self._effects.turn_away(lease)
        elif lease in self._asked and not lease.withdrawn:
            lease.withdrawn = True
            self._effects.withdraw(lease)

    def turn_away_the_choosy(self, now: float) -> None:
        """The nodes have changed, and so may their choice."""
        for lease in list(self._leases.values()):
            if lease.place is None and (lease.needs.selector or lease.needs.choosy):
                self.cancel(lease, now)

    def grant(self, lease: Tenancy, now: float) -> bool:
        """Whether the owner gets it. If not, give it back and ``end`` it."""
        assert lease.place is not None
        index = lease.place.index
        if self._view.node(index) != lease.place.node_id or not self._view.starts_work(index):
            return False
        del self._asked[lease]
        self._patience_s.pop(lease.pulls, None)
        lease.granted = True
        return True

    def keep_for(self, lease: Tenancy, now: float) -> float:
        return 0

    def end(self, lease: Tenancy, now: float) -> None:
        if self._leases.get(lease.id) is not lease:
            return
        del self._leases[lease.id]
        self._unqueue(lease)
        for table in (self._asked, self._blocked, self._borrowers, self._held_back):
            table.pop(lease, None)
        if lease.slot and lease.is_actor and lease.granted:
            lease.slot.may_have_actors = True
            if not self._view.actors_in(lease.slot.index):
                lease.slot.expects_work_until = now + _ACTOR_ARRIVES_IN_S
        lease.blocked = False
        self.pools.vacate(lease, now)

    def lend(self, lease_id: bytes, calls: int, now: float) -> None:
        """A call by which a blocked task lends its CPUs has begun, for 1, or ended, for -1."""
        self._lending[lease_id] += calls
        blocked = self._lending[lease_id] > 0
        if not blocked:
            del self._lending[lease_id]
        lease = self._leases.get(lease_id)
        if lease is None or not lease.granted or lease.evicted or lease.blocked == blocked:
            return
        lease.blocked = blocked
        if not blocked:
            del self._blocked[lease]
            if lease.slot is None:
                self._queue(lease)
            return
        self._blocked[lease] = None
        width = len(self.pools.of(lease.cut).slots) - len(self.pools.of(lease.cut).coming)
        self._widths[lease.kind] = max(self._widths.get(lease.kind, 1), width)
        self._unqueue(lease)
        self._hold_back_parents(now)
        if not lease.is_in_carrier:
            self.pools.note_who_is_short()
            self.pools.vacate(lease, now)

    def review(self, indexes: Iterable[int], now: float) -> None:
        """The view has news of those bundles."""
        for index in sorted(indexes, reverse=True):
            slot = self.pools.review(index, now)
            if slot is None or (lease := slot.tenancy) is None:
                continue
            if not lease.granted and not self._view.starts_work(index):
                self.cancel(lease, now)
            elif lease.granted and not self._view.is_live(index):
                self._evict(lease)

    def inherit(
        self, node_id: str, running: Mapping[bytes, tuple[int, Mapping[str, float]]], now: float
    ) -> bool:
        """Takes the job's tasks on that node: by lease id, each one's first bundle and resources.

        Returns whether any of them has its lease from an earlier broker.
        """
        for lease in list(self._leases.values()):
            there = lease.call is None and lease.place and lease.place.node_id == node_id
            if there and lease.id not in running:
                self.end(lease, now)
        for lease_id, (index, resources) in running.items():
            if lease_id in self._leases:
                continue
            lease = Tenancy(lease_id, Cut(tuple(sorted(resources.items()))), now, granted=True)
            lease.place, lease.prefers = Place(index, node_id, ""), node_id
            self._leases[lease_id] = lease
            slot = self.pools.slots.get(index)
            if slot and not (slot.pool or slot.tenancy or slot.retired):
                self._view.take(index, NOTHING)  # Even if it drains.
                slot.tenancy, lease.slot = lease, slot
                self.pools.file(slot, now)
            elif lease.is_in_carrier or self._view.was_ousted(index):
                self._evict(lease)
            else:
                self._queue(lease)
            self.lend(lease_id, 0, now)
        return any(self._leases[each].call is None for each in running)

    # Decisions.

    def advance(self, now: float) -> float:
        """Returns when it must be called again at the latest."""
        if self._view.removed:
            self._close(now)
            return math.inf
        pools = self.pools
        self._tidy_at = min(self._tidy_at, now + _TIDY_EVERY_S)
        if self._tidy_at <= now:
            self._tidy(now)
        while pools.dirty:
            pool = next(iter(pools.dirty))
            self._serve(pool, now)
            del pools.dirty[pool]
            pools.flush()  # First, so that what is added finds the room and the limit free.
            pools.grow(pool, now)
        pools.flush()
        return self._tidy_at

    def _close(self, now: float) -> None:
        for lease in list(self._leases.values()):
            if lease.place is None:
                self.end(lease, now)
                self._effects.refuse(lease)
            elif lease.granted:
                self._evict(lease)
            else:
                self.cancel(lease, now)

    def _evict(self, lease: Tenancy) -> None:
        if not (lease.evicted or lease.is_actor):
            lease.evicted = True
            self._unqueue(lease)
            self._effects.evict(lease)

    def _queue(self, lease: Tenancy) -> None:
        pool = lease.pool = self.pools.of(lease.cut)
        (pool.owing if lease.granted else pool.waiting)[lease] = self.pools.dirty[pool] = None

    def _unqueue(self, lease: Tenancy) -> None:
        pool, lease.pool = lease.pool, None
        if pool is not None:
            del (pool.owing if lease.granted else pool.waiting)[lease]

    def _slot_for(self, lease: Tenancy, pool: Pool, now: float) -> Slot | None:
        if lease.prefers:
            for slot in pool.idle:
                if lease.prefers in (slot.node_id, slot.first_choice):
                    return slot
            if lease.insists and now < lease.since + _INSISTS_S and self.pools.may_grow(pool):
                return None
        return next(reversed(pool.idle))  # So that those which are not needed stay idle, and go.

    def _serve(self, pool: Pool, now: float) -> None:
        first = itertools.islice(itertools.chain(pool.owing, pool.waiting), len(pool.idle) + 16)
        for lease in list(first) if pool.idle else ():
            if lease.borrowed and not lease.granted and lease.borrowed > self._count_spare_cpus():
                continue
            while pool.idle and lease.slot is None and (slot := self._slot_for(lease, pool, now)):
                if place := self.pools.fill(slot, lease, now):
                    self._settle(lease, place, now)

    def _settle(self, lease: Tenancy, place: Place, now: float) -> None:
        assert lease.pool is not None
        lease.pool.backlog -= not lease.granted
        self._unqueue(lease)
        if lease.place is not None:
            lease.place = lease.place._replace(index=place.index)
            return
        lease.place, lease.asked_at, self._asked[lease] = place, now, None
        lease.prefers, lease.insists = place.node_id, False
        self._effects.ask(lease)

    def _tidy(self, now: float) -> None:
        if self._blocked or self._held_back:
            self._hold_back_parents(now)
        self._borrow(now)
        self._stop_waiting_for_arguments(now)
        self.pools.shrink(now)
        pools = [each for each in self.pools.by_cut.values() if each.waiting]
        actors = sum(lease.is_actor for each in pools for lease in each.waiting)
        tasks = sum(max(len(each.waiting), each.backlog) for each in pools) - actors
        self.waiting = tasks + len(self._held_back), actors
        resting = self.pools.is_at_rest() and not (self._asked or self._held_back)
        self._tidy_at = math.inf if resting else now + _TIDY_EVERY_S

    def _first_waiting(self) -> list[Tenancy]:
        waiting = (each.waiting for each in self.pools.by_cut.values())
        return [lease for each in waiting for lease in itertools.islice(each, _MOST_LOOKED_AT)]

    def _hold_back_parents(self, now: float) -> None:
        """While children wait, a function that has blocked a poolful of tasks starts few more. Each
        would take the room that the last has lent, until the node had no memory for workers."""
        blocked, waiting = Counter(each.kind for each in self._blocked), self._first_waiting()
        self._widths = {kind: self._widths[kind] for kind in blocked}
        deepest = max((each.depth for each in waiting), default=0)

        def must_wait(lease: Tenancy) -> bool:
            full = blocked[lease.kind] >= self._widths.get(lease.kind, math.inf)
            return full and lease.depth < deepest

        if not self._held_back:
            self._let_through_at = now
        for lease in filter(must_wait, waiting):
            self._unqueue(lease)
            self._held_back[lease] = None
        if now >= self._let_through_at + _ONE_MORE_PARENT_EVERY_S:  # Its child may need another.
            self._let_through_at, next(iter(self._held_back)).depth = now, deepest
        for lease in [each for each in self._held_back if not must_wait(each)]:
            del self._held_back[lease]
            self._queue(lease)

    def _count_spare_cpus(self) -> float:
        lent = sum(each.cut.cpus for each in self._blocked if each.is_in_carrier)
        used = sum(each.borrowed for each in self._borrowers if each.place and not each.blocked)
        return round(max(lent - used - self.cpus_over_the_limit, 0), 4)

    def _borrow(self, now: float) -> None:
        """A blocked task keeps a bundle that has more than CPUs. Tasks that find no room borrow its
        CPUs, and then need bundles only for the rest. Some may wait for that rest until the lender
        ends, so tasks of every need are shown the same CPUs, and the first to start has them."""
        lenders = [each for each in self._blocked if each.is_in_carrier]
        spare = self._count_spare_cpus()
        lent = sum(each.cut.cpus for each in lenders)
        self.pools.spare_cpus = min(spare + self.cpus_over_the_limit, lent)
        left: dict[Cut, float] = {}
        waiting = self._first_waiting() if lenders or self._borrowers else []
        for lease in sorted(waiting, key=lambda each: (-each.depth, each.since)):
            is_due = not lease.is_actor and now >= lease.since + _BORROWS_AFTER_S
            borrowed = round(min(lease.needs.cpus, left.setdefault(lease.needs, spare)), 4) * is_due
            left[lease.needs] -= borrowed
            if borrowed != lease.borrowed:
                self._unqueue(lease)
                lease.borrowed, self._borrowers[lease] = borrowed, None
                if borrowed and lenders[0].place:
                    lease.prefers = lenders[0].place.node_id
                self._queue(lease)

    def _stop_waiting_for_arguments(self, now: float) -> None:
        """An argument that was lost is made again by a task, which may need this very bundle."""
        late = [
            each
            for each in self._asked
            if each.pulls
            and not each.withdrawn
            and now - each.asked_at
            >= self._patience_s.get(each.pulls, _FIRST_PATIENCE_WITH_ARGUMENTS_S)
        ]
        queues = {each.pulls for each in late}
        waiting = self._first_waiting() if late else []
        if any(each.pulls not in queues for each in waiting):
            for lease in late:
                self._patience_s[lease.pulls] = 2 * (now - lease.asked_at)
            for lease in (*late, *(each for each in waiting if each.pulls in queues)):
                self.cancel(lease, now)
