"""What is known of each bundle's room: the broker's own count, corrected by the raylets' figures.

The view counts the actors and the broker's leases. It cannot count tasks that name their bundle,
the CPUs that blocked tasks lend, or the leases of an earlier broker. The figures show all three.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from ray_pg_resize.broker.lanes import NOTHING, Lane, Lease, Place
from ray_pg_resize.client import _view, wishes
from ray_pg_resize.compat.leases import Reading

# A raylet may read its figures before it has got to a call that was made this shortly before.
SETTLES_IN_S = 0.005


class Rooms:
    def __init__(self, view: _view.View, labels: wishes.Labels, inherited: Iterable[Place]) -> None:
        self._view, self._labels = view, labels
        #: The leases that were asked for in each bundle, granted or not, oldest first.
        self.leases: dict[int, dict[Lease, None]] = {}
        #: Where an earlier broker's leases may still be, and about how many.
        self.inherited: dict[Place, float] = dict.fromkeys(inherited, math.inf)
        #: The bundles that were last seen to have work which the view does not count.
        self.crowded: dict[int, Place] = {}
        #: The bundle in which room is kept for a request that is being moved, and until when.
        self.kept: dict[Lane, tuple[int, float]] = {}
        # Bundles that show room which a lane did not get, as when it is split among devices.
        self._misleading: dict[int, set[Lane]] = {}
        #: The waiting lanes that found no room anywhere. They look only where some was freed.
        self.no_room_for: set[Lane] = set()
        self._freed: set[int] = set()
        self._last_read: dict[int, dict[str, float]] = {}
        self._changed_at: dict[int, float] = {}
        self._by_node: tuple[int, dict[str, list[Place]]] = -1, {}

    def place_of(self, index: int) -> Place | None:
        node_id, carrier = self._view.node(index), self._view.carrier(index)
        return Place(index, node_id, carrier) if node_id and carrier else None

    def by_node(self) -> dict[str, list[Place]]:
        if self._by_node[0] != (version := self._view.version):
            found = defaultdict(list)
            for place in filter(None, map(self.place_of, self._view.indexes(True))):
                found[place.node_id].append(place)
            self._by_node = version, dict(found)
        return self._by_node[1]

    def forget_what_has_gone(self) -> None:
        for table in (self.crowded, self._misleading, self._last_read, self._changed_at):
            for index in [each for each in table if not self._view.is_live(each)]:
                del table[index]

    def eligible(self, lane: Lane) -> list[int]:
        if lane.version != (version := self._view.version):
            lane.version, lane.eligible = (
                version,
                wishes.eligible(self._view, lane.wish, self._labels),
            )
        return lane.eligible

    def hopeful(self, lanes: Iterable[Lane]) -> list[Lane]:
        """Those for which a search is worth its time."""
        freed, self._freed, has_room = self._freed, set(), self._view.has_room
        for index in freed:
            self.no_room_for -= {n for n in self.no_room_for if has_room(index, n.wish.need)}
        return [lane for lane in lanes if lane not in self.no_room_for]

    def free_for(self, lane: Lane) -> int | None:
        """The best bundle in which the lane's work would start at once, if any."""
        view, need = self._view, lane.wish.need
        shunned = {index for index, lanes in self._misleading.items() if lane in lanes}
        shunned.update(each.place.index for each in lane.asked if each.place and each.stuck)
        if not lane.wish.is_choosy:
            return next((i for i in view.free(need, len(shunned) + 1) if i not in shunned), None)
        allowed = self.eligible(lane)
        allowed = [index for index in allowed if index not in shunned] if shunned else allowed
        return (
            best
            if allowed and view.has_room(best := view.best_among(need, allowed), need)
            else None
        )

    def enter(
        self, lease: Lease, index: int, now: float, *, even_if_draining: bool = False
    ) -> bool:
        """False if the bundle has just ceased to take work: another thread updates the view."""
        need = lease.source.lane.wish.need
        if even_if_draining:
            counted = self._view.take(index, need)
        else:
            counted = self._view.bind(index, need)[0] in (_view.BOUND, _view.BOUND_UNPLACED)
        if counted and (place := self.place_of(index)):
            lease.place, lease.counted = place, need
            self._changed_at[index] = now
            self.leases.setdefault(index, {})[lease] = None
            return True
        if counted:
            self._view.release(index, need)
        return False

    def keep(self, lane: Lane, index: int, until: float) -> None:
        if self._view.take(index, lane.wish.need):
            self.kept[lane] = index, until

    def stop_keeping(self, lane: Lane) -> None:
        if lane in self.kept:
            index, _ = self.kept.pop(lane)
            self._view.release(index, lane.wish.need)
            self._freed.add(index)

    def count(self, lease: Lease, need: _view.Need) -> None:
        """Even with nothing, it keeps its bundle busy."""
        assert lease.place is not None
        self._freed.add(lease.place.index)
        if need is not lease.counted and self._view.take(lease.place.index, need):
            self._view.release(lease.place.index, lease.counted)
            lease.counted = need

    def leave(self, lease: Lease, now: float) -> None:
        assert lease.place is not None
        index = lease.place.index
        self._view.release(index, lease.counted)
        del self.leases[index][lease]
        if not self.leases[index]:
            del self.leases[index]
        self._changed_at[index] = now
        self._freed.add(index)
        if lease.granted:
            self._misleading.pop(index, None)

    def read(self, node_id: str, readings: Mapping[str, Reading], asked_at: float) -> None:
        left_over = [place for place in self.inherited if place.node_id == node_id]
        for place in dict.fromkeys([*self.by_node().get(node_id, ()), *left_over]):
            if (reading := readings.get(place.carrier)) is None:
                self.inherited.pop(place, None)
            elif self._was_at_rest(place.index, asked_at):
                self._correct(place, reading)

    def _was_at_rest(self, index: int, at: float) -> bool:
        """The view counts room that is kept, and both an actor and the lease that it replaces. The
        raylet does not, and the difference would be taken for lent room."""
        leases = self.leases.get(index, ())
        return not (
            any(each.granted and each.source.lane.wish.is_actor for each in leases)
            or any(index == kept for kept, _ in self.kept.values())
            or self._changed_at.get(index, -math.inf) > at - SETTLES_IN_S
        )

    def _correct(self, place: Place, reading: Reading) -> None:
        index = place.index
        own = [each for each in self.leases.get(index, ()) if each.place == place]
        asked = [each for each in own if not each.granted]
        others = max(reading.brokered - (len(own) - len(asked)), 0)
        inherited = min(self.inherited.get(place, 0), others)
        # The count can fall too far, as a raylet frees a lease before its owner gives it back.
        if not reading.brokered:
            self.inherited.pop(place, None)
        elif place in self.inherited:
            self.inherited[place] = inherited if own else others
        self._freed.add(index)
        # The oldest are taken for those that have their room, and wait only for a worker to start.
        served = int(others - inherited)
        for position, lease in enumerate(asked):
            self.count(lease, lease.source.lane.wish.need if position < served else NOTHING)
        if self._view.set_available(index, reading.available):
            self.crowded[index] = place
        else:
            self.crowded.pop(index, None)
        if self._last_read.get(index) != reading.available:
            self._last_read[index] = reading.available
            self._misleading.pop(index, None)
        for position, lease in enumerate(asked):
            source = lease.source
            seems_free = self._view.has_room(index, source.lane.wish.need)
            lease.stuck = position >= served and not (seems_free and source.pulls_arguments)
            if lease.stuck and seems_free:
                self._misleading.setdefault(index, set()).add(source.lane)
            source.recount()
