"""Teaches Ray's own calls about resizable groups, once this process holds one or runs in one.

Every worker that runs work in a group imports this, so it imports little. The rest is loaded
when the worker first submits to a group or asks about one.
"""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from ray_pg_resize.compat import process, submission
from ray_pg_resize.compat.redirect import Redirect
from ray_pg_resize.compat.submission import Options
from ray_pg_resize.submission.context import current_bundle, group_id_of, target_of

#: Makes a ResizablePlacementGroup from its PlacementGroupID.
MakeHandle = Callable[[Any], PlacementGroup]

_describing: contextvars.ContextVar[bool] = contextvars.ContextVar("describing", default=False)

_lock = threading.Lock()
_active = False


@functools.cache
def _entry() -> ModuleType:
    from ray_pg_resize.submission import entry

    return entry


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
    target = target_of(options)
    if target is None:
        return submission.submit_task(function, args, kwargs, **options)
    return _entry().submit_task(function, args, kwargs, options, *target)


def _route_actor(cls: Any, args: Any, kwargs: Any, options: Options) -> Any:
    target = target_of(options)
    if target is None:
        return submission.create_actor(cls, args, kwargs, **options)
    return _entry().create_actor(cls, args, kwargs, options, *target)


def _whole_group_id(native_id: Any) -> Any:
    bundle = current_bundle()
    return native_id if bundle is None else ray.PlacementGroupID.from_hex(bundle[0])


def _upgrade_results_of(look_up: Any, make_handle: MakeHandle) -> None:
    """A resizable handle in place of a plain one to the same group."""
    redirect = Redirect(look_up)

    def upgraded(*args: Any, **kwargs: Any) -> Any:
        group = redirect.original(*args, **kwargs)
        return make_handle(group.id) if group_id_of(group) else group

    redirect.to(upgraded)


def _redirect_removal_and_table() -> None:
    remove = Redirect(ray.util.remove_placement_group)
    native_table = Redirect(ray.util.placement_group_table)

    def remove_placement_group(placement_group: Any) -> None:
        if group_id := group_id_of(placement_group):
            from ray_pg_resize.client import groups

            groups.remove(group_id)
        else:
            remove.original(placement_group)

    def placement_group_table(placement_group: Any = None) -> Any:
        group_id = group_id_of(placement_group)
        if placement_group is not None and group_id is None:
            return native_table.original(placement_group)
        from ray_pg_resize.client import table

        return table.table_of(group_id) if group_id else table.fold_groups(native_table.original())

    remove.to(remove_placement_group)
    native_table.to(placement_group_table)


def activate(make_handle: MakeHandle) -> None:
    global _active
    if _active:
        return
    with _lock:
        if not _active:
            _redirect_removal_and_table()
            _upgrade_results_of(ray.util.get_placement_group, make_handle)
            _upgrade_results_of(ray.util.get_current_placement_group, make_handle)
            process.present_group_id_as(_whole_group_id)
            submission.route_submissions(_route_task, _route_actor)
            _active = True
