"""Decides who trains with whom. It has no clock, thread or I/O, so that it can be simulated.

All who train together stop after the same step, or fail in it. Once each has halted or is gone, one
with the most steps is the source of the state. So a step that succeeded anywhere that survives has
been applied, and any other is done again.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ray_pg_resize.torch.messages import GRACE_S, Halt, Join, Leave, Order, Save, Settings, Stop

#: Without a new step: of one bundle's workers on one node, or of collectives with nobody lost.
MOST_SETBACKS = 5
#: The first step waits so long for workers that are still starting, once it could begin.
FIRST_WAIT_S = 30.0
#: For forming a process group. It doubles while that fails with nobody lost.
_CONNECT_S = 10.0


@dataclass(frozen=True)
class Send:
    worker: Hashable
    order: Order


@dataclass(frozen=True)
class Interrupt:
    """They stop after their step. With ``abort`` they also give up waiting for each other."""

    workers: list[Hashable]
    epoch: int
    abort: bool


@dataclass(frozen=True)
class Kill:
    worker: Hashable


@dataclass(frozen=True)
class Say:
    text: str
    #: The group should say why its bundles wait.
    explain: bool = False


@dataclass(frozen=True)
class Finish:
    """The run's result is this worker's."""

    worker: Hashable


Effect = Send | Interrupt | Kill | Say | Finish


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
    halt: Halt | None = None
    returned: bool = False
    #: Its connection to the driver has broken, and it has not been heard since.
    unreachable: bool = False

    @property
    def running(self) -> bool:
        return self.rank is not None and self.halt is None and not self.returned

    @property
    def step(self) -> int:
        return -1 if self.halt is None or self.halt.step is None else self.halt.step


class Coordinator:
    """Tell it what has happened, then carry out what ``decide`` gives."""

    def __init__(self, min_workers: int, settings: Settings, kept: int | None) -> None:
        self._min_workers, self._settings = min_workers, settings
        #: The steps in the driver's copy of the state, if it has one.
        self.kept = kept
        # In order of their first halts, so that survivors keep their order and newcomers go last.
        self._workers: dict[Hashable, _Worker] = {}
        self._epoch, self._furthest = 0, -1
        # After how many steps the loop ends.
        self._total = math.inf
        self._setbacks: Counter[tuple[int, str] | None] = Counter()
        self._first_step_by = math.inf
        self._news: list[str] = []
        self._paused_with: int | None = None
        self._begin_epoch(final=False)

    def _begin_epoch(self, *, final: bool) -> None:
        # Its members run what follows the loop.
        self._final = final
        self._lost_one = self._asked_to_stop = self._aborted = False
        self._error: str | None = None
        self._abort_at = self._hung_at = math.inf

    def arrived(self, key: Hashable, bundle: int, node_id: str, *, has_gpu: bool) -> None:
        self._workers[key] = _Worker(bundle, node_id, has_gpu)

    def is_leaving(self, key: Hashable) -> None:
        self._workers[key].leaving = True

    def is_reachable(self, key: Hashable, reachable: bool) -> None:
        self._workers[key].unreachable = not reachable

    def reached(self, step: int) -> None:
        if step > self._furthest:
            self._furthest = step
            self._setbacks.clear()

    def halted(self, key: Hashable, halt: Halt, now: float) -> None:
        worker = self._workers[key]
        worker.halt = halt
        self.reached(worker.step)
        if halt.total < self._total < math.inf:  # Those that have begun another step give it up.
            self._abort_at = min(self._abort_at, now + GRACE_S)
        self._total = min(self._total, halt.total)
        if worker.rank is None:
            self._workers[key] = self._workers.pop(key)
        else:
            self._await_the_others(now, max(self._settings.timeout_s - halt.waited_s, GRACE_S))
        if halt.error is not None:
            self._error, self._abort_at = self._error or halt.error, now

    def returned(self, key: Hashable, now: float) -> None:
        worker = self._workers[key]
        worker.returned, worker.halt = True, None
        if worker.rank is None and self._epoch:
            raise RuntimeError(f"The worker in bundle {worker.bundle} never called run.steps().")
        # The others may yet be finishing the same step.
        self._abort_at = min(self._abort_at, now + GRACE_S)
        if worker.rank == 0:
            self._await_the_others(now, self._settings.timeout_s)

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
            raise RuntimeError(
                f"{what} {MOST_SETBACKS} times without the run getting past step "
                f"{max(self._furthest, 0)}. The last time: {why}"
            )

    def decide(self, now: float, more_to_come: bool) -> Iterator[Effect]:
        """``more_to_come`` says that some bundle's actor is starting."""
        for key, worker in list(self._workers.items()):
            if worker.leaving and worker.rank is None and not worker.returned:
                del self._workers[key]
                yield Kill(key) if worker.halt is None else Send(key, Leave())
            elif worker.running and worker.unreachable and self._error:
                # Ray takes many seconds to be sure of a node's death.
                yield Kill(key)
                self.lost(key, "Neither the driver nor its peers could reach it.", now)
            elif worker.running and now >= self._hung_at:
                why = f"It kept the others waiting for {self._settings.timeout_s:g} s (timeout_s)."
                yield Kill(key)
                yield Say(f"The worker in bundle {worker.bundle} hangs, and is replaced. {why}")
                self.lost(key, why, now)
        if running := [key for key, worker in self._workers.items() if worker.running]:
            yield from self._interrupt(running, now)
        elif any(worker.returned for worker in self._workers.values()):
            yield from self._conclude()
        else:
            yield from self._regroup(now, more_to_come)

    def _interrupt(self, running: list[Hashable], now: float) -> Iterator[Effect]:
        if now >= self._abort_at and not self._aborted:
            self._aborted = self._asked_to_stop = True
            yield Interrupt(running, self._epoch, abort=True)
        elif not self._asked_to_stop and any(
            worker.leaving or (worker.halt and worker.rank is None)
            for worker in self._workers.values()
        ):
            self._asked_to_stop = True
            yield Interrupt(running, self._epoch, abort=False)

    def _conclude(self) -> Iterator[Effect]:
        """Some function has returned, and no member runs."""
        for key, worker in self._workers.items():
            if worker.returned and not worker.rank:
                yield Finish(key)
                return
        halted = {
            k: each for k, each in self._workers.items() if each.halt and each.rank is not None
        }
        if not (self._final or self._lost_one) and all(each.step >= 0 for each in halted.values()):
            self._hung_at = math.inf
            for key, worker in halted.items():
                worker.halt = None
                yield Send(key, Stop())
            return
        # Only a function that is still in its loop can become rank 0.
        for key in [key for key, worker in self._workers.items() if worker.returned]:
            del self._workers[key]
            yield Kill(key)

    def _regroup(self, now: float, more_to_come: bool) -> Iterator[Effect]:
        halted = {key: worker for key, worker in self._workers.items() if worker.halt}
        steps = {worker.step for worker in halted.values()}
        # If one has ended the loop, others may have finished a further step without it.
        held = int(self._total) if self._total in steps else max(steps, default=-1)
        step = held if held >= 0 else self.kept or 0
        final = step >= self._total
        chosen = {key: worker for key, worker in halted.items() if not worker.leaving}
        if final and held >= 0:
            # Nobody new is needed to finish, and those whose bundles drain will do.
            chosen = {key: each for key, each in halted.items() if each.rank is not None}
            chosen = {key: each for key, each in chosen.items() if not each.leaving} or chosen
        enough = len(chosen) >= (1 if final else self._min_workers)

        goes_on = enough and not final and any(each.step == held for each in chosen.values())
        if held >= 0 and held != self.kept and not goes_on:
            key = next(key for key, worker in halted.items() if worker.step == held)
            halted[key].halt, self._hung_at = None, now + self._settings.timeout_s
            yield Send(key, Save())
            return
        for key, worker in halted.items():
            if worker.leaving and key not in chosen:
                del self._workers[key]
                self._news.append(f"the one in bundle {worker.bundle} left")
                yield Send(key, Leave())

        more_to_come |= len(halted) < sum(not each.leaving for each in self._workers.values())
        if not enough:
            if self._paused_with != len(chosen) and (self._epoch or not more_to_come):
                self._paused_with = len(chosen)
                text = f"Paused at step {step} with {counted(len(chosen))}{self._take_news()}"
                yield Say(f"{text}, because min_workers is {self._min_workers}.", explain=True)
            return
        if not self._epoch and more_to_come:
            self._first_step_by = min(self._first_step_by, now + FIRST_WAIT_S)
            if now < self._first_step_by:
                return
        yield from self._form(chosen, held, step, final=final)

    def _take_news(self) -> str:
        news, self._news = self._news, []
        return f" ({'; '.join(news)})" if news else ""

    def _form(
        self, chosen: dict[Hashable, _Worker], held: int, step: int, *, final: bool
    ) -> Iterator[Effect]:
        if self._error and not self._lost_one:
            self._set_back(None, "A collective failed, with no worker lost,", self._error)
            self._news.append("a collective failed")
        if self._epoch:
            new = [each.bundle for each in chosen.values() if each.rank is None]
            self._news += [f"one joined in bundle {bundle}" for bundle in new]
        if held < 0 and self._epoch:
            self._news.append("no worker with the state is left")
        if held < 0 and self.kept is not None:
            self._news.append("resuming from what was saved")
        if self._news or not final:
            yield Say(f"Step {step}: {counted(len(chosen))}{self._take_news()}.")

        workers = list(chosen.values())
        current = [rank for rank, worker in enumerate(workers) if 0 <= worker.step == step]
        source = current[0] if current else 0
        behind = frozenset(range(len(workers))) - {source, *current}
        on_gpus = all(worker.has_gpu for worker in workers)
        self._epoch, self._paused_with, on_node = self._epoch + 1, None, Counter[str]()
        self._begin_epoch(final=final)
        for rank, (key, worker) in enumerate(chosen.items()):
            worker.rank, worker.halt = rank, None
            join = Join(
                self._epoch,
                rank,
                on_node[worker.node_id],
                len(workers),
                backend=self._settings.backend or ("nccl" if on_gpus else "gloo"),
                connect_s=min(_CONNECT_S * 2 ** self._setbacks[None], self._settings.timeout_s),
                source=source,
                loads=not current and self.kept is not None,
                behind=behind,
                final=final,
            )
            on_node[worker.node_id] += 1
            yield Send(key, join)
