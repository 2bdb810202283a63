"""The executor's queue. One thread owns it, and everything else sends that thread commands."""

from __future__ import annotations

import contextlib
import functools
import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError

from ray_pg_resize import errors
from ray_pg_resize.client import _view, session
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.compat import submission, tasks
from ray_pg_resize.executor.future import TaskFuture
from ray_pg_resize.submission import binding, routing

_CANCEL_AGAIN_S = 0.5


@dataclass(eq=False)
class Job:
    future: TaskFuture[Any]
    name: str
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: submission.Options
    need: _view.Need
    retries_left: int
    unready: int = 0
    index: int = -1
    submitted: Any = None
    lost: bool = False

    @property
    def refs(self) -> list[Any]:
        return self.submitted if isinstance(self.submitted, list) else [self.submitted]


class Backlog(NamedTuple):
    #: How many jobs of each need wait for room.
    needs: list[tuple[_view.Need, int]]
    #: The version of the view in which they found none.
    version: int


@dataclass
class Demand:
    """What the dispatcher's thread tells the one that sizes the group."""

    backlog: Backlog = field(default_factory=lambda: Backlog([], 0))
    #: When a job last ended in each bundle.
    last_used: dict[int, float] = field(default_factory=dict)


class Dispatcher:
    """``may_come`` says whether to wait for a bundle that fits a need, though none does now."""

    def __init__(
        self,
        group: CachedGroup,
        demand: Demand,
        may_come: Callable[[_view.Need], bool],
        on_backlog: Callable[[], None],
        on_exit: Callable[[], None],
    ) -> None:
        self._group, self._demand = group, demand
        self._closers = session.current().closers
        self._may_come, self._on_backlog, self._on_exit = may_come, on_backlog, on_exit
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._blocked: set[Job] = set()
        # A queue for each shape, so that a large task does not hold up the small ones.
        self._ready: dict[frozenset[tuple[str, float]], deque[Job]] = {}
        self._running: set[Job] = set()
        self._lost: set[Job] = set()
        self._closing = self._cancelling = self._refreshed = False
        self.thread = threading.Thread(target=self._run, name="rpg-executor", daemon=True)

    def start(self) -> None:
        self._group.listeners.append(self._on_change)
        self._closers.append(self._abort)
        self.thread.start()

    def _send(self, command: Callable[..., None], *args: Any) -> None:
        self._commands.put(functools.partial(command, *args))

    def add(self, job: Job) -> None:
        self._send(self._admit, job)

    def close(self, cancel: bool) -> None:
        self._send(self._close, cancel)

    def _on_change(self, lost: list[int]) -> None:
        self._send(self._note_lost, set(lost))

    def _abort(self) -> None:
        self._send(self._fail_all, RuntimeError("Ray was shut down before the task finished."))
        self.thread.join()

    def _run(self) -> None:
        try:
            while not self._closing or self._blocked or self._ready or self._running:
                with contextlib.suppress(queue.Empty):
                    self._commands.get(timeout=_CANCEL_AGAIN_S if self._lost else None)()
                    for _ in range(self._commands.qsize()):
                        self._commands.get_nowait()()
                for job in self._lost:
                    tasks.cancel(job.refs[0])
                self._dispatch()
                self._refreshed = False
        except BaseException as error:
            self._fail_all(error)
            raise
        finally:
            self._demand.backlog = Backlog([], 0)
            self._group.listeners.remove(self._on_change)
            self._on_exit()
            self._closers.remove(self._abort)

    def _waiting(self) -> list[Job]:
        return [*self._blocked, *itertools.chain.from_iterable(self._ready.values())]

    def _close(self, cancel: bool) -> None:
        self._closing = True
        self._cancelling |= cancel
        for job in self._waiting() if cancel else ():
            job.future.cancel()

    def _fail_all(self, error: BaseException) -> None:
        self._closing = True
        for job in [*self._waiting(), *self._running]:
            self._fail(job, error)
        for jobs in (self._blocked, self._ready, self._running, self._lost):
            jobs.clear()

    @staticmethod
    def _begin(job: Job) -> bool:
        """False if the job was cancelled, of which this tells those who wait for it."""
        return job.future.running() or job.future.set_running_or_notify_cancel()

    def _fail(self, job: Job, error: BaseException) -> None:
        if self._begin(job):
            job.future.finish(None, error)

    def _admit(self, job: Job) -> None:
        self._blocked.add(job)
        job.unready = 1
        for value in itertools.chain(job.args, job.kwargs.values()):
            if isinstance(value, ray.ObjectRef | TaskFuture):
                job.unready += 1
                when = value.add_done_callback if isinstance(value, TaskFuture) else None
                watch = when or functools.partial(tasks.on_ready, value)
                watch(lambda _: self._send(self._unblock, job))
        job.future.add_done_callback(lambda _: self._send(self._drop, job))
        self._unblock(job)

    def _unblock(self, job: Job) -> None:
        job.unready -= 1
        if job.unready == 0 and job in self._blocked:
            self._blocked.remove(job)
            self._queue_of(job).append(job)

    def _queue_of(self, job: Job) -> deque[Job]:
        return self._ready.setdefault(frozenset(job.need.amounts.items()), deque())

    def _drop(self, job: Job) -> None:
        """Forgets a cancelled job. One in a queue goes at the front, perhaps in this very round."""
        if job in self._blocked:
            self._blocked.remove(job)
            self._begin(job)

    def _dispatch(self) -> None:
        version = self._group.view.version
        for shape, jobs in list(self._ready.items()):
            while jobs and self._place(jobs[0]):
                jobs.popleft()
            if not jobs:
                del self._ready[shape]
        self._demand.backlog = Backlog(
            [(jobs[0].need, len(jobs)) for jobs in self._ready.values()], version
        )
        if self._ready:
            self._on_backlog()

    def _refresh(self) -> None:
        """Once a round and briefly, because every other job waits meanwhile."""
        if not self._refreshed:
            self._refreshed = True
            with contextlib.suppress(errors.ServiceUnavailableError):
                self._group.refresh(patience_s=1)

    def _place(self, job: Job) -> bool:
        """Returns whether the job is done with waiting, one way or another."""
        if job.future.cancelled():
            return not self._begin(job)
        if self._cancelling:
            self._fail(job, CancelledError())  # It lost its bundle, and is past cancelling.
            return True
        group = self._group
        outcome, index = group.view.bind(-1, job.need, True)
        if outcome == _view.TOO_LARGE and not self._may_come(job.need):
            self._refresh()
            outcome, index = group.view.bind(-1, job.need, True)
        if outcome == _view.BOUND:
            self._submit(job, index)
        elif outcome == _view.NO_ROOM or (outcome == _view.TOO_LARGE and self._may_come(job.need)):
            return False
        else:
            self._fail(job, binding.refusal(group, outcome, -1, job.need, job.name))
        return True

    def _submit(self, job: Job, index: int) -> None:
        def value_of(argument: Any) -> Any:
            return argument.object_ref() if isinstance(argument, TaskFuture) else argument

        try:
            if not self._begin(job):
                return self._group.release(index, job.need)
            args = [value_of(each) for each in job.args]
            kwargs = {name: value_of(each) for name, each in job.kwargs.items()}
        except (Exception, CancelledError) as error:
            self._group.release(index, job.need)
            return self._fail(job, error)
        options = {**job.options, "max_retries": job.retries_left}
        ended = functools.partial(self._send, self._finish, job)
        try:
            job.submitted = routing.submit_bound(
                job.function, args, kwargs, options, self._group, index, job.need, ended
            )
        except Exception as error:
            return self._fail(job, error)
        job.index, job.lost = index, False
        self._running.add(job)

    def _note_lost(self, indexes: set[int]) -> None:
        for index in indexes:
            self._demand.last_used.pop(index, None)
        # Left alone, a task whose node died would wait for its bundle to be placed again.
        for job in self._running if indexes else ():
            if job.index in indexes:
                job.lost = True
                self._lost.add(job)

    def _lost_its_bundle(self, job: Job, error: BaseException) -> bool:
        if not job.lost and not isinstance(error, RayTaskError):
            # The failure can arrive before the event that explains it.
            self._refresh()
        bundle = self._group.bundle(job.index)
        return job.lost or bundle is None or bundle.node_id is None

    def _finish(self, job: Job) -> None:
        if job not in self._running:
            return
        self._running.remove(job)
        self._lost.discard(job)
        if self._group.view.is_live(job.index):
            self._demand.last_used[job.index] = time.monotonic()
        error = None
        try:
            if tasks.has_failed(job.refs[0]):
                ray.get(job.refs[0])
        except RayError as raised:
            error = raised
        own_fault = isinstance(error, RayTaskError) and not isinstance(
            error.cause, ray.exceptions.TaskCancelledError | KeyboardInterrupt
        )
        if error and not own_fault and job.retries_left and self._lost_its_bundle(job, error):
            job.retries_left -= job.retries_left > 0
            return self._queue_of(job).appendleft(job)
        job.future.finish(job.submitted, error)
        # The future's callback refers to the job for as long as the user keeps the future.
        job.args, job.kwargs = (), {}
