"""Teaches Ray's own calls about resizable groups, once this process holds one or runs in one.

Every worker that runs work in a group imports this, so it imports little. The rest is loaded
when the worker first submits to a group or asks about one.
"""

from __future__ import annotations

import contextvars
import functools
import threading
from importlib import import_module
from typing import Any, TypeVar

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_pg_resize.compat import process, submission
from ray_pg_resize.compat.redirect import Redirect
from ray_pg_resize.compat.submission import Options
from ray_pg_resize.worker import _view

T = TypeVar("T")

_describing: contextvars.ContextVar[bool] = contextvars.ContextVar("describing", default=False)

_lock = threading.Lock()
_active = False


@functools.cache
def _module(name: str) -> Any:
    return import_module(f"ray_pg_resize.{name}")


def current_bundle() -> tuple[str, int] | None:
    """The group and index of the bundle that this code runs in. A Serve replica has none."""
    carrier = process.native_group_id()
    if _view.kind_of(carrier) != _view.CARRIER or _view.is_managed(carrier):
        return None
    return _view.group_of(carrier), _view.number_of(carrier)


def group_id_of(group: object) -> str | None:
    """Also for a plain handle, which Ray's look-up gave out before the package was active."""
    if not isinstance(group, PlacementGroup):
        return None
    group_id: str = group.id.hex()
    return group_id if _view.kind_of(group_id) == _view.ANCHOR else None


def _target(options: Options) -> tuple[str, Any] | None:
    """The resizable group and the index that a submission is for, by Ray's own rules."""
    strategy = options.get("scheduling_strategy")
    if strategy is None:
        group = options.get("placement_group", "default")
        index = options.get("placement_group_bundle_index", -1)
        capture = options.get("placement_group_capture_child_tasks")
    elif isinstance(strategy, PlacementGroupSchedulingStrategy):
        group, index = strategy.placement_group, strategy.placement_group_bundle_index
        capture = strategy.placement_group_capture_child_tasks
    else:
        return None
    if not isinstance(group, str):
        group_id = group_id_of(group)
        return None if group_id is None else (group_id, index)
    if not process.in_worker() or not (
        submission.captures_by_default() if capture is None else capture
    ):
        return None
    parent = current_bundle()
    return parent and (parent[0], index)


def describe(remote_function: Any) -> tuple[Any, Options]:
    """The function and the options behind ``f`` or ``f.options(...)``, which keeps them hidden."""
    if not submission.is_remote_function(remote_function):
        raise TypeError(f"{remote_function!r} is not a remote function. Actors are not tasks.")
    token = _describing.set(True)
    try:
        described: tuple[Any, Options] = remote_function.remote()
        return described
    finally:
        _describing.reset(token)


def _route_task(function: Any, args: Any, kwargs: Any, options: Options) -> Any:
    if _describing.get():
        return function, options
    target = _target(options)
    if target is None:
        return submission.submit_task(function, args, kwargs, **options)
    return _module("worker.routing").submit_task(function, args, kwargs, options, *target)


def _route_actor(cls: Any, args: Any, kwargs: Any, options: Options) -> Any:
    target = _target(options)
    if target is None:
        return submission.create_actor(cls, args, kwargs, **options)
    return _module("worker.routing").create_actor(cls, args, kwargs, options, *target)


def _whole_group_id(native_id: Any) -> Any:
    bundle = current_bundle()
    return native_id if bundle is None else ray.PlacementGroupID.from_hex(bundle[0])


def upgraded(group: Any) -> Any:
    """A resizable handle in place of a plain one to the same group. Anything else as it is."""
    return _module("group").ResizablePlacementGroup(group.id) if group_id_of(group) else group


def _upgrade_results_of(look_up: Any) -> None:
    redirect = Redirect(look_up)
    redirect.to(lambda *args, **kwargs: upgraded(redirect.original(*args, **kwargs)))


def _redirect_utilities() -> None:
    remove = Redirect(ray.util.remove_placement_group)
    table = Redirect(ray.util.placement_group_table)

    def remove_placement_group(placement_group: Any) -> None:
        if group_id := group_id_of(placement_group):
            _module("api").remove_group(group_id)
        else:
            remove.original(placement_group)

    def placement_group_table(placement_group: Any = None) -> Any:
        if group_id := group_id_of(placement_group):
            return _module("table").table_of(group_id)
        native = table.original(placement_group)
        return native if placement_group is not None else _module("table").fold_groups(native)

    remove.to(remove_placement_group)
    table.to(placement_group_table)
    _upgrade_results_of(ray.util.get_placement_group)
    _upgrade_results_of(ray.util.get_current_placement_group)


def activate() -> None:
    global _active
    if _active:
        return
    with _lock:
        if not _active:
            _redirect_utilities()
            process.present_group_id_as(_whole_group_id)
            submission.route_submissions(_route_task, _route_actor)
            _active = True


def arrive(value: T) -> T:
    """Runs in a worker as it loads a function or class for a resizable group."""
    activate()
    return value
