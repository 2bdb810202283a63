"""Shows a job's own groups as one: the WORK group, with the FIXED ones added to it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import records_pb2, service_pb2

Summary = service_pb2.GroupSummary


def is_a_jobs_own(summary: Summary) -> bool:
    return summary.group.settings.role in (records_pb2.WORK, records_pb2.FIXED)


def _shown_as(summaries: Iterable[Summary]) -> dict[str, str]:
    """The id of each FIXED group's WORK group."""
    groups = {each.group.id: each.group.settings for each in summaries}
    return {
        id: work
        for id, settings in groups.items()
        if settings.role == records_pb2.FIXED
        and (work := ids.work_group_of(settings.job_id)) in groups
    }


def _add(to: MutableMapping[str, float], more: Mapping[str, float]) -> None:
    for name, amount in more.items():
        to[name] = round(to.get(name, 0) + amount, 4)


def members(job: Summary, summaries: Iterable[Summary]) -> list[Summary]:
    """A WORK group's FIXED ones."""
    shown_as = _shown_as(summaries := list(summaries))
    return [each for each in summaries if shown_as.get(each.group.id) == job.group.id]


def folded(summaries: Iterable[Summary]) -> list[Summary]:
    """It changes those that it is given."""
    by_id = {each.group.id: each for each in summaries}
    for id, work_id in _shown_as(by_id.values()).items():
        part, job = by_id.pop(id), by_id[work_id]
        counts = itertools.zip_longest(job.bundles_by_state, part.bundles_by_state, fillvalue=0)
        job.bundles_by_state[:] = list(map(sum, counts))
        job.waiting.tasks += part.waiting.tasks
        job.waiting.actors += part.waiting.actors
        job.waited_s = max(job.waited_s, part.waited_s)
        _add(job.held, part.held)
        _add(job.wanted, part.wanted)
    return list(by_id.values())


def folded_survey(survey: service_pb2.SurveyReply) -> service_pb2.SurveyReply:
    """A job's waiting batches are one row too, in the place of the first."""
    shown_as = _shown_as(survey.groups)
    answer = service_pb2.SurveyReply(groups=folded(survey.groups), nodes=survey.nodes)
    for node in answer.nodes:
        shares: dict[str, Any] = {}
        for each in node.shares:
            each.group_id = shown_as.get(each.group_id, each.group_id)
            if (first := shares.setdefault(each.group_id, each)) is not each:
                _add(first.resources, each.resources)
                _add(first.draining, each.draining)
        kept = [type(each).FromString(each.SerializeToString()) for each in shares.values()]
        del node.shares[:]
        node.shares.extend(kept)
    rows: dict[object, Any] = {}
    for position, batch in enumerate(survey.queue):
        batch.group_id = shown_as.get(batch.group_id, batch.group_id)
        if ids.is_work_group(batch.group_id):
            del batch.indexes[:]
        row = rows.setdefault(batch.group_id if not batch.indexes else position, batch)
        if row is not batch:
            _add(row.resources, batch.resources)
            row.waited_s, row.preempts = (
                max(row.waited_s, batch.waited_s),
                row.preempts or batch.preempts,
            )
    answer.queue.extend(rows.values())
    return answer
