"""Puts the core's reasons for waiting into words, with what the cluster autoscaler is doing."""

from __future__ import annotations

from ray_pg_resize.bundle import resources_of
from ray_pg_resize.client.autoscaler import Autoscaler
from ray_pg_resize.protos import service_pb2
from ray_pg_resize.text import ranges

_Reason = service_pb2.Explanation


def _beyond_help(reason: service_pb2.Explanation, autoscaler: Autoscaler) -> bool:
    return any(autoscaler.cannot_supply(part.resources) for part in reason.spec.parts)


def lacks_a_node(reason: service_pb2.Explanation) -> bool:
    return reason.obstacle in (_Reason.TOO_LARGE, _Reason.SELECTOR)


def can_never_fit(reason: service_pb2.Explanation, autoscaler: Autoscaler) -> bool:
    return lacks_a_node(reason) and _beyond_help(reason, autoscaler)


def _autoscaler_note(reason: service_pb2.Explanation, autoscaler: Autoscaler) -> str:
    if not autoscaler.present or reason.obstacle == _Reason.PLACING:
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
