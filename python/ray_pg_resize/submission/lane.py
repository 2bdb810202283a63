"""Queued work of one need and selector, and the bundles that could run it."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray_pg_resize.client import _view
from ray_pg_resize.protos import records_pb2

_READY, _DRAINING = records_pb2.BundleRecord.READY, records_pb2.BundleRecord.DRAINING

# In one bundle. Work that needs next to nothing would otherwise all be offered at once.
_MOST_STANDING = 128

#: Label selectors in order of preference, each as its sorted items.
Selectors = tuple[tuple[tuple[str, Any], ...], ...]
#: For work in a snapshot, each selector has this key, with the set of indexes that will do.
AMONG = "the snapshot's bundles"
#: The labels of the node with that id.
Labels = Callable[[str], dict[str, str]]


class Wish(NamedTuple):
    need: _view.Need
    selectors: Selectors = ()
    is_actor: bool = False
    #: Says whether to wait for a bundle that fits a need, though none does now.
    may_come: Callable[[_view.Need], bool] | None = None
    #: The only bundle that will do, if the work names one.
    only: int | None = None

    @property
    def among(self) -> frozenset[int] | None:
        return dict(self.selectors[0]).get(AMONG) if self.selectors else None


_ages = itertools.count()


class Work:
    """A task or an actor, as far as the backlog cares."""

    __slots__ = ("age", "blockers", "displaced", "lane", "listed", "offers", "wish")

    def __init__(self, wish: Wish) -> None:
        self.wish, self.age = wish, next(_ages)
        #: How many of its arguments are not ready.
        self.blockers = 0
        #: How many of its offers were called off because the table changed.
        self.displaced = 0
        #: Only until it starts.
        self.lane: Lane | None = None
        self.offers: tuple[Offer, ...] = ()
        self.listed = False

    @property
    def kind(self) -> object:
        """Ray passes a worker straight on from one task to the next of the same kind."""
        return None


@dataclass(eq=False, slots=True)
class Offer:
    """Work that is sent to a bundle, and starts only if it still may when Ray has room for it.

    Without work it is a scout: a task that does nothing, and whose end shows that there was room.
    """

    lane: Lane
    index: int
    work: Work | None
    #: The carrier's generation and node.
    place: tuple[int | None, str | None]
    #: When it was made, and from its start on, when it started.
    since: float
    #: Whether the view counted room for it, and whether Ray has just shown some.
    counted_free: bool = False
    seen_free: bool = False
    #: It is to follow a short task on the same worker.
    ahead: bool = False
    sent: bool = True
    #: For whoever carries it out.
    attempt: Any = None


def matching(
    view: _view.View, indexes: list[int], selectors: Selectors, labels: Labels
) -> list[int]:
    """Those on the nodes that the first selector with any match allows."""
    nodes = {index: node for index in indexes if (node := view.node(index))}
    for written in map(dict, selectors):
        if (among := written.pop(AMONG, None)) is not None:
            nodes = {index: node for index, node in nodes.items() if index in among}
        selector = _view.Selector(written)
        allowed = {node for node in set(nodes.values()) if selector.matches(labels(node))}
        if allowed:
            return [index for index, node in nodes.items() if node in allowed]
    return []


@dataclass(eq=False)
class Lane:
    wish: Wish
    view: _view.View
    labels: Labels
    #: All that has not started, and how much of it does not wait for arguments.
    works: dict[Work, None] = field(default_factory=dict)
    unblocked: int = 0
    #: Those that were offered a while ago, and so may be offered elsewhere as well.
    stalled: dict[Work, None] = field(default_factory=dict)
    #: By bundle, the offers that have not started, scouts included.
    standing: dict[int, list[Offer]] = field(default_factory=dict)
    running: int = 0
    #: The draining bundles that it keeps, because no other could run it.
    held: list[int] = field(default_factory=list)
    #: The kind of the latest task to end, if that was short.
    short_kind: object = None
    #: For scouting: since when it has wanted room, its scouts, and the next place to look at.
    wanting_since: float | None = None
    scouts: int = 0
    cursor: int = 0
    #: When a task last took room that the view had counted, by bundle.
    started: dict[int, float] = field(default_factory=dict)
    # A heap of those with no offer, by age. Some entries have since left.
    _fresh: list[tuple[int, Work]] = field(default_factory=list)
    _places: dict[int, None] | None = None
    _order: list[int] = field(default_factory=list)

    def enlist(self, work: Work) -> None:
        self.stalled.pop(work, None)
        if not work.listed:
            work.listed = True
            heapq.heappush(self._fresh, (work.age, work))

    def oldest_fresh(self) -> Work | None:
        while self._fresh:
            work = self._fresh[0][1]
            if work.lane is self and not work.offers:
                return work
            heapq.heappop(self._fresh)
            work.listed = False
        return None

    def oldest_for(self, index: int) -> Work | None:
        """Also of the stalled, unless they are on offer there."""
        works = [w for w in self.stalled if all(offer.index != index for offer in w.offers)]
        if fresh := self.oldest_fresh():
            works.append(fresh)
        return min(works, key=lambda work: work.age, default=None)

    @property
    def is_choosy(self) -> bool:
        return bool(self.wish.selectors) or self.wish.only is not None

    def large_enough(self, state: int) -> list[int]:
        indexes = self.view.large_enough(self.wish.need, state)
        if self.wish.only is not None:
            indexes = [index for index in indexes if index == self.wish.only]
        if self.wish.selectors:
            return matching(self.view, indexes, self.wish.selectors, self.labels)
        return [index for index in indexes if self.view.node(index)]

    def forget_places(self) -> dict[int, None] | None:
        """The table has changed. Returns the places that were known."""
        known, self._places = self._places, None
        return known

    @property
    def places(self) -> dict[int, None]:
        """The bundles that could run it now. They are listed only when someone asks."""
        if self._places is None:
            self._order = self.large_enough(_READY) + self.held
            self._places = dict.fromkeys(self._order)
            self.started = {i: at for i, at in self.started.items() if i in self._places}
        return self._places

    def next_place(self) -> int:
        self.cursor = (self.cursor + 1) % len(self.places)
        return self._order[self.cursor]

    def has_takers(self) -> bool:
        """Whether a bundle that takes work could run it, at least once it is placed."""
        if self.wish.selectors:
            return bool(self.large_enough(_READY))
        return self.could_be_held()

    def could_be_held(self) -> bool:
        """The same, whatever the selectors say."""
        if (among := self.wish.among) is not None:
            large = (self.view.large_enough(self.wish.need, state) for state in range(_DRAINING))
            return not all(map(among.isdisjoint, large))
        if self.wish.only is None:
            return self.view.could_hold(self.wish.need)
        found = self.view.find(self.wish.only)
        return found is not None and found[1] != _DRAINING

    def draining(self) -> list[int]:
        # An actor would keep the bundle for good.
        if self.wish.is_actor:
            return []
        if self.is_choosy:
            return self.large_enough(_DRAINING)
        return self.view.large_enough(self.wish.need, _DRAINING)

    def free_place(self) -> int | None:
        """The best bundle with room, as far as this process can count."""
        need = self.wish.need
        if self.is_choosy:
            free: Iterable[int] = (i for i in self.places if self.view.has_room(i, need))
        else:
            free = self.view.free(need, 4)
        return next((i for i in free if len(self.standing.get(i, ())) < _MOST_STANDING), None)
