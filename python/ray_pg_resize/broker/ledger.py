"""Decides, for one group, which request is sent to which bundle, and which bundles are busy.

It has no clock, thread or I/O. Call ``advance`` after any input, and again when it says.

A request goes to one raylet, under the owner's own id, or to none. To move it, the ledger has the
owner ask again. So a raylet holds nothing that its owner is not still waiting for or using, and a
broker that takes over needs no record of this one's.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Protocol

from ray_pg_resize.broker.lanes import NOTHING, Lane, Lease, Place, Source, line_up
from ray_pg_resize.broker.lookout import Lookout
from ray_pg_resize.broker.rooms import SETTLES_IN_S, Rooms
from ray_pg_resize.client import _view, wishes
from ray_pg_resize.client.wishes import Wish
from ray_pg_resize.compat.leases import Reading
from ray_pg_resize.protos import records_pb2

# A raylet that has an idle worker answers well within this.
_LATE_AFTER_S = 0.03
_CROSSES_WITHIN_S = 0.1
_STANDS_AFTER_S = 1.0
_ASKS_AGAIN_WITHIN_S = 1.0
_LINGERS_S = 0.5
# By then the view counts an actor that was just placed, and the GCS has asked its raylet.
_ACTOR_ARRIVES_IN_S = 0.25
_RECOUNT_EVERY_S = 0.2
_OWNERS_ARE_BACK_IN_S = 10.0
_MOST_RECOUNTED = 100
_MOST_READ_AT_ONCE = 8


class Effects(Protocol):
    """None of these may call the ledger before it returns."""

    def ask(self, lease: Lease) -> None:
        """Sends the request to its place. The answer leads to ``grant`` or ``end``."""

    def withdraw(self, lease: Lease) -> None:
        """Has the raylet answer now."""

    def turn_away(self, lease: Lease) -> None:
        """Has the owner ask again, if it still wants to."""

    def refuse(self, lease: Lease) -> None:
        """Fails the owner's queue, because no bundle is left that could run it."""

    def evict(self, lease: Lease) -> None:
        """Ends its worker, and then calls ``end``."""

    def look(self, node_id: str) -> None:
        """Reads the raylet's figures, for ``read``."""

    def verify(self) -> None:
        """Brings the view up to date, and then calls ``verified``."""


