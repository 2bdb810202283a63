"""Who is in an actor group, for any thread to read or wait for."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ray_pg_resize.bundle import Bundle


@dataclass(frozen=True)
class Member:
    """An actor that has finished starting, as of one epoch."""

    #: Its handle.
    actor: Any
    #: From 0, without gaps, in the order in which the actors joined.
    rank: int
    #: The same among the members on its node.
    local_rank: int
    #: As it was when the actor was created.
    bundle: Bundle
    #: The node that it runs on.
    node_id: str


class Members(list[Member]):
    """The members in order of rank. It does not follow later changes."""

    def __init__(self, members: Iterable[Member], epoch: int, starting: int) -> None:
        super().__init__(members)
        #: It grows whenever a member joins or leaves.
        self.epoch = epoch
        #: How many more bundles have an actor that is starting, or is about to be replaced.
        self.starting = starting


class Roster:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        # By bundle index, in order of joining.
        self._joined: dict[int, tuple[Any, Bundle]] = {}
        self._expected: set[int] = set()
        self._members: list[Member] | None = []
        self._epoch = 0
        self._error: BaseException | None = None
        self._error_was_raised = False

    def expect(self, index: int, expected: bool) -> None:
        with self._changed:
            (self._expected.add if expected else self._expected.discard)(index)

    def join(self, actor: Any, bundle: Bundle) -> None:
        with self._changed:
            self._joined[bundle.index] = actor, bundle
            self._begin_epoch()

    def leave(self, index: int, actor: Any) -> bool:
        """False if that actor is not the bundle's member."""
        with self._changed:
            if index not in self._joined or self._joined[index][0] != actor:
                return False
            del self._joined[index]
            self._begin_epoch()
            return True

    def _begin_epoch(self) -> None:
        self._epoch, self._members = self._epoch + 1, None
        self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        """Every read raises the first such error from now on."""
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def unheard_error(self) -> BaseException | None:
        with self._changed:
            return None if self._error_was_raised else self._error

    def read(self, after: int, at_least: int, timeout_s: float | None) -> Members:
        def is_there() -> bool:
            return self._epoch > after and len(self._joined) >= at_least

        with self._changed:
            self._changed.wait_for(lambda: self._error is not None or is_there(), timeout_s)
            if self._error is not None:
                self._error_was_raised = True
                raise self._error
            starting = len(self._expected - self._joined.keys())
            if not is_there():
                raise TimeoutError(
                    f"After {timeout_s:g} s the actor group is at epoch {self._epoch}, with "
                    f"{len(self._joined)} members and {starting} more starting."
                )
            if self._members is None:
                self._members = self._ranked()
            return Members(self._members, self._epoch, starting)

    def _ranked(self) -> list[Member]:
        members, on_node = [], Counter[str]()
        for rank, (actor, bundle) in enumerate(self._joined.values()):
            node_id = str(bundle.node_id)
            members.append(Member(actor, rank, on_node[node_id], bundle, node_id))
            on_node[node_id] += 1
        return members
