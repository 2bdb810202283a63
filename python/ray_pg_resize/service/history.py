"""Keeps the core's latest decisions, for the journal's compactions and for those who ask."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterable, Iterator

from ray_pg_resize.protocol import DEFAULT_QUEUE, ids
from ray_pg_resize.protos import records_pb2, service_pb2

Decision = records_pb2.Decision
_ROUTINE = Decision.ADDED, Decision.READY, Decision.GROUP_CREATED, Decision.GROUP_REMOVED
_SHORTEST_ID = 6


class _Ring:
    """The latest that fit in so many bytes, serialized, each after its number."""

    def __init__(self, most_bytes: int) -> None:
        self._left = most_bytes
        self.kept: deque[tuple[int, bytes]] = deque()

    def add(self, decision: Decision) -> None:
        serialized = decision.SerializeToString()
        self.kept.append((decision.number, serialized))
        self._left -= len(serialized)
        while self._left < 0 and len(self.kept) > 1:
            self._left += len(self.kept.popleft()[1])


def _is_routine(decision: Decision) -> bool:
    asked_for = decision.reason == records_pb2.REQUESTED and decision.HasField("reason")
    return not decision.actor_ids and (asked_for or decision.event in _ROUTINE)


def _is_within_a_job(decision: Decision) -> bool:
    """A job's bundles and FIXED groups come and go with its tasks."""
    party = decision.group
    of_the_whole = not decision.indexes and ids.is_work_group(party.group_id)
    return party.name == f"job-{party.job_id}" and not of_the_whole


def _queue_of(decision: Decision) -> str:
    return decision.group.queue or DEFAULT_QUEUE * bool(decision.group.group_id)


class History:
    def __init__(self) -> None:
        # So that a group which is resized all day pushes no preemption or ended actor out.
        self._routine, self._notable = _Ring(1 << 20), _Ring(2 << 20)
        self.last_number = 0

    def add(self, decisions: Iterable[Decision]) -> None:
        """They are stored, and numbered in order."""
        for each in decisions:
            if not _is_routine(each):
                self._notable.add(each)
            elif not _is_within_a_job(each):
                self._routine.add(each)
            self.last_number = each.number

    def __iter__(self) -> Iterator[Decision]:
        for _, serialized in heapq.merge(self._routine.kept, self._notable.kept):
            yield Decision.FromString(serialized)

    def matching(self, request: service_pb2.GetHistoryRequest) -> list[Decision]:
        found = [each for each in self if each.at_ms >= request.since_ms]
        if group := request.group:
            named = [each for each in found if each.group.name in (group, f"job-{group.lower()}")]
            by_id = len(group) >= _SHORTEST_ID and not named
            start = group.lower()
            found = [e for e in found if e.group.group_id.startswith(start)] if by_id else named
        if queue := request.queue:
            found = [each for each in found if _queue_of(each) == queue]
        if start := request.actor_id:
            found = [e for e in found if any(each.startswith(start) for each in e.actor_ids)]
        return found
