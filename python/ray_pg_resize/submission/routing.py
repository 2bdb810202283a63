"""Aims work for a resizable group at the carrier of one bundle."""

from __future__ import annotations

import functools
import operator
from typing import Any

from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_pg_resize import errors
from ray_pg_resize.client import _view, session, wishes
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.compat import process, submission
from ray_pg_resize.compat.submission import Options
from ray_pg_resize.protocol import pickles
from ray_pg_resize.submission import job, tracker


class _Exports:
    """This is how the package comes to be active in a worker whose code never imports it."""

    def __init__(self) -> None:
        self._own = submission.Exports(lambda value: job.carrying(pickles.activating(value)))
        self._inherited = submission.Exports(lambda value: job.carrying(pickles.inheriting(value)))
        process.before_disconnect(self._own.clear)
        process.before_disconnect(self._inherited.clear)

    def of(self, target: Any, *, inherited: bool = False) -> Any:
        """``inherited`` is said of a carrier whose id is that of another bundle."""
        return (self._inherited if inherited else self._own).of(target)


exports = _Exports()

_SHAPING_OPTIONS = ("num_gpus", "memory", "accelerator_type")


@functools.lru_cache(maxsize=256)
def _plain_need(num_cpus: float | None, *others: Any) -> _view.Need:
    options = dict(zip(_SHAPING_OPTIONS, others, strict=True), num_cpus=num_cpus)
    return _view.Need(submission.task_resources(options))


def need_of(options: Options) -> _view.Need:
    if options.get("resources"):
        return _view.Need(submission.task_resources(options))
    return _plain_need(options.get("num_cpus", 1), *map(options.get, _SHAPING_OPTIONS))


def join(group_id: str) -> CachedGroup:
    """From now on, the group's drains wait for this process's word."""
    here = session.current()
    here.client.check_protocol()
    group = here.group(group_id)
    if group.settings.manager:
        raise errors.ResizeError(
            f"The placement group belongs to {group.settings.manager!r}, which alone may "
            "put work in it."
        )
    if not group.joined:
        group.join()
    return group


def checked_index(index: Any) -> int:
    if type(index) is not int:
        if isinstance(index, bool) or not hasattr(index, "__index__"):
            raise TypeError(f"placement_group_bundle_index must be an int, not {index!r}.")
        index = operator.index(index)
    if not -1 <= index < 1 << 32:
        raise errors.InvalidBundleIndexError(
            f"Invalid bundle index {index}: it must be a bundle's index, or -1 for any bundle."
        )
    return int(index)


def selectors_of(options: Options) -> wishes.Selectors:
    if not options.get("label_selector"):
        return ()
    fallbacks = (each.get("label_selector", {}) for each in options.get("fallback_strategy") or ())
    return tuple(tuple(sorted(each.items())) for each in (options["label_selector"], *fallbacks))


def capture_of(options: Options) -> bool | None:
    """Whether the work's children go to its group too. None leaves that to Ray."""
    strategy = options.get("scheduling_strategy")
    if strategy is None:
        return options.get("placement_group_capture_child_tasks")
    capture: bool | None = strategy.placement_group_capture_child_tasks
    return capture


def without_selectors(options: Options) -> Options:
    """For any-bundle work, whose selectors choose the bundle."""
    return {**options, "label_selector": None, "fallback_strategy": None}


def aim(options: Options, carrier: PlacementGroup) -> None:
    deprecated = options.get("placement_group", "default") != "default"
    if deprecated and options.get("scheduling_strategy") is None:
        # Ray reads those options, and warns of them.
        options.update(placement_group=carrier, placement_group_bundle_index=0)
    else:
        options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(
            carrier, 0, capture_of(options)
        )


def submit_bound(
    function: Any,
    args: Any,
    kwargs: Any,
    options: Options,
    group: CachedGroup,
    index: int,
    need: _view.Need,
) -> Any:
    """Submits a task that the view already counts in its bundle."""
    # A task with no result could be neither waited for nor cancelled.
    silent = options.get("num_returns") == 0
    if silent:
        options["num_returns"] = 1
    try:
        carrier, generation = group.carrier(index, need)
        aim(options, carrier)
        exported = exports.of(function, inherited=group.view.has_foreign_id(index))
        submitted = submission.submit_task(exported, args, kwargs, **options)
    except BaseException:
        group.release(index, need)
        raise
    dynamic = options.get("num_returns") == "dynamic"
    tracker.current().track(group, index, generation, need, submitted, dynamic)
    group.report_soon()
    return None if silent else submitted
