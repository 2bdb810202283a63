"""Puts the core's reasons for waiting into words, with what the cluster autoscaler is doing."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from ray_pg_resize.bundle import resources_of
from ray_pg_resize.compat.gcs import NodeType
from ray_pg_resize.protos import records_pb2, service_pb2

_Reason = service_pb2.Explanation


def ranges(indexes: Iterable[int]) -> str:
    """Ascending indexes, as "0, 2-5"."""
    runs = itertools.groupby(enumerate(indexes), lambda pair: pair[1] - pair[0])
    spans = [[index for _, index in run] for _, run in runs]
    return ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def type_holds(node_type: NodeType, resources: Mapping[str, float]) -> bool:
    # A node type seldom states its memory, which is found when the node starts.
    return all(
        node_type.resources.get(name, amount if name == "memory" else 0) >= amount
        for name, amount in resources.items()
    )


def _suitable(spec: records_pb2.BundleSpec, node_types: Sequence[NodeType]) -> list[NodeType]:
    together = spec.strategy == records_pb2.STRICT_PACK
    needs = [resources_of(spec)] if together else [dict(part.resources) for part in spec.parts]
    return [each for each in node_types if all(type_holds(each, need) for need in needs)]


def can_never_fit(reason: service_pb2.Explanation, node_types: Sequence[NodeType]) -> bool:
    return reason.obstacle in (_Reason.TOO_LARGE, _Reason.SELECTOR) and not any(
        each.may_add for each in _suitable(reason.spec, node_types)
    )


def _autoscaler_note(reason: service_pb2.Explanation, node_types: Sequence[NodeType]) -> str:
    stuck_on_node = reason.text.startswith("STRICT_PACK")
    if not node_types or reason.obstacle == _Reason.PLACING or stuck_on_node:
        return ""
    suitable = _suitable(reason.spec, node_types)
    for verb, names in (
        ("is adding", [each.name for each in suitable if each.adding]),
        ("may add", [each.name for each in suitable if each.may_add]),
    ):
        if names:
            return f" The autoscaler {verb} a node that is large enough ({', '.join(names)})."
    if suitable:
        return " The autoscaler has reached max_workers for every node type that is large enough."
    return " The autoscaler has no node type that is large enough."


def in_words(reason: service_pb2.Explanation, node_types: Sequence[NodeType]) -> str:
    subject = "Bundle {} {} waits" if len(reason.indexes) == 1 else "Bundles {} {} wait; for each"
    shape = ", ".join(f"{name!r}: {amount:.14g}" for name, amount in resources_of(reason.spec).items())
    subject = subject.format(ranges(reason.indexes), f"{{{shape}}}")
    return f"{subject}: {reason.text}{_autoscaler_note(reason, node_types)}"
