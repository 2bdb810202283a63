"""What any-bundle work asks of a group, and which bundles could grant it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from ray_pg_resize.client import _view
from ray_pg_resize.protos import broker_pb2, records_pb2

_READY, _DRAINING = records_pb2.BundleRecord.READY, records_pb2.BundleRecord.DRAINING

#: Label selectors in order of preference, each as its sorted items.
Selectors = tuple[tuple[tuple[str, str], ...], ...]
#: The labels of the node with that id.
Labels = Callable[[str], dict[str, str]]


class Wish(NamedTuple):
    need: _view.Need
    selectors: Selectors = ()
    #: The only bundles that will do.
    among: frozenset[int] | None = None
    #: In a group that has no bundles it waits, rather than fail.
    patient: bool = False
    is_actor: bool = False
    #: Only in a job's WORK group: it takes the nodes in turn, or these ones, where they have room.
    spread: bool = False
    preferred_nodes: tuple[str, ...] = ()

    @classmethod
    def of(cls, need: _view.Need, terms: broker_pb2.Terms) -> Wish:
        selectors = tuple(tuple(sorted(each.labels.items())) for each in terms.selectors)
        among, where = frozenset(terms.among) or None, (terms.spread, tuple(terms.preferred_nodes))
        return cls(need, selectors, among, terms.patient, terms.is_actor, *where)

    def terms(self) -> broker_pb2.Terms:
        return broker_pb2.Terms(
            selectors=[broker_pb2.NodeSelector(labels=dict(each)) for each in self.selectors],
            among=sorted(self.among or ()),
            patient=self.patient,
            is_actor=self.is_actor,
            spread=self.spread,
            preferred_nodes=self.preferred_nodes,
        )

    @property
    def is_choosy(self) -> bool:
        return bool(self.selectors) or self.among is not None

    def allows(self, view: _view.View, index: int) -> bool:
        return self.among is None or index in self.among or view.origin(index) in self.among


def label_for(terms: broker_pb2.Terms) -> str:
    return terms.SerializeToString(deterministic=True).hex()


def has_a_home(view: _view.View, wish: Wish) -> bool:
    """Whether a bundle that takes work is large enough. Its node may change, so that is ignored."""
    if wish.among is None:
        return view.could_hold(wish.need)
    return view.any_could_hold(wish.need, list(wish.among))


def _matching(view: _view.View, wish: Wish, indexes: Iterable[int], labels: Labels) -> list[int]:
    """Those on the nodes that the first selector with any match allows."""
    nodes = {
        index: node for index in indexes if wish.allows(view, index) and (node := view.node(index))
    }
    for written in wish.selectors:
        selector = _view.Selector(dict(written))
        allowed = {node for node in set(nodes.values()) if selector.matches(labels(node))}
        if allowed:
            return [index for index, node in nodes.items() if node in allowed]
    return [] if wish.selectors else list(nodes)


def eligible(view: _view.View, wish: Wish, labels: Labels) -> list[int]:
    """The bundles in which it could start, if they had room."""
    ready = filter(view.starts_work, view.large_enough(wish.need, _READY))
    return _matching(view, wish, ready, labels)


def last_resorts(view: _view.View, wish: Wish) -> list[int]:
    """The draining bundles that still run a task, because no other bundle could."""
    if wish.is_actor or not view.has_draining or has_a_home(view, wish):
        return []
    return [each for each in view.large_enough(wish.need, _DRAINING) if wish.allows(view, each)]


def usable_last_resorts(view: _view.View, wish: Wish, labels: Labels) -> list[int]:
    return _matching(view, wish, last_resorts(view, wish), labels)


def times_held(bundle: Mapping[str, float], need: _view.Need) -> float:
    """How many pieces of work with that need a bundle holds at once."""
    fit = [bundle.get(name, 0) / each for name, each in need.amounts.items() if each]
    return math.floor(min(fit) + 1e-9) if fit else math.inf
