"""What the adaptors ask of a job, and the sums that they make of its answer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from ray_pg_resize.protos.service_pb2 import GetJobReply

Amounts = Mapping[str, float]


class Job(Protocol):
    def room(self) -> GetJobReply | None:
        """None if the code that asks is outside the job."""

    def has_preempted(self, actor_id: str) -> bool: ...


def total(amounts: Iterable[Amounts]) -> dict[str, float]:
    found: dict[str, float] = defaultdict(float)
    for each in amounts:
        for name, amount in each.items():
            found[name] += amount
    return dict(found)


def capped(amounts: Amounts, most: Amounts) -> dict[str, float]:
    return {name: min(amount, most.get(name, amount)) for name, amount in amounts.items()}


def by_node(room: GetJobReply, among: Collection[str] | None = None) -> dict[str, Amounts]:
    """What the job has on each node, with what it could get there."""
    nodes = (node for node in room.nodes if among is None or node.node_id in among)
    return {node.node_id: total([node.kept, node.available]) for node in nodes}


def whole(room: GetJobReply, among: Collection[str] | None = None) -> dict[str, float]:
    return capped(total(by_node(room, among).values()), room.most)
