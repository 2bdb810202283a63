"""Creates, removes and lists groups, by id."""

from __future__ import annotations

import os
from typing import Any

import ray

from ray_pg_resize._core import check_group
from ray_pg_resize.client import launch, session
from ray_pg_resize.compat import process
from ray_pg_resize.compat.gcs import HEAD_RESOURCE, Gcs
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import records_pb2, service_pb2


def _create_anchor(gcs: Gcs, group_id: str, name: str, *, detached: bool) -> None:
    """With the name and the lifetime that a native group created here would have."""
    actor_id = ray.get_runtime_context().get_actor_id()
    gcs.create_group(
        group_id,
        name or f"rpg/{group_id[:12]}/anchor",
        {HEAD_RESOURCE: 0.0001},
        detached=detached,
        creator_actor_id=actor_id,
        outlives_job=actor_id is not None and gcs.is_detached(actor_id),
    )


def create(
    settings: records_pb2.GroupSettings,
    specs: list[records_pb2.BundleSpec],
    *,
    detached: bool,
    sharing: records_pb2.Sharing | None = None,
) -> str:
    if why := check_group(settings, specs):
        raise ValueError(why)
    here = session.current()
    if here.client.connection is None:
        # Start the service first, so that one that cannot start leaves no anchor behind.
        here.client.locate(here.client.patience_s, start=True)
    job_id = ray.get_runtime_context().get_job_id()
    group_id = ids.make_group_id(os.urandom(6).hex(), job_id, bool(settings.manager))
    _create_anchor(here.gcs, group_id, settings.name, detached=detached)
    request = service_pb2.CreateGroupRequest(
        group_id=group_id, settings=settings, bundles=specs, process=here.process, sharing=sharing
    )
    try:
        here.admit(here.client.call(request).update, joined=True)
    except BaseException:
        # The caller gets no handle. If the group was created after all, it goes with its anchor.
        process.remove_native_group(ray.PlacementGroupID.from_hex(group_id))
        raise
    here.infeasible.note_added(group_id, range(len(specs)))
    return group_id


def remove(group_id: str, manager: str = "") -> None:
    here = session.current()
    here.client.call(service_pb2.RemoveGroupRequest(group_id=group_id, manager=manager))
    # The service knows nothing of an anchor whose creator died before it could tell it.
    process.remove_native_group(ray.PlacementGroupID.from_hex(group_id))
    if group := here.groups.get(group_id):
        group.refresh()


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


def survey() -> service_pb2.Answer:
    return session.current().client.call(service_pb2.SurveyRequest())


def preview(group_id: str, **request: Any) -> service_pb2.Answer:
    client = session.current().client
    client.call(service_pb2.ExplainRequest(group_id=group_id))  # It reads the nodes anew.
    return client.call(service_pb2.PreviewRequest(group_id=group_id, **request))
