"""Decides where and when this process's any-bundle work is offered, with no clock, thread or I/O.

The view counts this process's tasks and everyone's actors, which is enough to offer most work to a
bundle where it starts at once. Only Ray knows the rest: other processes' tasks, the CPUs that
blocked tasks lend, and what is left of each device. So waiting work sends scouts to find out.
"""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ray_pg_resize.client import _view
from ray_pg_resize.submission.lane import Labels, Lane, Offer, Wish, Work

#: An offer that has not started by then may be made elsewhere too. A short task ends by then.
STALLS_AFTER_S = 0.05
# A scout takes a turn of its own, which is not worth it behind a task that may be about to end.
_SCOUT_BEHIND_OWN_TASK_AFTER_S = 0.25
# Each may start a worker for nothing, so there are few at first.
_SCOUTS_DOUBLE_EVERY_S = 0.25
# Work that is on offer may only be waiting for its worker, whose start more scouts would slow.
_WORKER_STARTS_IN_S = 1.0
# Past this many, the oldest make way once they have had a while.
_MOST_SCOUTS, _SCOUTS_TURN_S = 256, 1.0
# From then on a drain waits for the offer. Bundles may come and go faster than a worker starts.
_MOST_DISPLACEMENTS = 2

_NOTHING = _view.Need({})


@dataclass
class Effects:
    send: list[Offer] = field(default_factory=list)
    #: They must never start.
    withdraw: list[Offer] = field(default_factory=list)
    #: They had started, and their bundle is gone or has lost its node.
    stranded: list[Offer] = field(default_factory=list)
    #: No bundle is left that could run them.
    hopeless: list[Work] = field(default_factory=list)


