"""One group's bundles as the controller uses them: which are held, free, missing or surplus.

A replica is given a bundle only once that is ready. Until then, the bundles that replicas wait for
and the spares are the same thing: free bundles of some shape. So a replica always takes the first
one to be placed, and a spare that cannot be placed delays nobody.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ray_pg_resize.bundle import Bundle, BundleState
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.client.sizing import Difference, Shape


@dataclass
class Holding:
    index: int
    stopping: bool = False
    #: Its children may outlive it in the carrier, which is then no good to another replica.
    captures: bool = False


@dataclass
class Pool:
    """The controller's loop and the sizing thread share this, under one lock."""

    name: str
    strategy: str
    #: None until the group has been found or created.
    group: CachedGroup | None = None
    #: Whether a deployment names this group.
    wanted: bool = False
    waiting: Counter[Shape] = field(default_factory=Counter)
    spares: Counter[Shape] = field(default_factory=Counter)
    #: By replica id.
    held: dict[Any, Holding] = field(default_factory=dict)
    #: By index, in the order in which they became free.
    free: dict[int, Shape] = field(default_factory=dict)
    #: Of every bundle, as of the last update.
    shapes: dict[int, Shape] = field(default_factory=dict)
    #: Neither held nor free any more, and not yet removed.
    leaving: set[int] = field(default_factory=set)

    def _bundle(self, index: int) -> Bundle | None:
        return self.group.bundle(index) if self.group else None

    def ready_for(self, shape: Shape, draining_nodes: Collection[str]) -> list[int]:
        """The free bundles in which a replica of this shape would start at once."""
        bundles = (self._bundle(index) for index, each in self.free.items() if each == shape)
        return [
            each.index
            for each in bundles
            if each and each.state == BundleState.READY
            if not each.node_draining and each.node_id not in draining_nodes
        ]

    def on_draining_nodes(self) -> list[Any]:
        """The replicas there that are not being stopped."""
        return [
            replica_id
            for replica_id, holding in self.held.items()
            if not holding.stopping and (each := self._bundle(holding.index)) and each.node_draining
        ]

    def release(self, replica_id: Any) -> None:
        holding = self.held.pop(replica_id)
        if holding.captures or holding.index not in self.shapes:
            self.leaving.add(holding.index)
        else:
            self.free[holding.index] = self.shapes[holding.index]

    def update(self, shapes: dict[int, Shape]) -> None:
        """Takes the group's bundles as they now are. Those that are new here are free."""
        self.shapes = shapes
        self.leaving &= shapes.keys()
        taken = self.leaving | {holding.index for holding in self.held.values()}
        self.free = {i: shapes[i] for i in (*self.free, *shapes) if i in shapes and i not in taken}

    def rebalance(self) -> Difference:
        """Marks the free bundles that nobody wants as leaving."""
        bundles = {index: self._bundle(index) for index in self.shapes}
        per_node = Counter(each.node_id for each in bundles.values() if each)
        usable: dict[Shape, list[Bundle]] = {}
        for index, shape in list(self.free.items()):
            bundle = bundles[index]
            # A spare on a draining node would keep the node, and take in a replica that is fleeing.
            if bundle is None or bundle.node_draining:
                self._let_go(index)
            else:
                usable.setdefault(shape, []).append(bundle)

        missing: Counter[Shape] = Counter()
        for shape in {*usable, *self.waiting, *self.spares}:
            have = usable.get(shape, [])
            wanted = self.waiting[shape] + self.spares[shape]
            if self.waiting.total() > self.waiting[shape]:
                # New room must go to the replicas that wait, not to another shape's spare.
                placed = sum(each.state == BundleState.READY for each in have)
                wanted = min(wanted, max(placed, self.waiting[shape]))
            missing[shape] = wanted - len(have)
            # Keep placed ones, then those on the nodes that stay in use, then the longest free.
            have.sort(key=lambda b: (b.node_id is None, -per_node[b.node_id] if b.node_id else 0))
            for bundle in have[wanted:]:
                self._let_go(bundle.index)
        return Difference(+missing, sorted(self.leaving))

    def _let_go(self, index: int) -> None:
        del self.free[index]
        self.leaving.add(index)
