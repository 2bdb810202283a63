"""The coordinator among simulated workers. A state is the list of the steps that it has had."""

import collections
import itertools
import random
from dataclasses import dataclass, field

import pytest

from ray_pg_resize.torch import coordinator
from ray_pg_resize.torch.coordinator import Coordinator, Finish, Interrupt, Kill, Send
from ray_pg_resize.torch.messages import Halt, Join, Leave, Save, Settings

TOTAL, TIMEOUT_S, TICK_S = 25, 8, 0.1


@dataclass(eq=False)
class Worker:
    #: starting, halted, joining, stepping, ending or returned
    phase: str = "starting"
    steps: tuple | None = None
    join: Join | None = None
    frozen: bool = False
    dead: bool = False
    leaving: bool = False
    asked_to_stop: int = 0
    aborted: int = 0
    waiting_since: float = 0
    #: What the driver has yet to hear, in order.
    news: collections.deque = field(default_factory=collections.deque)


class World:
    def __init__(self, seed, faults):
        self.chance, self.faults, self.now = random.Random(seed), faults, 0.0
        self.min_workers = self.chance.randint(1, 3)
        self.coordinator = Coordinator(self.min_workers, Settings(TIMEOUT_S, None, None), None)
        self.workers, self.group, self.bundles = [], [], itertools.count()
        self.copy, self.result, self.applied = None, None, []

    def happens(self, odds):
        return self.chance.random() < odds

    def halt(self, worker, error=None):
        waited_s = self.now - worker.waiting_since if error else 0
        step = None if worker.steps is None else len(worker.steps)
        worker.phase, halt = "halted", Halt(step, TOTAL, error, waited_s)
        worker.news.append(lambda: self.coordinator.halted(worker, halt, self.now))

    def disturb(self):
        staying = [each for each in self.workers if not (each.leaving or each.dead)]
        if len(staying) < 5 and self.happens(0.1):
            self.workers.append(worker := Worker())
            self.coordinator.arrived(worker, next(self.bundles), "node", has_gpu=False)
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
            slowly = [lambda: self.coordinator.is_reachable(worker, False)] * self.chance.choice(
                [0, 30]
            )
            worker.news.extend([*slowly, lambda: self.lose(worker)])
        elif len(self.group) > 1 and worker in self.group[1:] and worker.phase == "stepping":
            worker.frozen = not any(each.frozen for each in self.workers)

    def lose(self, worker):
        self.workers.remove(worker)
        self.coordinator.lost(worker, "it died", self.now)

    def work(self):
        for each in self.workers:
            if each.dead or each.frozen:
                # Its bundle's end is what frees a run from a frozen worker that has no peer.
                if each.frozen and not each.dead and self.now > each.waiting_since + 5 * TIMEOUT_S:
                    assert all(other.dead for other in self.group if other is not each)
                    each.dead = True
                    each.news.append(lambda each=each: self.lose(each))
            elif each.phase == "starting" and self.happens(0.1):
                self.halt(each)
            elif each.phase == "ending" and self.happens(0.2):
                each.phase = "returned"
                each.news.append(lambda each=each: self.coordinator.returned(each, self.now))
        able = [each for each in self.group if not (each.dead or each.frozen)]
        for phase, collective in ("joining", self.share_state), ("stepping", self.step):
            there = [each for each in able if each.phase == phase]
            if there and len(there) == len(self.group):
                if self.happens(0.4):
                    source = self.group[self.group[0].join.source]
                    if phase == "joining":
                        source.steps = self.copy if source.join.loads else source.steps or ()
                    unlucky = "death" in self.faults and self.happens(0.04)
                    failed = [each for each in there if unlucky and self.happens(0.5)]
                    for each in failed:
                        self.halt(each, "reset")
                    collective([each for each in there if each not in failed])
                return
            for each in there:
                if each.aborted >= each.join.epoch or self.now > each.waiting_since + TIMEOUT_S:
                    self.halt(each, "gave up")

    def share_state(self, succeeded):
        source = self.group[self.group[0].join.source]
        for each in succeeded:
            if each.join.rank in each.join.behind:
                each.steps = source.steps
            assert each.steps == source.steps
            each.phase = "ending" if len(each.steps) == TOTAL else "stepping"
            each.waiting_since = self.now

    def step(self, succeeded):
        assert len(self.group) >= self.min_workers
        stops = any(each.asked_to_stop >= each.join.epoch for each in self.group)
        self.applied += [len(each.steps) for each in succeeded[:1]]
        for each in succeeded:
            each.steps, each.waiting_since = (*each.steps, len(each.steps)), self.now
            if stops or len(each.steps) == TOTAL:
                self.halt(each)

    def keep(self, steps):
        self.copy, self.coordinator.kept = steps, len(steps)

    def carry_out(self, effect):
        match effect:
            case Send(worker, Join() as join):
                assert worker.phase == "halted"
                if join.rank == 0:
                    self.before, self.group = self.group, []
                self.group.append(worker)
                survivors = [each for each in self.before if each in self.group]
                assert self.group[: len(survivors)] == survivors
                worker.phase, worker.join, worker.waiting_since = "joining", join, self.now
            case Send(worker, Save()) if not worker.dead:
                worker.news.append(lambda steps=worker.steps: self.keep(steps))
                self.halt(worker)
            case Send(worker, Leave()) | Kill(worker):
                assert worker.leaving or worker.frozen or worker.dead or worker.phase == "returned"
                worker.dead = True
                self.workers.remove(worker)
            case Interrupt(workers, epoch, abort):
                for each in workers:
                    each.asked_to_stop, each.aborted = epoch, epoch if abort else each.aborted
            case Finish(worker):
                assert worker.join.rank == 0
                self.result = worker.steps

    def run(self):
        while self.result is None:
            self.now += TICK_S
            assert self.now < 400, "it hangs"
            self.disturb()
            self.work()
            for each in list(self.workers):
                while each.news and self.happens(0.4 if each.dead else 0.8):
                    each.news.popleft()()
            for effect in self.coordinator.decide(self.now, False):
                self.carry_out(effect)


