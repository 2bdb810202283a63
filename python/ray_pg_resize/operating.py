"""For whoever runs the cluster: what has happened, and emptying nodes."""

from __future__ import annotations

import datetime
import re
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from ray_pg_resize.client import arguments, launch, remote, session
from ray_pg_resize.compat import process
from ray_pg_resize.decisions import HistoryEntry, entry_of, party_data
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import service_pb2
from ray_pg_resize.submission.context import required_group_id

_LONGEST_NAME = 1024


def _id_in_hex(value: Any, kind: Any, what: str, digits: str) -> str:
    text = value.hex() if isinstance(value, kind) else arguments.text(value, what).strip().lower()
    if not re.fullmatch(f"[0-9a-f]{{{digits}}}", text):
        count = digits.replace(",", " to ")
        raise ValueError(f"Invalid {what} {text[:80]!r}: it must have {count} hex digits.")
    return text


@remote.on_cluster
def history(
    group: PlacementGroup | str | None = None,
    *,
    since: float | datetime.datetime | None = None,
    actor_id: str | ray.ActorID | None = None,
    queue: str | None = None,
) -> list[HistoryEntry]:
    """What the service has decided, oldest first: all of it, or what matches every argument given.

    Args:
        group: A group, its name, or the start of its id. It may have been removed.
        since: In Unix seconds, or as a datetime.
        actor_id: Only what ended this actor. The start of its id will do.
        queue: Only what happened to this queue, and to the groups that were in it at the time.

    Examples:
        >>> [entry.event for entry in rpg.history(pg)]
        ['GROUP_CREATED', 'ADDED', 'READY']
    """
    request = service_pb2.GetHistoryRequest()
    if isinstance(group, str):
        if not 0 < len(arguments.text(group, "group")) <= _LONGEST_NAME:
            raise ValueError(f"Invalid group: a name has 1 to {_LONGEST_NAME} characters.")
        request.group = group
    elif group is not None:
        request.group = required_group_id(group)
    if since is not None:
        request.since_ms = arguments.unix_ms(since, "since")
    if queue is not None:
        request.queue = arguments.sharing(queue=queue).queue
    if actor_id is not None:
        request.actor_id = _id_in_hex(actor_id, ray.ActorID, "actor_id", "6,32")
    process.connect()
    if not launch.has_ever_run():
        return []
    return list(map(entry_of, session.current().client.call(request).decisions))


@remote.on_cluster
def occupants(
    node_id: str, drain_timeout_s: float | None, *, dry_run: bool
) -> list[dict[str, Any]]:
    """``drain_node`` without its checks, and with only its ``groups``."""
    request = service_pb2.DrainNodeRequest(
        node_id=node_id, drain_timeout_s=drain_timeout_s, dry_run=dry_run
    )
    return [
        {
            **party_data(each.group),
            "bundles": list(each.indexes),
            "outlook": each.Outlook.Name(each.outlook),
            "busy": each.busy,
        }
        for each in session.current().client.call(request).occupants
    ]


@remote.on_cluster
def drain_node(
    node_id: str | ray.NodeID, *, drain_timeout_s: float | None = None, dry_run: bool = False
) -> dict[str, Any]:
    """Keeps new bundles off a node, and moves every group's off it. It returns at once.

    Each bundle drains once its replacement has room, by default for its group's ``notice_s``. The
    result says what was on the node: ``groups``, each with its bundles' ``outlook``, and the
    ``actors`` and ``native_groups`` that are not this package's to move.

    Examples:
        >>> report = rpg.drain_node(pg.bundles()[0].node_id, dry_run=True)
        >>> [each["bundles"] for each in report["groups"] if each["group_id"] == pg.id.hex()]
        [[0]]
    """
    node_id = _id_in_hex(node_id, ray.NodeID, "node_id", "56")
    if drain_timeout_s is not None:
        drain_timeout_s = arguments.seconds(drain_timeout_s, "drain_timeout_s")
    dry_run, here = arguments.flag(dry_run, "dry_run"), session.current()
    if not any(node["NodeID"] == node_id and node["Alive"] for node in ray.nodes()):
        raise ValueError(f"Invalid node_id {node_id!r}: no live node has it.")
    actors = [
        each
        for each in here.gcs.actors_on(node_id)
        if ids.kind_of(each.pop("placement_group_id")) != ids.CARRIER
    ]
    native_groups = [
        {"group_id": group_id, "name": table["name"]}
        for group_id, table in process.native_table().items()
        if ids.kind_of(group_id) == ids.FOREIGN and table["state"] != "REMOVED"
        if node_id in table["bundles_to_node_id"].values()
    ]
    groups = occupants(node_id, drain_timeout_s, dry_run=dry_run)
    return {"node_id": node_id, "groups": groups, "actors": actors, "native_groups": native_groups}


@remote.on_cluster
def resume_node(node_id: str | ray.NodeID) -> bool:
    """Undoes ``drain_node``, and returns whether the node was drained.

    The moves that still wait for room are called off. Bundles that have left do not come back.

    Examples:
        >>> rpg.resume_node(pg.bundles()[0].node_id)
        False
    """
    request = service_pb2.ResumeNodeRequest(
        node_id=_id_in_hex(node_id, ray.NodeID, "node_id", "56")
    )
    return bool(session.current().client.call(request).was_drained)
