"""One group's bundles as the controller uses them: which are held, free, missing or surplus.

A replica is given a bundle only once that is ready. Until then, the bundles that replicas wait for
and the spares are the same thing: free bundles of some shape. So a replica always takes the first
one to be placed, and a spare that cannot be placed delays nobody. A gang counts as one replica.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from ray_pg_resize.bundle import Bundle, BundleState, DrainReason
from ray_pg_resize.client import _view
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.client.sizing import Difference, Shape
from ray_pg_resize.serve.plan import Kind

# A held bundle counts as work in the view, so that no drain ends before the controller lets go.
_HOLD = _view.Need({})


@dataclass
class Holding:
    deployment: Any = None
    #: The ids of the replicas that are not known to be dead.
    replicas: set[Any] = field(default_factory=set)
    #: Their children may outlive them in the carrier, and must go before it is used again.
    captures: bool = True
    stopping: bool = False
    running: bool = False
    #: Serve has asked for their successors.
    migrating: bool = False
    #: None if the bundle was already draining when it was found.
    shape: Shape | None = None


@dataclass
class Need:
    """In bundles."""

    waiting: int = 0
    #: Serve is about to ask for these, as when an old gang has stopped.
    expected: int = 0
    spares: int = 0


@dataclass
class Demand:
    """What the deployments that name a group want of it."""

    needs: dict[Kind, Need] = field(default_factory=dict)
    #: For each preemptible deployment, how many of its bundles must not be preempted.
    floors: dict[Any, int] = field(default_factory=dict)
    priority: int = 0
    movable: bool = False
    notice_s: float = 0
    #: A node that Serve wants to empty, and those that it means to fill instead.
    compacting: str | None = None
    filling: frozenset[str] = frozenset()


@dataclass
class Pool:
    """The controller's loop and the sizing thread share this, under one lock."""

    name: str
    strategy: str
    most_per_node: int = 0
    queue: str | None = None
    #: None until the group has been found or created.
    group: CachedGroup | None = None
    #: None if no deployment names this group.
    demand: Demand | None = None
    #: These three are by index, and the free ones in the order in which they became so.
    held: dict[int, Holding] = field(default_factory=dict)
    free: dict[int, Shape] = field(default_factory=dict)
    #: Of every bundle that takes work, as of the last update.
    shapes: dict[int, Shape] = field(default_factory=dict)
    #: Neither held nor free any more, and not yet removed.
    leaving: set[int] = field(default_factory=set)
    #: The bundles that a higher priority may take.
    offered: set[int] = field(default_factory=set)
    #: For each free bundle that has been held, the deployment that last did.
    vacated_by: dict[int, Any] = field(default_factory=dict)

    def bundle(self, index: int) -> Bundle | None:
        return self.group.bundle(index) if self.group else None

    def replaced_by(self, index: int) -> Bundle | None:
        """The bundle whose place the service has added this one to take, until that has gone."""
        old = self.group.replaced_by(index) if self.group else None
        return None if old is None else self.bundle(old)

    def hold(self, index: int, holding: Holding) -> bool:
        """False if the bundle has just begun to drain."""
        assert self.group is not None
        holding.shape = self.free.pop(index)
        if self.group.view.bind(index, _HOLD)[0] not in (_view.BOUND, _view.BOUND_UNPLACED):
            return False
        self.held[index] = holding
        return True

    def hold_again(self, index: int, holding: Holding) -> Holding:
        """After a restart. Returns the holding that the bundle then has."""
        if index not in self.held and self.group is not None:
            self.group.view.take(index, _HOLD)
        return self.held.setdefault(index, holding)

    def release(self, index: int, *, usable: bool = True) -> None:
        self.vacated_by[index] = self.held.pop(index).deployment
        if self.group is not None:
            self.group.release(index, _HOLD)
        if not usable:
            self.leaving.add(index)
        elif index in self.shapes:
            self.free[index] = self.shapes[index]

    def let_go(self, index: int) -> None:
        del self.free[index]
        self.leaving.add(index)

    def update(self, shapes: dict[int, Shape]) -> None:
        """Takes the group's bundles as they now are. Those that are new here are free."""
        self.shapes = shapes
        for index, holding in self.held.items():
            holding.shape = shapes.get(index, holding.shape)
        self.leaving = {index for index in self.leaving if self.bundle(index)}
        self.free = {
            index: shapes[index]
            for index in (*self.free, *shapes)
            if index in shapes and index not in self.leaving and index not in self.held
            # A move's new bundle is for the replica that is still in the old one.
            if (old := self.replaced_by(index)) is None or old.state == BundleState.DRAINING
        }
        self.vacated_by = {i: each for i, each in self.vacated_by.items() if i in self.free}

    def ready_for(self, kind: Kind, draining_nodes: Collection[str]) -> list[int]:
        """The free bundles in which a replica of this kind would start at once, the best first."""
        bundles = (
            self.bundle(i) for shape in kind for i, each in self.free.items() if each == shape
        )
        ready = [
            each
            for each in bundles
            if each and each.state == BundleState.READY
            if not each.node_draining and each.node_id not in draining_nodes
        ]
        # A replica that started there would call the compaction off.
        compacting = self.demand.compacting if self.demand else None
        return [each.index for each in sorted(ready, key=lambda each: each.node_id == compacting)]

    def evictions(self) -> dict[Any, dict[Any, float]]:
        """By deployment and replica: the Unix time by which it must have left its bundle."""
        found: defaultdict[Any, dict[Any, float]] = defaultdict(dict)
        for index, holding in self.held.items():
            bundle = None if holding.stopping else self.bundle(index)
            if bundle and bundle.drain_reason == DrainReason.MOVED and index in self.shapes:
                continue  # Until an update frees its new bundle, the successor would take another.
            if bundle and (bundle.state == BundleState.DRAINING or bundle.node_draining):
                # Its successor may have nowhere to go, and a higher priority waits. But one that is
                # no longer offered is about to be spared.
                at_once = bundle.drain_reason == DrainReason.PREEMPTED and index in self.offered
                deadline = 0 if at_once else bundle.deadline or math.inf
                found[holding.deployment] |= dict.fromkeys(holding.replicas, deadline)
        return found

    def node_of(self, index: int) -> str | None:
        return self.group.view.node(index) if self.group else None

    def crowds(self) -> Counter[str | None]:
        """How many bundles each node has that stay held."""
        return Counter(self.node_of(i) for i, holding in self.held.items() if not holding.stopping)

    def _best_first(self, bundles: list[Bundle], kind: Kind) -> list[Bundle]:
        """Placed ones, then those of a better shape, then as the strategy likes."""
        crowds, ranks = self.crowds(), {}
        for each in bundles:
            crowds[each.node_id] += 1
            ranks[each.index] = crowds[each.node_id]

        def rank(each: Bundle) -> tuple[bool, int, int]:
            place = ranks[each.index] if self.strategy == "SPREAD" else -crowds[each.node_id]
            return each.node_id is None, kind.index(self.free[each.index]), place

        return sorted(bundles, key=rank)

    def _about_to_migrate(self) -> list[Holding]:
        """Their bundles drain, and Serve has yet to hear of it."""
        if self.group is None or not self.group.view.has_draining:
            return []
        return [
            holding
            for index, holding in self.held.items()
            if not holding.stopping and not holding.migrating
            if (each := self.bundle(index)) and each.state == BundleState.DRAINING
        ]

    def _allotted(self) -> Iterator[tuple[Kind, Need, list[Bundle]]]:
        """The free bundles that each need keeps."""
        needs = self.demand.needs if self.demand else {}
        # A spare on a draining node would keep the node, and take in a replica that is fleeing.
        left = {i: each for i in self.free if (each := self.bundle(i)) and not each.node_draining}
        leavers = self._about_to_migrate()
        for kind, need in needs.items():
            expected = need.expected + sum(each.shape in (*kind, None) for each in leavers)
            have = self._best_first([left[i] for i in left if self.free[i] in kind], kind)
            spares = need.spares
            if any(other.waiting for other in needs.values() if other is not need):
                # New room must go to the replicas that wait, not to another kind's spare.
                placed = sum(each.state == BundleState.READY for each in have)
                spares = min(spares, max(placed - need.waiting - expected, 0))
            kept = [left.pop(each.index) for each in have[: need.waiting + expected + spares]]
            yield kind, Need(need.waiting, expected, spares), kept

    def spares(self) -> dict[Kind, list[int]]:
        """The free bundles that no replica is coming to."""
        return {
            kind: [each.index for each in kept[need.waiting + need.expected :]]
            for kind, need, kept in self._allotted()
        }

    def returning(self, kind: Kind) -> list[Holding]:
        """Their bundles will suit that kind once they have stopped."""
        return [
            holding
            for index, holding in self.held.items()
            if holding.stopping and self.shapes.get(index) in kind
            if (each := self.bundle(index)) and not each.node_draining
        ]

    def rebalance(self) -> Difference:
        """Marks the free bundles that nobody wants as leaving."""
        missing: Counter[Shape] = Counter()
        unwanted = set(self.free)
        for kind, need, kept in list(self._allotted()):
            unwanted -= {each.index for each in kept}
            # A replica that waits does not wait for another to drain, if there is other room.
            returning = self.returning(kind)
            missing[kind[0]] += max(
                need.waiting - len(kept) - sum(not each.replicas for each in returning),
                need.waiting + need.expected + need.spares - len(kept) - len(returning),
                0,
            )
        for index in unwanted:
            self.let_go(index)
        return Difference(+missing, sorted(self.leaving))

    def renew_offers(self) -> None:
        """Spares, and the replicas that a preemptible deployment has beyond its floor."""
        offered = {index for spares in self.spares().values() for index in spares}
        floors = self.demand.floors if self.demand else {}
        ranked = defaultdict(list)
        for index, holding in self.held.items():
            if (
                holding.deployment in floors
                and not holding.stopping
                and (each := self.bundle(index))
            ):
                # Serve learns of a lost node only at a replica's next health check.
                goes = each.node_id is None or each.node_draining
                goes |= each.drain_reason not in (None, DrainReason.PREEMPTED)
                ranked[holding.deployment].append(
                    (goes, not holding.running, index in self.offered, index)
                )
        for deployment, own in ranked.items():
            offered.update(index for *_, index in sorted(own)[floors[deployment] :])
        for index in self.offered:
            # Taking these back would call off a preemption that has already had its effect.
            if index in self.held:
                goes = self.held[index].stopping
            else:
                goes = (
                    each := self.bundle(index)
                ) is not None and each.state == BundleState.DRAINING
            if goes:
                offered.add(index)
        self.offered = offered
