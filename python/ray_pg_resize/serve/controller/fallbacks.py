"""Changes a bundle that has no room for one of the shapes that its deployment falls back on.

As for Ray's actors, the first shape that has room wins. Failing that, the bundle waits in the first
that some node could hold.
"""

from __future__ import annotations

from collections.abc import Mapping

import ray

from ray_pg_resize.client import session
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.client.sizing import Shape
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.serve import capacity
from ray_pg_resize.serve.plan import Kind

_UNDER_WAY = service_pb2.Explanation.PLACING, service_pb2.Explanation.CLEARING


def better_shapes(
    group: CachedGroup, kind: Kind, unplaced: Mapping[int, Shape]
) -> dict[int, Shape]:
    """By index. Room is promised to one bundle at a time."""
    client = session.current().client
    explanations = client.call(service_pb2.ExplainRequest(group_id=group.id)).explanations
    stuck = {
        index for each in explanations if each.obstacle not in _UNDER_WAY for index in each.indexes
    }
    unplaced = {index: shape for index, shape in unplaced.items() if index in stuck}
    specs = {shape: records_pb2.BundleSpec.FromString(shape) for shape in kind if unplaced}
    for shape, spec in specs.items():
        preview = service_pb2.PreviewRequest(
            group_id=group.id, manager=group.settings.manager, add={"bundles": [spec]}
        )
        if not client.call(preview).would_wait:
            return {} if shape in unplaced.values() else {max(unplaced): shape}
    nodes = [node for node in ray.nodes() if node["Alive"] and unplaced]
    best = next((shape for shape in specs if not any(capacity.lacks(specs[shape], nodes))), kind[0])
    return {index: best for index, shape in unplaced.items() if shape != best}
