"""Decides who trains with whom. It has no clock, thread or I/O, so that it can be simulated.

All who train together stop after the same step, or fail in it and go back. Once each has halted or
is gone, one with the most steps is the source of the state. So a step that succeeded anywhere that
survives has been applied, and any other is done again. A sharded state counts only where all its
shards are left, so it may go back to the last mirror.

If the next workers lack the state, they first form a process group with those that have it, only
to hand it over.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace

from ray_pg_resize.torch import resharding
from ray_pg_resize.torch.effects import Effect, Fail, Finish, Interrupt, Kill, Say, Send
from ray_pg_resize.torch.fingerprint import Disagreement
from ray_pg_resize.torch.logs import Entry
from ray_pg_resize.torch.messages import (
    GRACE_S,
    Halt,
    Join,
    Leave,
    Raised,
    Returned,
    Save,
    Settings,
    Sharers,
    Unfinished,
)
from ray_pg_resize.torch.roster import HandOver, Roster, Worker, check_alike

#: Without a new step: of one bundle's workers on one node, or of collectives with nobody lost.
MOST_SETBACKS = 5
#: The first step waits so long for workers that are still starting, once it could begin.
FIRST_WAIT_S = 30.0
#: For forming a process group. It doubles while that fails with nobody lost.
_CONNECT_S = 10.0
_STRANDED = (
    "Those that stay cannot hold all the shards, so the others keep theirs for as long as their "
    "bundles last. With a checkpoint_dir they could leave."
)


def counted(count: int) -> str:
    return f"{count} worker{'s' * (count != 1)}"


class Coordinator:
    """Tell it what has happened, then carry out what ``decide`` gives."""

    def __init__(
        self,
        min_workers: int,
        max_failures: int,
        settings: Settings,
        kept: int | None,
        is_sharded: bool = False,
    ) -> None:
        self._min_workers, self._failures_left, self._settings = min_workers, max_failures, settings
        # The steps in the driver's checkpoint. -1 if it has none.
        self._kept = -1 if kept is None else kept
        # In order of their first halts, so that survivors keep their order and newcomers go last.
        self._workers = Roster()
        self._epoch, self._furthest, self._is_sharded = 0, -1, is_sharded
        # Of the latest process group that trained: its epoch, how far it got, and its size while it
        # stands.
        self._trained_in = self._reached = self._standing = 0
        self._saves = 0
        # After how many steps the loop ends.
        self._total, self._sharers = sys.maxsize, Sharers()
        self._setbacks: Counter[tuple[int, str] | None] = Counter()
        self._first_step_by = math.inf
        self._news: list[str] = []
        self._paused_with: int | None = None
        self._logged: list[tuple[int, Entry]] = []
        # How the run ends, and the worker that ended it.
        self._ending: Finish | Fail | None = None
        self._ender: Worker | None = None
        self._end_by = math.inf
        self._begin_epoch(1)

    def _begin_epoch(self, world_size: int) -> None:
        self._lost_one = self._asked_to_stop = self._aborted = False
        self._error: str | None = None
        self._abort_at = self._hung_at = math.inf
        # Among several, those that only wait must first have time to give up.
        self._patience_s = self._settings.timeout_s * min(world_size, 2) + GRACE_S

    def arrived(self, key: Hashable, bundle: int, node_id: str, *, has_gpu: bool) -> None:
        self._workers[key] = Worker(bundle, node_id, has_gpu)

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

    def has_written(self, key: Hashable) -> None:
        self._workers[key].saving = None

    def give_up(self, error: Raised | BaseException) -> None:
        """The run ends with the first such error, once the last good step is saved."""
        if not isinstance(self._ending, Fail):
            self._ending, self._ender = Fail(error), None

    def halted(self, key: Hashable, halt: Halt, now: float) -> None:
        worker = self._workers[key]
        worker.halt, worker.halting, worker.saving = halt, False, None
        if halt.logged is not None:
            self._logged.append(halt.logged)
        if not worker.is_needed:
            self._workers[key] = self._workers.pop(key)
        if halt.error is not None:
            self._error, self._abort_at = self._error or halt.error, now
        self._is_sharded |= bool(halt.shards)
        self._reached = max(self._reached, halt.reached)
        match halt.outcome:
            case _ if worker.hands_over and halt.outcome == worker.ended_with:
                pass
            case Returned() as returned:
                return self._returned(worker, halt, returned, now)
            case Raised() as raised:
                self._raised(worker, raised, now)
            case None:
                self._end_after(halt.total, now)
                self._sharers = halt.sharers
        if worker.is_needed:
            self._await_the_others(now, max(self._settings.timeout_s - halt.waited_s, GRACE_S))

    def _end_after(self, total: int, now: float) -> None:
        if total < self._total < sys.maxsize:  # Those that have begun another step give it up.
            self._abort_at = min(self._abort_at, now + GRACE_S)
        self._total = min(self._total, total)

    def _returned(self, worker: Worker, halt: Halt, returned: Returned, now: float) -> None:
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

    def _raised(self, worker: Worker, raised: Raised, now: float) -> None:
        if worker.is_needed:
            self._lost_one, self._abort_at = True, now
        if self._failures_left and not raised.refused:
            self._failures_left -= 1
            self._news.append(f"the one in bundle {worker.bundle} raised {raised.summary}")
        elif not isinstance(self._ending, Fail):
            self.give_up(raised)
            # Others may have finished the step in which it raised, but that is no good one.
            if worker.step >= 0 and not worker.shards:
                self._ender, self._end_by = worker, now + GRACE_S

    def _await_the_others(self, now: float, patience_s: float) -> None:
        self._hung_at = min(self._hung_at, now + patience_s)

    def lost(self, key: Hashable, why: str, now: float) -> None:
        worker = self._workers.pop(key)
        if worker.is_needed:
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

    def _look_at(self, key: Hashable, worker: Worker, now: float) -> Iterator[Effect]:
        if not (worker.running or worker.saving is not None):
            if not worker.is_needed and (worker.leaving or worker.outcome):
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

    def _held(self) -> int:
        """The steps in the best state that the workers have. -1 if the driver's is better."""
        steps = self._workers.steps()
        # If one has ended the loop, others may have finished a further step without it.
        held = self._total if self._total in steps else max(steps, default=-1)
        return held if held >= self._kept else -1

    def _save(self, step: int, holders: Roster, now: float) -> Iterator[Effect]:
        orders = dict.fromkeys(list(holders)[:1], Save())
        if sharding := self._workers.sharding(step):
            self._saves += 1
            shares = resharding.to_write(sharding, self._workers.holdings())
            pairs = zip(self._workers, shares, strict=True)
            orders = {key: Save(sharding, each, self._saves) for key, each in pairs if each}
        for key, order in orders.items():
            worker = self._workers[key]
            worker.saving, worker.deadline = step, now + self._patience_s
            yield Send(key, order)

    def _end(self, ending: Finish | Fail, now: float) -> Iterator[Effect]:
        step = self._ender.step if self._ender and not self._is_sharded else self._held()
        try:
            holders = self._workers.holders(step)
        except Disagreement as error:
            if isinstance(ending, Finish):
                raise
            yield Say(f"The last step is not saved. {error}")
            holders, step = Roster(), -1
        is_unsaved = self._settings.save_every and step > max(self._kept, 0)
        if is_unsaved and (holders or self._workers.sharding(step)):
            yield from self._save(step, holders, now)
            return
        if isinstance(ending, Finish):
            logged = [entry for number, entry in self._logged if number == ending.step - 1]
            ending = Finish(ending.content, ending.step, logged)
        yield ending

    def _available(self, holders: Roster, step: int) -> dict[Hashable, Worker]:
        final = step >= self._total
        fit = None, Unfinished(can_finish=True) if final else None
        able = {key: x for key, x in self._workers.items() if x.halt and x.outcome in fit}
        staying = {key: worker for key, worker in able.items() if not worker.leaving}
        if not final:
            return staying
        # Those whose bundles drain will do to finish. What follows the loop may use the variables
        # that a step took from ``step.state``, which a newcomer lacks.
        trained = {
            key: x for key, x in able.items() if x.rank is not None and x.halt and x.halt.builds
        }
        if len(trained) >= self._needed(step):
            return trained
        return staying or {key: able[key] for key in holders if key in able}

    def _needed(self, step: int) -> int:
        """A sharded state may not fit fewer, even after the loop."""
        return 1 if step >= self._total and not self._is_sharded else self._min_workers

    def _keeps_group(self, workers: list[Worker], step: int) -> bool:
        """Whether they are all that built the state, and have ended the loop together."""
        return (
            step >= self._total
            and len(workers) == self._standing
            and not (self._aborted or self._error)
            and all(x.rank is not None and x.step == step and not x.outcome for x in workers)
            and all(x.halt and x.halt.builds for x in workers)
        )

    def _regroup(self, now: float, more_to_come: bool) -> Iterator[Effect]:
        holders = self._workers.holders(held := self._held())
        step, sharding = max(held, self._kept, 0), self._workers.sharding(held)
        final, available = step >= self._total, Roster(self._available(holders, step))
        enough = len(available) >= self._needed(step)
        chosen = Roster(list(available.items())[: None if final else self._sharers.at(step)])

        is_unsaved = held > self._kept
        is_due = final or not enough or self._settings.saves_at(held)
        if is_unsaved and is_due and (sharding is None or self._settings.save_every):
            yield from self._save(held, holders, now)
            return
        if self._error and not self._lost_one:
            self._set_back(None, "A collective failed, with no worker lost,", self._error)
            self._news.append("a collective failed")
            self._error, self._standing = None, 0
        if self._ending is not None:
            return

        keeps_group, hand_over = self._keeps_group(list(chosen.values()), step), None
        if sharding is not None and enough and not keeps_group:
            hand_over = self._workers.reshard(sharding, chosen, self._epoch + 1, self._trained_in)
        elif sharding is not None and is_unsaved and not enough:
            hand_over = self._workers.leave_with(sharding, available, self._trained_in)
        elif sharding is None and is_unsaved and not holders.keys() & chosen.keys():
            group = Roster([next(iter(holders.items())), *chosen.items()])
            hand_over = HandOver(group, 0, frozenset(range(1, len(group))))
        if hand_over is not None:
            yield from self._hand_over(hand_over, now)
            return

        is_stranded = is_unsaved and not enough and not available.sharding(held)
        for key, worker in list(self._workers.items()):
            if key not in available and worker.halt and (worker.leaving or worker.outcome):
                if is_stranded and worker.shards and not worker.outcome:
                    continue
                if worker.leaving:
                    self._news.append(f"the one in bundle {worker.bundle} left")
                more_to_come |= not worker.leaving
                yield self._dismiss(key)
        more_to_come |= len(available) < sum(not each.leaving for each in self._workers.values())
        if not enough:
            if self._paused_with != len(available) and (self._epoch or not more_to_come):
                self._paused_with = len(available)
                text = f"Paused at step {step} with {counted(len(available))}{self._take_news()}"
                text = f"{text}, because min_workers is {self._min_workers}."
                yield Say(f"{text} {_STRANDED}" if is_stranded else text, explain=True)
            return
        if not self._epoch and more_to_come:
            self._first_step_by = min(self._first_step_by, now + FIRST_WAIT_S)
            if now < self._first_step_by:
                return
        yield from self._announce(list(available.values()), len(chosen), held, step)
        yield from self._form(chosen, len(available), step, now, keeps_group)

    def _hand_over(self, plan: HandOver, now: float) -> Iterator[Effect]:
        first, self._standing = self._first_join(len(plan.workers), plan.source, plan.behind), 0
        for rank, (key, worker) in enumerate(plan.workers.items()):
            worker.hands_over, worker.ended_with = True, worker.outcome
            worker.halt, worker.deadline = None, now + self._patience_s
            yield Send(key, replace(first, rank=rank, hands_over=True, reshard=plan.reshard))

    def _first_join(self, count: int, source: int, behind: frozenset[int]) -> Join:
        """Begins an epoch."""
        self._epoch += 1
        self._begin_epoch(count)
        connect_s = min(_CONNECT_S * 2 ** self._setbacks[None], self._settings.timeout_s)
        return Join(
            self._epoch,
            0,
            0,
            count,
            count,
            "gloo",
            connect_s,
            source,
            False,
            behind,
            False,
            self._total,
        )

    def _take_news(self) -> str:
        news, self._news = self._news, []
        return f" ({'; '.join(news)})" if news else ""

    def _announce(
        self, available: list[Worker], world_size: int, held: int, step: int
    ) -> Iterator[Effect]:
        if self._epoch:
            new = [each.bundle for each in available if not each.considered]
            self._news += [f"one joined in bundle {bundle}" for bundle in new]
        if held < 0 and self._epoch:
            lost = (
                "some shards are lost" if self._is_sharded else "no worker with the state is left"
            )
            self._news.append(lost)
        if self._is_sharded and step < self._reached:
            self._news.append(f"going back from step {self._reached}")
        if held < 0 <= self._kept:
            self._news.append("resuming from what was saved")
        if self._news or not self._epoch:
            if spares := len(available) - world_size:
                self._news.append(f"the batch is too small for {spares} more")
            yield Say(f"Step {step}: {counted(world_size)}{self._take_news()}.")

    def _form(
        self,
        chosen: Roster,
        available: int,
        step: int,
        now: float,
        keeps_group: bool,
    ) -> Iterator[Effect]:
        workers = list(chosen.values())
        sharding = chosen.ready_with(step)
        current = [rank for rank, x in enumerate(workers) if 0 <= x.step == step and not x.shards]
        source = current[0] if current else 0
        same = [rank for rank in current if check_alike(workers[source], workers[rank])]
        behind = frozenset(range(len(workers))) - {source, *same}
        if len(same) < len(current):
            yield Say(f"Step {step}: the workers' states differ by rounding, and all take one's.")
        nodes, mirrors = [each.node_id for each in workers], chosen.mirrors()
        at_home = sum(nodes[mirror] == node for node, mirror in zip(nodes, mirrors, strict=True))
        if sharding and at_home and len(set(nodes)) > 1:
            yield Say(f"The other nodes have too few workers to mirror {at_home} of the shards.")
        on_gpus = all(worker.has_gpu for worker in workers)
        first = replace(
            self._first_join(len(workers), source, behind),
            available=available,
            backend=self._settings.backend or ("nccl" if on_gpus else "gloo"),
            loads=not (current or sharding or keeps_group) and self._kept >= 0,
            has_newcomer=any(worker.step < 0 or not worker.considered for worker in workers),
            sharding=sharding,
            mirrors=mirrors,
            keeps_group=keeps_group,
        )
        self._trained_in, self._reached, self._standing = self._epoch, 0, len(workers)
        self._paused_with = None
        self._logged = [each for each in self._logged if each[0] == step - 1]
        for worker in self._workers.values():
            worker.rank, worker.considered, worker.hands_over = None, worker.halt is not None, False
        on_node = Counter[str]()
        for rank, (key, worker) in enumerate(chosen.items()):
            worker.rank, worker.halt, worker.deadline = rank, None, now + self._patience_s
            yield Send(key, replace(first, rank=rank, local_rank=on_node[worker.node_id]))
            on_node[worker.node_id] += 1
