"""Shrinking without losing work: choosing what goes, draining, resize and events."""

import asyncio
import concurrent.futures
import math

import pytest
import ray

import ray_pg_resize as rpg
from tests.support import *

NODES = TWO_NODES
pytestmark = pytest.mark.usefixtures("clean")


def idle_indexes(pg):
    return [bundle.index for bundle in pg.bundles(idle=True)]


def stays_draining(pg):
    """Nothing happens to the group for longer than an idle drain takes."""
    return [event.state for event in pg.watch(timeout_s=1.5)] == ["DRAINING"]


def test_idle_sees_every_processs_actors_and_tasks(tmp_path):
    pg = ready_group([CPU] * 4)
    gate, other = Gate(tmp_path), Worker.options(num_cpus=0).remote()
    actor = Worker.options(**within(pg, 0)).remote()
    mine = call.options(**within(pg, 1)).remote(gate)
    assert idle_indexes(pg) == [2, 3]
    (theirs,) = run_in(other, lambda: [call.options(**within(pg, 2)).remote(gate)])
    until_equal(lambda: idle_indexes(pg), [3])

    pg.remove_bundles(pg.bundles(idle=True))
    gate.open()
    ray.get([mine, theirs, actor.pid.remote()])
    until_equal(lambda: idle_indexes(pg), [1, 2])
    del actor
    until_equal(lambda: idle_indexes(pg), [0, 1, 2])


def test_what_is_on_one_node_goes_in_one_line():
    pg = ready_group([CPU] * 4, strategy="SPREAD")
    first, second = set(nodes_of(pg))
    pg.remove_bundles(pg.bundles(node_id=first))
    assert nodes_of(pg) == [second, second]
    assert len(pg.bundles(state="ready")) == 2 and pg.bundles(state=rpg.BundleState.PENDING) == []


@pytest.mark.parametrize("submitter", ["driver", "actor"])
def test_tasks_submitted_just_before_a_drain_finish(submitter, tmp_path):
    pg = ready_group([CPU])
    gate, late = Gate(tmp_path), Gate(tmp_path, "late")

    def submit():
        inside = call.options(**within(pg, 0))
        argument = call.options(num_cpus=0).remote(late, 2)
        call.options(**within(pg, 0, num_returns=0)).remote(gate)
        return [inside.remote(gate, 1), inside.remote(int, argument)]

    owner = Worker.options(num_cpus=0).remote()
    running, waiting = submit() if submitter == "driver" else run_in(owner, submit)
    pg.remove_bundles([0], drain_timeout_s=math.inf)
    with pytest.raises(rpg.InvalidBundleIndexError, match="it is draining"):
        call.options(**within(pg, 0)).remote(int)
    assert ray.util.placement_group_table(pg)["bundles_status"] == {0: "INVALID"}
    gate.open()
    assert ray.get(running, timeout=30) == 1
    # Ray now shows nothing in the bundle, but a task still waits in its submitter.
    assert stays_draining(pg)
    late.open()
    assert ray.get(waiting, timeout=30) == 2
    until_equal(pg.bundles, [], 5)


def test_a_task_for_a_bundle_that_is_not_placed_yet_is_drained_too():
    pg = ready_group([{"CPU": 4}] * 2)
    used, unused = pg.resize(2, CPU).added
    task = call.options(**within(pg, used)).remote(own_index)
    pg.remove_bundles([used, unused], drain_timeout_s=60)
    assert states(pg) == {0: "READY", 1: "READY", used: "DRAINING"}
    pg.remove_bundles([0])
    assert ray.get(task, timeout=30) == used
    until_equal(lambda: list(states(pg)), [1])


def test_a_drain_waits_for_a_process_that_has_not_seen_it_but_not_for_a_dead_one():
    pg = ready_group([CPU])
    submitter = Worker.options(num_cpus=0).remote()
    pid = run_in(
        submitter, lambda: ray.get(call.options(**within(pg, 0)).remote(os.getpid)) and os.getpid()
    )
    until_equal(lambda: idle_indexes(pg), [0])
    with paused(pid):
        pg.remove_bundles([0], drain_timeout_s=math.inf)
        kill_service()
        assert states(pg) == {0: "DRAINING"}
        assert stays_draining(pg)
        os.kill(pid, signal.SIGKILL)
    until_equal(pg.bundles, [], 10)


def test_a_job_that_ended_delays_no_drain_but_its_detached_actor_does(cluster):
    pg = ready_group([CPU, CPU], name="shared")
    run_script(
        """
        pg = rpg.get_placement_group("shared")
        ref = call.options(**within(pg, 1)).remote(time.sleep, 600)
        actor = Worker.options(**within(pg, 0, name="left", lifetime="detached")).remote()
        pid_of(actor)
        """,
        cluster.address,
    )
    kill_service()
    pg.remove_bundles([0, 1], drain_timeout_s=math.inf)
    until_equal(lambda: list(states(pg)), [0], 10)
    assert stays_draining(pg)
    ray.kill(ray.get_actor("left"))
    until_equal(pg.bundles, [], 10)


def test_the_deadline_survives_a_restart_and_can_only_be_shortened():
    pg = ready_group([CPU, CPU])
    (kept, kept_pid), (_, pid) = actors = [started(pg, index) for index in range(2)]
    pg.remove_bundles([0, 1], drain_timeout_s=3600)
    pg.remove_bundles([1], drain_timeout_s=2)
    pg.remove_bundles([1], drain_timeout_s=3600)
    kill_service()
    until(lambda: has_exited(pid))
    assert (states(pg), pid_of(kept)) == ({0: "DRAINING"}, kept_pid)
    pg.remove_bundles([0])
    with pytest.raises(ray.exceptions.RayActorError):
        until(lambda: pid_of(actors[0][0]) is None)


