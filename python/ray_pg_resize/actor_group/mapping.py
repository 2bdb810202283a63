"""Spreads items over the members of an actor group, whoever those are at the time."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import ray
from ray.exceptions import ActorUnavailableError, ObjectLostError, RayError, RayTaskError

from ray_pg_resize.actor_group.failures import LOSSES
from ray_pg_resize.actor_group.roster import Member, Members

#: An item that has brought down this many actors is taken to be the cause.
MOST_CRASHES = 5
# How soon an actor that joins gets an item, while no call ends.
_LOOK_EVERY_S = 0.1


class Workers(Protocol):
    def members(self, *, at_least: int = ...) -> Members: ...
    def replace(self, member: Member) -> None: ...


@dataclass(order=True)
class _Item:
    position: int
    value: Any = field(compare=False)
    crashes: int = 0


class Mapping:
    """One call of ``map``. It runs in the thread that reads its results."""

    def __init__(
        self,
        workers: Workers,
        is_going: Callable[[Member], bool],
        fn: Callable[[Any, Any], Any],
        items: Iterable[Any],
    ) -> None:
        self._workers, self._is_going, self._fn = workers, is_going, fn
        self._fresh: Iterator[_Item] = (_Item(*each) for each in enumerate(items))
        # A heap. It has one fresh item unless there is none left.
        self._next: list[_Item] = []
        self._running: dict[Any, tuple[Member, _Item]] = {}
        # Those whose connection has broken get no item until this call to them has ended.
        self._out_of_reach: dict[Any, Member] = {}
        self._take_fresh()
        self._hand_out(workers.members())

    def _take_fresh(self) -> None:
        if not self._next and (item := next(self._fresh, None)) is not None:
            self._next.append(item)

    def _hand_out(self, members: Members) -> None:
        for ref in ray.wait(list(self._out_of_reach), timeout=0)[0]:
            del self._out_of_reach[ref]
        busy = {id(member.actor) for member, _ in self._running.values()}
        busy.update(id(member.actor) for member in self._out_of_reach.values())
        for member in members:
            if self._next and id(member.actor) not in busy:
                item = heapq.heappop(self._next)
                ref = self._fn(member.actor, item.value)
                if not isinstance(ref, ray.ObjectRef):
                    raise TypeError(
                        "fn must return one ObjectRef, as lambda actor, item: "
                        f"actor.work.remote(item) does, but gave a {type(ref).__name__}."
                    )
                self._running[ref] = member, item
                self._take_fresh()

    def _is_tried_again(self, member: Member, item: _Item, error: RayError) -> bool:
        if isinstance(error, RayTaskError) or not isinstance(error, LOSSES):
            return False
        if isinstance(error, ActorUnavailableError):
            self._out_of_reach[member.actor.__ray_ready__.options(max_task_retries=-1).remote()] = (
                member
            )
        elif not isinstance(error, ObjectLostError):
            self._workers.replace(member)
        item.crashes += not self._is_going(member)
        return item.crashes < MOST_CRASHES

    def _outcomes(self) -> Iterator[tuple[int, Any, RayError | None]]:
        while self._next or self._running:
            self._hand_out(self._workers.members(at_least=0 if self._running else 1))
            awaited = [*self._running, *self._out_of_reach]
            for ref in self._running.keys() & ray.wait(awaited, timeout=_LOOK_EVERY_S)[0]:
                member, item = self._running.pop(ref)
                try:
                    result, failure = ray.get(ref), None
                except RayError as error:
                    if self._is_tried_again(member, item, error):
                        heapq.heappush(self._next, item)
                        continue
                    result, failure = None, error
                # Before the reader gets the result, with which it may take its time.
                self._hand_out(self._workers.members())
                yield item.position, result, failure

    def results(self, *, ordered: bool) -> Iterator[Any]:
        early, turn = {}, 0
        for position, *outcome in self._outcomes():
            early[position if ordered else turn] = outcome
            while turn in early:
                result, error = early.pop(turn)
                if error is not None:
                    raise error
                turn += 1
                yield result