class Ledger:
    def __init__(
        self,
        view: _view.View,
        effects: Effects,
        labels: wishes.Labels,
        may_come: Callable[[_view.Need], bool],
        inherited: Collection[Place],
        now: float,
    ) -> None:
        """``inherited`` are the places in which an earlier broker may have left leases."""
        self._view, self._effects, self._labels, self._may_come = view, effects, labels, may_come
        self._rooms, self._lookout = Rooms(view, labels, inherited), Lookout()
        self._lanes: dict[Wish, Lane] = {}
        self._sources: dict[bytes, Source] = {}
        # The lanes that have waiting requests, and what every one of those needs at least.
        self._waiting: dict[Lane, None] = {}
        self._least = NOTHING
        self._asked: dict[Lease, None] = {}
        self._doubted: dict[Lane, None] = {}
        self._verifying = False
        self._tidy_at = math.inf
        # Until then, owners may have yet to repeat the requests that the earlier broker had.
        self._owners_due_at = now + _OWNERS_ARE_BACK_IN_S if inherited else math.inf
        #: The version of the view that it has acted on.
        self.version = -1

    # For any thread.

    def holds(self) -> set[int]:
        """The bundles that are busy besides those in which the view counts leases."""
        held = {place.index for place in list(self._rooms.inherited)}
        for wish in list(self._lanes) if self._view.has_draining else ():
            held.update(self._last_resorts(wish))
        if self._owners_due_at < math.inf:
            held.update(self._view.large_enough(NOTHING, records_pb2.BundleRecord.DRAINING))
        return held

    def blocked(self) -> Counter[Wish]:
        """How much work of each wish waits for room. One that has any request is listed."""
        return Counter({w: lane.blocked for w, lane in list(self._lanes.items()) if lane.sources})

    def _last_resorts(self, wish: Wish) -> list[int]:
        return [] if self._will_grow_for(wish) else wishes.last_resorts(self._view, wish)

    def _will_grow_for(self, wish: Wish) -> bool:
        return wish.among is None and self._may_come(wish.need)

    # Inputs.

    def source(self, key: bytes) -> Source | None:
        return self._sources.get(key)

    def open_source(self, key: bytes, wish: Wish, *, pulls_arguments: bool) -> Source:
        """A ``request`` must follow at once."""
        lane = self._lanes.get(wish) or self._lanes.setdefault(wish, Lane(wish))
        lane.sources += 1
        source = self._sources[key] = Source(key, lane, pulls_arguments)
        return source

    def request(
        self, source: Source, backlog: int, call: object, since: float, now: float
    ) -> Lease:
        lease, lane = Lease(source, since, call), source.lane
        source.requests[lease] = None
        line_up(lane.waiting, lease)
        self._rooms.stop_keeping(lane)
        # The owner may have counted before it heard of the latest grants.
        crossed = len(lane.granted_at) - bisect.bisect(lane.granted_at, now - _CROSSES_WITHIN_S)
        source.backlog, source.told_at = max(backlog - crossed, len(source.requests)), now
        source.recount()
        if lane not in self._waiting:
            amounts = lane.wish.need.amounts
            least = self._least.amounts if self._waiting else amounts
            lower = {
                name: min(each, amounts[name]) for name, each in least.items() if name in amounts
            }
            self._least = self._least if lower == self._least.amounts else _view.Need(lower)
            self._waiting[lane] = None
            for place in itertools.islice(self._rooms.crowded.values(), _MOST_READ_AT_ONCE):
                self._lookout.soon(place.node_id, now, SETTLES_IN_S)
        if not wishes.has_a_home(self._view, lane.wish):
            self._doubted[lane] = None
        self._tidy_at = min(self._tidy_at, now + _RECOUNT_EVERY_S)
        return lease

    def expect_lending(self, node_id: str, now: float) -> None:
        """A task there has just asked for a worker, and is likely to wait for that child."""
        if node_id in self._rooms.by_node():
            self._lookout.soon(node_id, now, SETTLES_IN_S / 2)

    def cancel(self, lease: Lease, now: float) -> None:
        if lease in lease.source.lane.waiting:
            self._close(lease, now)
            self._effects.turn_away(lease)
        elif lease in self._asked and not lease.withdrawn:
            lease.withdrawn = True
            self._effects.withdraw(lease)

    def grant(self, lease: Lease, now: float) -> bool:
        """Whether the owner gets it. If not, give it back and ``end`` it."""
        assert lease.place is not None
        if self._rooms.place_of(lease.place.index) != lease.place:
            return False
        lease.granted, lease.stuck = True, False
        self._rooms.count(lease, lease.source.lane.wish.need)
        lease.source.backlog -= 1
        lease.source.lane.granted_at.append(now)
        self._close(lease, now)
        return True

    def keep_for(self, lease: Lease, now: float) -> float:
        """How long after its return to ``end`` it, so that nothing overtakes its actor."""
        return _ACTOR_ARRIVES_IN_S if lease.source.lane.wish.is_actor else 0

    def end(self, lease: Lease, now: float) -> None:
        """Of one that was asked for: the raylet has refused it, or is getting it back."""
        assert lease.place is not None
        if lease in self._rooms.leases.get(lease.place.index, ()):
            self._rooms.leave(lease, now)
            lease.source.lane.used_at = now
            if not lease.granted:
                self._close(lease, now)
            self._tidy_at = min(self._tidy_at, now + _RECOUNT_EVERY_S)

    def read(self, node_id: str, readings: Mapping[str, Reading], asked_at: float) -> None:
        """With no readings for a node that is dead."""
        self._rooms.read(node_id, readings, asked_at)

    def verified(self, began_at: float, now: float) -> None:
        """The view has every change from before ``began_at``."""
        self._verifying = False
        for lane in list(self._doubted):
            hopeless = self._is_hopeless(lane.wish)
            for lease in [each for each in lane.waiting if hopeless and each.since <= began_at]:
                self._close(lease, now)
                self._effects.refuse(lease)
            if not (hopeless and lane.waiting):
                del self._doubted[lane]

    def expect_room(self) -> None:
        """The view has news, such as that an actor has ended."""
        self._rooms.no_room_for.clear()

    def reconsider(self) -> None:
        """What may come has changed."""
        self.version = -1

    # Decisions.

    def advance(self, now: float) -> float:
        """Returns when it must be called again at the latest."""
        if self.version != self._view.version:
            self._review(now)
        for lane in [each for each, (_, until) in self._rooms.kept.items() if until <= now]:
            self._rooms.stop_keeping(lane)
        stuck = dict.fromkeys(each.source.lane for each in self._asked if each.stuck)
        # An actor has one request. If those that wait here went first, it might never be moved.
        for lane in [each for each in stuck if each.wish.is_actor]:
            self._move_one(lane, now)
        self._serve(now)
        if self._waiting and self._view.has_draining:
            self._serve_in_last_resorts(now)
        for lane in stuck:
            self._move_one(lane, now)
        if self._doubted and not self._verifying:
            self._doubted = {lane: None for lane in self._doubted if self._is_hopeless(lane.wish)}
            if self._doubted:
                self._verifying = True
                self._effects.verify()
        if self._waiting or self._asked or self._rooms.inherited:
            self._lookout.keep_watch(now)
        if self._tidy_at <= now:
            self._tidy(now)
        if self._lookout.next_at <= now:
            self._look(now)
        if self._owners_due_at <= now:
            self._owners_due_at = math.inf
        kept = (until for _, until in self._rooms.kept.values())
        return min(self._lookout.next_at, self._tidy_at, self._owners_due_at, *kept)

    def _is_hopeless(self, wish: Wish) -> bool:
        view = self._view
        if view.removed:
            return True
        if wishes.has_a_home(view, wish) or self._will_grow_for(wish):
            return False
        if wishes.usable_last_resorts(view, wish, self._labels):
            return False
        if wish.among and not all(map(view.node, wishes.last_resorts(view, wish))):
            return False  # The bundle that it named began to drain before it was placed.
        return not wish.patient or view.could_hold(NOTHING)

    def _review(self, now: float) -> None:
        """The table has changed."""
        view, rooms, self.version = self._view, self._rooms, self._view.version
        for lease in list(self._asked):
            assert lease.place is not None
            index = lease.place.index
            starts = view.starts_work(index) or index in self._last_resorts(lease.source.lane.wish)
            if not starts or rooms.place_of(index) != lease.place:
                self.cancel(lease, now)
        for index, leases in rooms.leases.items():
            for lease in leases if view.gives_away(index) and not view.is_live(index) else ():
                if lease.granted and not lease.evicted:
                    lease.evicted = True
                    self._effects.evict(lease)
        self._doubted.update(self._waiting)
        self.expect_room()
        rooms.forget_what_has_gone()

    def _serve(self, now: float) -> None:
        """The oldest request that has room goes first."""
        lanes = self._rooms.hopeful(self._waiting if self._view.free(self._least, 1) else ())
        while lanes and self._view.free(self._least, 1):
            lanes.sort(key=lambda each: -next(iter(each.waiting)).since)
            while lanes and (index := self._rooms.free_for(lanes[-1])) is None:
                self._rooms.no_room_for.add(lanes.pop())
            if lanes and not (self._ask(lanes[-1], index or 0, now) and lanes[-1].waiting):
                lanes.pop()

    def _serve_in_last_resorts(self, now: float) -> None:
        """The view counts no room in a draining bundle, so a request stands in each."""
        for lane in [each for each in self._waiting if self._last_resorts(each.wish)]:
            taken = {each.place.index for each in lane.asked if each.place}
            usable = set(wishes.usable_last_resorts(self._view, lane.wish, self._labels)) - taken
            for index in sorted(usable, key=lambda each: len(self._rooms.leases.get(each, ()))):
                if lane.waiting:
                    self._ask(lane, index, now, even_if_draining=True)

    def _ask(self, lane: Lane, index: int, now: float, *, even_if_draining: bool = False) -> bool:
        lease = next(iter(lane.waiting))
        if not self._rooms.enter(lease, index, now, even_if_draining=even_if_draining):
            return False
        assert lease.place is not None
        self._stop_waiting(lease)
        self._asked[lease] = lane.asked[lease] = None
        lease.source.recount()
        self._lookout.soon(lease.place.node_id, now, _LATE_AFTER_S)
        self._effects.ask(lease)
        return True

    def _move_one(self, lane: Lane, now: float) -> None:
        """If another bundle has room for a request that a raylet keeps waiting."""
        stuck = [each for each in lane.asked if each.stuck]
        if lane in self._rooms.kept or any(each.withdrawn for each in stuck):
            return
        if (index := self._rooms.free_for(lane)) is not None:
            self.cancel(min(stuck, key=lambda each: each.since), now)
            if lane.wish.is_actor:
                self._rooms.keep(lane, index, now + _ASKS_AGAIN_WITHIN_S)

    def _stand_in_crowded_bundles(self, now: float) -> None:
        """Other work may keep them full for ever. Only a raylet's own queue gets a turn there."""
        taken = {each.place.index for each in self._asked if each.place}
        spare = self._rooms.crowded.keys() - taken
        for lane in [each for each in self._waiting if not each.asked] if spare else ():
            index = next((each for each in self._rooms.eligible(lane) if each in spare), None)
            waited_s = now - next(iter(lane.waiting)).since
            if index is not None and waited_s >= _STANDS_AFTER_S and self._ask(lane, index, now):
                (lease,) = lane.asked
                lease.stuck = True
                self._rooms.count(lease, NOTHING)
                lease.source.recount()
                spare.remove(index)
                if not spare:
                    return

    def _look(self, now: float) -> None:
        rooms = self._rooms
        pressing = {each.place.node_id for each in self._asked if each.place}
        pressing.update(place.node_id for place in rooms.inherited)
        if self._waiting:
            pressing.update(place.node_id for place in rooms.crowded.values())
        in_turn = (lambda: list(rooms.by_node())) if self._waiting or self._asked else None
        for node_id in self._lookout.due(now, pressing, in_turn):
            self._effects.look(node_id)

    def _tidy(self, now: float) -> None:
        """A request tells its queue's length, and an owner that has enough out makes no more. So
        now and then one of them is turned away."""
        long = (s for s in self._sources.values() if s.backlog > 1 and len(s.requests) > 1)
        due = (s for s in long if s.blocked and now - s.told_at >= _RECOUNT_EVERY_S)
        for source in list(itertools.islice(due, _MOST_RECOUNTED)):
            if waiting := [each for each in source.requests if each.place is None]:
                self.cancel(waiting[-1], now)
        self._stand_in_crowded_bundles(now)
        leased = {each.source.lane for leases in self._rooms.leases.values() for each in leases}
        self._lanes = {
            wish: lane
            for wish, lane in self._lanes.items()
            if lane.sources or lane in leased or now < lane.used_at + _LINGERS_S
        }
        resting = any(lane.sources or lane not in leased for lane in self._lanes.values())
        self._tidy_at = now + _RECOUNT_EVERY_S if resting else math.inf

    def _stop_waiting(self, lease: Lease) -> None:
        lane = lease.source.lane
        lane.waiting.pop(lease, None)
        if not lane.waiting:
            self._waiting.pop(lane, None)
            self._rooms.no_room_for.discard(lane)

    def _close(self, lease: Lease, now: float) -> None:
        """The owner's request is answered."""
        source, lane = lease.source, lease.source.lane
        self._stop_waiting(lease)
        for table in (self._asked, lane.asked, source.requests):
            table.pop(lease, None)
        source.recount()
        lane.used_at = now
        if not source.requests:
            del self._sources[source.key]
            lane.sources -= 1
