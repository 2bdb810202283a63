from __future__ import annotations

import concurrent.futures
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any

import ray

from ray_pg_resize._core import check_group
from ray_pg_resize.client import _view, arguments
from ray_pg_resize.compat import process, submission
from ray_pg_resize.executor.autoscaling import Autoscaling
from ray_pg_resize.executor.dispatcher import Demand, Dispatcher, Job
from ray_pg_resize.executor.future import TaskFuture
from ray_pg_resize.group import ResizablePlacementGroup
from ray_pg_resize.submission import binding, context, hooks, routing


def _call(function: Callable[..., Any], names: list[str], *values: Any) -> Any:
    """Keyword arguments travel last among the positional ones, where no name can clash."""
    split = len(values) - len(names)
    return function(*values[:split], **dict(zip(names, values[split:], strict=True)))


_remote_call: Any = ray.remote(_call)


def _sizes(min_bundles: Any, max_bundles: Any) -> range:
    if max_bundles is None:
        raise ValueError("min_bundles and bundle need max_bundles, which turns sizing on.")
    least = 0 if min_bundles is None else arguments.integer(min_bundles, "min_bundles")
    most = arguments.integer(max_bundles, "max_bundles")
    if not 0 <= least <= most <= arguments.MOST_BUNDLES or most == 0:
        raise ValueError(
            f"Invalid min_bundles {least} and max_bundles {most}: max_bundles must be 1 to "
            f"{arguments.MOST_BUNDLES}, and min_bundles 0 to max_bundles."
        )
    return range(least, most + 1)


class ElasticExecutor(concurrent.futures.Executor):
    """Runs tasks in a group, and binds each to a bundle only once that bundle has room for it.

    So a backlog spreads over bundles that are added later, and a task whose bundle is removed or
    lost is submitted again, within its ``max_retries``. A task that blocks keeps its slot.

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
        group_id = context.group_id_of(group)
        if group_id is None:
            raise TypeError(f"group must come from rpg.placement_group(), but is {group!r}.")
        hooks.activate(ResizablePlacementGroup)
        self._group = routing.join(group_id)
        if process.in_worker():
            binding.leave_own_share(self._group, lends_cpus=False)
        self._autoscaling, demand = None, Demand()
        if (min_bundles, max_bundles, bundle) != (None, None, None):
            specs = arguments.bundle_specs([bundle], None) if bundle is not None else []
            if why := check_group(self._group.settings, specs):
                raise ValueError(why)
            sizes = _sizes(min_bundles, max_bundles)
            quiet_s = arguments.seconds(idle_timeout_s, "idle_timeout_s")
            self._autoscaling = Autoscaling(self._group, demand, bundle, sizes, quiet_s)
        self._lock = threading.Lock()
        self._shut_down = False
        sizer = self._autoscaling and self._autoscaling.thread
        self._dispatcher = Dispatcher(
            self._group,
            demand,
            self._may_come,
            on_backlog=sizer.wake if sizer else lambda: None,
            on_exit=sizer.stop if sizer else lambda: None,
        )
        if sizer:
            sizer.wake()
        self._dispatcher.start()

    def _may_come(self, need: _view.Need) -> bool:
        if self._autoscaling is not None:
            return self._autoscaling.share_of_a_bundle(need) is not None
        # A group that was resized to zero may come back. One with other shapes is a mistake.
        return not self._group.view.indexes(False)

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> TaskFuture[Any]:
        """Queues a remote function, with or without ``.options()``, or any callable.

        A plain callable takes one CPU. An argument may be an ObjectRef or a future of this kind
        of executor. The task then gets its value, and takes no slot until that is ready.
        """
        if hasattr(fn, "remote"):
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
        routing.refuse_selector(options)
        options["num_returns"] = options.get("num_returns") or 1
        need, retries = routing.need_of(options), submission.max_retries(options)
        job = Job(TaskFuture(), name, function, args, kwargs, options, need, retries)
        with self._lock:
            if self._shut_down or not self._dispatcher.thread.is_alive():
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._dispatcher.add(job)
        return job.future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As for any executor. One that sizes its group then drains it to ``min_bundles``."""
        with self._lock:
            self._shut_down = True
            self._dispatcher.close(cancel_futures)
        if wait and threading.current_thread() is not self._dispatcher.thread:
            self._dispatcher.thread.join()
