from __future__ import annotations

import concurrent.futures
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.exceptions import RayError, TaskPlacementGroupRemoved, TaskUnschedulableError

from ray_pg_resize.client import _view, session
from ray_pg_resize.client.wishes import Wish
from ray_pg_resize.compat import submission, tasks
from ray_pg_resize.errands import Errands
from ray_pg_resize.executor.future import Queued, TaskFuture
from ray_pg_resize.group import ResizablePlacementGroup
from ray_pg_resize.submission import autoscaling, binding, brokered, context, hooks, routing

_CANCEL_EVERY_S = 0.1


def _call(function: Callable[..., Any], names: list[str], *values: Any) -> Any:
    """Keyword arguments travel last among the positional ones, where no name can clash."""
    split = len(values) - len(names)
    return function(*values[:split], **dict(zip(names, values[split:], strict=True)))


_remote_call: Any = ray.remote(_call)


class ElasticExecutor(concurrent.futures.Executor):
    """Any-bundle tasks, with futures in place of refs.

    Unlike a plain task, one that is sent to an empty group waits.

    With ``max_bundles`` it also grows the group with its backlog, and drains bundles that have
    been idle for ``idle_timeout_s``, down to ``min_bundles``. ``bundle`` is the shape to add. It
    may be left out if the group has one shape.

    Examples:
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
        self._group, self._sizing = routing.join(group_id), None
        if (min_bundles, max_bundles, bundle) != (None, None, None):
            sizes = min_bundles, max_bundles, bundle, idle_timeout_s
            self._sizing = autoscaling.Autoscaled(group_id, *sizes)
        self._lock, self._queued = threading.Lock(), Queued()
        self._unfinished: dict[TaskFuture[Any], None] = {}
        self._shut_down = self._ended = False
        # It runs the futures' callbacks.
        self._thread, self._closers = Errands("rpg-executor"), session.current().closers
        self._closers.append(self._abort)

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
        if not submission.takes_the_hooks(function):
            raise TypeError(f"{name} must be bound at the call, so use .remote() for it.")
        options["num_returns"] = options.get("num_returns") or 1
        future: TaskFuture[Any] = TaskFuture(self._queued)
        with self._lock:
            self._refuse_if_shut_down()
            self._start(future, name, function, args, kwargs, options)
        return future

    def _start(
        self,
        future: TaskFuture[Any],
        name: str,
        function: Any,
        args: Any,
        kwargs: Any,
        options: Any,
    ) -> None:
        def value_of(argument: Any) -> Any:
            return argument.as_argument() if isinstance(argument, TaskFuture) else argument

        # A group that was resized to zero may come back. One with other shapes is a mistake.
        need, patient = routing.need_of(options), self._sizing is None
        wish = Wish(need, routing.selectors_of(options), patient=patient)
        try:
            args, kwargs = list(map(value_of, args)), {k: value_of(v) for k, v in kwargs.items()}
            submitted = brokered.sent_to(self._group).submit(wish, function, args, kwargs, options)
        except Exception as error:
            return future.finish(error)
        self._unfinished[future], ref = None, future.follow(submitted)
        tasks.on_ready(ref, self._thread.later(self._finish, future, ref, need, name))

    def _refuse_if_shut_down(self) -> None:
        if self._shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _finish(self, future: TaskFuture[Any], ref: Any, need: _view.Need, name: str) -> None:
        error: Exception | None = None
        try:
            if tasks.has_failed(ref):
                ray.get(ref)
        except RayError as raised:
            error = raised
            if type(raised) is TaskPlacementGroupRemoved:  # And not one that the task raised.
                error = binding.refusal(self._group, _view.GROUP_REMOVED, -1, need, name)
            elif type(raised) is TaskUnschedulableError:
                error = binding.refusal(self._group, _view.TOO_LARGE, -1, need, name)
        future.finish(error)
        self._forget(future)

    def _forget(self, future: Any) -> None:
        with self._lock:
            self._unfinished.pop(future, None)
            if self._unfinished or not self._shut_down or self._ended:
                return
            self._ended = True
        try:
            if self._sizing is not None:
                self._sizing.stop()
        finally:
            self._closers.remove(self._abort)
            self._thread.stop()

    def _abort(self) -> None:
        for future in self._refuse_more():
            future.finish(RuntimeError("Ray was shut down before the task finished."))
            self._thread.post(self._forget, future)
        self._thread.thread.join()

    def _refuse_more(self) -> list[TaskFuture[Any]]:
        with self._lock:
            self._shut_down = True
            self._thread.post(self._forget, None)
            return list(self._unfinished)

    def _cancel_what_waits(self) -> None:
        """Again and again, because a running task waits once more if its bundle is removed."""
        with self._lock:
            unfinished = list(self._unfinished)
        for future in unfinished:
            future.cancel()
        if unfinished:
            again = threading.Timer(_CANCEL_EVERY_S, self._thread.post, [self._cancel_what_waits])
            again.daemon = True
            again.start()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As for any executor. One that sizes its group then drains it to ``min_bundles``."""
        self._refuse_more()
        if cancel_futures:
            self._cancel_what_waits()
        if wait and threading.current_thread() is not self._thread.thread:
            self._thread.thread.join()
