"""Gives the function its steps, says when one is done, and sees how the loop is left."""

from __future__ import annotations

import contextlib
import gc
import inspect
import os
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import NoReturn

from ray_pg_resize.torch import logs
from ray_pg_resize.torch.attempt import Attempt, Epoch
from ray_pg_resize.torch.averaging import Averager
from ray_pg_resize.torch.backup import Copy, to_host, view_of
from ray_pg_resize.torch.backward import Backward
from ray_pg_resize.torch.batches import Batches
from ray_pg_resize.torch.building import Builder
from ray_pg_resize.torch.fingerprint import are_identical
from ray_pg_resize.torch.guards import Leftovers, Outsiders, refuse_if_distributed
from ray_pg_resize.torch.messages import Outcome, Returned, Sharers, Unfinished
from ray_pg_resize.torch.overlap import Overlap
from ray_pg_resize.torch.peers import Interrupted, Peers
from ray_pg_resize.torch.rebuilding import RebuiltReplica
from ray_pg_resize.torch.replica import Replica, Worker
from ray_pg_resize.torch.state import State
from ray_pg_resize.torch.step import Step
from ray_pg_resize.torch.weights import Passes
from ray_pg_resize.torch.wrappers import Wrappers

#: In steps. The ranks also compare their states after a newcomer's first two, before each
#: checkpoint, and whenever they halt.
COMPARE_EVERY = 100
_MEET_EVERY_S = 1.0


