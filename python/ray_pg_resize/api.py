"""Creating groups, and finding them."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from ray_pg_resize import _core
from ray_pg_resize.bundle import Bundle
from ray_pg_resize.compat import process
from ray_pg_resize.compat.redirect import Redirect
from ray_pg_resize.group import ResizablePlacementGroup
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.worker import _view, arguments, hooks, launch, session
from ray_pg_resize.worker.client import PATIENCE_S


def placement_group(
    bundles: Sequence[Mapping[str, float]],
    strategy: str | None = None,
    name: str = "",
    lifetime: str | None = None,
    _soft_target_node_id: str | None = None,
    bundle_label_selector: Sequence[Mapping[str, str]] | None = None,
    topology_strategy: Mapping[str, str] | None = None,
) -> ResizablePlacementGroup:
    """Creates a resizable group. The arguments are those of ``ray.util.placement_group``.

    ``bundles`` may be empty, and then the group is CREATED on return.

    >>> pg = rpg.placement_group([{"CPU": 1}], strategy="SPREAD")
    >>> pg.wait(30)
    True
    """
    if lifetime not in (None, "detached"):
        raise ValueError(f"Invalid lifetime {lifetime!r}: it must be None or 'detached'.")
    settings = arguments.group_settings(strategy, name, _soft_target_node_id, topology_strategy)
    specs = arguments.bundle_specs(bundles, bundle_label_selector)
    group_id = create_group(settings, specs, detached=lifetime == "detached")
    return ResizablePlacementGroup.from_hex(group_id)


def create_group(
    settings: records_pb2.GroupSettings, specs: list[records_pb2.BundleSpec], *, detached: bool
) -> str:
    if why := _core.check_group(settings, specs):
        raise ValueError(why)
    here = session.current()
    if here.client.connection is None:
        # Start the service first, so that one that cannot start leaves no anchor behind.
        here.client.locate(PATIENCE_S, start=True)
    job_id = ray.get_runtime_context().get_job_id()
    group_id = _view.make_group_id(os.urandom(6).hex(), job_id, bool(settings.manager))
    anchor_name = settings.name or f"rpg/{group_id[:12]}/anchor"
    here.gcs.create_anchor(group_id, anchor_name, detached=detached)
    request = service_pb2.CreateGroupRequest(
        group_id=group_id, settings=settings, bundles=specs, process=here.process
    )
    try:
        here.admit(here.client.call(request).update)
    except BaseException:
        # The caller gets no handle. If the group was created after all, it goes with its anchor.
        process.remove_native_group(ray.PlacementGroupID.from_hex(group_id))
        raise
    here.unfit.note_added(group_id, range(len(specs)))
    return group_id


def remove_group(group_id: str, manager: str = "") -> None:
    here = session.current()
    here.client.call(service_pb2.RemoveGroupRequest(group_id=group_id, manager=manager))
    # The service knows nothing of an anchor whose creator died before it could tell it.
    process.remove_native_group(ray.PlacementGroupID.from_hex(group_id))
    if membership := here.memberships.get(group_id):
        membership.refresh()


def get_placement_group(name: str, *, namespace: str | None = None) -> PlacementGroup:
    """The group with this name, in this job's namespace or the one given.

    It is a ``ResizablePlacementGroup`` unless the name belongs to a native group.
    """
    if not arguments.text(name, "name"):
        raise ValueError("Invalid name: it must not be empty.")
    process.connect()
    group_id = process.group_id_by_name(name, namespace)
    if group_id is None:
        where = namespace or ray.get_runtime_context().namespace
        raise ValueError(f"Failed to look up placement group {name!r} in namespace {where!r}.")
    group: PlacementGroup = hooks.upgraded(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))
    return group


def get_current_placement_group() -> PlacementGroup | None:
    """The group that this task or actor runs in, resizable or not."""
    process.connect()
    if hooks.current_bundle() is not None:
        hooks.activate()
    return ray.util.get_current_placement_group()


def get_current_bundle() -> Bundle | None:
    """The bundle that this task or actor runs in, or None outside resizable groups.

    After the first call it reads only this process's view, so a training loop can call it at
    every step::

        bundle = rpg.get_current_bundle()
        if bundle.state == "DRAINING" or bundle.node_draining:
            save_checkpoint()
    """
    process.connect()
    own = hooks.current_bundle()
    if own is None:
        return None
    membership = session.current().membership(own[0])
    if own[1] >= membership.view.next_index:
        membership.refresh()
    return membership.bundle(own[1])


def summaries(*, with_removed: bool = False) -> list[service_pb2.GroupSummary]:
    """It starts the service only on a cluster that has had one."""
    process.connect()
    if not launch.has_ever_run():
        return []
    groups = session.current().client.call(service_pb2.ListGroupsRequest()).groups
    return [
        each
        for each in groups
        if with_removed or each.group.state != records_pb2.GroupRecord.REMOVED
    ]


def list_placement_groups() -> list[ResizablePlacementGroup]:
    """The cluster's resizable groups that are not removed, in every namespace."""
    return [ResizablePlacementGroup.from_hex(each.group.id) for each in summaries()]


_rays_own = Redirect(ray.util.placement_group)


def _by_caller(*args: Any, **kwargs: Any) -> Any:
    # Frame 1 is ray.util.placement_group itself.
    caller = sys._getframe(2).f_globals.get("__name__", "")
    create = _rays_own.original if caller.partition(".")[0] == "ray" else placement_group
    return create(*args, **kwargs)


def install() -> None:
    """Makes ``ray.util.placement_group`` return resizable groups in this process.

    Ray's own libraries, such as Tune, Train and Serve, still get native ones.
    """
    process.refuse_ray_client()
    hooks.activate()
    _rays_own.to(_by_caller)


def uninstall() -> None:
    """Undoes ``install()``. Resizable groups that exist keep working."""
    _rays_own.undo()