class Backlog:
    """Tell it what happens, then call ``advance``. ``may_come`` is as in a Wish, for all work."""

    def __init__(
        self, view: _view.View, labels: Labels, may_come: Callable[[_view.Need], bool]
    ) -> None:
        self._view, self._labels, self._may_come = view, labels, may_come
        #: It has acted on the table up to this version, so the drains until then may end.
        self.version = view.version
        self.lanes: dict[Wish, Lane] = {}
        self._running: dict[Offer, None] = {}
        self._scouts: dict[Offer, None] = {}
        self._young: deque[Offer] = deque()
        # Bundles where Ray has just had room for a lane's need, and short tasks that have started.
        self._hints: list[tuple[Lane, int]] = []
        self._to_follow: list[Offer] = []
        self._unreviewed: set[Lane] = set()
        self._scout_at = math.inf
        self._effects = Effects()

    def add(self, work: Work) -> None:
        """Also for work that is tried again, which keeps its age."""
        lane = self.lanes.get(work.wish)
        if lane is None:
            lane = self.lanes[work.wish] = Lane(work.wish, self._view, self._labels)
        if not lane.works:
            self._unreviewed.add(lane)
        work.lane, work.listed, lane.works[work] = lane, False, None
        work.blockers += 1
        self.unblock(work)

    def unblock(self, work: Work) -> None:
        work.blockers -= 1
        if work.lane is not None and work.blockers == 0:
            work.lane.unblocked += 1
            work.lane.enlist(work)

    def drop(self, work: Work) -> bool:
        """Returns whether it was still waiting."""
        lane, work.lane = work.lane, None
        if lane is None:
            return False
        del lane.works[work]
        lane.stalled.pop(work, None)
        lane.unblocked -= work.blockers == 0
        for offer in work.offers:
            self._withdraw(offer)
        return True

    def knock(self, offer: Offer, now: float) -> bool:
        """Ray has room for the offer. Returns whether it may start, in which case it has."""
        lane, work = offer.lane, offer.work
        if work is None or not self._stand_down(offer):
            return False
        self.drop(work)
        self._running[offer], offer.since = None, now
        lane.running += 1
        if offer.counted_free or offer.ahead:
            lane.started[offer.index] = now
        else:
            # Where the count missed some room, it may have missed more.
            lane.started.pop(offer.index, None)
            self._scout_at = now
        if work.kind is not None and work.kind == lane.short_kind:
            # Two, or Ray would ask for a worker and call that off again at every task.
            self._to_follow += [offer] * (1 if offer.ahead else 2)
        return True

    def end(self, offer: Offer, now: float, *, had_room: bool = True) -> None:
        """Ray is done with the offer. If it never started, its work goes on waiting."""
        lane, work = offer.lane, offer.work
        waits = work is not None and work.lane is not None
        if offer in self._running:
            del self._running[offer]
            lane.running -= 1
            assert work is not None
            lane.short_kind = work.kind if now - offer.since < STALLS_AFTER_S else None
        elif not self._stand_down(offer):
            return
        self._view.release(offer.index, lane.wish.need)
        if had_room:
            self._hints.append((lane, offer.index))
        elif waits and (scout := self._stand(lane, offer.index, None, now)):
            # It keeps the lane from trying there again at once, or before Ray has room.
            scout.sent = False
            self._young.append(scout)

    def reconsider(self) -> None:
        """What ``may_come`` says has changed."""
        self._unreviewed.update(self.lanes.values())

    def advance(self, now: float) -> Effects:
        version = self._view.version
        if version != self.version or self._view.removed:
            self._follow_the_table()
        for lane in self._unreviewed:
            self._review(lane)
        self._unreviewed.clear()
        self.version = version
        self._notice_stalls(now)
        self._use_hints(now)
        self._use_counted_room(now)
        self._follow_short_tasks(now)
        self._tidy(now)
        if now >= self._scout_at:
            self._send_scouts(now)
        effects, self._effects = self._effects, Effects()
        return effects

    def next_wake(self) -> float:
        while self._young and not self._stands(self._young[0]):
            self._young.popleft()
        return min(
            self._scout_at, self._young[0].since + STALLS_AFTER_S if self._young else math.inf
        )

    def _place_of(self, index: int) -> tuple[int | None, str | None]:
        return self._view.generation(index), self._view.node(index)

    @staticmethod
    def _stands(offer: Offer) -> bool:
        return offer in offer.lane.standing.get(offer.index, ())

    def _stand(self, lane: Lane, index: int, work: Work | None, now: float) -> Offer | None:
        free = self._view.has_room(index, lane.wish.need)
        offer = Offer(lane, index, work, self._place_of(index), now, free)
        # The view is updated by another thread, so the bundle may have gone just now.
        if not self._view.take(index, lane.wish.need):
            return None
        lane.standing.setdefault(index, []).append(offer)
        if work is None:
            self._scouts[offer] = None
            lane.scouts += 1
        else:
            work.offers += (offer,)
            lane.stalled.pop(work, None)
        return offer

    def _offer(self, lane: Lane, index: int, work: Work | None, now: float) -> Offer | None:
        if offer := self._stand(lane, index, work, now):
            self._effects.send.append(offer)
            # An actor cannot be called back once Ray has it, so it is offered in one place.
            if work is not None and not lane.wish.is_actor:
                self._young.append(offer)
        return offer

    def _stand_down(self, offer: Offer) -> bool:
        """Returns whether it stood. The view still counts it."""
        if not self._stands(offer):
            return False
        lane, work = offer.lane, offer.work
        lane.standing[offer.index].remove(offer)
        if not lane.standing[offer.index]:
            del lane.standing[offer.index]
        if work is None:
            del self._scouts[offer]
            lane.scouts -= 1
            return True
        work.offers = tuple(each for each in work.offers if each is not offer)
        if work.lane is lane and not work.offers:
            lane.enlist(work)
        elif work.lane is lane:
            lane.stalled[work] = None
        return True

    def _withdraw(self, offer: Offer) -> None:
        self._stand_down(offer)
        self._view.release(offer.index, offer.lane.wish.need)
        if offer.sent:
            self._effects.withdraw.append(offer)

    def _follow_the_table(self) -> None:
        for offer in self._running:
            (generation, node), now = offer.place, self._place_of(offer.index)
            if generation != now[0] or node not in (None, now[1]):
                self._effects.stranded.append(offer)
        self._unreviewed.update(self.lanes.values())

    def _expects_a_bundle(self, wish: Wish) -> bool:
        if wish.only is not None or wish.among is not None:
            return False
        return self._may_come(wish.need) or bool(wish.may_come and wish.may_come(wish.need))

    def _review(self, lane: Lane) -> None:
        """Finds out anew which bundles could run it."""
        before, held = lane.forget_places(), lane.held
        lane.held = []
        if lane.works and (
            self._view.removed or not (lane.has_takers() or self._expects_a_bundle(lane.wish))
        ):
            lane.held = [i for i in lane.draining() if self._view.take(i, _NOTHING)]
            if not lane.held and not lane.could_be_held():
                self._effects.hopeless += lane.works
                for hopeless in list(lane.works):
                    self.drop(hopeless)
        for index in held:
            self._view.release(index, _NOTHING)
        for offer in [each for offers in lane.standing.values() for each in offers]:
            work, in_place = offer.work, offer.place == self._place_of(offer.index)
            if in_place and offer.index in lane.places:
                continue
            if in_place and work is not None and work.displaced >= _MOST_DISPLACEMENTS:
                continue
            if work is not None:
                work.displaced += 1
            self._withdraw(offer)
        # The view counts no room in a draining bundle, and a new one is for the stalled too.
        new = [i for i in lane.places if i not in before] if before is not None else []
        self._hints += [(lane, index) for index in new if lane.stalled]
        self._hints += [(lane, index) for index in lane.held if index not in held]

    def _notice_stalls(self, now: float) -> None:
        while self._young and now >= self._young[0].since + STALLS_AFTER_S:
            self._stall(self._young.popleft(), now)
            while self._young and not self._stands(self._young[0]):
                self._young.popleft()

    def _stall(self, offer: Offer, now: float) -> None:
        if not self._stands(offer):
            return
        if offer.work is None:
            offer.sent = True
            self._effects.send.append(offer)
        elif offer.ahead and offer.lane.started.get(offer.index, 0) > offer.since:
            offer.since = now  # Its line has moved.
            self._young.append(offer)
        elif offer.ahead:
            offer.lane.short_kind = None
            self._withdraw(offer)
        elif offer is offer.work.offers[-1]:
            offer.lane.stalled[offer.work] = None
            self._scout_at = -math.inf

    def _oldest_for(self, index: int, lanes: list[Lane]) -> Work | None:
        works = [
            work for lane in lanes if index in lane.places and (work := lane.oldest_for(index))
        ]
        return min(works, key=lambda work: work.age, default=None)

    def _use_hints(self, now: float) -> None:
        hints, self._hints = self._hints, []
        for seen, index in hints:
            if index in seen.standing:
                continue  # That takes the room.
            lanes = [
                lane
                for lane in self.lanes.values()
                if lane.unblocked and (lane is seen or self._view.has_room(index, lane.wish.need))
            ]
            work = self._oldest_for(index, lanes)
            if work and work.lane and (offer := self._offer(work.lane, index, work, now)):
                offer.seen_free = offer.lane is seen

    def _use_counted_room(self, now: float) -> None:
        heads = [(w.age, w) for lane in self.lanes.values() if (w := lane.oldest_fresh())]
        heapq.heapify(heads)
        while heads:
            work = heapq.heappop(heads)[1]
            lane = work.lane
            assert lane is not None
            index = lane.free_place()
            offered = index is not None and self._offer(lane, index, work, now)
            if offered and (following := lane.oldest_fresh()):
                heapq.heappush(heads, (following.age, following))

    def _follow_short_tasks(self, now: float) -> None:
        """Ray gives a worker back if it has no next task, and a new one takes milliseconds."""
        started, self._to_follow = self._to_follow, []
        for short in started:
            lanes = [lane for lane in self.lanes.values() if lane.unblocked]
            work = self._oldest_for(short.index, lanes) if short in self._running else None
            if work and work.lane is short.lane and work.kind == short.lane.short_kind:  # noqa: SIM102
                if offer := self._offer(short.lane, short.index, work, now):
                    offer.ahead = True

    def _tidy(self, now: float) -> None:
        for wish, lane in list(self.lanes.items()):
            if lane.stalled or lane.oldest_fresh():
                lane.wanting_since = now if lane.wanting_since is None else lane.wanting_since
                self._scout_at = min(self._scout_at, now + STALLS_AFTER_S)
            if lane.unblocked:
                continue
            lane.wanting_since = None
            for scout in [each for offers in lane.standing.values() for each in offers]:
                self._withdraw(scout)
            if not lane.works and lane.held:
                self._review(lane)
            if not lane.works and not lane.running:
                del self.lanes[wish]

    def _send_scouts(self, now: float) -> None:
        self._scout_at = math.inf
        for wish, lane in list(self.lanes.items()):
            if lane.wanting_since is None or not (lane.stalled or lane.oldest_fresh()):
                continue
            self._scout_at = now + STALLS_AFTER_S
            waited_s = (
                now - lane.wanting_since - (0 if lane.oldest_fresh() else _WORKER_STARTS_IN_S)
            )
            doublings = min(max(waited_s, 0) / _SCOUTS_DOUBLE_EVERY_S, 16)
            for _ in range(min(len(lane.places), _MOST_SCOUTS)):
                if lane.scouts >= lane.unblocked + 2**doublings:
                    break
                if len(self._scouts) >= _MOST_SCOUTS:
                    oldest = next(iter(self._scouts))
                    if now - oldest.since < _SCOUTS_TURN_S:
                        return
                    self._withdraw(oldest)
                if self._worth_scouting(lane, index := lane.next_place(), now):
                    self._offer(lane, index, None, now)
                    self.lanes[wish] = self.lanes.pop(wish)  # The others go first next time.

    def _worth_scouting(self, lane: Lane, index: int, now: float) -> bool:
        return index not in lane.standing and (
            now - lane.started.get(index, -math.inf) >= _SCOUT_BEHIND_OWN_TASK_AFTER_S
            or self._view.has_room(index, lane.wish.need)
        )
