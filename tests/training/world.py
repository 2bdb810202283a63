"""Simulated workers around the coordinator. A state is the list of the steps that it has had."""

import collections
import itertools
import random
from dataclasses import dataclass, field, replace

from ray_pg_resize.torch.coordinator import Coordinator
from ray_pg_resize.torch.effects import Fail, Finish, Interrupt, Kill, Send
from ray_pg_resize.torch.messages import (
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

TOTAL, TIMEOUT_S, TICK_S = 25, 8, 0.1
RAISED = Raised(b"", "KeyError()")


@dataclass(eq=False)
class Worker:
    #: starting, halted, joining, stepping, ending or ended
    phase: str = "starting"
    steps: tuple | None = None
    join: Join | None = None
    frozen: bool = False
    dead: bool = False
    leaving: bool = False
    can_finish: bool = False
    #: Its latest, which it repeats after a hand-over if that had an outcome.
    halt: Halt | None = None
    #: Of a sharded state: by sharding and index, the steps in each shard that is in host memory.
    shards: dict = field(default_factory=dict)
    #: The process group in which it last trained, while it has that state.
    trained: Join | None = None
    asked_to_stop: int = 0
    aborted: int = 0
    waiting_since: float = 0
    beats: int = 0
    #: The step at which it joined the latest group.
    first: int = 0
    #: What the driver has yet to hear, in order.
    news: collections.deque = field(default_factory=collections.deque)


class World:
    def __init__(self, seed, faults):
        self.chance, self.faults, self.now = random.Random(seed), faults, 0.0
        self.min_workers, self.max_failures = self.chance.randint(1, 3), self.chance.randint(0, 9)
        self.sharers = self.chance.choice([Sharers(), Sharers(9, 1, 4), Sharers(2, 2, 1)])
        #: After how many steps the function leaves its loop with `break`.
        self.breaks_at = self.chance.choice([None, 17])
        self.saves = self.happens(0.5)
        settings = Settings(TIMEOUT_S, 10 if self.saves else None, None)
        self.coordinator = Coordinator(self.min_workers, self.max_failures, settings, None)
        self.workers, self.group, self.bundles = [], [], itertools.count()
        self.trainers = []
        self.copy, self.ending, self.applied, self.raised = None, None, [], []

    def happens(self, odds):
        return self.chance.random() < odds

    def halt(self, worker, error=None, outcome=None):
        waited_s = self.now - worker.waiting_since if error else 0
        if error and worker.phase == "stepping" and self.happens(0.2):
            self.goes_back(worker)
        if error and worker.phase == "stepping" and len(worker.steps) + 1 == self.breaks_at:
            outcome = Unfinished(can_finish=self.happens(0.5))
        step = None if worker.steps is None or worker.phase == "ending" else len(worker.steps)
        total = len(worker.steps) if isinstance(outcome, Returned) else TOTAL
        halt = Halt(step, total, error, waited_s, None, self.sharers, None, outcome)
        is_repeated = (
            worker.halt is not None and worker.halt.outcome is not None and worker.join.hands_over
        )
        if is_repeated:
            halt, outcome = replace(worker.halt, error=error), worker.halt.outcome
        halt = worker.halt = self.completed(worker, halt)
        worker.phase = "ended" if outcome else "halted"
        worker.can_finish = outcome == Unfinished(can_finish=True)

        def hear():
            self.raised += [halt.step] * (outcome is RAISED and not is_repeated)
            self.coordinator.halted(worker, halt, self.now)

        worker.news.append(hear)

    def goes_back(self, worker):
        """As on a GPU, if the step had changed a large tensor."""
        worker.steps = worker.steps[: max(len(worker.steps) // 5 * 5, worker.first)]

    def completed(self, worker, halt):
        return halt

    def end(self, worker):
        self.halt(worker, outcome=Returned(None if worker.join.rank else worker.steps))

    def disturb(self):
        staying = [each for each in self.workers if not (each.leaving or each.dead)]
        if len(staying) < 5 and self.happens(0.1):
            self.workers.append(worker := Worker())
            bundle = next(self.bundles)
            self.coordinator.arrived(worker, bundle, "abc"[bundle % 3], has_gpu=False)
        if not staying or self.now > 40 or not self.happens(0.06):
            return
        worker, fault = self.chance.choice(staying), self.chance.choice(self.faults)
        if fault == "drain":
            for each in staying if self.happens(0.2) else [worker]:
                each.leaving = True
                self.coordinator.is_leaving(each)
        elif fault == "death":
            worker.dead = True
            worker.news.clear()
            # As when its node has died, and Ray takes a while to be sure.
            slowly = [lambda: self.coordinator.is_unreachable(worker)] * self.chance.choice([0, 30])
            worker.news.extend([*slowly, lambda: self.lose(worker)])
        elif fault == "exception":
            if worker.phase in ("starting", "stepping", "ending") and not worker.frozen:
                self.halt(worker, outcome=RAISED)
        elif worker.phase == "stepping":
            for each in self.group if self.happens(0.2) else [worker]:
                each.frozen = each.phase == "stepping"

    def lose(self, worker):
        self.workers.remove(worker)
        self.coordinator.lost(worker, "it died", self.now)

    def report(self, worker):
        beats = None if worker.phase in ("starting", "ending") else worker.beats
        step = None if worker.steps is None else len(worker.steps)
        worker.news.append(lambda: self.coordinator.heard(worker, step, beats, self.now))

    def work(self):
        for each in self.workers:
            if not each.dead and self.happens(0.1):
                self.report(each)
            if each.dead or each.frozen:
                continue
            if each.phase == "starting" and self.happens(0.1):
                self.halt(each)
            elif each.phase == "ending" and self.happens(0.2):
                self.end(each)
        able = [each for each in self.group if not (each.dead or each.frozen)]
        for phase, collective in ("joining", self.share_state), ("stepping", self.step):
            there = [each for each in able if each.phase == phase]
            if there and len(there) == len(self.group):
                if self.happens(0.4):
                    if phase == "joining":
                        self.load(self.group[self.group[0].join.source])
                    unlucky = "death" in self.faults and self.happens(0.04)
                    failed = [each for each in there if unlucky and self.happens(0.5)]
                    for each in failed:
                        self.halt(each, "reset")
                    collective([each for each in there if each not in failed])
                return
            for each in there:
                if each.aborted >= each.join.epoch or self.now > each.waiting_since + TIMEOUT_S:
                    self.halt(each, "gave up")

    def load(self, source):
        source.steps = self.copy if source.join.loads else source.steps or ()

    def share_state(self, succeeded):
        source = self.group[self.group[0].join.source]
        for each in succeeded:
            if each.join.rank in each.join.behind:
                each.steps = source.steps
            assert each.steps == source.steps
            self.go_on(each)

    def go_on(self, worker):
        if worker.join.hands_over:
            return self.halt(worker)
        worker.phase = "ending" if len(worker.steps) >= worker.join.total else "stepping"
        worker.waiting_since, worker.first, worker.halt = self.now, len(worker.steps), None
        worker.beats += 1

    def sharing(self, worker):
        return min(worker.join.available, self.sharers.at(len(worker.steps)))

    def step(self, succeeded):
        stops = any(each.asked_to_stop >= each.join.epoch for each in self.group)
        self.applied += [len(each.steps) for each in succeeded[:1]]
        for each in succeeded:
            assert each.join.available >= self.min_workers
            assert len(self.group) == self.sharing(each)
            each.steps, each.waiting_since = (*each.steps, len(each.steps)), self.now
            each.beats += 1
            if len(each.steps) == self.breaks_at:
                self.end(each)
            elif stops or len(each.steps) == TOTAL or len(self.group) != self.sharing(each):
                self.halt(each)

    def keep(self, steps):
        assert len(steps) >= len(self.copy or ())
        self.copy = steps
        self.coordinator.keeps(len(steps))

    def carry_out(self, effect):
        match effect:
            case Send(worker, Join() as join):
                is_final = join.total == self.breaks_at
                gives = join.hands_over and worker.phase == "ended"
                assert worker.phase == "halted" or (worker.can_finish and is_final) or gives
                self.group = [*self.group[: join.rank], worker]
                if not join.hands_over and len(self.group) == join.world_size:
                    survivors = [each for each in self.trainers if each in self.group]
                    assert self.group[: len(survivors)] == survivors
                    self.trainers = self.group
                worker.phase, worker.join, worker.waiting_since = "joining", join, self.now
            case Send(worker, Save()) if not worker.dead:
                assert worker.phase in ("halted", "ended")
                worker.news.append(lambda steps=worker.steps: self.keep(steps))
            case Send(worker, Leave()) | Kill(worker):
                assert worker.leaving or worker.frozen or worker.dead or worker.phase == "ended"
                worker.dead = True
                self.workers.remove(worker)
            case Interrupt(workers, epoch, abort):
                for each in workers:
                    each.asked_to_stop, each.aborted = epoch, epoch if abort else each.aborted
            case Finish() | Fail():
                self.ending = effect

    def run(self):
        while self.ending is None:
            self.now += TICK_S
            assert self.now < 400, "it hangs"
            self.disturb()
            self.work()
            for each in list(self.workers):
                while each.news and self.happens(0.4 if each.dead else 0.8):
                    each.news.popleft()()
            for effect in self.coordinator.decide(self.now, False):
                self.carry_out(effect)

    def check(self):
        everything, saved = tuple(range(self.breaks_at or TOTAL)), len(self.copy or ())
        assert (self.copy or ()) == everything[:saved]
        if len(self.raised) > self.max_failures:
            assert self.ending == Fail(RAISED)
            last_good = self.raised[self.max_failures] or 0
            assert not self.saves or "death" in self.faults or saved >= last_good
            return
        assert self.ending.content == everything
        assert not self.saves or "death" in self.faults or self.copy == everything
        assert self.faults != ["drain"] or self.applied == list(everything)
