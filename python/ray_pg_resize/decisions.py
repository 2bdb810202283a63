"""The history's entries, as values and as sentences."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from ray_pg_resize.bundle import DrainReason, settings_of, unix_seconds
from ray_pg_resize.protos import records_pb2
from ray_pg_resize.text import (
    bundles_named,
    group_named,
    printable,
    queue_in_words,
    sharing_in_words,
)

_Decision, _Cause = records_pb2.Decision, records_pb2.Cause
_MOST_ACTORS_NAMED = 10
_PARTICIPLES = {
    _Decision.ADDED: "added",
    _Decision.READY: "ready",
    _Decision.NOTICE: "given notice",
    _Decision.SPARED: "spared",
    _Decision.PREEMPTED: "preempted",
    _Decision.MOVED: "moved",
    _Decision.TRANSFERRED: "transferred",
    _Decision.REMOVED: "removed",
    _Decision.LOST: "lost",
    _Decision.SETTINGS_CHANGED: "changed",
    _Decision.GROUP_CREATED: "created",
    _Decision.GROUP_REMOVED: "removed",
    _Decision.NODE_DRAINED: "drained",
    _Decision.NODE_RESUMED: "resumed",
    _Decision.QUEUE_CHANGED: "set",
    _Decision.QUEUE_REMOVED: "removed",
}
_ORIGINS = {
    _Cause.NODE_DRAIN: " to empty the node",
    _Cause.OWNER_GONE: " because the group's owner ended, or its anchor was removed",
    _Cause.CANCELLATION: " because someone removed what waited for it in Ray",
}


@dataclass(frozen=True, kw_only=True)
class HistoryEntry:
    """One thing that the service decided. ``str()`` gives it as a line of text."""

    #: In Unix seconds.
    time: float
    #: For bundles: ADDED, READY, NOTICE (a drain began), SPARED, PREEMPTED, MOVED, TRANSFERRED,
    #: REMOVED or LOST. For a group: GROUP_CREATED, SETTINGS_CHANGED or GROUP_REMOVED. For a node:
    #: NODE_DRAINED or NODE_RESUMED. For a queue: QUEUE_CHANGED or QUEUE_REMOVED.
    event: str
    #: None for a node's or a queue's events, as are the next two.
    group_id: str | None
    #: The group's name.
    group_name: str | None
    #: The group's priority at the time.
    priority: int | None
    #: The queue that changed, or that the group named.
    queue: str | None
    #: The bundles' indexes.
    bundles: list[int]
    #: Of the bundles, or of their first parts. None if they had none.
    node_id: str | None
    #: Why the bundles drain or went.
    reason: DrainReason | None
    #: When a notice ends, in Unix seconds.
    deadline: float | None
    #: The actors that were ended. Ray may have restarted some.
    actor_ids: list[str]
    #: The job that asked for it. None for what the service or ``pg.autoscale`` decided.
    job_id: str | None
    #: The group that it was done for: its ``group_id``, ``name``, ``priority`` and ``job_id``.
    for_group: dict[str, Any] | None
    #: What ``pg.sharing`` gave from then on.
    settings: dict[str, Any] | None
    #: All this as a sentence.
    text: str

    def __str__(self) -> str:
        return f"{date_and_time(self.time)}  {self.event:<16}  {self.text}"


def date_and_time(unix_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_s))


def _party(party: records_pb2.Party) -> str:
    return group_named(party.name, party.group_id, party.priority, party.queue)


def cause_in_words(cause: records_pb2.Cause, *, transferred: bool = False) -> str:
    """To follow a verb, as in "was preempted". It is empty, or starts with a space."""
    words = _ORIGINS.get(cause.origin, "")
    if cause.HasField("for_group"):
        party = cause.for_group
        words += f" {'to' if transferred else 'for'} {_party(party)} of job {party.job_id}"
    return words + f" at the request of job {cause.job_id}" * bool(cause.job_id)


def _subject(decision: records_pb2.Decision) -> str:
    nodes = " and ".join(node_id[:8] for node_id in dict.fromkeys(decision.node_ids))
    if not decision.group.group_id:
        return f"queue {decision.group.queue!r}" if decision.group.queue else f"node {nodes}"
    if not decision.indexes:
        return _party(decision.group)
    where = f" on node {nodes}" * bool(nodes)
    return f"{bundles_named(decision.indexes)} of {_party(decision.group)}{where}"


def _sentence(decision: records_pb2.Decision) -> str:
    subject, transferred = _subject(decision), decision.reason == records_pb2.TRANSFERRED
    words = f"{subject[0].upper()}{subject[1:]} {'were' if decision.indexes[1:] else 'was'} "
    words += _PARTICIPLES[decision.event]
    if decision.event == _Decision.NOTICE:
        deadline = unix_seconds(decision.deadline_ms)
        words += f" until {date_and_time(deadline) if deadline else 'idle'}"
        words += f" ({records_pb2.DrainReason.Name(decision.reason)})"
    if decision.HasField("waited_s"):
        words += f" after {decision.waited_s:.1f} s"
    words += f"{cause_in_words(decision.cause, transferred=transferred)}."
    if decision.HasField("sharing"):
        words += f" It has {sharing_in_words(decision.sharing)}."
    if decision.HasField("queue"):
        words += f" It has {queue_in_words(decision.queue)}."
    if actors := decision.actor_ids:
        more = len(actors) - _MOST_ACTORS_NAMED
        words += (
            f" This ended actor{'s' * bool(actors[1:])} {', '.join(actors[:_MOST_ACTORS_NAMED])}"
        )
        words += f" and {more} more." if more > 0 else "."
    return printable(words)


def party_data(party: records_pb2.Party) -> dict[str, Any]:
    return {name: getattr(party, name) for name in ("group_id", "name", "priority", "job_id")}


def entry_of(decision: records_pb2.Decision) -> HistoryEntry:
    group, cause = decision.group, decision.cause
    reason = DrainReason(records_pb2.DrainReason.Name(decision.reason))
    return HistoryEntry(
        time=decision.at_ms / 1000,
        event=_Decision.Event.Name(decision.event),
        group_id=group.group_id or None,
        group_name=group.name if group.group_id else None,
        priority=group.priority if group.group_id else None,
        queue=group.queue or None,
        bundles=list(decision.indexes),
        node_id=next(iter(decision.node_ids), None),
        reason=reason if decision.HasField("reason") else None,
        deadline=unix_seconds(decision.deadline_ms),
        actor_ids=list(decision.actor_ids),
        job_id=cause.job_id or None,
        for_group=party_data(cause.for_group) if cause.HasField("for_group") else None,
        settings=settings_of(decision.sharing) if decision.HasField("sharing") else None,
        text=_sentence(decision),
    )
