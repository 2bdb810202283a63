"""A worker between steps: it halts, obeys the driver, and gives or gets the state."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ray_pg_resize.torch import transfer
from ray_pg_resize.torch.backup import Backup, Copy
from ray_pg_resize.torch.link import Link
from ray_pg_resize.torch.logs import Entry
from ray_pg_resize.torch.messages import (
    Halt,
    Join,
    Leave,
    Outcome,
    Returned,
    Save,
    Settings,
    Sharers,
)
from ray_pg_resize.torch.peers import Interrupted, Peers
from ray_pg_resize.torch.state import State, Tree

#: How long the steps wait for the checkpoint before to be saved, or else skip one.
SAVER_WAIT_S = 1.0


class Leaving(BaseException):
    """Unwinds the function of a worker that is no longer wanted."""


@dataclasses.dataclass(frozen=True)
class Worker:
    link: Link
    settings: Settings
    device: torch.device
    function: Callable[..., Any]


class Replica:
    """Of a state that the function made before its loop, and that outlasts the process groups."""

    builds = False

    def __init__(self, worker: Worker, state: State, total: int, sharers: Sharers) -> None:
        self._worker, self._link, self.state, self.sharers = worker, worker.link, state, sharers
        #: After how many steps the loop ends.
        self.total = total
        self.backup, self._saver = Backup(state), transfer.Saver()
        #: The latest process group, and the latest that trained.
        self.peers: Peers | None = None
        self.joined: Join | None = None
        #: For the next halt: a step's number and what this rank logged, if no other has heard it.
        self.unexchanged: tuple[int, Entry] | None = None
        # Unless the objects in ``state`` have the run's state, this copy has, or nothing.
        self._is_live = True
        self._parked: Copy | None = None

    def rejoin(self, failure: Interrupted | None, outcome: Outcome | None = None) -> Peers | None:
        """Goes back if a step has failed, and halts until it is in a new process group. None if no
        step is left."""
        link, goes_back = self._link, failure is not None
        while True:
            link.timed = True
            link.begin_to_halt()
            if failure:
                self._leave()
            self._pause(goes_back=goes_back)
            try:
                join, failure, goes_back = self._halt(failure, outcome), None, False
                peers = self._regroup(join)
                if join.hands_over:
                    continue
                self.joined = join
                if link.step is not None and link.step < self.total:
                    return peers
                link.timed = False
                peers.settle()
                self.backup.drop()
                return None
            except Interrupted as error:
                failure = error.bare()

    def before_step(self, number: int) -> None:
        self.backup.renew(number)

    def checkpoint(self) -> None:
        if self._saver.wait(SAVER_WAIT_S):
            self._saver.start(transfer.upload, self._link, self._take_present())

    def conclude(
        self, outcome: Outcome, copy: Copy | None, failure: Interrupted | None
    ) -> NoReturn:
        """Reports how the function has ended, and then saves that copy or passes it on."""
        self._link.timed = True
        self._link.begin_to_halt()
        with contextlib.suppress(Exception):  # It would hide what the function has raised.
            self._saver.wait()
        self._is_live = False
        self._park(copy)
        while True:
            # After a return, others may still be in a collective.
            if failure or not isinstance(outcome, Returned):
                self._leave()
            try:
                join, failure = self._halt(failure, outcome), None
                self._regroup(join)
            except Interrupted as error:
                failure = error.bare()

    def _leave(self) -> None:
        if self.peers is not None:
            self.peers.leave()

    def _pause(self, *, goes_back: bool) -> None:
        if goes_back:
            self._load(self.backup.take().tree(), is_going_back=True)

    def _park(self, copy: Copy | None) -> None:
        self._parked, self._link.step = copy, copy.step if copy else None

    def _report(self, failure: Interrupted | None, outcome: Outcome | None) -> Halt:
        step, fingerprint = self._link.step, None
        has_peers = self.joined is not None and self.joined.world_size > 1
        if step is not None and has_peers:
            tree = self._parked.tree() if self._parked and not self._is_live else self.state.tree()
            fingerprint = self.state.fingerprint(tree)
        logged, self.unexchanged = self.unexchanged, None
        why, waited_s = (failure.why, failure.waited_s) if failure else (None, 0)
        return Halt(
            step, self.total, why, waited_s, fingerprint, self.sharers, logged, outcome, self.builds
        )

    def _halt(self, failure: Interrupted | None, outcome: Outcome | None) -> Join:
        self._saver.wait()
        self._link.halt(self._report(failure, outcome))
        while not isinstance(order := self._link.next_order(self._let_others_go), Join):
            if isinstance(order, Leave):
                raise Leaving
            assert isinstance(order, Save)
            self._save(order)
        return order

    def _let_others_go(self) -> None:
        """The halt is taking a while, so some may be waiting for this rank in a collective."""
        self._leave()

    def _save(self, order: Save) -> None:
        transfer.upload(self._link, self._take_present())

    def _load(self, tree: Tree, *, is_going_back: bool = False) -> None:
        self._link.step = None  # If this raises, the state is nobody's.
        self.state.load(tree, is_going_back=is_going_back)
        self._link.step = tree["step"]

    def _take_present(self) -> Copy:
        if self._parked is not None:
            return self._parked
        assert self._link.step is not None
        self.backup.renew(self._link.step, whole=True)
        return self.backup.take()

    def _connect(self, join: Join) -> Peers:
        self._leave()
        self.total, worker = join.total, self._worker
        self.peers = Peers(join, self._link, worker.device, worker.settings.timeout_s)
        self.peers.connect()
        return self.peers

    def _regroup(self, join: Join) -> Peers:
        link, peers = self._link, self._connect(join)
        if link.step is None:
            self.state.drop_gradients()
        if join.kept or join.rank in join.behind:
            self.backup.drop()
        if join.kept:
            self._load(transfer.download(link, join.kept, self.state, self._worker.function))
        is_source = join.rank == join.source
        if is_source and link.step is None:
            link.step = 0
        own = self._take_present() if is_source and join.behind else None
        if (copy := transfer.spread(peers, own)) is not None:
            self._load(copy.tree())
        return peers
