"""``ray.util.placement_group_table`` for resizable groups."""

from __future__ import annotations

from typing import Any

import ray

from ray_pg_resize.bundle import STATES, resources_of
from ray_pg_resize.compat import process
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.worker import _view, session


def _table(group_id: str, anchor: dict[str, Any]) -> dict[str, Any]:
    request = service_pb2.GetGroupRequest(group_id=group_id, with_removed=True)
    update = session.current().call(request).update
    group, bundles = update.group, update.bundles
    table = {
        **anchor,
        "placement_group_id": group_id,
        "bundles": {each.index: resources_of(each.spec) for each in bundles},
        "bundles_to_node_id": {each.index: next(iter(each.node_ids), "") for each in bundles},
        "state": records_pb2.GroupRecord.State.Name(group.state),
        "bundles_state": {each.index: STATES[each.state].value for each in bundles},
        "bundles_status": {
            each.index: "INVALID" if each.state in (each.DRAINING, each.REMOVED) else "VALID"
            for each in bundles
        },
    }
    if group.HasField("settings") and group.settings.job_id:
        table["name"] = group.settings.name
        table["strategy"] = records_pb2.Strategy.Name(group.settings.strategy)
    return table


def table_of(group_id: str) -> dict[str, Any]:
    process.connect()
    anchor = process.native_table(ray.PlacementGroupID.from_hex(group_id))
    return _table(group_id, anchor) if anchor else {}


def fold_groups(native: dict[str, Any]) -> dict[str, Any]:
    """Ray's table of all groups, with each resizable one listed once."""
    tables = {}
    for group_id, table in native.items():
        kind = _view.kind_of(group_id)
        if kind in (_view.FOREIGN, _view.ANCHOR):
            tables[group_id] = _table(group_id, table) if kind == _view.ANCHOR else table
    return tables
