"""Queues an any-bundle task, or one for a bundle that is being transferred, for ``.remote()``."""

from __future__ import annotations

from typing import Any

from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.compat import placeholders, submission, tasks
from ray_pg_resize.submission import binding, dispatcher, promises, routing, snapshots
from ray_pg_resize.submission.lane import Wish
from ray_pg_resize.submission.queued_task import Call, QueuedTask


class _RemoteTask(QueuedTask):
    __slots__ = ("cancelled", "promises", "returns")

    def __init__(
        self, queue: dispatcher.Queue, call: Call, arguments: snapshots.Arguments, returns: Any
    ) -> None:
        super().__init__(queue, call, arguments)
        self.returns, self.cancelled = returns, False
        self.promises: list[promises.Promise] = []
        for _ in range(promises.count_for(returns)):
            self.promises.append(promises.Promise(queue.dispatcher, self.cancel))

    def cancel(self, force: bool = False, recursive: bool = True) -> None:
        if self.promises:
            self.cancelled = True
            self.queue.dispatcher.post(self._cancel, force, recursive)

    def _cancel(self, force: bool, recursive: bool) -> None:
        self.retries, self.resumes = 0, False
        if self.queue.drop(self):
            self._settle(
                placeholders.cancelled(f"{self.call.name} was cancelled before it started.")
            )
        elif self.running is not None:
            tasks.cancel(self.running.attempt.ref, force=force, recursive=recursive)

    def may_start(self) -> bool:
        return not self.cancelled

    def _take_promises(self) -> list[promises.Promise]:
        # Ray's lineage keeps what it needs of the arguments.
        kept, self.promises, self.arguments = self.promises, [], ((), {})
        return kept

    def _settle(self, content: placeholders.Content) -> None:
        for promise in self._take_promises():
            promise.settle(content)

    def finish(self, submitted: Any) -> None:
        for promise, real in zip(self._take_promises(), promises.refs_of(submitted), strict=True):
            promise.keep_with(real, has_refs_inside=self.returns == "dynamic")

    def fail(self, error: BaseException) -> None:
        self._settle(placeholders.raised(self.call.name, error))

    def give_up(self) -> None:
        if self.queue.group.view.removed:
            return self._settle(placeholders.group_removed())
        self._settle(placeholders.cancelled(binding.none_left(self.call.name, self.wish.need)))


def _call_for(
    queue: dispatcher.Queue, function: Any, given: submission.Options, index: int | None
) -> Call:
    call: Call | None
    # With it, since what a call inherits changes from one task of this worker to the next.
    key, (before, call) = (given, routing.captures(given), index), queue.latest
    if call is None or call.function is not function or before != key:
        options = routing.unaimed(given)
        if options.get("num_returns") == 0:
            options["num_returns"] = 1  # Or it could be neither waited for nor cancelled.
        wish = Wish(routing.need_of(given), routing.selectors_of(given), only=index)
        call = Call(function, options, wish)
        call.export()
        queue.latest = (routing.as_they_are_now(given), *key[1:]), call
    return call


def submit(
    group: CachedGroup,
    function: Any,
    args: Any,
    kwargs: Any,
    options: Any,
    index: int | None = None,
) -> Any:
    queue, returns = dispatcher.queue_of(group), options.get("num_returns")
    call = _call_for(queue, function, options, index)
    queue.check(call.wish, call.name)
    submission.check_call(call.export(), args, kwargs)
    task = _RemoteTask(queue, call, snapshots.take(args, kwargs, call.name), returns)
    returned = promises.as_returned(task.promises, returns)
    queue.add(task, snapshots.refs_in(args, kwargs))
    if task.cancelled:
        task.cancel()
    return returned
