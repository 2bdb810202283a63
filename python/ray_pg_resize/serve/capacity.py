"""Tells whether any node, present or future, could ever hold a deployment's replica."""

from __future__ import annotations

from typing import Any

import ray

from ray_pg_resize.bundle import resources_of
from ray_pg_resize.client import session
from ray_pg_resize.compat import serve
from ray_pg_resize.protos import records_pb2
from ray_pg_resize.serve import settings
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


def shortage(app: str, deployment: str) -> InsufficientResources | None:
    replica = serve.deployed_options(app, deployment)
    if replica is None:
        return None
    spec = settings.replica_spec(replica)
    # With a fallback, Serve may place it without its selectors.
    picky = not any(option.endswith("fallback_strategy") for option in replica.placement_options)
    parts = [
        (dict(sorted(p.resources.items())), [dict(p.label_selector)] * picky) for p in spec.parts
    ]
    pieces = parts
    if spec.strategy == records_pb2.STRICT_PACK:
        pieces = [(resources_of(spec), [each for _, selectors in parts for each in selectors])]
    # The autoscaler first: a node that it has stopped adding is then among the nodes.
    autoscaler = session.current().autoscaler()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    for need, selectors in pieces:
        lack = _lack(need, selectors, nodes)
        if lack and any(autoscaler.cannot_supply(each) for each in [need, *(p for p, _ in parts)]):
            why = lack[1] + (". The autoscaler can add none" if autoscaler.present else "")
            return InsufficientResources(app, deployment, need, lack[0], why)
    return None
