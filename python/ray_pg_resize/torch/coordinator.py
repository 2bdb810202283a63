"""Decides who trains with whom. It has no clock, thread or I/O, so that it can be simulated.

All who train together stop after the same step, or fail in it and go back. Once each has halted or
is gone, one with the most steps is the source of the state. So a step that succeeded anywhere that
survives has been applied, and any other is done again.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ray_pg_resize.torch.effects import Effect, Fail, Finish, Interrupt, Kill, Say, Send
from ray_pg_resize.torch.fingerprint import Disagreement, are_identical, first_difference
from ray_pg_resize.torch.logs import Entry
from ray_pg_resize.torch.messages import (
    GRACE_S,
    Halt,
    Join,
    Leave,
    Outcome,
    Raised,
    Returned,
    Save,
    Settings,
    Sharers,
    Unfinished,
)

#: Without a new step: of one bundle's workers on one node, or of collectives with nobody lost.
MOST_SETBACKS = 5
#: The first step waits so long for workers that are still starting, once it could begin.
FIRST_WAIT_S = 30.0
#: For forming a process group. It doubles while that fails with nobody lost.
_CONNECT_S = 10.0


def counted(count: int) -> str:
    return f"{count} worker{'s' * (count != 1)}"


@dataclass
class _Worker:
    bundle: int
    node_id: str
    has_gpu: bool
    leaving: bool = False
    #: In the latest process group, if it is in that.
    rank: int | None = None
    #: It was there when that formed. Without a rank it is a spare, which has no share of the batch.
    considered: bool = False
    halt: Halt | None = None
    #: It keeps nobody waiting in a collective, and will halt.
    halting: bool = False
    #: The step of the checkpoint that it has been asked for.
    saving: int | None = None
    #: Its connection to the driver has broken, and it has not been heard since.
    unreachable: bool = False
    beats: int | None = None
    #: When it counts as hung, unless it gets on.
    deadline: float = math.inf

    @property
    def running(self) -> bool:
        return self.rank is not None and self.halt is None

    @property
    def outcome(self) -> Outcome | None:
        return self.halt.outcome if self.halt else None

    @property
    def step(self) -> int:
        return -1 if self.halt is None or self.halt.step is None else self.halt.step


def _check_alike(first: _Worker, other: _Worker) -> bool:
    """Whether their states are the same to the bit. It raises unless they are so to rounding."""
    ours, theirs = (each.halt.fingerprint if each.halt else None for each in (first, other))
    if ours is None or theirs is None:
        return True
    # A ``break`` passes over the rest of the loop's body.
    mixed = isinstance(first.outcome, Returned) != isinstance(other.outcome, Returned)
    if (name := first_difference(ours, theirs, only_trained=mixed)) is not None:
        raise Disagreement(
            f"After {first.step} steps, the workers in bundles {first.bundle} and {other.bundle} "
            f"disagree on {name}. Every rank must change the state alike: average the gradients "
            "before the update, and all_reduce whatever else depends on a rank's own data."
        )
    return are_identical(ours, theirs)


class Coordinator:
    """Tell it what has happened, then carry out what ``decide`` gives."""

    def __init__(
        self, min_workers: int, max_failures: int, settings: Settings, kept: int | None
    ) -> None:
        self._min_workers, self._failures_left, self._settings = min_workers, max_failures, settings
        # The steps in the driver's checkpoint. -1 if it has none.
        self._kept = -1 if kept is None else kept
        # In order of their first halts, so that survivors keep their order and newcomers go last.
        self._workers: dict[Hashable, _Worker] = {}
        self._epoch, self._furthest = 0, -1
        # After how many steps the loop ends.
        self._total, self._sharers = sys.maxsize, Sharers()
        self._setbacks: Counter[tuple[int, str] | None] = Counter()
        self._first_step_by = math.inf
        self._news: list[str] = []
        self._paused_with: int | None = None
        self._logged: list[tuple[int, Entry]] = []
        # How the run ends, and the worker that ended it.
        self._ending: Finish | Fail | None = None
        self._ender: _Worker | None = None
        self._end_by = math.inf
        self._begin_epoch(1)

    def _begin_epoch(self, world_size: int) -> None:
        self._lost_one = self._asked_to_stop = self._aborted = False
        self._error: str | None = None
        self._abort_at = self._hung_at = math.inf
        # Among several, those that only wait must first have time to give up.
        self._patience_s = self._settings.timeout_s * min(world_size, 2) + GRACE_S

    def arrived(self, key: Hashable, bundle: int, node_id: str, *, has_gpu: bool) -> None:
        self._workers[key] = _Worker(bundle, node_id, has_gpu)

    def is_leaving(self, key: Hashable) -> None:
        self._workers[key].leaving = True

    def is_halting(self, key: Hashable) -> None:
        self._workers[key].halting = True

    def is_unreachable(self, key: Hashable) -> None:
        self._workers[key].unreachable = True

    def heard(self, key: Hashable, step: int | None, beats: int | None, now: float) -> None:
        worker = self._workers[key]
        if beats is None or beats != worker.beats:
            worker.deadline = math.inf if beats is None else now + self._patience_s
        worker.beats, worker.unreachable = beats, False
        if step is not None and step > self._furthest:
            self._furthest = step
            self._setbacks.clear()

    def keeps(self, step: int) -> None:
        self._kept = step
        for worker in self._workers.values():
            worker.saving = None if worker.saving == step else worker.saving

    def give_up(self, error: Raised | BaseException) -> None:
        """The run ends with the first such error, once the last good step is saved."""
        if not isinstance(self._ending, Fail):
            self._ending, self._ender = Fail(error), None

    def halted(self, key: Hashable, halt: Halt, now: float) -> None:
        worker = self._workers[key]
        worker.halt, worker.halting, worker.saving = halt, False, None
        if halt.logged is not None:
            self._logged.append(halt.logged)
        if worker.rank is None:
            self._workers[key] = self._workers.pop(key)
        if halt.error is not None:
            self._error, self._abort_at = self._error or halt.error, now
        match halt.outcome:
            case Returned() as returned:
                return self._returned(worker, halt, returned, now)
            case Raised() as raised:
                self._raised(worker, raised, now)
            case None:
                self._end_after(halt.total, now)
                self._sharers = halt.sharers
        if worker.rank is not None:
            self._await_the_others(now, max(self._settings.timeout_s - halt.waited_s, GRACE_S))

    def _end_after(self, total: int, now: float) -> None:
        if total < self._total < sys.maxsize:  # Those that have begun another step give it up.
            self._abort_at = min(self._abort_at, now + GRACE_S)
        self._total = min(self._total, total)

    def _returned(self, worker: _Worker, halt: Halt, returned: Returned, now: float) -> None:
        if worker.rank is None and self._epoch:
            return self.give_up(
                RuntimeError(f"The worker in bundle {worker.bundle} never began its loop.")
            )
        # The others may yet be finishing the same step.
        self._abort_at = min(self._abort_at, now + GRACE_S)
        self._end_after(halt.total, now)
        if returned.content is not None and self._ending is None:
            self._ending, self._ender = Finish(returned.content, self._total, []), worker
            self._await_the_others(now, self._settings.timeout_s)

    def _raised(self, worker: _Worker, raised: Raised, now: float) -> None:
        if worker.rank is not None:
            self._lost_one, self._abort_at = True, now
        if self._failures_left and not raised.refused:
            self._failures_left -= 1
            self._news.append(f"the one in bundle {worker.bundle} raised {raised.summary}")
        elif not isinstance(self._ending, Fail):
            self.give_up(raised)
            # Others may have finished the step in which it raised, but that is no good one.
            if worker.step >= 0:
                self._ender, self._end_by = worker, now + GRACE_S

    def _await_the_others(self, now: float, patience_s: float) -> None:
        self._hung_at = min(self._hung_at, now + patience_s)

    def lost(self, key: Hashable, why: str, now: float) -> None:
        worker = self._workers.pop(key)
        if worker.rank is not None:
            self._lost_one, self._abort_at = True, now
            self._news.append(f"lost the one in bundle {worker.bundle}")
        self._set_back(
            (worker.bundle, worker.node_id), f"The worker in bundle {worker.bundle} was lost", why
        )

    def _set_back(self, place: tuple[int, str] | None, what: str, why: str) -> None:
        self._setbacks[place] += 1
        if self._setbacks[place] == MOST_SETBACKS:
            self.give_up(
                RuntimeError(
                    f"{what} {MOST_SETBACKS} times without the run getting past step "
                    f"{max(self._furthest, 0)}. The last time: {why}"
                )
            )

    def decide(self, now: float, more_to_come: bool) -> Iterator[Effect]:
        """``more_to_come`` says that some bundle's actor is starting."""
        for key, worker in list(self._workers.items()):
            yield from self._look_at(key, worker, now)
        if any(each.saving is not None for each in self._workers.values()):
            return
        running = [key for key, worker in self._workers.items() if worker.running]
        may_save = self._settings.save_every and self._kept < self._total
        if isinstance(self._ending, Fail) and not may_save:
            yield self._ending
        elif running and now < self._end_by:
            yield from self._interrupt(running, now)
        elif self._ending is not None:
            yield from self._end(self._ending, now)
        else:
            yield from self._regroup(now, more_to_come)

    def _look_at(self, key: Hashable, worker: _Worker, now: float) -> Iterator[Effect]:
        if not (worker.running or worker.saving is not None):
            if worker.rank is None and (worker.leaving or worker.outcome):
                yield self._dismiss(key)
        elif worker.unreachable and self._error:
            # Ray takes many seconds to be sure of a node's death.
            yield Kill(key)
            self.lost(key, "Neither the driver nor its peers could reach it.", now)
        elif now >= worker.deadline or (
            worker.running and not worker.halting and now >= self._hung_at
        ):
            why = f"It was stuck for {self._settings.timeout_s:g} s (timeout_s)."
            yield Kill(key)
            yield Say(f"The worker in bundle {worker.bundle} hangs, and is replaced. {why}")
            self.lost(key, why, now)

    def _dismiss(self, key: Hashable) -> Effect:
        worker = self._workers.pop(key)
        return Send(key, Leave()) if worker.halt and not worker.outcome else Kill(key)

    def _interrupt(self, running: list[Hashable], now: float) -> Iterator[Effect]:
        has_changed = isinstance(self._ending, Fail) or any(
            worker.leaving or (worker.halt and not worker.considered)
            for worker in self._workers.values()
        )
        if now >= self._abort_at and not self._aborted:
            self._aborted = self._asked_to_stop = True
            yield Interrupt(running, self._epoch, abort=True)
        elif has_changed and not self._asked_to_stop:
            self._asked_to_stop = True
            yield Interrupt(running, self._epoch, abort=False)

    def _holders(self, step: int) -> dict[Hashable, _Worker]:
        """Those with the state after that step, which are checked to agree. A worker that can go
        on has run all of the loop's body, and comes first."""
        holders = [each for each in self._workers.items() if 0 <= each[1].step == step]
        holders.sort(key=lambda each: each[1].outcome is not None)
        for _, other in holders[1:]:
            _check_alike(holders[0][1], other)
        return dict(holders)

    def _held(self) -> int:
        """The steps in the best state that a worker has. -1 if none is as good as the driver's."""
        steps = {each.step for each in self._workers.values()}
        # If one has ended the loop, others may have finished a further step without it.
        held = self._total if self._total in steps else max(steps, default=-1)
        return held if held >= self._kept else -1

    def _save(self, holders: dict[Hashable, _Worker], now: float) -> Effect:
        key, worker = next(iter(holders.items()))
        worker.saving, worker.deadline = worker.step, now + self._patience_s
        return Send(key, Save())

    def _end(self, ending: Finish | Fail, now: float) -> Iterator[Effect]:
        step = self._ender.step if self._ender else self._held()
        try:
            holders = self._holders(step)
        except Disagreement as error:
            if isinstance(ending, Finish):
                raise
            yield Say(f"The last step is not saved. {error}")
            holders = {}
        if holders and self._settings.save_every and step > max(self._kept, 0):
            yield self._save(holders, now)
        elif isinstance(ending, Finish):
            logged = [entry for number, entry in self._logged if number == ending.step - 1]
            yield Finish(ending.content, ending.step, logged)
        else:
            yield ending

    def _regroup(self, now: float, more_to_come: bool) -> Iterator[Effect]:
        halted = {key: worker for key, worker in self._workers.items() if worker.halt}
        holders = self._holders(held := self._held())
        step = max(held, self._kept, 0)
        final = step >= self._total
        fit = None, Unfinished(can_finish=True) if final else None
        able = {key: worker for key, worker in halted.items() if worker.outcome in fit}
        staying = {key: worker for key, worker in able.items() if not worker.leaving}
        if final:  # Those whose bundles drain will do to finish.
            available = staying or {key: able[key] for key in holders if key in able}
        else:
            available = staying
        enough = len(available) >= (1 if final else self._min_workers)
        chosen = dict(list(available.items())[: None if final else self._sharers.at(step)])

        goes_on = enough and not final and holders.keys() & chosen.keys()
        if held > self._kept and (not goes_on or self._settings.saves_at(held)):
            yield self._save(holders, now)
            return
        for key, worker in halted.items():
            if key not in available:
                if worker.leaving:
                    self._news.append(f"the one in bundle {worker.bundle} left")
                more_to_come |= not worker.leaving
                yield self._dismiss(key)

        more_to_come |= len(available) < sum(not each.leaving for each in self._workers.values())
        if not enough:
            if self._paused_with != len(available) and (self._epoch or not more_to_come):
                self._paused_with = len(available)
                text = f"Paused at step {step} with {counted(len(available))}{self._take_news()}"
                yield Say(f"{text}, because min_workers is {self._min_workers}.", explain=True)
            return
        if not self._epoch and more_to_come:
            self._first_step_by = min(self._first_step_by, now + FIRST_WAIT_S)
            if now < self._first_step_by:
                return
        if self._error and not self._lost_one:
            self._set_back(None, "A collective failed, with no worker lost,", self._error)
            self._news.append("a collective failed")
            self._error = None
        if self._ending is None:
            yield from self._announce(list(available.values()), len(chosen), held, step)
            yield from self._form(chosen, list(available.values()), step, now)

    def _take_news(self) -> str:
        news, self._news = self._news, []
        return f" ({'; '.join(news)})" if news else ""

    def _announce(
        self, available: list[_Worker], world_size: int, held: int, step: int
    ) -> Iterator[Effect]:
        if self._epoch:
            new = [each.bundle for each in available if not each.considered]
            self._news += [f"one joined in bundle {bundle}" for bundle in new]
        if held < 0 and self._epoch:
            self._news.append("no worker with the state is left")
        if held < 0 <= self._kept:
            self._news.append("resuming from what was saved")
        if self._news or not self._epoch:
            if spares := len(available) - world_size:
                self._news.append(f"the batch is too small for {spares} more")
            yield Say(f"Step {step}: {counted(world_size)}{self._take_news()}.")

    def _form(
        self, chosen: dict[Hashable, _Worker], available: list[_Worker], step: int, now: float
    ) -> Iterator[Effect]:
        workers = list(chosen.values())
        current = [rank for rank, worker in enumerate(workers) if 0 <= worker.step == step]
        source = current[0] if current else 0
        same = [rank for rank in current if _check_alike(workers[source], workers[rank])]
        behind = frozenset(range(len(workers))) - {source, *same}
        if len(same) < len(current):
            yield Say(f"Step {step}: the workers' states differ by rounding, and all take one's.")
        on_gpus = all(worker.has_gpu for worker in workers)
        has_newcomer = any(worker.step < 0 for worker in workers)
        self._epoch, self._paused_with, on_node = self._epoch + 1, None, Counter[str]()
        self._begin_epoch(len(workers))
        self._logged = [each for each in self._logged if each[0] == step - 1]
        connect_s = min(_CONNECT_S * 2 ** self._setbacks[None], self._settings.timeout_s)
        for worker in available:
            worker.rank, worker.considered = None, True
        for rank, (key, worker) in enumerate(chosen.items()):
            worker.rank, worker.halt, worker.deadline = rank, None, now + self._patience_s
            join = Join(
                self._epoch,
                rank,
                on_node[worker.node_id],
                len(workers),
                len(available),
                backend=self._settings.backend or ("nccl" if on_gpus else "gloo"),
                connect_s=connect_s,
                source=source,
                loads=not current and self._kept >= 0,
                behind=behind,
                has_newcomer=has_newcomer,
                total=self._total,
            )
            on_node[worker.node_id] += 1
            yield Send(key, join)
