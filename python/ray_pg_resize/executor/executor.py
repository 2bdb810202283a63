from __future__ import annotations

import concurrent.futures
import contextlib
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any

import ray

from ray_pg_resize import errors
from ray_pg_resize.client import _view, session
from ray_pg_resize.compat import process, submission
from ray_pg_resize.errands import Errands
from ray_pg_resize.executor.future import TaskFuture
from ray_pg_resize.executor.job import FutureTask
from ray_pg_resize.group import ResizablePlacementGroup
from ray_pg_resize.submission import autoscaling, binding, context, dispatcher, hooks, routing
from ray_pg_resize.submission.lane import Wish
from ray_pg_resize.submission.queued_task import Call


def _call(function: Callable[..., Any], names: list[str], *values: Any) -> Any:
    """Keyword arguments travel last among the positional ones, where no name can clash."""
    split = len(values) - len(names)
    return function(*values[:split], **dict(zip(names, values[split:], strict=True)))


_remote_call: Any = ray.remote(_call)


class ElasticExecutor(concurrent.futures.Executor):
    """The queue of any-bundle tasks, with futures in place of refs.

    Unlike a plain task, one whose bundle is removed is submitted again, within its ``max_retries``,
    and one that is sent to an empty group waits.

    With ``max_bundles`` it also grows the group with its backlog, and drains bundles that have
    been idle for ``idle_timeout_s``, down to ``min_bundles``. ``bundle`` is the shape to add. It
    may be left out if the group has one shape.

    >>> with rpg.ElasticExecutor(pg) as pool:
    ...     list(pool.map(abs, [-1, -2]))
    [1, 2]
    """

    def __init__(
        self,
        group: ResizablePlacementGroup,
        *,
        min_bundles: int | None = None,
        max_bundles: int | None = None,
        bundle: Mapping[str, float] | None = None,
        idle_timeout_s: float = 30,
    ) -> None:
        group_id = context.required_group_id(group)
        hooks.activate(ResizablePlacementGroup)
        self._queue = dispatcher.queue_of(routing.join(group_id))
        if process.in_worker():
            binding.leave_own_share(self._queue.group, lends_cpus=False)
        self._sizing = None
        if (min_bundles, max_bundles, bundle) != (None, None, None):
            sizes = min_bundles, max_bundles, bundle, idle_timeout_s
            self._sizing = autoscaling.start(group_id, *sizes)
        self._lock = threading.Lock()
        self._unfinished: dict[FutureTask, None] = {}
        self._shut_down = self._ended = False
        # It runs the futures' callbacks.
        self._thread, self._closers = Errands("rpg-executor"), session.current().closers
        self._closers.append(self._abort)

    def _may_come(self, need: _view.Need) -> bool:
        # A group that was resized to zero may come back. One with other shapes is a mistake.
        return self._sizing is None and not self._queue.group.view.indexes(False)

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> TaskFuture[Any]:
        """Queues a remote function, with or without ``.options()``, or any callable.

        A plain callable takes one CPU. An argument may be an ObjectRef or a future of this kind
        of executor. The task then gets its value, and takes no slot until that is ready.
        """
        self._refuse_if_shut_down()
        if hasattr(fn, "remote"):
            if not submission.is_remote_function(fn):
                raise TypeError(f"{fn!r} is not a remote function. Actors are not tasks.")
            function, options = hooks.describe(fn)
            name = submission.name_of(function)
        elif callable(fn):
            name = getattr(fn, "__name__", type(fn).__name__)
            function, options = _remote_call, {"name": name}
            args, kwargs = (fn, list(kwargs), *args, *kwargs.values()), {}
        else:
            raise TypeError(f"fn must be a remote function or a callable, not {fn!r}.")
        body = submission.body_of(function) if function is not _remote_call else fn
        if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
            raise TypeError(f"{name} is a generator, but a future holds one result.")
        for option, unset in (("scheduling_strategy", "DEFAULT"), ("placement_group", "default")):
            if options.pop(option, None) not in (None, unset):
                raise ValueError(f"{name} has a {option}, but the executor chooses where it runs.")
        if not submission.can_take_a_ticket(function, options):
            raise TypeError(f"{name} must be bound at the call, so use .remote() for it.")
        options["num_returns"] = options.get("num_returns") or 1
        wish = Wish(routing.need_of(options), routing.selectors_of(options), False, self._may_come)
        call = Call(function, routing.unaimed(options), wish)
        task = FutureTask(self._queue, call, (args, kwargs), self._conclude)
        with self._lock:
            self._refuse_if_shut_down()
            self._unfinished[task] = None
            if self._queue.group.view.could_hold(wish.need):
                task.enqueue()
            else:
                self._thread.post(self._enqueue_if_it_fits, task)
        return task.future

    def _refuse_if_shut_down(self) -> None:
        if self._shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _enqueue_if_it_fits(self, task: FutureTask) -> None:
        """Not in ``submit``, because it may have to ask the service."""
        try:
            with contextlib.suppress(errors.ServiceUnavailableError):
                self._queue.check(task.wish, task.call.name, patience_s=1)
        except (ValueError, errors.ResizeError) as error:
            return task.fail(error)
        task.enqueue()

    def _conclude(self, task: FutureTask, finish: Callable[[], None]) -> None:
        self._thread.post(finish)
        self._thread.post(self._forget, task)

    def _forget(self, task: FutureTask | None) -> None:
        with self._lock:
            self._unfinished.pop(task, None)  # type: ignore[arg-type]
            if self._unfinished or not self._shut_down or self._ended:
                return
            self._ended = True
        if self._sizing is not None:
            self._sizing.stop()
        self._closers.remove(self._abort)
        self._thread.stop()

    def _abort(self) -> None:
        for task in self._refuse_more():
            self._queue.drop(task)
            task.fail(RuntimeError("Ray was shut down before the task finished."))
        self._thread.thread.join()

    def _refuse_more(self) -> list[FutureTask]:
        with self._lock:
            self._shut_down = True
            self._thread.post(self._forget, None)
            return list(self._unfinished)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As for any executor. One that sizes its group then drains it to ``min_bundles``."""
        unfinished = self._refuse_more()
        for task in unfinished if cancel_futures else ():
            task.abandon()
        if wait and threading.current_thread() is not self._thread.thread:
            self._thread.thread.join()
