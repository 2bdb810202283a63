"""Puts the core's reasons for waiting into words, with what the cluster autoscaler is doing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from ray.exceptions import RayError

from ray_pg_resize.bundle import resources_of
from ray_pg_resize.client.autoscaler import Autoscaler
from ray_pg_resize.compat.gcs import Gcs
from ray_pg_resize.protos import service_pb2
from ray_pg_resize.text import ranges, waiting_work

_Reason = service_pb2.Explanation
_Holder = service_pb2.DrainHolder


def _beyond_help(reason: service_pb2.Explanation, autoscaler: Autoscaler) -> bool:
    return any(autoscaler.cannot_supply(part.resources) for part in reason.spec.parts)


def lacks_a_node(reason: service_pb2.Explanation) -> bool:
    return reason.obstacle in (_Reason.TOO_LARGE, _Reason.SELECTOR)


def can_never_fit(reason: service_pb2.Explanation, autoscaler: Autoscaler) -> bool:
    return lacks_a_node(reason) and _beyond_help(reason, autoscaler)


def _autoscaler_note(reason: service_pb2.Explanation, autoscaler: Autoscaler) -> str:
    if not autoscaler.present or reason.obstacle in (_Reason.PLACING, _Reason.TRANSFER):
        return ""
    if autoscaler.adding:
        return f" The autoscaler is adding a node ({', '.join(autoscaler.adding)})."
    if _beyond_help(reason, autoscaler):
        return " The autoscaler can add no node for it: see its node types and max_workers."
    return " The autoscaler has not added a node for it yet."


def in_words(reason: service_pb2.Explanation, autoscaler: Autoscaler) -> str:
    subject = "Bundle {} {} waits" if len(reason.indexes) == 1 else "Bundles {} {} wait; for each"
    shape = ", ".join(
        f"{name!r}: {amount:.14g}" for name, amount in resources_of(reason.spec).items()
    )
    subject = subject.format(ranges(reason.indexes), f"{{{shape}}}")
    return f"{subject}: {reason.text}{_autoscaler_note(reason, autoscaler)}"


def _drain_of(indexes: Iterable[int]) -> str:
    listed = list(indexes)
    subject = (
        "The drain of bundle {} waits" if len(listed) == 1 else "The drains of bundles {} wait"
    )
    return subject.format(ranges(listed))


def _holder_in_words(holder: service_pb2.DrainHolder, gcs: Gcs) -> str:
    if not holder.id:
        return "an actor that is being created"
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


def drains_in_words(answer: service_pb2.Answer, gcs: Gcs) -> list[str]:
    lines = [
        f"{_drain_of(holder.indexes)} for {_holder_in_words(holder, gcs)}."
        for holder in answer.drain_holders
    ]
    more = answer.more_drain_holders
    return [*lines, f"Drains wait for {more} more."] if more else lines


def waiting_in_words(waiting: service_pb2.WaitingWork) -> list[str]:
    counted = waiting_work(waiting)
    return [f"Waiting for room in any bundle: {counted}."] if counted else []


def drains_unexplained(indexes: Iterable[int]) -> str:
    return (
        f"{_drain_of(indexes)}, and the service is too old to say for what. Upgrade it with: "
        "ray-pg-resize restart-service"
    )
