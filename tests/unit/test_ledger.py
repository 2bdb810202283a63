"""The broker's ledger, in a simulated Ray. LEDGER_SEEDS runs more seeds."""

import os
import random

import pytest

from ray_pg_resize.broker.repeats import Repeats
from ray_pg_resize.client import _view
from ray_pg_resize.client.wishes import Wish
from tests.unit.ledger_world import Owner, State, Task, World


def world_of(*cpus, **options):
    return World(random.Random(0), *cpus, **options)


def bundles_of(tasks):
    return [task.starts[-1][0] for task in tasks]


def a_day(seed):
    rng = random.Random(seed)
    world = World(rng, *rng.choices([1, 2], k=3), worker_start_s=rng.choice([0, 0.4]))
    owners, tasks, plain_removals = [world.owner(rng.choice([1, 1, 2])) for _ in range(3)], [], 0
    for _ in range(30):
        ready = [each for each in world.bundles if each.state == State.READY]
        match rng.choice(
            ["submit"] * 4 + ["rival", "add", "add", "drain", "drain", "remove", "kill"]
        ):
            case "submit":
                durations = rng.choices([0.001, 0.02, 0.3, 2], [4, 4, 2, 1], k=rng.randrange(1, 9))
                new = [Task(each, [Task(0.01)] * (rng.random() < 0.15)) for each in durations]
                tasks += new
                rng.choice(owners).submit(*new)
            case "rival" if ready:
                world.rival(rng.choice(ready), rng.choice([0.01, 0.5, 4]))
            case "add":
                world.add(rng.choice([1, 2]))
            case "drain" if ready:
                world.drain(rng.choice(ready))
            case "remove" if ready and seed % 2:
                world.remove(rng.choice(ready))
                plain_removals += 1
            case "kill":
                world.kill_broker(rng.choice([0.01, 1]))
        world.run(rng.choice([0, 0.002, 0.05, 0.6]))
    world.run(90)
    return world, tasks, plain_removals


@pytest.mark.parametrize("first", range(0, int(os.environ.get("LEDGER_SEEDS", 300)), 100))
def test_every_task_ends_once_every_drain_ends_and_nothing_is_left(first):
    for seed in range(first, first + 100):
        try:
            world, tasks, plain_removals = a_day(seed)
            assert all(task.outcome for task in tasks)
            assert plain_removals or all(len(task.starts) <= 1 for task in tasks)
            for bundle in world.bundles:
                assert bundle.state != State.DRAINING and not bundle.held and not bundle.queue
            ledger = world.broker.ledger
            assert (ledger.holds(), ledger.blocked(), world.broker.view.busy()) == (set(), {}, [])
            looks = world.looks
            world.run(5)
            assert world.looks == looks
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error


def test_no_task_waits_beside_a_bundle_that_has_room():
    for seed in range(100):
        rng = random.Random(seed)
        world, tasks = World(rng, 1, 1, 1, 1), [Task(rng.choice([0.01, 3])) for _ in range(12)]
        for _ in range(6):
            world.at(rng.uniform(0, 5), world.rival, rng.choice(world.bundles), rng.uniform(0, 5))
        world.at(rng.uniform(0, 5), world.kill_broker, 0.01)
        owner, idle_for = world.owner(), [0] * 4
        owner.submit(*tasks)
        while owner.tasks:
            idle_for = [
                (t + 0.1) * (b.free > 0) for t, b in zip(idle_for, world.bundles, strict=True)
            ]
            assert max(idle_for) < 1, seed
            world.run(0.1)


def test_a_child_gets_the_cpu_that_its_parent_lends_within_milliseconds():
    world, child = world_of(1), Task(0)
    world.owner().submit(Task(0.1, [child]))
    world.run(0.13)
    assert child.outcome == "done"


def test_a_stream_of_rivals_does_not_starve_it():
    world, task = world_of(1), Task(0)
    for number in range(100):
        world.at(0.1 * number, world.rival, world.bundles[0], 0.15)
    world.at(1, world.owner().submit, task)
    world.run(4)
    assert task.outcome == "done"


def test_a_request_whose_worker_is_slow_to_start_is_not_moved():
    world, tasks = world_of(1, 1, 1, 1, worker_start_s=5), [Task(0) for _ in range(9)]
    for task in tasks:
        world.owner().submit(task)
        world.run(6)
    assert all(task.outcome == "done" for task in tasks) and len(world.asked) == 9


def test_the_oldest_request_that_fits_goes_first():
    world, tasks = world_of(2), [Task(1) for _ in range(4)]
    for cpus, task in zip((2, 2, 1.5, 2), tasks, strict=True):
        world.owner(cpus).submit(task)
        world.run(0.01)
    world.run(5)
    assert sorted(tasks, key=lambda task: task.starts[0][1]) == tasks


