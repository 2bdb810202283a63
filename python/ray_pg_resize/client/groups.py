"""Creates, removes and lists groups, by id."""

from __future__ import annotations

import functools
import os
import uuid
from typing import Any

import ray

from ray_pg_resize._core import check_group
from ray_pg_resize.client import launch, remote, session
from ray_pg_resize.compat import process
from ray_pg_resize.compat.gcs import HEAD_RESOURCE, Gcs
from ray_pg_resize.protocol import INSTALL_VARIABLE, ids
from ray_pg_resize.protos import records_pb2, service_pb2

# An anchor reserves nothing. This is what a process without the package is shown of its bundle, in
# tables and in Ray's error for work that does not fit.
_ADVICE = (
    "this group is resizable: install ray-pg-resize, and call ray_pg_resize.install() or set "
    f"{INSTALL_VARIABLE}=1"
)


@functools.lru_cache(maxsize=1)
def _head_id(_service_run: str) -> str:
    heads = (node for node in ray.nodes() if node["Alive"] and HEAD_RESOURCE in node["Resources"])
    return next((node["NodeID"] for node in heads), "")


def _create_anchor(gcs: Gcs, group_id: str, name: str, *, detached: bool) -> None:
    """With the name and the lifetime that a native group created here would have."""
    actor_id, connection = (
        ray.get_runtime_context().get_actor_id(),
        session.current().client.connection,
    )
    gcs.create_group(
        group_id,
        name or f"rpg/{group_id[:12]}/anchor",
        {_ADVICE: 0},
        node_id=_head_id(connection.endpoint.run_id if connection else group_id),
        detached=detached,
        creator_actor_id=actor_id,
        outlives_job=actor_id is not None and gcs.is_detached(actor_id),
    )


@remote.on_cluster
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
    if is_for_work := settings.role == records_pb2.WORK:
        group_id = ids.work_group_of(job_id)
    _create_anchor(here.gcs, group_id, settings.name, detached=detached)
    request = service_pb2.CreateGroupRequest(
        group_id=group_id, settings=settings, bundles=specs, sharing=sharing
    )
    try:
        if is_for_work:  # A driver with only tasks need not hear of each bundle.
            here.client.call(request)
        else:
            request.process.CopyFrom(here.process)
            here.admit(here.client.call(request).update, joined=True)
    except BaseException:
        # The caller gets no handle. If the group was created after all, it goes with its anchor.
        process.remove_native_group(ray.PlacementGroupID.from_hex(group_id))
        raise
    here.infeasible.note_added(group_id, range(len(specs)))
    return group_id


@remote.on_cluster
def remove(group_id: str, manager: str = "") -> None:
    here = session.current()
    here.client.call(service_pb2.RemoveGroupRequest(group_id=group_id, manager=manager))
    # The service knows nothing of an anchor whose creator died before it could tell it.
    process.remove_native_group(ray.PlacementGroupID.from_hex(group_id))
    if group := here.groups.get(group_id):
        group.refresh()


@remote.on_cluster
def configure(group_id: str, sharing: records_pb2.Sharing) -> None:
    session.current().call(
        service_pb2.ConfigureRequest(
            group_id=group_id, request_id=uuid.uuid4().hex, sharing=sharing
        )
    )


@remote.on_cluster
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


@remote.on_cluster
def queue_statuses(patience_s: float | None = None) -> service_pb2.QueuesReply:
    """It starts the service only on a cluster that has had one."""
    process.connect()
    if not launch.has_ever_run():
        return service_pb2.QueuesReply()
    answer: service_pb2.QueuesReply = session.current().client.call(
        service_pb2.ListQueuesRequest(), patience_s
    )
    return answer


def queue_exists(name: str, patience_s: float | None = None) -> bool:
    return any(each.settings.name == name for each in queue_statuses(patience_s).queues)


@remote.on_cluster
def survey() -> service_pb2.SurveyReply:
    answer: service_pb2.SurveyReply = session.current().client.call(service_pb2.SurveyRequest())
    return answer


@remote.on_cluster
def preview(group_id: str, **request: Any) -> service_pb2.PreviewReply:
    client = session.current().client
    client.call(service_pb2.ExplainRequest(group_id=group_id))  # It reads the nodes anew.
    answer: service_pb2.PreviewReply = client.call(
        service_pb2.PreviewRequest(group_id=group_id, **request)
    )
    return answer