@pytest.mark.parametrize("faults", [["drain"], ["drain", "death", "freeze"]], ids="+".join)
def test_each_step_is_applied_once_and_no_healthy_worker_is_ended(faults, monkeypatch):
    monkeypatch.setattr(coordinator, "MOST_SETBACKS", 100)
    for seed in range(1500):
        world = World(seed, faults)
        try:
            world.run()
            assert world.result == tuple(range(TOTAL))
            assert "death" in faults or world.applied == list(range(TOTAL))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error


def test_collectives_that_keep_failing_with_nobody_lost_end_the_run():
    decider = Coordinator(1, Settings(TIMEOUT_S * 100, None, None), None)
    decider.arrived("only", 0, "node", has_gpu=True)
    decider.halted("only", Halt(None, TOTAL), 0)
    joins = []
    with pytest.raises(RuntimeError, match=r"5 times without .* past step 0.*: no route"):
        while len(joins) < 10:
            joins += [each.order for each in decider.decide(0, False) if isinstance(each, Send)]
            decider.halted("only", Halt(None, TOTAL, "no route"), 0)
    assert [(each.backend, each.connect_s) for each in joins] == [
        ("nccl", seconds) for seconds in (10, 20, 40, 80, 160)
    ]


def test_the_first_step_waits_a_while_for_workers_that_are_starting():
    decider = Coordinator(1, Settings(TIMEOUT_S, None, None), None)
    decider.arrived("quick", 0, "node", has_gpu=False)
    decider.halted("quick", Halt(None, TOTAL), 0)
    times = 0, coordinator.FIRST_WAIT_S - 1, coordinator.FIRST_WAIT_S
    assert [bool(list(decider.decide(now, True))) for now in times] == [False, False, True]
