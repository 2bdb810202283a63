"""Ends this process's tasks whose carrier is gone for good, which Ray would leave waiting.

Ray fails only the tasks that are queued in a group at the moment of its removal. One that is
retried, still waits for its arguments, or is run again to rebuild a lost result waits for the
group to come back. A task's ref is held until the task ends, because Ray cannot cancel it
otherwise. After that only its id is kept, so no result is fetched or kept alive.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ray

from ray_pg_resize.compat import tasks
from ray_pg_resize.worker import _view
from ray_pg_resize.worker._task import Task

if TYPE_CHECKING:
    from ray_pg_resize.worker.membership import Membership

logger = logging.getLogger("ray_pg_resize")

_ROUND_EVERY_S = 0.5
# Results that are still in use are looked at again this many at a time.
_RECHECKS_PER_ROUND = 1000

# A result's id, and where its task ran: the group, the index and the carrier's generation.
_Result = tuple[bytes, "Membership", int, int]


class Tracker:
    def __init__(self) -> None:
        self._outstanding: set[Task] = set()
        self._finished: deque[_Result] = deque()
        self._finished_streams: deque[_Result] = deque()
        self._rebuildable: deque[_Result] = deque()
        self._doomed = False
        self._woken = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="rpg-tracker", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()
        self._thread.join()
        tasks.stop_waiting()

    def track(
        self,
        membership: Membership,
        index: int,
        generation: int,
        need: _view.Need,
        submitted: Any,
        on_end: Callable[[], None] | None,
    ) -> None:
        """Takes what ``.remote()`` returned."""
        finished = self._finished
        if isinstance(submitted, ray.ObjectRef):
            refs = [submitted]
        elif isinstance(submitted, list):
            refs = list(submitted)
        else:
            refs, finished = [submitted.completed()], self._finished_streams
        task = Task(membership, index, generation, need, refs, self._outstanding, finished, on_end)
        self._outstanding.add(task)
        tasks.on_ready(refs[0], task)
        if membership.view.generation(index) != generation:
            self.wake()

    def wake(self) -> None:
        """A carrier has gone."""
        self._doomed = True
        if self._outstanding:
            self._woken.set()

    def _run(self) -> None:
        while not self._stopped:
            self._woken.wait(_ROUND_EVERY_S)
            self._woken.clear()
            for chore in (self._cancel_doomed, self._sift_results, self._cancel_rebuilding):
                try:
                    if not self._stopped:
                        chore()
                except Exception:
                    logger.exception("ray-pg-resize could not look after its tasks, and goes on.")

    def _cancel_doomed(self) -> None:
        if not self._doomed:
            return
        self._doomed = False
        for task in self._outstanding.copy():
            if task.membership.view.generation(task.index) != task.generation:
                # Again next round: a cancellation can cross with a retry.
                self._doomed = True
                for ref in task.refs[:1]:
                    tasks.cancel(ref)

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
            for object_id, membership, index, generation in self._rebuildable:
                if membership.view.generation(index) != generation:
                    tasks.cancel(tasks.ref_of(object_id))
