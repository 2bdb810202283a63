"""Carries out what each group's backlog decides, on one thread for the whole process."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from typing import Any, NamedTuple, Protocol

import ray

from ray_pg_resize.client import _view, session
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.compat import signals, submission, tasks
from ray_pg_resize.compat.placeholders import Placeholders
from ray_pg_resize.errands import Errands
from ray_pg_resize.protos import records_pb2
from ray_pg_resize.submission import binding, routing, ticket, tracker
from ray_pg_resize.submission.backlog import Backlog
from ray_pg_resize.submission.lane import Offer, Selectors, Wish, Work, matching

_CANCEL_AFTER_S = 1.0
# An offer that has stood this long is waiting for room, not for a worker to start.
_WANTS_ROOM_AFTER_S = 5.0

_scout: Any = ray.remote(max_calls=0)(ticket.scout)


class Job(Work):
    """Work that can be carried out. The dispatcher's thread calls each method."""

    __slots__ = ("queue",)

    def __init__(self, queue: Queue, wish: Wish) -> None:
        super().__init__(wish)
        self.queue = queue

    def scout_options(self) -> submission.Options:
        """What else a scout needs in order to get the same kind of worker."""
        return {}

    def send(self, offer: Offer) -> None:
        raise NotImplementedError

    def withdraw(self, offer: Offer) -> None:
        raise NotImplementedError

    def strand(self, offer: Offer) -> None:
        """It had started, and its bundle is gone or has lost its node."""

    def give_up(self) -> None:
        """No bundle is left that could run it."""
        raise NotImplementedError


class Sizing(Protocol):
    def may_come(self, need: _view.Need) -> bool: ...
    def wake(self) -> None: ...


class Demand(NamedTuple):
    #: How much work of each need waits for room, and the version in which it found none.
    needs: Counter[_view.Need]
    version: int


