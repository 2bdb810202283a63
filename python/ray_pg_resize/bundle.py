"""The plain values that a group hands out."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray_pg_resize.protos import records_pb2


class BundleState(str, enum.Enum):
    """Each compares equal to its name, so ``bundle.state == "READY"`` works."""

    PENDING = "PENDING"
    READY = "READY"
    RESCHEDULING = "RESCHEDULING"
    DRAINING = "DRAINING"
    REMOVED = "REMOVED"

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


# By their numbers in the protocol.
STATES: dict[int, BundleState] = {
    records_pb2.BundleRecord.State.Value(state.name): state for state in BundleState
}


@dataclass(frozen=True)
class Bundle:
    """One reservation in a group, as it was when it was read."""

    index: int
    resources: dict[str, float]
    state: BundleState
    #: None while it waits to be placed.
    node_id: str | None
    #: Ray was told that its node will go.
    node_draining: bool
    #: A moment ago no actor lived in it and no task was outstanding on it. Drain to be sure.
    idle: bool
    #: Why its transfer could not keep the reservation, if it could not.
    placed_anew: str | None = field(default=None, kw_only=True, repr=False)

    def __hash__(self) -> int:
        return hash((self.index, self.state, self.node_id))


@dataclass(frozen=True, eq=False)
class BundleEvent(Bundle):
    """A bundle as one change left it. Events do not track ``idle``, which is always False."""

    #: ``pg.watch(since=version)`` goes on after this event.
    version: int
    #: It describes how things stand, and any number of changes may have led here.
    snapshot: bool


class Resized(NamedTuple):
    """The indexes that ``pg.resize()`` added, and removed or began to drain."""

    added: list[int]
    removed: list[int]


def total_of(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for part in parts:
        for name, amount in part.items():
            total[name] = total.get(name, 0.0) + amount
    return dict(sorted(total.items()))


def resources_of(spec: records_pb2.BundleSpec) -> dict[str, float]:
    return total_of(part.resources for part in spec.parts)


_PLACED_ANEW = {
    records_pb2.Transfer.LOST: "its reservation was lost while it was being transferred",
    records_pb2.Transfer.GIVEN_UP: (
        "work from the group that transferred it could be ended only by removing its reservation"
    ),
}


def why_placed_anew(record: records_pb2.BundleRecord) -> str | None:
    return _PLACED_ANEW.get(record.transfer.stage) if record.HasField("transfer") else None


def fields_of(record: records_pb2.BundleRecord) -> dict[str, Any]:
    """A Bundle's fields, but for ``idle``."""
    return {
        "index": record.index,
        "resources": resources_of(record.spec),
        "state": STATES[record.state],
        "node_id": record.node_ids[0] if record.node_ids else None,
        "node_draining": record.node_draining,
        "placed_anew": why_placed_anew(record),
    }


def counts_of(bundles_by_state: Iterable[int]) -> dict[BundleState, int]:
    """From a GroupSummary."""
    return {STATES[number]: count for number, count in enumerate(bundles_by_state)}
