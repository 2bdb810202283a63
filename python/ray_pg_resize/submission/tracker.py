"""Ends this process's bound tasks whose carrier is gone for good, which Ray would leave waiting.

Ray fails only the tasks that are queued in a group at the moment of its removal. One that is
retried, still waits for its arguments, or is run again to rebuild a lost result waits for the
group to come back. A transferred carrier stays, so its tasks are ended by force.

A task's ref is held until the task ends, because Ray cannot cancel it otherwise. After that only
its id is kept, so no result is fetched or kept alive.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from typing import Any

import ray

from ray_pg_resize.client import _view, session
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.compat import tasks
from ray_pg_resize.submission._task import Task

logger = logging.getLogger("ray_pg_resize")

_ROUND_EVERY_S = 0.5
# Results that are still in use are looked at again this many at a time.
_RECHECKS_PER_ROUND = 1000
# More are first left to Ray, which fails a queue faster than it cancels its tasks one by one.
_MOST_CANCELLED_AT_ONCE = 1000

# Ray fails the work that it had in a carrier with errors that say more than a cancellation's.
_LEFT_TO_RAY_S = 1.5

# A result's id, and where its task ran: the group, the index and the carrier's generation.
_Result = tuple[bytes, CachedGroup, int, int]


def _cancel(forced: dict[Any, bool]) -> None:
    for force in (True, False):
        if refs := [ref for ref, each in forced.items() if each == force]:
            tasks.cancel(*refs, force=force)


class Tracker:
    def __init__(self) -> None:
        # Oldest first, because Ray searches its queue from the front for a task to cancel.
        self._outstanding: dict[Task, None] = {}
        self._finished: deque[_Result] = deque()
        self._finished_streams: deque[_Result] = deque()
        self._rebuildable: deque[_Result] = deque()
        self._may_be_stranded = False
        # When each carrier that still has tasks was found to be gone.
        self._gone_since: dict[tuple[CachedGroup, int, int], float] = {}
        self._told: set[tuple[CachedGroup, int, int]] = set()
        self._woken = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="rpg-tracker", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()
        self._thread.join()

    def track(
        self,
        group: CachedGroup,
        index: int,
        generation: int,
        need: _view.Need,
        submitted: Any,
        dynamic: bool,
    ) -> None:
        """Takes what ``.remote()`` returned. At the end it releases ``need`` in the view."""
        finished = self._finished_streams if dynamic else self._finished
        if isinstance(submitted, ray.ObjectRef):
            refs = [submitted]
        elif isinstance(submitted, list):
            refs = list(submitted)
        else:
            refs, finished = [submitted.completed()], self._finished_streams
        task = Task(group, index, generation, need, refs, self._outstanding, finished)
        self._outstanding[task] = None
        tasks.on_ready(refs[0], task)
        if group.view.generation(index) != generation:
            self.wake()

    def wake(self) -> None:
        """A carrier has gone."""
        self._may_be_stranded = True
        if self._outstanding:
            self._woken.set()

    def _run(self) -> None:
        while not self._stopped:
            self._woken.wait(_ROUND_EVERY_S)
            self._woken.clear()
            for duty in (self._cancel_stranded, self._sift_results, self._cancel_rebuilding):
                try:
                    if not self._stopped:
                        duty()
                except Exception:
                    logger.exception("ray-pg-resize could not look after its tasks, and goes on.")

    def _cancel_stranded(self) -> None:
        if not self._may_be_stranded:
            return
        self._may_be_stranded = False
        now, gone_since, forced = time.monotonic(), {}, {}
        for task in self._outstanding.copy():
            if task.group.view.generation(task.index) == task.generation:
                continue
            carrier, force = (
                (task.group, task.index, task.generation),
                task.group.view.gives_away(task.index),
            )
            gone_since[carrier] = self._gone_since.get(carrier, now)
            if force or now >= gone_since[carrier] + _LEFT_TO_RAY_S:
                forced.update(dict.fromkeys(task.refs[:1], force))
                if carrier not in self._told:
                    self._told.add(carrier)
                    logger.warning(
                        "Bundle %d of placement group %s is gone, so this process's tasks for it "
                        "are cancelled.",
                        task.index,
                        task.group.id,
                    )
        self._gone_since = gone_since
        self._told &= gone_since.keys()
        # Again next round: a cancellation can cross with a retry.
        self._may_be_stranded |= bool(gone_since)
        stranded = list(forced)
        if len(stranded) > _MOST_CANCELLED_AT_ONCE and not any(forced.values()):
            self._wait_while_ray_ends(stranded[:: len(stranded) // 100])
        _cancel({ref: force for ref, force in forced.items() if not tasks.has_ended(ref)})

    def _wait_while_ray_ends(self, sample: list[Any]) -> None:
        ended = sum(map(tasks.has_ended, sample))
        while ended < len(sample) and not self._stopped:
            time.sleep(_ROUND_EVERY_S)
            before, ended = ended, sum(map(tasks.has_ended, sample))
            if ended == before:
                return

    def _sift_results(self) -> None:
        if streams := [
            self._finished_streams.popleft() for _ in range(len(self._finished_streams))
        ]:
            yielded = tasks.streamed_results(stream[0] for stream in streams)
            for stream in streams:
                self._finished.extend((each, *stream[1:]) for each in yielded[stream[0]])
        rechecks = min(len(self._rebuildable), _RECHECKS_PER_ROUND + 2 * len(self._finished))
        results = [self._rebuildable.popleft() for _ in range(rechecks)]
        results += [self._finished.popleft() for _ in range(len(self._finished))]
        if results:
            kept = tasks.may_be_rebuilt(result[0] for result in results)
            self._rebuildable.extend(result for result in results if result[0] in kept)

    def _cancel_rebuilding(self) -> None:
        if self._rebuildable and tasks.is_rebuilding():
            refs = [
                tasks.ref_of(object_id)
                for object_id, group, index, generation in self._rebuildable
                if group.view.generation(index) != generation
            ]
            if refs:  # By force, because another bundle may have the carrier's id by now.
                tasks.cancel(*refs, force=True)


_lock = threading.Lock()
_tracker: Tracker | None = None


def current() -> Tracker:
    """This session's, which starts with its first task."""
    global _tracker
    if _tracker is None:
        with _lock:
            if _tracker is None:
                here, tracker = session.current(), Tracker()
                here.on_carrier_lost.append(tracker.wake)
                here.closers.append(_stop)
                _tracker = tracker
    return _tracker


def _stop() -> None:
    global _tracker
    if _tracker is not None:
        _tracker.stop()
    _tracker = None
