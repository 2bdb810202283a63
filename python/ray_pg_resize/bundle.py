"""The plain values that groups and queues hand out."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray_pg_resize.protos import records_pb2, service_pb2

DEFAULT_NOTICE_S = 30.0
# A drain with this deadline has none.
_NEVER_MS = 2**63 - 1


class _Named(str, enum.Enum):
    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


class BundleState(_Named):
    """PENDING, READY, RESCHEDULING, DRAINING or REMOVED.

    Each compares equal to its name, so ``bundle.state == "READY"`` works.
    """

    PENDING = "PENDING"
    READY = "READY"
    RESCHEDULING = "RESCHEDULING"
    DRAINING = "DRAINING"
    REMOVED = "REMOVED"


class DrainReason(_Named):
    """REQUESTED, TRANSFERRED, PREEMPTED or MOVED. Each compares equal to its name.

    Only a drain of the last two kinds is ever called off.
    """

    REQUESTED = "REQUESTED"
    PREEMPTED = "PREEMPTED"
    MOVED = "MOVED"
    TRANSFERRED = "TRANSFERRED"


# By their numbers in the protocol.
STATES: dict[int, BundleState] = {
    records_pb2.BundleRecord.State.Value(state.name): state for state in BundleState
}


@dataclass(frozen=True)
class Bundle:
    """One reservation in a group, as it was when it was read."""

    #: It never changes, and is never used again in the group.
    index: int
    #: What it reserves.
    resources: dict[str, float]
    #: Whether it waits, runs work or drains.
    state: BundleState
    #: None while it waits to be placed. Of a bundle on several nodes, its first part's.
    node_id: str | None
    #: Ray was told that its node will go.
    node_draining: bool
    #: A moment ago no actor lived in it and no task was outstanding on it. Drain to be sure.
    idle: bool
    #: Why its transfer could not keep the reservation, if it could not.
    placed_anew: str | None = field(default=None, kw_only=True, repr=False)
    #: Why it drains or, once it is removed, why it did.
    drain_reason: DrainReason | None = field(default=None, kw_only=True, repr=False)
    #: When its work will be ended, in Unix seconds: by its drain or with its node, if either says.
    deadline: float | None = field(default=None, kw_only=True, repr=False)
    #: What it has on each node, by id, if it is on several. Only Serve's bundles can be.
    by_node: dict[str, dict[str, float]] | None = field(default=None, kw_only=True, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        reason = state.get("drain_reason")
        vars(self).update(state, drain_reason=reason and DrainReason(reason))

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


def shares_of(
    parts: Iterable[Mapping[str, float]], node_ids: Sequence[str]
) -> dict[str, dict[str, float]] | None:
    if len(set(node_ids)) < 2:
        return None
    shares: dict[str, dict[str, float]] = {}
    for part, node_id in zip(parts, node_ids, strict=True):
        shares[node_id] = total_of([shares.get(node_id, {}), part])
    return shares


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


def unix_seconds(time_ms: int) -> float | None:
    return None if time_ms in (0, _NEVER_MS) else time_ms / 1000


def _drain_reason(record: records_pb2.BundleRecord) -> DrainReason | None:
    if record.state not in (record.DRAINING, record.REMOVED) or not record.drain_deadline_ms:
        return None
    if record.HasField("yields"):
        return DrainReason(records_pb2.DrainReason.Name(record.yields.reason))
    leaving = record.transfer.stage in (record.transfer.LEAVING, record.transfer.EVICTED)
    return DrainReason.TRANSFERRED if leaving else DrainReason.REQUESTED


def is_handed_back(record: records_pb2.BundleRecord) -> bool:
    """Its owner has removed it, and sees it so, but its carrier is on its way to another group."""
    return (
        record.state == record.DRAINING
        and record.transfer.stage in (record.transfer.LEAVING, record.transfer.EVICTED)
        and record.HasField("yields")
        and (record.yields.reason, record.yields.group_id) == (records_pb2.REQUESTED, "")
    )


def _deadline(record: records_pb2.BundleRecord) -> float | None:
    if record.state == record.REMOVED or not (record.drain_deadline_ms or record.node_draining):
        return None
    evicted = record.transfer.stage == record.transfer.EVICTED and record.transfer.evicted_ms
    times = evicted or record.drain_deadline_ms, record.node_deadline_ms
    return min(filter(None, map(unix_seconds, times)), default=None)


def fields_of(record: records_pb2.BundleRecord) -> dict[str, Any]:
    """A Bundle's fields, but for ``idle``."""
    return {
        "index": record.index,
        "resources": resources_of(record.spec),
        "state": STATES[record.state],
        "node_id": record.node_ids[0] if record.node_ids else None,
        "node_draining": record.node_draining,
        "placed_anew": why_placed_anew(record),
        "drain_reason": _drain_reason(record),
        "deadline": _deadline(record),
        "by_node": shares_of((part.resources for part in record.spec.parts), record.node_ids),
    }


def counts_of(bundles_by_state: Iterable[int]) -> dict[BundleState, int]:
    """From a GroupSummary."""
    return {STATES[number]: count for number, count in enumerate(bundles_by_state)}


def settings_of(sharing: records_pb2.Sharing) -> dict[str, Any]:
    """Those that ``configure`` takes."""
    return {
        "priority": sharing.priority,
        "preemptible": sharing.preemptible,
        "min_bundles": sharing.min_bundles,
        "notice_s": sharing.notice_s if sharing.HasField("notice_s") else DEFAULT_NOTICE_S,
        **({"queue": sharing.queue} if sharing.queue else {}),
        **({"limit": _sorted(sharing.limit.resources)} if sharing.limit.resources else {}),
    }


def _sorted(amounts: Mapping[str, float]) -> dict[str, float]:
    return dict(sorted(amounts.items()))


def queues_data(answer: service_pb2.QueuesReply) -> dict[str, dict[str, Any]]:
    return {
        each.settings.name: {
            "guarantee": _sorted(each.guarantee),
            "limit": _sorted(each.settings.limit),
            "weight": each.settings.weight,
            "priority": each.settings.priority,
            "max_notice_s": each.settings.max_notice_s,
            "share": _sorted(each.share),
            "held": _sorted(each.held),
            "borrowed": {
                name: round(max(amount - each.guarantee[name], 0.0), 4)
                for name, amount in _sorted(each.held).items()
            },
            "waiting": _sorted(each.waiting),
        }
        for each in answer.queues
    }
