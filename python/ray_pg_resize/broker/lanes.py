"""Requests for leases, and the queues that they wait in."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray_pg_resize.client import _view
from ray_pg_resize.client.wishes import Wish

NOTHING = _view.Need({})


class Place(NamedTuple):
    index: int  # type: ignore[assignment]
    node_id: str
    carrier: str


def line_up(line: dict[Any, None], request: Any) -> None:
    """Ahead of those that have waited for less time."""
    younger = []
    while line and next(reversed(line)).since > request.since:
        younger.append(line.popitem())
    line[request] = None
    line.update(reversed(younger))


@dataclass(eq=False, slots=True)
class Lane:
    """The requests of one wish, from every owner."""

    wish: Wish
    #: Those that no raylet has been asked for, oldest first, and those that none has answered yet.
    waiting: dict[Lease, None] = field(default_factory=dict)
    asked: dict[Lease, None] = field(default_factory=dict)
    sources: int = 0
    #: When it last had any. An owner that retries a task has none for a moment.
    used_at: float = 0
    granted_at: deque[float] = field(default_factory=lambda: deque(maxlen=64))
    #: How many tasks wait for room.
    blocked: int = 0
    #: For a choosy wish, the bundles that it could start in, and the version that this is true of.
    eligible: list[int] = field(default_factory=list)
    version: int = -1


@dataclass(eq=False, slots=True)
class Source:
    """One of an owner's queues of tasks. It has a few requests out, however long it is."""

    key: bytes
    lane: Lane
    #: Its requests wait at a raylet until their arguments are on that node.
    pulls_arguments: bool
    #: Its length, as far as is known, and when it was last told.
    backlog: int = 0
    told_at: float = 0
    requests: dict[Lease, None] = field(default_factory=dict)
    blocked: int = 0

    def recount(self) -> None:
        """Only a request that finds no room shows that the tasks behind it lack room too."""
        stuck = sum(each.place is None or each.stuck for each in self.requests)
        blocked = stuck and max(self.backlog - (len(self.requests) - stuck), stuck)
        self.lane.blocked += blocked - self.blocked
        self.blocked = blocked


@dataclass(eq=False, slots=True)
class Lease:
    """From the owner's request until the raylet has it back."""

    source: Source
    since: float
    #: For whoever carries out the ledger's decisions.
    call: Any
    #: Where it was asked for. It is never asked for anywhere else: the owner asks again instead.
    place: Place | None = None
    #: What the view counts for it there.
    counted: _view.Need = NOTHING
    #: The raylet was seen to keep it waiting for room.
    stuck: bool = False
    withdrawn: bool = False
    granted: bool = False
    evicted: bool = False
