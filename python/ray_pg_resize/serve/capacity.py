"""Tells whether any node, present or future, could ever hold a deployment's replica."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import ray

from ray_pg_resize.bundle import resources_of
from ray_pg_resize.client import session
from ray_pg_resize.compat import serve
from ray_pg_resize.protos import records_pb2
from ray_pg_resize.serve import plan
from ray_pg_resize.serve.errors import InsufficientResources


def _lack(
    need: dict[str, float], selectors: list[dict[str, str]], nodes: list[dict[str, Any]]
) -> tuple[str, str] | None:
    """What no node has, even when it is empty: a resource's or label's name, and the words."""
    for name, amount in need.items():
        enough = [node for node in nodes if node["Resources"].get(name, 0) >= amount]
        if not enough:
            most = max((node["Resources"].get(name, 0) for node in nodes), default=0)
            return name, f"the most {name!r} that a suitable node has is {most:.14g}"
        nodes = enough
    for label, value in (pair for selector in selectors for pair in selector.items()):
        nodes = [node for node in nodes if serve.matches(node["Labels"], {label: value})]
        if not nodes:
            return label, f"no node that is large enough has the label {label}: {value}"
    return None


def lacks(
    spec: records_pb2.BundleSpec, nodes: list[dict[str, Any]]
) -> Iterator[tuple[dict[str, float], str, str]]:
    """For each piece that no node could hold: what it needs, the scarce name, and the words."""
    pieces = [(dict(sorted(p.resources.items())), [dict(p.label_selector)]) for p in spec.parts]
    if spec.strategy == records_pb2.STRICT_PACK:
        pieces = [(resources_of(spec), [each for _, selectors in pieces for each in selectors])]
    for need, selectors in pieces:
        if lack := _lack(need, selectors, nodes):
            yield need, *lack


def shortage(app: str, deployment: str) -> InsufficientResources | None:
    """Of its first choice, if its fallbacks fare no better."""
    replica = serve.deployed_options(app, deployment)
    try:
        specs = plan.bundle_specs(replica) if replica else []
    except (TypeError, ValueError):
        return None  # Ray will say what is wrong with a plain deployment's options.
    # The autoscaler first: a node that it has stopped adding is then among the nodes.
    autoscaler = session.current().autoscaler()
    nodes = [node for node in ray.nodes() if node["Alive"]]

    def for_good(spec: records_pb2.BundleSpec) -> InsufficientResources | None:
        parts = [dict(sorted(part.resources.items())) for part in spec.parts]
        for need, name, why in lacks(spec, nodes):
            if any(map(autoscaler.cannot_supply, [need, *parts])):
                why += ". The autoscaler can add none" * autoscaler.present
                return InsufficientResources(app, deployment, need, name, why)
        return None

    errors = list(map(for_good, specs))
    return errors[0] if errors and all(errors) else None
