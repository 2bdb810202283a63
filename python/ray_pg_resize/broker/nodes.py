"""Turns a job's scheduling strategies and label selectors into nodes, by Ray's own rules."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ray_pg_resize.client import _view, wishes
from ray_pg_resize.client.wishes import Wish
from ray_pg_resize.compat import leases
from ray_pg_resize.compat.async_gcs import AsyncGcs, GcsError
from ray_pg_resize.protos import core_pb2

_GOOD_FOR_S = 0.5


class Choice(NamedTuple):
    selector: tuple[tuple[str, str], ...]
    #: The node whose turn it is, if the work has a preference, and whether that has room.
    prefers: str = ""
    has_room: bool = False


def _ids_named_by(selector: Mapping[str, str]) -> list[str]:
    text = selector.get(leases.NODE_LABEL, "!")
    return [] if text.startswith("!") else text.removeprefix("in(").removesuffix(")").split(",")


class Nodes:
    def __init__(self, gcs: AsyncGcs) -> None:
        self._gcs, self._reading = gcs, asyncio.Lock()
        self._nodes: Sequence[core_pb2.NodeInfo] = ()
        self._read_at = -math.inf
        self._turns = itertools.count()
        self._feasible: dict[tuple[_view.Need, object], list[core_pb2.NodeInfo]] = {}

    async def read(self, since: float) -> set[str]:
        """The ids of those that take work, as of a moment after ``since``."""
        async with self._reading:
            while self._read_at < since:
                began_at = time.monotonic()
                with contextlib.suppress(GcsError):
                    reading = await self._gcs.read_cluster(full=False, with_backlog=False)
                    self._nodes = sorted(reading.nodes, key=lambda node: node.id)
                    self._read_at, self._feasible = began_at, {}
                    break
                await asyncio.sleep(_GOOD_FOR_S)
        return {node.id for node in self._nodes if not node.draining}

    def all(self) -> list[str]:
        return [node.id for node in self._nodes]

    def _could_hold(
        self, need: _view.Need, selector: tuple[tuple[str, str], ...]
    ) -> list[core_pb2.NodeInfo]:
        if (need, selector) not in self._feasible:
            matches = _view.Selector(dict(selector)).matches
            self._feasible[need, selector] = [
                node
                for node in self._nodes
                if not node.draining
                and wishes.times_held(node.total, need)
                and matches(dict(node.labels))
            ]
        return self._feasible[need, selector]

    def _first_that_can(self, wish: Wish) -> Choice | None:
        for selector in wish.selectors or ((),):
            if not (nodes := self._could_hold(wish.need, selector)):
                continue
            preferred = [node for node in nodes if node.id in wish.preferred_nodes]
            if not (preferred := preferred or nodes * wish.spread):
                return Choice(selector)
            node = preferred[next(self._turns) % len(preferred)]
            return Choice(selector, node.id, bool(wishes.times_held(node.available, wish.need)))
        return None

    async def choose(self, wish: Wish) -> Choice | None:
        """None if it names its nodes, and none of those can ever run it."""
        asked_at = time.monotonic()
        await self.read(asked_at - _GOOD_FOR_S)
        choice, selectors = self._first_that_can(wish), wish.selectors or ((),)
        named = [_ids_named_by(dict(each)) for each in selectors]
        if named[0] and (choice is None or choice.selector != selectors[0]):
            await self.read(asked_at)  # That node may have joined a moment ago.
            choice = self._first_that_can(wish)
        if choice is not None:
            return choice
        if not all(named):
            return Choice(selectors[named.index([])])
        # A GCS that has restarted lists live nodes late.
        with contextlib.suppress(GcsError, ValueError):
            unlisted = set(itertools.chain(*named)) - set(self.all())
            if await self._gcs.live_nodes_among(unlisted):
                return Choice(selectors[0])
        return None
