"""The backlog against a simulated Ray, with rivals that it cannot see and resizes."""

import heapq
import itertools
import math
import random

import pytest

from ray_pg_resize.client import _view
from ray_pg_resize.protos import records_pb2
from ray_pg_resize.submission.backlog import Backlog
from ray_pg_resize.submission.lane import Wish, Work

State = records_pb2.BundleRecord


class Task(Work):
    def __init__(self, cpus, seconds, selectors=()):
        super().__init__(Wish(_view.Need({"CPU": cpus}), selectors))
        self.cpus, self.seconds, self.starts = cpus, seconds, []

    @property
    def kind(self):
        return "function"


class World:
    """Each bundle serves its queue in order, as far as things fit."""

    def __init__(self, rng, latency_s=0.002):
        self.rng, self.latency_s, self.now = rng, latency_s, 0.0
        self.view, self.version = _view.View(rng.randrange(1, 99)), 0
        self.backlog = Backlog(self.view, lambda node: {"zone": node}, lambda need: False)
        self.cpus, self.free, self.queues, self.states = {}, {}, {}, {}
        self.events, self.order = [], itertools.count()
        self.hopeless, self.running, self.scouts_sent = [], set(), 0

    def at(self, delay_s, action, *args):
        heapq.heappush(self.events, (self.now + delay_s, next(self.order), action, args))

    def set_state(self, index, state):
        self.version += 1
        self.states[index] = state
        record = {"index": index, "state": state, "version": self.version}
        record["spec"] = {"parts": [{"resources": {"CPU": self.cpus[index]}}]}
        record["node_ids"] = ["ab"[index % 2]] * (state != State.PENDING)
        group = {"version": self.version, "next_index": len(self.cpus), "state": "CREATED"}
        self.view.apply(records_pb2.Update(group=group, bundles=[record]), False)

    def add_bundle(self, cpus):
        index = len(self.cpus)
        self.cpus[index] = self.free[index] = cpus
        self.queues[index] = []
        self.set_state(index, State.READY)

    def resize(self):
        live = [index for index, state in self.states.items() if state == State.READY]
        if not live or self.rng.random() < 0.4:
            return self.add_bundle(self.rng.choice([1, 2]))
        self.set_state(self.rng.choice(live), self.rng.choice([State.DRAINING, State.REMOVED]))

    def rival(self, index, seconds):
        self.enter(index, 1, lambda: self.at(seconds, self.leave, index, 1))

    def enter(self, index, cpus, start, offer=None):
        self.queues[index].append((cpus, start, offer))
        self.serve(index)

    def leave(self, index, cpus):
        self.free[index] += cpus
        self.serve(index)

    def serve(self, index):
        for entry in list(self.queues[index]) if self.states[index] != State.REMOVED else ():
            if entry[0] <= self.free[index]:
                self.queues[index].remove(entry)
                self.free[index] -= entry[0]
                entry[1]()

    def arrive(self, offer):
        cpus = offer.lane.wish.need.amounts["CPU"]
        self.enter(offer.index, cpus, lambda: self.at(self.latency_s, self.knock, offer), offer)

    def knock(self, offer):
        task = offer.work
        if task and self.backlog.knock(offer, self.now):
            task.starts.append((self.now, offer.index))
            self.running.add(offer)
            return self.at(task.seconds, self.finish, offer)
        self.finish(offer)

    def finish(self, offer):
        self.running.discard(offer)
        self.leave(offer.index, offer.lane.wish.need.amounts["CPU"])
        self.backlog.end(offer, self.now)

    def cancel(self, offer):
        self.queues[offer.index] = [e for e in self.queues[offer.index] if e[2] is not offer]

    def step(self):
        effects = self.backlog.advance(self.now)
        for offer in effects.send:
            self.scouts_sent += offer.work is None
            self.at(self.latency_s, self.arrive, offer)
        for offer in effects.withdraw:
            self.at(2 * self.latency_s, self.cancel, offer)
        self.hopeless += effects.hopeless
        for index, state in self.states.items():
            if state == State.DRAINING and index not in self.view.busy():
                assert all(offer.index != index for offer in self.running)
                self.at(0, self.set_state, index, State.REMOVED)
                self.states[index] = State.REMOVED

    def run(self, until=600):
        self.step()
        while self.now < until:
            wake = self.backlog.next_wake()
            if self.events and self.events[0][0] <= wake:
                self.now, _, action, args = heapq.heappop(self.events)
                action(*args)
            elif wake == math.inf:
                return
            else:
                self.now = max(self.now, wake)
            self.step()

    def submit(self, *tasks):
        for task in tasks:
            self.backlog.add(task)
        return tasks


