"""``ray.util.placement_group_table`` for resizable groups."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import Any

import ray

from ray_pg_resize.bundle import STATES, is_handed_back, resources_of, total_of
from ray_pg_resize.client import groups, remote, session
from ray_pg_resize.compat import process
from ray_pg_resize.errors import GroupRemovedError
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import records_pb2, service_pb2


def _read(group_id: str) -> records_pb2.Update:
    request = service_pb2.GetGroupRequest(group_id=group_id, with_removed=True)
    update: records_pb2.Update = session.current().call(request).update
    for record in filter(is_handed_back, update.bundles):
        record.state = record.REMOVED
    return update


@functools.lru_cache(maxsize=1024)
def _obstacles(group_id: str, _version: int, _second: int) -> frozenset[int]:
    """Each question has the service read the whole cluster, and programs poll tables."""
    answer = session.current().client.call(service_pb2.ExplainRequest(group_id=group_id))
    return frozenset(each.obstacle for each in answer.explanations)


def _scheduling_state(group: records_pb2.GroupRecord, bundles: Sequence[Any]) -> str:
    """Of a group with bundles that wait, in Ray's words."""
    kinds = service_pb2.Explanation
    try:
        obstacles = _obstacles(group.id, group.version, int(time.monotonic()))
    except GroupRemovedError:
        return "REMOVED"
    infeasible = obstacles & {kinds.TOO_LARGE, kinds.SELECTOR, kinds.STRATEGY, kinds.DRAINING}
    if infeasible or (obstacles & {kinds.BATCH, kinds.BUSY} and _needs_other_nodes(group, bundles)):
        return "INFEASIBLE"
    return "SCHEDULING_STARTED" if obstacles <= {kinds.PLACING} else "NO_RESOURCES"


def _needs_other_nodes(group: records_pb2.GroupRecord, bundles: Sequence[Any]) -> bool:
    """Whether Ray would say so of a native group with that strict strategy."""
    needs = [resources_of(each.spec) for each in bundles if each.state < each.DRAINING]
    totals = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if group.settings.strategy == records_pb2.STRICT_SPREAD:
        return len(needs) > len(totals)
    whole = total_of(needs).items()
    return group.settings.strategy == records_pb2.STRICT_PACK and not any(
        all(total.get(name, 0) >= amount for name, amount in whole) for total in totals
    )


def _under_old_indexes(bundles: Sequence[Any]) -> list[Any]:
    """For each index of a FIXED group, the newest bundle that has a node, or else the newest."""
    chosen = {}
    for each in sorted(bundles, key=lambda b: (b.state != b.REMOVED, bool(b.node_ids), b.index)):
        if each.HasField("origin"):
            each.index = each.origin
            each.state = each.RESCHEDULING if each.state == each.PENDING else each.state
        chosen[each.index] = each
    return [chosen[index] for index in sorted(chosen)]


def _table(
    update: records_pb2.Update, anchor: dict[str, Any], *, own_indexes: bool = False
) -> dict[str, Any]:
    group = update.group
    bundles = update.bundles if own_indexes else _under_old_indexes(update.bundles)
    live = [each for each in bundles if each.state != each.REMOVED]
    states = {each.index: STATES[each.state].value for each in bundles}
    state = records_pb2.GroupRecord.State.Name(group.state)
    table = {
        **anchor,
        "bundles": {index: {} for index in states}
        | {each.index: resources_of(each.spec) for each in live},
        "bundles_to_node_id": dict.fromkeys(states, "")
        | {each.index: each.node_ids[0] for each in live if each.node_ids},
        "state": "RESCHEDULING" if "RESCHEDULING" in states.values() else state,
        "bundles_state": states,
        "bundles_status": {
            each.index: "INVALID" if each.state in (each.DRAINING, each.REMOVED) else "VALID"
            for each in bundles
        },
    }
    if any(not each.node_ids for each in live):
        table["stats"] = anchor["stats"] | {"scheduling_state": _scheduling_state(group, live)}
    if group.settings.job_id:
        table["name"] = group.settings.name
        table["strategy"] = records_pb2.Strategy.Name(group.settings.strategy)
    else:  # Long removed, or not yet created. The anchor's own would mislead.
        table["name"] = "" if table["name"].startswith("rpg/") else table["name"]
        table["strategy"] = None
        if state == "PENDING":
            table["stats"] = anchor["stats"] | {"scheduling_state": "QUEUED"}
    return table


def table_of(anchor: dict[str, Any]) -> dict[str, Any]:
    """From Ray's table of its anchor."""
    return _table(_read(anchor["placement_group_id"]), anchor)


def table_of_snapshot(snapshot_id: str, group_id: str, indexes: Sequence[int]) -> dict[str, Any]:
    anchor = process.native_table(ray.PlacementGroupID.from_hex(group_id))
    table = _table(_read(group_id), anchor, own_indexes=True)
    # The table forgets bundles that are long removed.
    gone = {
        "bundles": {},
        "bundles_to_node_id": "",
        "bundles_state": "REMOVED",
        "bundles_status": "INVALID",
    }
    for key, default in gone.items():
        table[key] = {new: table[key].get(index, default) for new, index in enumerate(indexes)}
    if "RESCHEDULING" not in table["bundles_state"].values() and table["state"] != "REMOVED":
        table.update(state="CREATED", stats=table["stats"] | {"scheduling_state": "FINISHED"})
    return table | {"placement_group_id": snapshot_id, "name": ""}


def fold_groups(native: dict[str, Any]) -> dict[str, Any]:
    """Ray's table of all groups, with each resizable one listed once."""
    known = {each.group.id for each in groups.summaries(with_removed=True)}
    tables = {}
    for group_id, table in native.items():
        if ids.is_work_group(group_id):
            continue
        if group_id in known:
            tables[group_id] = _table(_read(group_id), table)
        elif ids.kind_of(group_id) == ids.ANCHOR:
            # Long removed, or not yet created.
            state = "REMOVED" if table["state"] == "REMOVED" else "PENDING"
            tables[group_id] = _table(records_pb2.Update(group={"state": state}), table)
        elif ids.kind_of(group_id) == ids.FOREIGN:
            tables[group_id] = table
    return tables


@remote.on_cluster
def all_tables() -> dict[str, Any]:
    return fold_groups(process.native_table())
