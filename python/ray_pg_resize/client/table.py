"""``ray.util.placement_group_table`` for resizable groups."""

from __future__ import annotations

from typing import Any

import ray

from ray_pg_resize.bundle import STATES, resources_of
from ray_pg_resize.client import groups, session
from ray_pg_resize.compat import process
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import records_pb2, service_pb2


def _read(group_id: str) -> records_pb2.Update:
    request = service_pb2.GetGroupRequest(group_id=group_id, with_removed=True)
    return session.current().call(request).update


def _table(update: records_pb2.Update, anchor: dict[str, Any]) -> dict[str, Any]:
    group, bundles = update.group, update.bundles
    table = {
        **anchor,
        "bundles": {each.index: resources_of(each.spec) for each in bundles},
        "bundles_to_node_id": {each.index: next(iter(each.node_ids), "") for each in bundles},
        "state": records_pb2.GroupRecord.State.Name(group.state),
        "bundles_state": {each.index: STATES[each.state].value for each in bundles},
        "bundles_status": {
            each.index: "INVALID" if each.state in (each.DRAINING, each.REMOVED) else "VALID"
            for each in bundles
        },
    }
    if group.settings.job_id:
        table["name"] = group.settings.name
        table["strategy"] = records_pb2.Strategy.Name(group.settings.strategy)
    return table


def table_of(group_id: str) -> dict[str, Any]:
    process.connect()
    anchor = process.native_table(ray.PlacementGroupID.from_hex(group_id))
    return _table(_read(group_id), anchor) if anchor else {}


def fold_groups(native: dict[str, Any]) -> dict[str, Any]:
    """Ray's table of all groups, with each resizable one listed once."""
    known = {each.group.id for each in groups.summaries(with_removed=True)}
    tables = {}
    for group_id, table in native.items():
        if group_id in known:
            tables[group_id] = _table(_read(group_id), table)
        elif ids.kind_of(group_id) == ids.ANCHOR:
            # Long removed, or not yet created.
            state = "REMOVED" if table["state"] == "REMOVED" else "PENDING"
            tables[group_id] = _table(records_pb2.Update(group={"state": state}), table)
        elif ids.kind_of(group_id) == ids.FOREIGN:
            tables[group_id] = table
    return tables