def world_of(*cpus, seed=0):
    world = World(random.Random(seed))
    for each in cpus:
        world.add_bundle(each)
    return world


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in (0, 100, 200)], ids=str)
def test_every_task_starts_once_or_is_given_up_and_nothing_stays_counted(seeds):
    for seed in seeds:
        world = world_of(1, 2, seed=seed)
        rng, tasks, dropped = world.rng, [], []
        world.latency_s = rng.choice([0.001, 0.02, 0.2])

        def drop(task, world=world, dropped=dropped):
            if world.backlog.drop(task):
                dropped.append(task)

        for _ in range(30):
            task = Task(rng.choice([1, 1, 2]), rng.choice([0, 0.01, 0.3, 2]))
            tasks.append(task)
            when = rng.uniform(0, 3)
            world.at(when, world.submit, task)
            if rng.random() < 0.2:
                task.blockers = 1
                world.at(when + rng.uniform(0, 2), world.backlog.unblock, task)
            if rng.random() < 0.1:
                world.at(when + rng.uniform(0, 1), drop, task)
        for _ in range(rng.randrange(8)):
            world.at(rng.uniform(0, 6), world.resize)
        for _ in range(rng.randrange(10)):
            world.at(rng.uniform(0, 4), world.rival, rng.randrange(2), rng.uniform(0, 3))
        world.run()
        for task in tasks:
            assert len(task.starts) + world.hopeless.count(task) + dropped.count(task) == 1, seed
        assert (world.backlog.lanes, world.view.busy(), world.events) == ({}, [], []), seed
        assert State.DRAINING not in world.states.values(), seed


@pytest.mark.parametrize("seed", range(20))
def test_no_task_waits_long_behind_a_rival_while_another_bundle_is_free(seed):
    world = world_of(*[1] * 8, seed=seed)
    for index in world.rng.sample(range(8), 7):
        world.rival(index, 100)
    tasks = world.submit(*(Task(1, 0.5) for _ in range(10)))
    world.run()
    assert max(task.starts[0][0] for task in tasks) < 6


def test_the_oldest_that_fits_goes_first_and_a_large_one_holds_up_no_other():
    world = world_of(2)
    tasks = world.submit(*(Task(cpus, 1) for cpus in (1, 2, 1, 2, 1)))
    world.run()
    assert sorted(range(5), key=lambda number: tasks[number].starts) == [0, 2, 4, 1, 3]


def test_work_that_needs_nothing_is_not_all_offered_at_once():
    world = world_of(1, 1)
    tasks = world.submit(*(Task(0, 0) for _ in range(1000)))
    world.step()
    assert sum(bool(task.offers) for task in tasks) == 256
    world.run()
    assert all(len(task.starts) == 1 for task in tasks)


def test_room_that_a_blocked_task_lends_is_found():
    world = world_of(1)
    blocked, awaited = world.submit(Task(1, 100), Task(1, 0))
    world.at(1, world.leave, 0, 1)
    world.run()
    assert blocked.starts[0][0] < 1 < awaited.starts[0][0] < 1.1


def test_a_selector_waits_for_its_bundle():
    world = world_of(1)
    (task,) = world.submit(Task(1, 0, ((("zone", "b"),),)))
    world.at(5, world.add_bundle, 1)
    world.run()
    assert task.starts == [(pytest.approx(5, abs=0.01), 1)]


def test_the_last_draining_bundle_runs_the_queue_unless_one_is_pending():
    world = world_of(1)
    tasks = world.submit(*(Task(1, 1) for _ in range(4)))
    world.at(0.5, world.set_state, 0, State.DRAINING)
    world.at(1.5, world.add_bundle, 1)
    world.at(1.5, world.set_state, 1, State.PENDING)
    world.at(10, world.set_state, 1, State.READY)
    world.run()
    assert [task.starts[0][1] for task in tasks] == [0, 0, 1, 1]


def test_tasks_start_though_bundles_drain_faster_than_a_worker_starts():
    world = world_of(1)
    world.latency_s = 0.5

    def replace(index):
        world.add_bundle(1)
        world.set_state(index, State.DRAINING)

    for index in range(200):
        world.at(0.1 * (index + 1), replace, index)
    tasks = world.submit(*(Task(1, 0) for _ in range(3)))
    world.run()
    assert max(task.starts[0][0] for task in tasks) < 10


def test_a_queue_that_moves_sends_no_scouts_and_a_large_group_gets_only_so_many():
    world = world_of(1, 1)
    world.submit(*(Task(1, 0.1) for _ in range(50)))
    world.run()
    assert world.scouts_sent == 0

    world = world_of(*[1] * 400)
    for index in range(400):
        world.rival(index, 5 if index == 399 else 1000)
    (task,) = world.submit(Task(1, 0))
    world.run(until=4)
    assert sum(map(len, world.queues.values())) <= 2 * 257
    world.run(until=10)
    assert task.starts[0][1] == 399


def test_a_task_whose_worker_is_starting_starts_few_others():
    world = world_of(*[1] * 32)
    world.latency_s = 0.5
    world.submit(Task(1, 0))
    world.run()
    assert world.scouts_sent <= 2