class Queue:
    """This process's any-bundle work in one group."""

    def __init__(self, dispatcher: Dispatcher, group: CachedGroup) -> None:
        self.dispatcher, self.group = dispatcher, group
        self.sizings: list[Sizing] = []
        #: For those: the latest demand, and when work last ended in each bundle.
        self.demand = Demand(Counter(), 0)
        self.last_used: dict[int, float] = {}
        #: The latest call, which the next one is likely to repeat.
        self.latest: Any = None, None
        #: Guards the backlog.
        self.lock = threading.RLock()
        self.backlog = Backlog(group.view, dispatcher.labels_of, self.may_come)
        self._on_change = dispatcher.wake

    def may_come(self, need: _view.Need) -> bool:
        return any(sizing.may_come(need) for sizing in tuple(self.sizings))

    def size_with(self, sizings: list[Sizing]) -> None:
        with self.lock:
            self.sizings, self.demand = sizings, Demand(Counter(), 0)
            self.backlog.reconsider()
        self.dispatcher.wake(None)

    def needs(self) -> list[_view.Need]:
        """Of all work that has not started."""
        with self.lock:
            return [wish.need for wish, lane in self.backlog.lanes.items() if lane.works]

    def check(self, wish: Wish, what: str, patience_s: float | None = None) -> None:
        """Raises unless there is, or may come, a bundle that is large enough."""
        view, need = self.group.view, wish.need
        if wish.only is not None:
            outcome, _ = view.bind(wish.only, need)
            if outcome not in (_view.BOUND, _view.BOUND_UNPLACED):
                raise binding.refusal(self.group, outcome, wish.only, need, what)
            return self.group.release(wish.only, need)
        for last in (False, True):
            if view.removed:
                raise binding.refusal(self.group, _view.GROUP_REMOVED, -1, need, what)
            if view.could_hold(need) or self.may_come(need):
                return
            if wish.may_come is not None and wish.may_come(need):
                return
            if not last:
                self.group.refresh(patience_s)  # The bundle may have been added a moment ago.
        raise binding.refusal(self.group, _view.TOO_LARGE, -1, need, what)

    def matching(self, need: _view.Need, selectors: Selectors) -> list[int]:
        ready = self.group.view.large_enough(need, records_pb2.BundleRecord.READY)
        return matching(self.group.view, ready, selectors, self.dispatcher.labels_of)

    def must_match(self, need: _view.Need, selectors: Selectors, what: str) -> list[int]:
        """For work that is bound at once."""
        if not self.matching(need, selectors):
            self.group.refresh()
            self.check(Wish(need), what)
        if found := self.matching(need, selectors):
            return found
        raise ValueError(
            f"Cannot schedule {what}: no ready bundle that is large enough matches its "
            f"label_selector {dict(selectors[0])}, and work of its kind is bound at the call. Add "
            "such a bundle first."
        )

    def add(self, job: Job, after: list[Any]) -> None:
        """From any thread. It is offered once those refs are ready."""
        unready = [ref for ref in after if not tasks.has_ended(ref)]
        with self.lock:
            if self.group.acted_on is None:
                self.group.acted_on = self.group.view.version
                self.group.count_waiting = self._count_waiting
                self.group.listeners.append(self._on_change)
                self.dispatcher.active[self] = None
            job.blockers += len(unready)
            self.backlog.add(job)
        for ref in unready:
            tasks.on_ready(ref, self.dispatcher.later(self.unblock, job))
        self._on_change(None)

    def unblock(self, job: Job) -> None:
        with self.lock:
            self.backlog.unblock(job)

    def drop(self, job: Job) -> bool:
        with self.lock:
            return self.backlog.drop(job)

    def knock(self, offer: Offer) -> bool:
        with self.lock:
            return self.backlog.knock(offer, time.monotonic())

    def end(self, offer: Offer, *, had_room: bool = True) -> None:
        now = time.monotonic()
        if self.sizings and offer.work is not None:
            self.last_used[offer.index] = now
        with self.lock:
            self.backlog.end(offer, now, had_room=had_room)

    def advance(self) -> float:
        """Returns when it must be called again at the latest."""
        now = time.monotonic()
        with self.lock:
            effects = self.backlog.advance(now)
            wake = self.backlog.next_wake()
            if self.sizings:
                self._note_demand(now)
            if self.backlog.lanes:
                self.group.acted_on = self.backlog.version
            else:
                self.group.acted_on = None
                self.group.listeners.remove(self._on_change)
                del self.dispatcher.active[self]
        self.group.report_soon()
        for offer in effects.send:
            if isinstance(offer.work, Job):
                offer.work.send(offer)
            else:
                self._send_scout(offer)
        for offer in effects.withdraw:
            if isinstance(offer.work, Job):
                offer.work.withdraw(offer)
            elif offer.attempt is not None:
                self.dispatcher.cancel_until_ended(offer.attempt)
        for offer in effects.stranded:
            assert isinstance(offer.work, Job)
            offer.work.strand(offer)
        for work in effects.hopeless:
            assert isinstance(work, Job)
            work.give_up()
        return wake

    def _count_waiting(self) -> tuple[int, int]:
        lanes = list(self.backlog.lanes.values())
        actors = sum(lane.unblocked for lane in lanes if lane.wish.is_actor)
        return sum(lane.unblocked for lane in lanes) - actors, actors

    def _note_demand(self, now: float) -> None:
        needs: Counter[_view.Need] = Counter()
        for lane in self.backlog.lanes.values():
            # Work that is on offer twice will leave one of those places to other work.
            places = sum(
                (offer.work is not None or offer.counted_free)
                and now - offer.since < _WANTS_ROOM_AFTER_S
                for offers in lane.standing.values()
                for offer in offers
            )
            if lane.wish.only is None and lane.wish.among is None:
                needs[lane.wish.need] += max(lane.unblocked - places, 0)
        self.demand = Demand(+needs, self.backlog.version)
        for sizing in self.sizings if self.demand.needs else ():
            sizing.wake()

    def _send_scout(self, offer: Offer) -> None:
        with self.lock:
            first = next(iter(offer.lane.works), None)
        options = submission.options_for(offer.lane.wish.need.amounts)
        options.update(max_retries=0, enable_task_events=False)
        options.update(first.scout_options() if isinstance(first, Job) else {})
        routing.aim(options, self.group.carrier(offer.index, offer.lane.wish.need)[0])
        offer.attempt = submission.submit_untraced(_scout, **options)
        signals.on_signal(offer.attempt, self.dispatcher.later(self._scout_ended, offer))

    def _scout_ended(self, offer: Offer) -> None:
        # Even if it failed: the work will then fail for the same reason, and say so.
        self.end(offer)
        self.dispatcher.ended(offer.attempt)


