"""Puts the core's reasons for waiting into words, with what the cluster autoscaler is doing."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

from ray.exceptions import RayError

from ray_pg_resize.bundle import resources_of, unix_seconds
from ray_pg_resize.client.autoscaler import Autoscaler
from ray_pg_resize.client.connection import Client
from ray_pg_resize.compat.gcs import Gcs
from ray_pg_resize.protocol import DEFAULT_QUEUE, ids
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.text import (
    amounts_in_words,
    bundles_named,
    group_named,
    ranges,
    sharing_in_words,
    until,
    waiting_work,
)

_Reason = service_pb2.Explanation
_Holder = service_pb2.DrainHolder
_RoomHolder = service_pb2.RoomHolder

# An attempt to place a bundle soon succeeds or fails, and either says more than "placing".
_VERDICT_WITHIN_S = 1.0
_GROUNDS = {
    _RoomHolder.NOT_PREEMPTIBLE: "it is not preemptible",
    _RoomHolder.PRIORITY: "its priority is not lower",
    _RoomHolder.MIN_BUNDLES: "it is at its min_bundles",
    _RoomHolder.NOT_ENOUGH: "preempting all that may be would not make the whole batch fit",
    _RoomHolder.NOT_RESIZABLE: "they are never preempted",
    _RoomHolder.OWN: "that is this group",
    _RoomHolder.WITHIN_SHARE: "its queue has nothing to spare beyond its share",
    _RoomHolder.BEYOND_SHARE: "this group's queue would be above its share",
    _RoomHolder.LEAVING: "those bundles are on their way out already",
}


def _beyond_help(reason: service_pb2.Explanation, autoscaler: Autoscaler) -> bool:
    return any(autoscaler.cannot_supply(part.resources) for part in reason.spec.parts)


def lacks_a_node(reason: service_pb2.Explanation) -> bool:
    return reason.obstacle in (_Reason.TOO_LARGE, _Reason.SELECTOR)


def can_never_fit(reason: service_pb2.Explanation, autoscaler: Autoscaler) -> bool:
    return lacks_a_node(reason) and _beyond_help(reason, autoscaler)


def _autoscaler_note(reason: service_pb2.Explanation, autoscaler: Autoscaler) -> str:
    if not autoscaler.present or reason.obstacle in (
        _Reason.PLACING,
        _Reason.TRANSFER,
        _Reason.CLEARING,
        _Reason.QUEUE,
    ):
        return ""
    if autoscaler.adding:
        return f" The autoscaler is adding a node ({', '.join(autoscaler.adding)})."
    if _beyond_help(reason, autoscaler):
        return " The autoscaler can add no node for it: see its node types and max_workers."
    return " The autoscaler has not added a node for it yet."


def _at_most(deadline_ms: int) -> str:
    return f", at most {until(deadline_ms)}" if unix_seconds(deadline_ms) else ""


def in_words(reason: service_pb2.Explanation, autoscaler: Autoscaler) -> str:
    subject = "Bundle {} {} waits" if len(reason.indexes) == 1 else "Bundles {} {} wait; for each"
    subject = subject.format(ranges(reason.indexes), amounts_in_words(resources_of(reason.spec)))
    wait = f" It waits at most {until(reason.deadline_ms)}." * bool(
        unix_seconds(reason.deadline_ms)
    )
    return f"{subject}: {reason.text}{wait}{_autoscaler_note(reason, autoscaler)}"


def _room_holder_in_words(holder: service_pb2.RoomHolder, *, rests: bool) -> str:
    who = "tasks, actors or native groups"
    if holder.group_id:
        who = group_named(holder.name, holder.group_id, holder.priority, holder.queue)
    why = _GROUNDS[holder.ground]
    if rests and holder.ground == holder.NOT_ENOUGH:
        why = "its bundles cannot be handed over as they are, or are too few"
    held = amounts_in_words(holder.resources)
    return f"  {held} is held by {who}: {why}{_at_most(holder.deadline_ms)}."


def _victims_in_words(victims: service_pb2.Victims) -> str:
    group = group_named(victims.name, victims.group_id, victims.priority, victims.queue)
    how = f"draining {until(victims.deadline_ms)}" if victims.deadline_ms else "about to drain"
    reason = records_pb2.DrainReason.Name(victims.reason)
    return f"  {bundles_named(victims.indexes).capitalize()} of {group}: {reason}, {how}."


def victims_data(victims: service_pb2.Victims) -> dict[str, Any]:
    return {
        "group_id": victims.group_id,
        "name": victims.name,
        "priority": victims.priority,
        "bundles": list(victims.indexes),
        "drain_reason": records_pb2.DrainReason.Name(victims.reason),
        "deadline": unix_seconds(victims.deadline_ms),
    }


def _data(answer: service_pb2.ExplainReply) -> dict[str, Any]:
    def holder_data(holder: service_pb2.RoomHolder) -> dict[str, Any]:
        return {
            "group_id": holder.group_id or None,
            "name": holder.name,
            "priority": holder.priority if holder.group_id else None,
            "resources": dict(holder.resources),
            "why": holder.Ground.Name(holder.ground),
        }

    return {
        "bundles": [
            {
                "indexes": list(each.indexes),
                "resources": resources_of(each.spec),
                "obstacle": each.Obstacle.Name(each.obstacle),
                "text": each.text,
                "holders": list(map(holder_data, each.holders)),
                "victims": list(map(victims_data, each.victims)),
                "deadline": unix_seconds(each.deadline_ms),
            }
            for each in answer.explanations
        ],
        "backs_off_until": unix_seconds(answer.rests_until_ms),
        "drains": [
            {
                "indexes": list(each.indexes),
                "kind": each.Kind.Name(each.kind),
                "id": each.id,
                "deadline": unix_seconds(each.deadline_ms),
            }
            for each in answer.drain_holders
        ],
        "waiting": {"tasks": answer.waiting.tasks, "actors": answer.waiting.actors},
    }


def _waits_in_words(
    answer: service_pb2.ExplainReply, autoscaler: Autoscaler, ranked: bool
) -> list[str]:
    lines, rests = [], bool(answer.rests_until_ms)
    named: list[service_pb2.RoomHolder] = []
    for each in answer.explanations:
        lines.append(in_words(each, autoscaler))
        # To a group without a priority, "busy" says all there is to say of other tenants.
        if list(each.holders) != named and (ranked or any(h.group_id for h in each.holders)):
            named = list(each.holders)
            lines += [_room_holder_in_words(holder, rests=rests) for holder in named]
        lines += map(_victims_in_words, each.victims)
    if rests:
        lines.append(
            "Room that was made for this group was lost to other work. So it takes only bundles "
            f"that can be handed over as they are {until(answer.rests_until_ms)}."
        )
    return lines


def _queue_in_words(group: records_pb2.GroupRecord, client: Client) -> list[str]:
    return [
        f"Queue {each.settings.name!r} holds {amounts_in_words(each.held)}. Its guarantee is "
        f"{amounts_in_words(each.guarantee)}, and its share {amounts_in_words(each.share)}."
        for each in client.call(service_pb2.ListQueuesRequest()).queues
        if each.settings.name == (group.sharing.queue or DEFAULT_QUEUE)
    ]


def _drain_of(indexes: Iterable[int]) -> str:
    listed = list(indexes)
    subject = (
        "The drain of bundle {} waits" if len(listed) == 1 else "The drains of bundles {} wait"
    )
    return subject.format(ranges(listed))


def _holder_in_words(holder: service_pb2.DrainHolder, gcs: Gcs) -> str:
    if not holder.id:
        return "an actor that is being created"
    if holder.id == ids.BROKER_ID:
        silent = holder.kind == _Holder.SILENCE
        return "the broker, which is not answering" if silent else "any-bundle tasks to end"
    is_actor, name = holder.kind == _Holder.ACTOR, holder.id[:12]
    with contextlib.suppress(RayError):
        name = (gcs.describe_actor if is_actor else gcs.describe_process)(holder.id)
    if is_actor:
        return f"actor {name} to end"
    if holder.kind == _Holder.TASKS:
        return f"tasks from {name}"
    return (
        f"{name}, which submits to this group and has not acknowledged the drain. It may be "
        "stopped, or holding the GIL"
    )


def _drains_in_words(answer: service_pb2.ExplainReply, gcs: Gcs) -> list[str]:
    lines = [
        f"{_drain_of(holder.indexes)} for {_holder_in_words(holder, gcs)}"
        f"{_at_most(holder.deadline_ms)}."
        for holder in answer.drain_holders
    ]
    more = answer.more_drain_holders
    return [*lines, f"Drains wait for {more} more."] if more else lines


def _waiting_in_words(waiting: service_pb2.WaitingWork) -> list[str]:
    counted = waiting_work(waiting)
    return [f"Waiting for room in any bundle: {counted}."] if counted else []


def explain(
    group_id: str,
    client: Client,
    gcs: Gcs,
    autoscaler: Callable[[], Autoscaler],
) -> dict[str, Any]:
    """The data, and under "explanation" the lines of text."""
    request = service_pb2.ExplainRequest(group_id=group_id)
    deadline = time.monotonic() + _VERDICT_WITHIN_S
    answer = client.call(request)
    while time.monotonic() < deadline and any(
        each.obstacle == each.PLACING for each in answer.explanations
    ):
        time.sleep(0.05)
        answer = client.call(request)
    lines = []
    if answer.explanations:
        group = client.call(service_pb2.GetGroupRequest(group_id=group_id)).update.group
        lines = _waits_in_words(answer, autoscaler(), group.HasField("sharing"))
        lines += _queue_in_words(group, client)
    lines += _drains_in_words(answer, gcs)
    lines += _waiting_in_words(answer.waiting)
    lines = lines or ["No bundle is waiting."]
    if ids.is_work_group(group_id):
        job = client.call(service_pb2.GetJobRequest(group_id=group_id))
        held, settings = amounts_in_words(job.held), sharing_in_words(job.sharing)
        lines.insert(0, f"The job holds {held}, and has {settings}.")
    return {"explanation": lines, **_data(answer)}