def test_a_worker_sees_its_own_drain_and_checkpoints():
    pg = ready_group([CPU, CPU])

    def train():
        for event in pg.watch():
            if event.index == own_index() and event.state == "DRAINING":
                until(lambda: rpg.get_current_bundle().state == "DRAINING")
                return f"checkpoint of {event.index}"

    task = call.options(**within(pg, 1)).remote(train)
    pg.remove_bundles([1], drain_timeout_s=math.inf)
    assert ray.get(task, timeout=30) == "checkpoint of 1"
    assert rpg.get_current_bundle() is None


def test_racing_resizes_end_at_the_count_and_it_can_go_to_zero_and_back():
    pg = ready_group([CPU])
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        results = list(threads.map(pg.resize, [5] * 8))
    assert sorted(results) == [([], [])] * 7 + [([1, 2, 3, 4], [])]
    assert pg.resize(0).removed == [0, 1, 2, 3, 4]
    assert pg.resize(2).added == [5, 6]
    assert [bundle.resources for bundle in pg.bundles()] == [CPU, CPU]


def test_resize_uses_what_it_can_get_and_leaves_other_shapes_alone():
    pg = ready_group([{"CPU": 2}])
    pg.resize(10, CPU)
    assert pg.wait(30, min_ready=7) and not pg.wait(0.5, min_ready=8)
    with pytest.raises(ValueError, match="several shapes"):
        pg.resize(3)
    assert pg.resize(1, CPU, label_selector={"zone": "a"}).added == [11]
    assert pg.resize(0, {"CPU": 1.0, "GPU": 0}).removed == list(range(1, 11))
    assert pg.bundle_indexes == [0, 11]


def test_resize_takes_pending_bundles_then_idle_ones_then_those_that_free_a_node():
    pg = ready_group([{"CPU": 2}] * 3, strategy="PACK")
    tenant = ray.util.placement_group([{"CPU": 2}])
    assert tenant.wait(30)
    (pending,) = pg.resize(4).added
    nodes = nodes_of(pg)[:3]
    (alone,) = (index for index in range(3) if nodes.count(nodes[index]) == 1)
    idle, busy = (index for index in range(3) if index != alone)
    actors = {index: started(pg, index) for index in (alone, busy)}
    assert [pg.resize(count).removed for count in (3, 2)] == [[pending], [idle]]

    (twin,) = pg.resize(3).added
    assert pg.wait(30)
    actors[twin] = started(pg, twin)
    assert pg.resize(2, drain_timeout_s=60).removed == [alone]
    assert pg.resize(2) == ([], [])
    assert all(pid_of(actor) == pid for actor, pid in actors.values())


def test_resize_takes_the_bundle_whose_actor_has_died():
    pg = ready_group([CPU] * 3)
    actors = [started(pg, index) for index in range(3)]
    observer = Worker.options(num_cpus=0).remote()
    ray.kill(actors[0][0])
    until_equal(lambda: run_in(observer, lambda: [b.index for b in pg.bundles(idle=True)]), [0])
    assert pg.resize(2).removed == [0]


def story(events):
    return [(event.index, event.state, event.snapshot) for event in events]


STORY = [
    (0, "READY", True),
    (1, "PENDING", False),
    (1, "READY", False),
    (0, "DRAINING", False),
    (0, "REMOVED", False),
    (1, "REMOVED", False),
]


def act_out(pg):
    assert pg.wait(30, bundles=pg.add_bundles([CPU]))
    pg.remove_bundles([0], drain_timeout_s=60)
    until(lambda: 0 not in states(pg))
    ray.util.remove_placement_group(pg)


def test_watch_tells_every_change_in_order_and_resumes_from_any():
    pg = ready_group([CPU])
    watch = pg.watch()
    act_out(pg)
    events = list(watch)
    assert story(events) == STORY
    assert events[2].node_id is not None and events[2].resources == CPU
    for position, event in enumerate(events):
        assert story(pg.watch(since=event.version)) == STORY[position + 1 :]


def test_watch_works_in_asyncio_without_blocking_the_loop():
    pg = ready_group([CPU])

    async def main():
        async def collect(watch):
            return [event async for event in watch]

        watchers = [asyncio.create_task(collect(pg.watch())) for _ in range(20)]
        assert story(await collect(pg.watch(timeout_s=0.3))) == STORY[:1]
        watchers.pop().cancel()
        kill_service()
        await asyncio.to_thread(act_out, pg)
        return await asyncio.gather(*watchers)

    assert [story(events) for events in asyncio.run(main())] == [STORY] * 19


def test_a_watcher_that_fell_behind_is_told_what_went_meanwhile():
    pg = ready_group([CPU, CPU])
    watch = pg.watch(timeout_s=60)
    assert story([next(watch), next(watch)]) == [(0, "READY", True), (1, "READY", True)]
    pg.remove_bundles([0])
    for _ in range(3):
        pg.remove_bundles(pg.add_bundles([{"CPU": 64}] * 900))
    seen = {}
    while 1 not in seen or 0 not in seen:
        event = next(watch)
        seen[event.index] = event.state, event.snapshot
    assert (seen[0], seen[1]) == (("REMOVED", True), ("READY", True))
