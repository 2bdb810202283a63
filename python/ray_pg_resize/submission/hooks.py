"""Teaches Ray's own calls about resizable groups, once this process holds one or runs in one.

Every worker that runs work in a group imports this, so it imports little. The rest is loaded
when the worker first submits to a group or asks about one.
"""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from ray_pg_resize.compat import libraries, process, submission
from ray_pg_resize.compat.redirect import Redirect
from ray_pg_resize.compat.submission import Options
from ray_pg_resize.protocol import CUT_OFF, ids
from ray_pg_resize.submission import job, members
from ray_pg_resize.submission.context import current_group_id, group_id_of, ours, target_of

#: Makes a ResizablePlacementGroup or a snapshot from its PlacementGroupID.
MakeHandle = Callable[[Any], PlacementGroup]

_describing: contextvars.ContextVar[bool] = contextvars.ContextVar("describing", default=False)
_wants_only_the_id: contextvars.ContextVar[bool] = contextvars.ContextVar("id", default=False)

_lock = threading.Lock()
_active = False


@functools.cache
def _entry() -> ModuleType:
    from ray_pg_resize.submission import entry

    return entry


@functools.cache
def _job_work() -> ModuleType:
    from ray_pg_resize.submission import job_work

    return job_work


def describe(remote: Any) -> tuple[Any, Options]:
    """The function or actor class, and the options, that ``.options()`` keeps hidden."""
    token = _describing.set(True)
    try:
        described: tuple[Any, Options] = remote.remote()
        return described
    finally:
        _describing.reset(token)


def _route_task(function: Any, args: Any, kwargs: Any, options: Options) -> Any:
    if _describing.get():
        return function, options
    target = target_of(options)
    if target is None and job.is_on():
        return _job_work().submit_task(function, args, kwargs, options)
    # Ray Client's server unpickles the group, and so routes the call in turn.
    if target is None or process.is_ray_client():
        return submission.submit_task(function, args, kwargs, **options)
    return _entry().submit_task(function, args, kwargs, options, *target)


def _route_actor(cls: Any, args: Any, kwargs: Any, options: Options) -> Any:
    if _describing.get():
        return cls, options
    target = target_of(options)
    if target is None and job.is_on():
        return _job_work().create_actor(cls, args, kwargs, options)
    if target is None or process.is_ray_client():
        return submission.create_actor(cls, args, kwargs, **options)
    return _entry().create_actor(cls, args, kwargs, options, *target)


def _whole_group_id(native_id: Any) -> Any:
    group_id = current_group_id()
    if ids.is_work_group(group_id or native_id.hex()):
        return ray.PlacementGroupID.nil()
    return native_id if group_id is None else ray.PlacementGroupID.from_hex(group_id)


def _upgrade_results_of(look_up: Any, make_handle: MakeHandle) -> None:
    """A resizable handle in place of a plain one to the same group."""
    redirect = Redirect(look_up)

    def upgraded(*args: Any, **kwargs: Any) -> Any:
        token = _wants_only_the_id.set(True)
        try:
            group = redirect.original(*args, **kwargs)
        finally:
            _wants_only_the_id.reset(token)
        return make_handle(group.id) if ours(group) else group

    redirect.to(upgraded)


def _redirect_removal() -> None:
    remove = Redirect(ray.util.remove_placement_group)

    def remove_placement_group(placement_group: Any) -> None:
        if group_id := group_id_of(placement_group):
            from ray_pg_resize.client import groups

            groups.remove(group_id)
        elif not ours(placement_group):  # A snapshot holds nothing of its own.
            remove.original(placement_group)

    remove.to(remove_placement_group)


def _true_table(native: dict[str, Any] | None) -> dict[str, Any] | None:
    if not native or ids.kind_of(native["placement_group_id"]) != ids.ANCHOR:
        return native
    from ray_pg_resize.client import table

    return table.table_of(native)


def _table_by_id(native: dict[str, Any], group_id: Any) -> dict[str, Any] | None:
    snapshot = None if group_id is None else members.find(group_id.hex())
    if snapshot is None and group_id is not None:
        return _true_table(native)
    if snapshot is None and all(ids.kind_of(each) == ids.FOREIGN for each in native):
        return native
    from ray_pg_resize.client import table

    if snapshot is None:
        return table.fold_groups(native)
    return table.table_of_snapshot(snapshot.id, snapshot.group_id, snapshot.indexes)


def _redirect_tables() -> None:
    process.present_tables_as(
        _table_by_id, lambda native: native if _wants_only_the_id.get() else _true_table(native)
    )
    rays_own = Redirect(ray.util.placement_group_table)

    def placement_group_table(placement_group: Any = None) -> Any:
        # Serve's controller lists the groups as it starts, which must not depend on the service.
        if sys._getframe(2).f_globals.get("__name__", "").startswith("ray.serve."):
            return process.native_table(placement_group and placement_group.id)
        if placement_group is not None or not process.is_ray_client():
            return rays_own.original(placement_group)
        from ray_pg_resize.client import table  # Ray's task might run where no hook is active.

        return table.all_tables()

    rays_own.to(placement_group_table)


def activate(make_handle: MakeHandle) -> None:
    global _active
    if _active:
        return
    with _lock:
        if not _active:
            _redirect_removal()
            _redirect_tables()
            _upgrade_results_of(ray.util.get_placement_group, make_handle)
            _upgrade_results_of(ray.util.get_current_placement_group, make_handle)
            process.present_group_id_as(_whole_group_id)
            process.correct_retry_notices(CUT_OFF)
            submission.route_submissions(_route_task, _route_actor)
            _active = True
            libraries.adapt_to_resizable_groups(group_id_of)
