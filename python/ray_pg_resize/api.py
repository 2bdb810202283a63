"""Creating groups, and finding them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import ray
from ray.util.placement_group import PlacementGroup

from ray_pg_resize import creating, jobs
from ray_pg_resize.bundle import DEFAULT_NOTICE_S, Bundle, settings_of
from ray_pg_resize.client import arguments, groups, remote, session
from ray_pg_resize.compat import process
from ray_pg_resize.group import ResizablePlacementGroup, handle_for
from ray_pg_resize.protocol import DEFAULT_QUEUE, ids
from ray_pg_resize.protos import records_pb2
from ray_pg_resize.submission import context, installing, job


def placement_group(
    bundles: Sequence[Mapping[str, float]],
    strategy: str | None = None,
    name: str = "",
    lifetime: str | None = None,
    _soft_target_node_id: str | None = None,
    bundle_label_selector: Sequence[Mapping[str, str]] | None = None,
    topology_strategy: Mapping[str, str] | None = None,
    *,
    priority: int = 0,
    preemptible: bool = False,
    min_bundles: int = 0,
    notice_s: float = DEFAULT_NOTICE_S,
    queue: str | None = None,
) -> ResizablePlacementGroup:
    """Creates a resizable group. The arguments are those of ``ray.util.placement_group``.

    ``bundles`` may be empty, and then the group is CREATED on return. To get as many bundles as
    fit, start empty and call ``resize``.

    Args:
        priority: From -1,000,000 to 1,000,000. Higher priorities get room first.
        preemptible: Whether its bundles may be preempted for a higher priority, and moved for an
            equal or higher one.
        min_bundles: Preemption leaves it this many READY bundles. It does not limit your resizes.
        notice_s: How long a preempted or moved bundle may drain. With ``math.inf`` the bundle goes
            only once it is idle.
        queue: Its team's queue. By default, the one that ``RAY_PG_RESIZE_QUEUE`` names, or else
            "default".

    Examples:
        >>> pg = rpg.placement_group([{"CPU": 1}], strategy="SPREAD")
        >>> pg.wait(30)
        True
    """
    in_a_job = job.is_on()
    if not in_a_job and (queue := arguments.queue_or_the_jobs(queue)) == DEFAULT_QUEUE:
        queue = None
    given = {
        "priority": priority,
        "preemptible": preemptible,
        "min_bundles": min_bundles,
        "notice_s": notice_s,
        **({} if queue is None else {"queue": queue}),
    }
    sharing: records_pb2.Sharing | None = arguments.sharing(**given)
    # The defaults are left out, so that a job's settings apply, or any stored format will do.
    usual = settings_of(records_pb2.Sharing())
    chosen = {name: value for name, value in given.items() if value != usual.get(name)}
    if in_a_job or not chosen:
        sharing = arguments.sharing(**chosen) if chosen else None
    where = _soft_target_node_id, bundle_label_selector, topology_strategy
    role = records_pb2.RESIZABLE if in_a_job else records_pb2.ALONE
    return creating.create(role, sharing, bundles, strategy, name, lifetime, *where)


@remote.on_cluster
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
    found = ray.PlacementGroupID.from_hex(group_id)
    resizable = ids.kind_of(group_id) == ids.ANCHOR
    return ResizablePlacementGroup(found) if resizable else PlacementGroup(found)


def get_current_placement_group() -> PlacementGroup | None:
    """The group that this task or actor runs in, resizable or not. It is never a snapshot."""
    if not process.is_ray_client():
        process.connect()
        if (bundle := context.current_bundle()) and not ids.is_work_group(bundle[0]):
            return ResizablePlacementGroup.from_hex(bundle[0])
    return ray.util.get_current_placement_group()


def get_current_bundle() -> Bundle | None:
    """The bundle that this task or actor runs in, if any.

    It is None outside resizable groups, in a Serve replica, and once the bundle is removed. After
    the first call it reads only local state, so a loop can call it at every step:

        bundle = rpg.get_current_bundle()
        if bundle.state == "DRAINING" or bundle.node_draining:
            save_checkpoint()
    """
    if process.is_ray_client():
        return None
    process.connect()
    own = context.current_bundle()
    if own is None:
        return None
    group = session.current().group(own[0])
    if own[1] >= group.view.next_index:
        group.refresh()
    return group.bundle(own[1])


@remote.on_cluster
def list_placement_groups() -> list[ResizablePlacementGroup]:
    """The cluster's resizable groups that are not removed, in every namespace.

    It starts the service only on a cluster that has had one, as ``placement_group_table()`` does.
    """
    listed = (each.group for each in groups.summaries() if not jobs.is_a_jobs_own(each))
    return [ResizablePlacementGroup.from_hex(each.id) for each in listed]


def install() -> None:
    """Makes ``ray.util.placement_group`` return resizable groups in this process.

    Ray's own libraries, such as Tune, Train and Serve, still get native ones.
    """
    installing.install(placement_group, handle_for)


def uninstall() -> None:
    """Undoes ``install()``. Resizable groups that exist keep working."""
    installing.uninstall()
