"""A queued task whose outcome goes to a future."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

import ray
from ray.exceptions import RayError

from ray_pg_resize.client import _view
from ray_pg_resize.compat import tasks
from ray_pg_resize.executor.future import TaskFuture
from ray_pg_resize.submission import binding, promises, snapshots
from ray_pg_resize.submission.dispatcher import Queue
from ray_pg_resize.submission.queued_task import Call, QueuedTask


class FutureTask(QueuedTask):
    """``conclude`` runs what ends it, on a thread where users' callbacks may block."""

    def __init__(
        self,
        queue: Queue,
        call: Call,
        arguments: snapshots.Arguments,
        conclude: Callable[[FutureTask, Callable[[], None]], None],
    ) -> None:
        super().__init__(queue, call, arguments)
        self.future: TaskFuture[Any] = TaskFuture()
        self._conclude, self._taken, self._abandoned = conclude, False, False

    def enqueue(self) -> None:
        thread, (args, kwargs) = self.queue.dispatcher, self.arguments
        given = itertools.chain(args, kwargs.values())
        futures = [each for each in given if isinstance(each, TaskFuture)]
        self.blockers = len(futures)
        self.queue.add(self, snapshots.refs_in(args, kwargs))
        for each in futures:
            each.add_done_callback(thread.later(self.queue.unblock, self))
        self.future.add_done_callback(self._on_done)

    def _on_done(self, future: Any) -> None:
        if future.cancelled():
            self.queue.dispatcher.post(self._leave_queue)

    def abandon(self) -> None:
        """It is neither started nor run again."""
        self.future.cancel()
        self.queue.dispatcher.post(self._leave_queue)

    def _leave_queue(self) -> None:
        self._abandoned = True
        if self.queue.drop(self):
            self.fail(CancelledError())

    def queue_again(self) -> None:
        if self._abandoned:
            return self.fail(CancelledError())
        super().queue_again()

    def to_submit(self) -> tuple[list[Any], dict[str, Any]]:
        """The arguments are taken only now, so that a long backlog fills no object store."""

        def value_of(argument: Any) -> Any:
            return argument.object_ref() if isinstance(argument, TaskFuture) else argument

        if not self._taken:
            args, kwargs = self.arguments
            kwargs = {name: value_of(each) for name, each in kwargs.items()}
            self.arguments = snapshots.take(list(map(value_of, args)), kwargs, self.call.name)
            self._taken = True
        return super().to_submit()

    def may_start(self) -> bool:
        return self.future.begin()

    def outlives_its_bundle(self) -> bool:
        return True

    def finish(self, submitted: Any) -> None:
        def read() -> None:
            first, error = promises.refs_of(submitted)[0], None
            try:
                if tasks.has_failed(first):
                    ray.get(first)
            except RayError as raised:
                error = raised
            self.future.finish(submitted, error)

        self._end(read)

    def fail(self, error: BaseException) -> None:
        self._end(lambda: self.future.finish(None, error))

    def give_up(self) -> None:
        group = self.queue.group
        outcome = _view.GROUP_REMOVED if group.view.removed else _view.TOO_LARGE
        self.fail(binding.refusal(group, outcome, -1, self.wish.need, self.call.name))

    def _end(self, finish: Callable[[], None]) -> None:
        # The future's callback refers to this for as long as the user keeps the future.
        self.arguments = (), {}
        self._conclude(self, finish)