def test_a_fallback_applies_only_while_no_bundle_matches():
    world, tasks = world_of(1), [Task(1) for _ in range(4)]
    owner = world.owner(1, (("zone", "b"),), (("zone", "a"),))
    owner.submit(*tasks)
    world.run(0.7)
    world.add(1)
    world.run(5)
    assert bundles_of(tasks) == [0, 1, 1, 1]


def test_the_last_bundle_runs_the_queue_as_it_drains_and_then_goes():
    world, tasks = world_of(1), [Task(0.6) for _ in range(5)]
    world.owner().submit(*tasks)
    world.run(0.1)
    world.drain(world.bundles[0])
    world.run(5)
    assert bundles_of(tasks) == [0] * 5 and world.bundles[0].state == State.REMOVED


def test_it_counts_the_whole_backlog_though_an_owner_has_two_requests_out():
    world = world_of(1)
    owner = world.owner()
    for _ in range(50):
        owner.submit(Task(60))
        world.run(0.002)
    world.run(0.5)
    assert world.broker.ledger.blocked().total() == 49


@pytest.mark.parametrize("size", [2, 200])
def test_a_lease_takes_one_request_to_a_raylet_in_a_group_of_any_size(size):
    world = world_of(*[1] * size)
    owner = world.owner()
    for _ in range(50):
        owner.submit(Task(0.001))
        world.run(0.02)
    assert (len(world.asked), world.looks) == (50, 0)


def test_the_last_bundles_queue_outlives_the_broker():
    for seed in range(50):
        world, tasks = World(random.Random(seed), 1), [Task(1) for _ in range(5)]
        world.owner().submit(*tasks)
        world.run(0.3)
        world.drain(world.bundles[0])
        world.run(0.3)
        world.kill_broker(2)
        world.run(20)
        assert bundles_of(tasks) == [0] * 5 and world.bundles[0].state == State.REMOVED


def test_an_inherited_task_holds_its_drain_though_a_neighbours_worker_crashed():
    world, long = world_of(2), Task(100)
    world.owner().submit(long)
    world.run(1)
    world.kill_broker(0.1)
    world.run(20)
    (neighbour := world.owner()).submit(Task(0.6))
    world.run(0.1)
    world.bundles[0].held.pop(*neighbour.running)
    world.run(0.3)
    world.add(2)
    world.run(3)
    world.drain(world.bundles[0])
    world.run(100)
    assert (long.outcome, len(long.starts), world.bundles[0].state) == ("done", 1, State.REMOVED)


def test_a_task_that_the_last_bundle_does_not_match_fails_rather_than_hold_its_drain():
    world, task = world_of(1), Task(0)
    world.owner(1, (("zone", "b"),)).submit(task)
    world.run(1)
    world.drain(world.bundles[0])
    world.run(5)
    assert (task.outcome, world.bundles[0].state) == ("refused", State.REMOVED)


def test_a_request_that_arrives_late_or_is_made_again_keeps_its_place():
    world, tasks = world_of(1), [Task(50) for _ in range(4)]
    world.owner().submit(tasks[0])
    world.run(10)
    for task, waited_s in zip(tasks[1:], (0, 2, 1), strict=True):
        owner, lease_id = world.owner(), next(world.order)
        owner.tasks, owner.requests = [task], {lease_id: 1}
        world.to_broker("request", owner, lease_id, 1, world.now - waited_s)
    for _ in range(3):
        world.run(1)
        world.add(1)
    world.run(1)
    assert bundles_of(tasks) == [0, 3, 1, 2]


def test_an_actor_that_stands_at_a_full_raylet_gets_new_room_before_younger_tasks():
    world, actor, tasks = world_of(1), Task(50), [Task(50) for _ in range(3)]
    world.rival(world.bundles[0], 100)
    world.run(1)
    Owner(world, Wish(_view.Need({"CPU": 1}), is_actor=True)).submit(actor)
    world.run(3)
    world.owner().submit(*tasks)
    world.run(3)
    world.add(1)
    world.run(1)
    assert [bool(each.starts) for each in (actor, *tasks)] == [True, False, False, False]


def test_an_actor_and_the_lease_that_held_its_room_leave_none_that_seems_lent():
    world, second = world_of(1), Task(0)
    need, view = _view.Need({"CPU": 1}), world.broker.view
    Owner(world, Wish(need, is_actor=True)).submit(Task(5))
    world.owner().submit(second)
    world.run(0.01)
    view.add_actor(0, need, 1)  # Its creator has claimed the room, and still has the lease.
    world.run(4)
    view.release(0, need)  # As when the lease is back.
    assert not view.has_room(0, need)


def test_repeats_are_known_whether_or_not_a_new_request_overtakes_them():
    first, overtaken = Repeats(0, 0), Repeats(0, 0)
    assert all(first.may_include(serial, at) for serial, at in ((3, 0), (4, 0.2), (5, 0.4)))
    assert not first.may_include(6, 0.7)
    assert overtaken.may_include(5, 0) and not overtaken.may_include(6, 0.3)
    assert overtaken.may_include(3, 1) and overtaken.may_include(4, 1)