class Loop:
    """It is an iterator. Each ``for`` gets a generator of its own, which ends when that is left."""

    def __init__(
        self, worker: Worker, source: State | Builder, total: int, batches: Batches | None
    ) -> None:
        self._worker, self._link, self._source, self._batches = worker, worker.link, source, batches
        self.replica: Replica
        if isinstance(source, Builder):
            self.replica = RebuiltReplica(worker, source, total)
        else:
            for each in source.modules:
                refuse_if_distributed(each)
            self.replica = Replica(worker, source, total, batches.sharers if batches else Sharers())
        self._outsiders: Outsiders | None = None
        self._epoch: Epoch | None = None
        # The one that the function is in, and how often each optimizer had stepped before it.
        self._attempt: Attempt | None = None
        self._updates: dict[int, int] = {}
        # The state as of a ``break`` that came after the step's work.
        self._at_break: Copy | None = None
        self._frames: list[FrameType] = []
        self._is_wrapped = True
        self._steps = self._run()

    def __next__(self) -> Step:
        try:
            return next(self._steps)
        except Exception:  # The end of the steps is one too.
            if self._attempt is not None:
                self._attempt.raised = True
            self._step_out()
            raise

    def __iter__(self) -> Iterator[Step]:
        steps = self._iterate(lambda: found())
        found = weakref.ref(steps)
        return steps

    def _iterate(self, itself: Callable[[], object]) -> Iterator[Step]:
        """A ``for`` closes it at a ``break``. A wrapper such as ``enumerate`` does not if that is
        in a variable, and it must then not be closed when the function returns, with the state
        changed since. Holding the function's frames sees to that."""
        stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        self._frames = [x for x in stack if not x.f_code.co_flags & inspect.CO_GENERATOR]
        self._is_wrapped = stack[0] not in self._frames or any(
            hasattr(type(each), "__next__") for each in gc.get_referrers(itself())
        )
        del stack
        for step in iter(self.__next__, None):
            try:
                yield step
            except GeneratorExit:
                self._step_out()
                raise

    def _after_block(self) -> None:
        """Behind a wrapper, the loop may be left unseen, and what follows it can take any time."""
        self._link.timed = not self._is_wrapped

    def _run(self) -> Generator[Step, None, None]:
        if isinstance(self._source, State):
            self._outsiders = Outsiders(self._source, Loop._iterate.__code__)
        failure = None
        while (peers := self.replica.rejoin(failure)) is not None:
            try:
                yield from self._train(self._begin_epoch(peers))
                failure = None
            except Interrupted as error:
                failure, self._attempt = error.bare(), None
            self._stop_watching()
            self._epoch = None

    def _begin_epoch(self, peers: Peers) -> Epoch:
        state, wrappers = self.replica.state, Wrappers(())
        outsiders = self._outsiders = self._outsiders or Outsiders(state, Loop._iterate.__code__)
        if isinstance(self._source, Builder):
            wrappers = self._source.wrappers
            outsiders.follow(state, self._source.other_names())
        passes = Passes(state.models, set(wrappers.modules), self._worker.device)
        parts = Averager(peers, state.modules), Overlap(peers), passes, outsiders
        self._epoch = Epoch(peers, state, wrappers, *parts, Leftovers(state.parameters, outsiders))
        return self._epoch

    def _stop_watching(self) -> None:
        if (within := self._epoch) is not None:
            within.passes.end()
            within.overlap.stop()
            within.leftovers.stop()

    def _train(self, within: Epoch) -> Generator[Step, None, None]:
        """Until all halt, or a step fails."""
        link, join, batches = self._link, within.peers.join, self._batches
        first = link.step or 0

        def goes_on(number: int) -> bool:
            sharers = min(self.replica.sharers.at(number), join.available)
            return number < self.replica.total and sharers == join.world_size

        shares = batches and batches.load(first, goes_on, join.rank, join.world_size)
        number, meet_at, halts = first, 0.0, False
        while goes_on(number) and not halts:
            link.beat()
            self.replica.before_step(number)
            attempt = Attempt(number, within, self._after_block)
            attempt.meets = link.should_stop(join.epoch) or time.monotonic() > meet_at
            self._attempt, self._updates = attempt, within.outsiders.count_updates()
            if batches and shares:
                (attempt.batch, attempt.rows), attempt.epoch = next(shares), number // batches.count
            backward = self._watch(attempt)
            yield Step(attempt, backward)
            link.timed, self._at_break = True, None
            is_early = join.has_newcomer and number < first + 2
            halts = self._finish(attempt, backward, is_early)
            number = link.step = number + 1
            self._attempt = None
            meet_at = time.monotonic() + _MEET_EVERY_S if attempt.meets else meet_at
            if self._is_checkpoint(number) and join.rank == 0 and not halts:
                self.replica.checkpoint()

    def _watch(self, attempt: Attempt) -> Backward:
        within, backward = attempt.within, Backward(attempt)
        within.outsiders.before_step()
        within.leftovers.before_step()
        within.passes.begin()
        within.passes.instead = backward.plain if within.wrappers.modules else None
        within.overlap.begin(
            lambda models: (
                attempt.rows != 0 and within.passes.weight(models, attempt.batch, attempt.rows)
            )
        )
        return backward

    def _is_checkpoint(self, step: int) -> bool:
        return self._worker.settings.saves_at(step) and step < self.replica.total

    def _finish(self, attempt: Attempt, backward: Backward, is_early: bool) -> bool:
        """Returns only if the step is done, and says whether to halt."""
        if attempt.failure:
            raise attempt.failure.bare()
        within, peers, done = attempt.within, attempt.peers, attempt.number + 1
        within.overlap.finish()
        peers.settle()
        backward.check()
        within.outsiders.after_step()
        if attempt.share is None or backward.has_run:
            within.leftovers.check(within.state.parameters)
        is_due = is_early or done % COMPARE_EVERY == 0 or self._is_checkpoint(done)
        is_due |= self.replica.builds and done == self.replica.total
        stops, halts = attempt.stops, False
        if is_due or attempt.meets or attempt.share is None or self._worker.settings.logs_each_step:
            self.replica.unexchanged = attempt.number, attempt.logged()
            messages = attempt.exchange(
                "at the end of",
                stops=stops,
                halts=self._link.should_stop(peers.join.epoch),
                digest=within.state.digest() if is_due and peers.join.world_size > 1 else None,
                logged=attempt.logged(),
            )
            self.replica.unexchanged, stops = None, any(each["stops"] for each in messages)
            # Where their states differ, the coordinator finds out by how much.
            halts = any(x["halts"] or x["digest"] != messages[0]["digest"] for x in messages)
            if means := logs.means(each["logged"] for each in messages):
                self._link.log((attempt.number, means))
        if stops:
            self.replica.total = done
        return halts

    def _step_out(self) -> None:
        """By ``break`` or an exception, which look alike here. What follows the loop may change
        the state, so all that a checkpoint could need is secured now."""
        self._link.timed, self._frames = False, []
        self._stop_watching()
        if (attempt := self._attempt) is None:
            return
        # After an error on the device there is still the copy on the host.
        with contextlib.suppress(Exception):
            try:
                last_good = self.replica.backup.last_good()
                if not (attempt.raised or attempt.failure):
                    attempt.peers.settle()
                    if self._has_worked_since(attempt, last_good):
                        self._at_break = to_host(view_of(attempt.within.state, attempt.number + 1))
            except Interrupted as error:
                attempt.failure = error
        if attempt.failure:
            self._attempt = None
            self._steps.close()
            try:
                self.replica.rejoin(attempt.failure, Unfinished(can_finish=True))
            except Exception:  # Nothing can be raised from here, and the function must not go on.
                traceback.print_exc()
                os._exit(1)

    def _has_worked_since(self, attempt: Attempt, last_good: Copy | None) -> bool:
        state = attempt.within.state
        if state.optimizers:
            updates = attempt.within.outsiders.count_updates()
            return any(updates.get(x) != self._updates.get(x) for x in map(id, state.optimizers))
        if state.mesh is not None and last_good is None:  # A shard has changed.
            return True
        before = last_good and state.fingerprint(last_good.tree())
        return not are_identical(state.fingerprint(state.tree()), before or {})

    def conclude(self, outcome: Outcome) -> NoReturn:
        """The function has ended."""
        attempt, replica, last_good = self._attempt, self.replica, None
        self._stop_watching()
        if attempt is None:
            replica.conclude(outcome, None, None)
        with contextlib.suppress(Exception):
            last_good = replica.backup.last_good()
        if attempt.failure:
            outcome = Unfinished(can_finish=False)
        elif isinstance(outcome, Returned):
            replica.total = attempt.number
            if self._at_break or (
                not attempt.raised and self._has_worked_since(attempt, last_good)
            ):
                replica.total += 1
                replica.unexchanged = attempt.number, attempt.logged()
            last_good = self._at_break or last_good
        replica.conclude(outcome, last_good, attempt.failure)