class Dispatcher(Errands):
    def __init__(self) -> None:
        self.bells = signals.Bells()
        self.placeholders = Placeholders(self.bells)
        #: Neither of these may hold up the dispatcher: filling refs, and calling the service.
        self.filler, self.caller = Errands("rpg-filler"), Errands("rpg-caller")
        self.active: dict[Queue, None] = {}
        self._cancelling: dict[Any, float] = {}
        self._next_cancel = math.inf
        self._labels: dict[str, dict[str, str]] = {}
        super().__init__("rpg-dispatcher")
        #: Has it look at every queue again.
        self.wake = self.later(lambda: None)

    def close(self) -> None:
        self.stop()
        self.caller.stop()
        self.filler.stop()
        self.placeholders.close()

    def catch_up(self) -> None:
        """Waits until it has acted on all that it was told so far."""
        done = threading.Event()
        self.post(self.between)
        self.post(done.set)
        while not done.wait(0.1) and self.thread.is_alive():
            pass

    def labels_of(self, node_id: str) -> dict[str, str]:
        if node_id not in self._labels:
            self._labels = {node["NodeID"]: node["Labels"] for node in ray.nodes()}
        return self._labels.setdefault(node_id, {})

    def cancel_until_ended(self, ref: Any, *, at_once: bool = False) -> None:
        """A cancellation that meets a task as it starts or ends can crash the worker. So one that
        can do no harm first gets a while to end by itself."""
        due = time.monotonic() + (0 if at_once else _CANCEL_AFTER_S)
        self._cancelling[ref], self._next_cancel = due, min(due, self._next_cancel)

    def ended(self, ref: Any) -> None:
        self._cancelling.pop(ref, None)

    def between(self) -> float | None:
        now, wake = time.monotonic(), math.inf
        for queue in list(self.active):
            wake = min(wake, queue.advance())
        if now >= self._next_cancel:
            self._cancel_what_is_due(now)
        wake = min(wake, self._next_cancel)
        return None if wake == math.inf else max(wake - time.monotonic(), 0)

    def _cancel_what_is_due(self, now: float) -> None:
        refs = [ref for ref, due in self._cancelling.items() if due <= now]
        tasks.cancel(*refs)
        for ref in refs:
            self._cancelling[ref] = now + _CANCEL_AFTER_S  # A cancellation can cross with a retry.
        self._next_cancel = max(min(self._cancelling.values(), default=math.inf), now + 0.05)


_lock = threading.Lock()
_dispatcher: Dispatcher | None = None


def current() -> Dispatcher:
    """This session's, which starts when it is first needed."""
    global _dispatcher
    if _dispatcher is None:
        here = session.current()
        tracker.current()
        with _lock:
            if _dispatcher is None:
                _dispatcher = Dispatcher()
                here.closers.append(_close)
    return _dispatcher


def queue_of(group: CachedGroup) -> Queue:
    if group.queue is None:
        dispatcher = current()
        with _lock:
            group.queue = group.queue or Queue(dispatcher, group)
    queue: Queue = group.queue
    return queue


def _close() -> None:
    global _dispatcher
    if _dispatcher is not None:
        _dispatcher.close()
    _dispatcher = None
