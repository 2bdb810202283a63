"""Puts the scheduling strategy and selectors of a job's task or actor into the broker's terms."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Any

import ray
from ray.util import scheduling_strategies as strategies

from ray_pg_resize.client import _view, wishes
from ray_pg_resize.client.wishes import Wish
from ray_pg_resize.compat import leases, submission
from ray_pg_resize.compat.submission import Options
from ray_pg_resize.submission import routing


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _selector_for(expressions: Iterable[Any]) -> dict[str, str]:
    """A selector cannot ask whether a label exists, so it names the values that there are now."""
    selector = {}
    for each in expressions:
        values = getattr(each.operator, "values", None)
        if values is None:
            found = {node["Labels"].get(each.key) for node in _live_nodes()}
            values = sorted(filter(None, found)) or ["no-node-has-it"]
        negated = isinstance(each.operator, strategies.NotIn | strategies.DoesNotExist)
        selector[each.key] = f"{'!' * negated}in({','.join(values)})"
    return selector


def _each_with(selectors: wishes.Selectors, more: dict[str, str]) -> wishes.Selectors:
    return tuple(tuple(sorted({**dict(each), **more}.items())) for each in selectors or ((),))


def wish_for(need: _view.Need, options: Options, *, restarts: bool = False) -> Wish:
    """An actor restarts in a bundle with the same selector, so its soft choices are in none."""
    strategy, selectors = options.get("scheduling_strategy"), routing.selectors_of(options)
    if isinstance(strategy, strategies.NodeAffinitySchedulingStrategy):
        there = _each_with(selectors, {leases.NODE_LABEL: strategy.node_id})
        if not strategy.soft:
            return Wish(need, there)
        if restarts or submission.spills(strategy):
            return Wish(need, selectors, preferred_nodes=(strategy.node_id,))
        return Wish(need, there + (selectors or ((),)))
    if isinstance(strategy, strategies.NodeLabelSchedulingStrategy):
        soft = _view.Selector(_selector_for(strategy.soft))
        nodes = _live_nodes() if strategy.soft else []
        preferred = tuple(node["NodeID"] for node in nodes if soft.matches(node["Labels"]))
        selectors = _each_with(selectors, _selector_for(strategy.hard))
        return Wish(need, selectors, preferred_nodes=preferred)
    return Wish(need, selectors, spread=strategy == "SPREAD")


def settle(wish: Wish) -> tuple[dict[str, str], str]:
    """For work that cannot wait for the broker: its bundle's selector, and a node to try first."""
    nodes = _live_nodes() if wish.selectors or wish.spread or wish.preferred_nodes else []
    nodes = [node for node in nodes if wishes.times_held(node["Resources"], wish.need)]
    for selector in map(dict, wish.selectors or ((),)):
        matches = _view.Selector(selector).matches
        if allowed := [node["NodeID"] for node in nodes if matches(node["Labels"])]:
            preferred = [each for each in allowed if wish.spread or each in wish.preferred_nodes]
            return selector, random.SystemRandom().choice(preferred or [""])
    return dict(wish.selectors[-1]) if wish.selectors else {}, ""
