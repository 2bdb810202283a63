"""A job's ledger, in a simulated Ray. LEDGER_SEEDS runs more seeds."""

import os
import random

import pytest

from tests.unit.job_world import State, Task, World

LIMIT = {"CPU": 4, "GPU": 2}


def any_task(rng, depth=1, may_have_gpus=True):
    """One that Ray would finish on a cluster of the limit's size: only CPUs are lent."""
    needs = {"CPU": rng.choice([1, 1, 2, 4])}
    if may_have_gpus and rng.random() < 0.25:
        needs["GPU"] = rng.choice([1, 2])
    count = rng.choice([0, 0, 1, 3]) * (depth < 3)
    children = [
        any_task(rng, depth + 1, may_have_gpus and "GPU" not in needs) for _ in range(count)
    ]
    return Task(needs, rng.choice([0.001, 0.05, 0.7]), children, depth)


def computing(world):
    return sum(each.needs["CPU"] for each in world.running if not each.blocked)


def a_day(seed):
    rng = random.Random(seed)
    world, tasks = World(rng, LIMIT), []
    for _ in range(12):
        match rng.choice(["submit"] * 4 + ["preempt", "kill"]):
            case "submit":
                world.submit(task := any_task(rng))
                tasks += task.family()
            case "preempt" if seed % 2:
                world.preempt()
            case "kill" if seed % 3 == 0:
                world.kill_broker(rng.choice([0.01, 1]))
        world.run(rng.choice([0, 0.002, 0.05, 0.6]))
    world.run(120)
    return world, tasks


@pytest.mark.parametrize("first", range(0, int(os.environ.get("LEDGER_SEEDS", 100)), 100))
def test_every_task_ends_and_nothing_is_left(first):
    for seed in range(first, first + 100):
        world, tasks = a_day(seed)
        assert all(task.done for task in tasks), seed
        assert sum(task.starts - 1 for task in tasks) <= world.losses, seed
        assert not world.live(State.READY, State.PENDING), seed
        assert not world.events, seed


def test_tasks_that_never_block_stay_within_the_limit_and_use_all_of_it():
    world, seen = World(random.Random(0), LIMIT), set()
    for cpus in [1, 2, 1, 1] * 10:
        world.submit(Task({"CPU": cpus}, 0.5))
    while world.waiting:
        world.run(0.01)
        seen.add(computing(world))
    assert max(seen) == 4


def test_parents_do_not_all_start_while_their_children_wait():
    world, most = World(random.Random(0), LIMIT), 0
    for _ in range(60):
        world.submit(Task({"CPU": 1}, 0.05, [Task({"CPU": 2}, 0.2, depth=2)]))
    while world.waiting or world.running:
        world.run(0.01)
        most = max(most, len(world.running))
        assert world.now < 300
    assert most <= 15
