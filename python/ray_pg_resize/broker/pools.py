"""Keeps a job's bundles in step with its work: it adds those that are missing, and lets go of
those that stand idle or are due to others. It is a part of the JobLedger."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from ray_pg_resize.broker.lanes import NOTHING, Place
from ray_pg_resize.broker.slots import Cut, Pool, Slot, Tenancy
from ray_pg_resize.client import _view
from ray_pg_resize.protos import records_pb2

#: How long an idle bundle is kept for the next task, and how long while others want its room.
LINGERS_S, LINGERS_IF_WANTED_S = 1.0, 0.03
#: How long a bundle goes from task to task while others want its room.
TURN_S = 5.0
# For a process that has added a bundle itself to put its actor there.
_STRANGERS_GRACE_S = 10.0
_REST_AFTER_REFUSAL_S = 2.0
# Beyond the owners' requests, a backlog asks for this many bundles, or for as many as it has.
_FEWEST_AHEAD = 16
_MOST_COMING = 1000


class Resizes(Protocol):
    def add(self, cut: Cut, first_choices: Sequence[str]) -> None:
        """Adds a bundle for each, and then calls ``added``."""

    def remove(self, indexes: Sequence[int], *, once_idle: bool) -> None: ...


class Pools:
    def __init__(self, view: _view.View, resizes: Resizes) -> None:
        self._view, self._resizes = view, resizes
        self.by_cut: dict[Cut, Pool] = {}
        self.slots: dict[int, Slot] = {}
        #: Those in which something has happened.
        self.dirty: dict[Pool, None] = {}
        self.limit: Mapping[str, float] = {}
        #: The CPUs in blocked tasks' bundles that no task has borrowed. The service lets actors and
        #: groups pass the limit by that much.
        self.spare_cpus = 0.0
        #: The resources that other groups wait for.
        self.contested: Collection[str] = ()
        #: The nodes on which an earlier broker's leases may not all have been found yet.
        self.unread: set[str] = set()
        # Bundles with no work that are of no use: those of no pool, or on a node that drains.
        self._useless: dict[Slot, None] = {}
        # For each resource, the pool whose work has waited longest for it.
        self._short: dict[str, Pool] = {}
        self._retiring: list[Slot] = []

    def of(self, cut: Cut) -> Pool:
        return self.by_cut.get(cut) or self.by_cut.setdefault(cut, Pool(cut))

    def is_at_rest(self) -> bool:
        return not self._useless and not any(
            each.idle or each.coming or each.waiting or each.owing or not each.slots
            for each in self.by_cut.values()
        )

    def may_grow(self, pool: Pool) -> bool:
        return bool(pool.coming or pool.adding or len(pool.slots) < self._most(pool))

    def _most(self, pool: Pool) -> float:
        """Always one, so that the service can say why it waits."""
        cpus = {"CPU": self.limit["CPU"] + self.spare_cpus} if "CPU" in self.limit else {}
        return max(pool.cut.most_within({**self.limit, **cpus}), 1)

    # What is known of the bundles.

    def _replaced(self, index: int) -> int | None:
        """The bundle that it stands in for."""
        record = self._view.eventful_record(index) or {}
        link = next((record[key] for key in ("replaces", "succeeds") if record.get(key)), None)
        return None if link is None else int(link["index"])

    def review(self, index: int, now: float) -> Slot | None:
        """The view has news of it. A bundle must be reviewed before the one that it replaces."""
        slot, view = self.slots.get(index), self._view
        if slot is None and view.is_live(index):
            slot = self.slots[index] = Slot(index, now, now)
            if (old := self._replaced(index)) is None:
                slot.expects_work_until = now + _STRANGERS_GRACE_S
            elif old in self.slots:
                slot.pool = self.slots[old].pool
        if slot is None:
            return None
        if (node_id := view.node(index)) != slot.node_id:
            slot.node_id, slot.since, slot.used_at = node_id, now, now
        if view.actors_in(index):
            slot.may_have_actors, slot.expects_work_until = True, 0
        if not view.is_live(index):
            del self.slots[index]
        self.file(slot, now)
        return slot

    def added(
        self, cut: Cut, first_choices: Sequence[str], indexes: Sequence[int], now: float
    ) -> None:
        """With no indexes if the service has refused."""
        pool = self.of(cut)
        pool.adding, self.dirty[pool] = 0, None
        if not indexes:
            pool.rests_until = now + _REST_AFTER_REFUSAL_S
        for index, first_choice in zip(indexes, first_choices, strict=False):
            if slot := self.review(index, now):
                slot.pool, slot.first_choice = pool, first_choice
                slot.may_have_actors, slot.expects_work_until = False, 0
                self.file(slot, now)

    def file(self, slot: Slot, now: float) -> None:
        """Puts it in the one list that it belongs in, if any."""
        view, pool, index = self._view, slot.pool, slot.index
        found = view.find(index)
        works = bool(found and found[1] != records_pb2.BundleRecord.DRAINING and not slot.retired)
        expects_actors = bool((view.eventful_record(index) or {}).get("succeeds"))
        empty = works and not (slot.tenancy or view.actors_in(index) or expects_actors)
        usable = pool is not None and now >= slot.expects_work_until
        home = self._useless if empty else None
        if pool is not None:
            pool = slot.pool = self.of(pool.cut) if works else pool  # A victim may be spared.
            pool.slots.add(slot) if works else pool.slots.discard(slot)
            self.dirty[pool] = None
            if empty and usable and (view.starts_work(index) or slot.node_id is None):
                home = pool.coming if slot.node_id is None else pool.idle
        for each in (self._useless, *((pool.idle, pool.coming) if pool else ())):
            if each is not home:
                each.pop(slot, None)
        if home is not None and slot not in home:
            home[slot], slot.used_at = None, now

    # Filling and emptying them.

    def fill(self, slot: Slot, tenancy: Tenancy, now: float) -> Place | None:
        """None if the bundle has just ceased to take work: another thread updates the view."""
        view, index = self._view, slot.index
        counted = view.bind(index, NOTHING)[0] in (_view.BOUND, _view.BOUND_UNPLACED)
        node_id, carrier, place = view.node(index), view.carrier(index), None
        if counted and node_id and carrier:
            slot.tenancy, tenancy.slot, slot.first_choice = tenancy, slot, ""
            place = Place(index, node_id, carrier)
        elif counted:
            view.release(index, NOTHING)
        slot.node_id = node_id
        self.file(slot, now)
        return place

    def vacate(self, tenancy: Tenancy, now: float) -> None:
        slot, tenancy.slot = tenancy.slot, None
        if slot is None:
            return
        slot.tenancy = None
        self._view.release(slot.index, NOTHING)
        self.file(slot, now)
        pool = slot.pool
        if pool is None or slot not in pool.idle or not self._is_wanted(pool):
            return
        # A task that polls is blocked only for moments, which its children must be able to use.
        if now - slot.since >= TURN_S or (tenancy.blocked and not pool.waiting):
            self._retire(slot, now)

    def _is_wanted(self, pool: Pool) -> bool:
        return any(
            name in self.contested or self._short.get(name, pool) is not pool
            for name, _ in pool.cut.resources
        )

    def _retire(self, slot: Slot, now: float) -> None:
        # Removing a replacement would call off a move, or a victim's chance of being spared.
        if (old := self._replaced(slot.index)) is None or not self._view.is_live(old):
            slot.retired = True
            self._retiring.append(slot)
            self.file(slot, now)

    def _count_missing(self, pool: Pool) -> int:
        ahead = 0
        if pool.waiting and not pool.cut.choosy:
            held = len(pool.slots) - len(pool.coming)
            ahead = min(max(pool.backlog - len(pool.waiting), 0), max(held, _FEWEST_AHEAD))
        wanted = min(len(pool.owing) + len(pool.waiting) + ahead, _MOST_COMING)
        return int(min(wanted - len(pool.coming), self._most(pool) - len(pool.slots)))

    def grow(self, pool: Pool, now: float) -> None:
        if pool.adding or now < pool.rests_until or (missing := self._count_missing(pool)) <= 0:
            return
        newest = itertools.chain(reversed(pool.waiting), reversed(pool.owing))
        choices = [each.prefers for each in itertools.islice(newest, missing)][::-1]
        pool.adding = missing
        self._resizes.add(pool.cut, choices + [""] * (missing - len(choices)))

    def note_who_is_short(self) -> None:
        pools = [each for each in self.by_cut.values() if each.waiting]
        pools.sort(key=lambda each: -next(iter(each.waiting)).since)
        self._short = {name: pool for pool in pools for name, _ in pool.cut.resources}

    def shrink(self, now: float) -> None:
        self.note_who_is_short()
        for slot in list(self._useless):
            if now >= slot.expects_work_until and slot.node_id not in self.unread:
                self.file(slot, now)
                if slot in self._useless:
                    self._retire(slot, now)
        for cut, pool in list(self.by_cut.items()):
            lingers_s = LINGERS_IF_WANTED_S if self._is_wanted(pool) else LINGERS_S
            surplus = min(max(-self._count_missing(pool), 0), len(pool.coming))
            for slot in [
                *(each for each in pool.idle if now - each.used_at >= lingers_s),
                *itertools.islice(reversed(pool.coming), surplus),
            ]:
                self._retire(slot, now)
            if pool.waiting or pool.owing:
                self.dirty[pool] = None
            elif not (pool.slots or pool.adding):
                del self.by_cut[cut]

    def flush(self) -> None:
        retiring, self._retiring = self._retiring, []
        for once_idle in (False, True) if retiring else ():
            if indexes := [each.index for each in retiring if each.may_have_actors == once_idle]:
                self._resizes.remove(indexes, once_idle=once_idle)
