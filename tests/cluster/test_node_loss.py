"""A node dies: its bundles are placed again under their indexes, within the strategy."""

import random
from collections import Counter

import numpy
import pytest
import ray

import ray_pg_resize as rpg
from tests.support import *

NODES = HEAD_AND_THREE_NODES
pytestmark = pytest.mark.slow


@pytest.fixture
def nodes(clean):
    """Three live worker nodes of 4 CPUs, by id."""
    while len(clean.cluster.worker_nodes) < 3:
        clean.add_node(num_cpus=4)
    return {node.node_id: node for node in clean.cluster.worker_nodes}


def holders_of(ref):
    """The raylet's word of a result can reach its owner after the worker's."""
    return until(lambda: ray.experimental.get_object_locations([ref])[ref]["node_ids"])


def restartable(pg):
    options = {"max_restarts": -1, "max_task_retries": -1}
    return [started(pg, index, **options) for index in pg.bundle_indexes]


def lose(cluster, nodes, pg, node_id):
    cluster.kill_node(nodes[node_id])
    until(lambda: node_id not in nodes_of(pg))


@pytest.mark.parametrize(
    ("strategy", "count", "node_count"),
    [("PACK", 5, 2), ("SPREAD", 4, 2), ("STRICT_PACK", 3, 1), ("STRICT_SPREAD", 2, 2)],
)
def test_bundles_and_restartable_actors_return(cluster, nodes, strategy, count, node_count):
    pg = ready_group([CPU] * count, strategy=strategy)
    actors, before = restartable(pg), nodes_of(pg)
    victim = Counter(before).most_common(1)[0][0]
    lose(cluster, nodes, pg, victim)
    assert pg.wait(30)
    after = nodes_of(pg)
    # Under PACK and SPREAD Ray chooses how many go to each.
    assert len(set(after)) == node_count
    for index, (actor, pid) in enumerate(actors):
        if before[index] == victim:
            until(lambda actor=actor, pid=pid: pid_of(actor) != pid)
        else:
            assert (pid_of(actor), after[index]) == (pid, before[index])
        assert (run_in(actor, own_index), run_in(actor, own_node)) == (index, after[index])


def test_a_node_dies_while_an_add_waits_and_the_group_is_resized_meanwhile(cluster, nodes):
    pg = ready_group([CPU] * 3, strategy="STRICT_SPREAD")
    (waiting,) = pg.add_bundles([CPU])
    lose(cluster, nodes, pg, nodes_of(pg)[0])
    assert states(pg) == {0: "RESCHEDULING", 1: "READY", 2: "READY", waiting: "PENDING"}
    assert ray.util.placement_group_table(pg)["state"] == "RESCHEDULING"
    task = call.options(**within(pg, 0)).remote(own_index)
    pg.remove_bundles([1])
    assert pg.wait(30, min_ready=2)
    cluster.add_node(num_cpus=4)
    assert pg.wait(30)
    assert len(set(nodes_of(pg))) == 3
    assert ray.get(task, timeout=60) == 0


def test_a_node_dies_while_the_service_is_down(cluster, nodes):
    pg = ready_group([CPU] * 2, strategy="STRICT_PACK")
    victim = nodes_of(pg)[0]
    with paused(endpoint().pid):
        cluster.kill_node(nodes[victim])
        until_equal(lambda: len(natives(state="RESCHEDULING")), 2)
        kill_service()
    until(lambda: victim not in nodes_of(pg))
    assert pg.wait(30)
    assert len(set(nodes_of(pg))) == 1


def test_a_submitter_on_a_lost_node_delays_no_drain(cluster, nodes):
    pg = ready_group([CPU])
    other = next(node_id for node_id in nodes if node_id != nodes_of(pg)[0])
    submitter = Worker.options(label_selector={"ray.io/node-id": other}).remote()
    run_in(submitter, lambda: [call.options(**within(pg, 0)).remote(time.sleep, 600)])
    pg.remove_bundles([0], drain_timeout_s=float("inf"))
    assert states(pg) == {0: "DRAINING"}
    cluster.kill_node(nodes[other])
    until_equal(pg.bundles, [])


def test_the_executor_moves_a_task_off_a_lost_node(cluster, nodes, tmp_path):
    pg = ready_group([CPU] * 3, strategy="STRICT_SPREAD")
    gate, victim = Gate(tmp_path), nodes_of(pg)[0]
    with rpg.ElasticExecutor(pg) as pool:
        futures = [pool.submit(lambda: gate(own_node())) for _ in range(3)]
        until_equal(gate.arrivals, 3)
        lose(cluster, nodes, pg, victim)
        gate.open()
        assert victim not in [future.result(60) for future in futures]
    assert states(pg)[0] == "RESCHEDULING"


def test_a_running_task_is_retried_in_any_bundle_within_its_max_retries(cluster, nodes, tmp_path):
    pg = ready_group([{"CPU": 3}] * 3, strategy="STRICT_SPREAD")
    gate, victim = Gate(tmp_path), nodes_of(pg)[0]
    blockers = [started(pg, index, num_cpus=3)[0] for index in (1, 2)]
    patient, once = (
        call.options(**within(pg, max_retries=retries)).remote(lambda: gate(own_index()))
        for retries in (1, 0)
    )
    until_equal(gate.arrivals, 2)
    lose(cluster, nodes, pg, victim)
    gate.open()
    ray.kill(blockers[1])
    assert ray.get(patient, timeout=60) == 2
    assert_fails_soon(once)


def test_a_task_in_a_draining_bundle_is_retried_when_its_node_dies(cluster, nodes, tmp_path):
    pg, gate = ready_group([CPU], strategy="STRICT_SPREAD"), Gate(tmp_path)
    ref = call.options(**within(pg)).remote(lambda: gate(own_index()))
    until(gate.arrivals)
    victim = nodes_of(pg)[0]
    assert pg.wait(30, bundles=pg.add_bundles([CPU]))
    pg.remove_bundles([0], drain_timeout_s=600)
    lose(cluster, nodes, pg, victim)
    gate.open()
    assert ray.get(ref, timeout=60) == 1


@pytest.mark.filterwarnings("ignore")
def test_large_results_are_awaited_from_afar_and_rebuilt_or_else_fail(cluster, nodes):
    @ray.remote(num_returns="dynamic")
    def pieces():
        yield numpy.ones(1 << 20)

    pg = ready_group([CPU])
    victim, task = nodes_of(pg)[0], call.options(**within(pg))
    awaited, lost = (task.remote(numpy.ones, 1 << 20) for _ in range(2))
    assert len(awaited.future().result(60)) == 1 << 20
    ray.wait([lost], fetch_local=False)
    lose(cluster, nodes, pg, victim)
    assert len(ray.get(lost, timeout=60)) == 1 << 20

    victim, doomed = nodes_of(pg)[0], task.remote(numpy.ones, 1 << 20)
    ray.wait([doomed], fetch_local=False)
    (piece,) = ray.get(pieces.options(**within(pg)).remote(), timeout=60)
    pg.resize(0)
    cluster.kill_node(nodes[victim])
    for ref in (doomed, piece):
        with pytest.raises(ray.exceptions.RayError) as raised:
            ray.get(ref, timeout=60)
        assert not isinstance(raised.value, ray.exceptions.GetTimeoutError)


def test_a_lost_argument_is_rebuilt_in_the_bundle_that_its_consumer_names(cluster, nodes):
    pg = ready_group([{"CPU": 4}])
    large = call.options(**within(pg, num_cpus=4)).remote(numpy.ones, 1 << 18)
    ray.wait([large], fetch_local=False)
    lose(cluster, nodes, pg, nodes_of(pg)[0])
    users = [call.options(**within(pg, i, num_cpus=4)).remote(len, large) for i in (0, -1)]
    assert ray.get(users, timeout=60) == [1 << 18] * 2


def test_a_lost_result_is_rebuilt_in_an_idle_bundle(cluster, nodes):
    pg = ready_group([{"CPU": 4}] * 3)
    large = call.options(**within(pg)).remote(numpy.ones, 1 << 18)
    ray.wait([large], fetch_local=False)
    (victim,) = holders_of(large)
    lose(cluster, nodes, pg, victim)
    assert len(ray.get(large, timeout=60)) == 1 << 18
    assert "RESCHEDULING" in states(pg).values()


def test_a_jobs_finished_actor_comes_back_to_rebuild_its_lost_result(cluster, nodes, jobs):
    """As an actor of Ray Data's does."""

    def make(kept):
        actor = Worker.options(max_restarts=-1, max_task_retries=-1).remote()
        kept.large = actor.call.remote(numpy.ones, 1 << 18)
        ray.wait([kept.large], fetch_local=False)
        return run_in(actor, own_node)

    job = jobs(limit={"CPU": 1})
    victim = job(make)
    until_equal(job.held, 0)
    cluster.kill_node(nodes[victim])
    assert job(lambda kept: ray.get(kept.large, timeout=60).sum()) == 1 << 18
    until_equal(job.held, 0)


def test_a_result_from_a_removed_bundle_that_is_lost_raises_and_does_not_hang(cluster, nodes):
    pg = ready_group([CPU])
    actor, pid = started(pg, 0, max_restarts=-1, max_task_retries=-1)
    large, victim = actor.call.remote(numpy.ones, 1 << 18), nodes_of(pg)[0]
    ray.wait([large], fetch_local=False)
    del actor
    until(lambda: has_exited(pid))
    pg.remove_bundles([0])
    cluster.kill_node(nodes[victim])
    with pytest.raises((ray.exceptions.RayActorError, ray.exceptions.ObjectLostError)):
        ray.get(large, timeout=45)


def test_generators_and_actors_avoid_a_node_that_drains(cluster, nodes):
    pg = ready_group([{"CPU": 3}] * 3)
    resident, _ = started(pg, 0)
    victim = nodes_of(pg)[0]
    drain_node(victim)
    until(lambda: pg.bundles()[0].node_draining)

    @ray.remote
    def stream():
        yield own_node()

    streams = [stream.options(**within(pg)).remote() for _ in range(12)]
    assert victim not in ray.get([next(each) for each in streams], timeout=60)
    actors = [Worker.options(**within(pg)).remote() for _ in range(4)]
    assert victim not in [run_in(actor, own_node) for actor in actors]
    cluster.kill_node(nodes[victim])
    del resident


@pytest.mark.parametrize(
    "make", [ray.util.placement_group, rpg.placement_group], ids=["native", "resizable"]
)
def test_spot_preemptions_use_no_retry(cluster, nodes, tmp_path, make):
    pg, gate = make([CPU]), Gate(tmp_path)
    ref = call.options(**within(pg, max_retries=1)).remote(gate, "done")
    for attempt in (1, 2):
        until_equal(gate.arrivals, attempt, 60)
        victim = ray.util.placement_group_table(pg)["bundles_to_node_id"][0]
        drain_node(victim, deadline_ms=1)  # Only an exit after the deadline is a preemption.
        cluster.cluster.remove_node(nodes[victim], allow_graceful=True)
    gate.open()
    assert ray.get(ref, timeout=60) == "done"


def test_a_seeded_chain_of_large_results_outlives_a_node_as_in_a_native_group(cluster, nodes):
    def program(make, alive):
        rng, pg = random.Random(0), make([CPU] * 2, strategy="STRICT_SPREAD")
        task, refs = call.options(**within(pg)), []
        for number in range(12):
            given = rng.sample(refs, min(len(refs), 2))
            refs.append(
                task.remote(lambda n, *more: sum(more, numpy.full(1 << 15, n)), number, *given)
            )
        assert not ray.wait(refs, num_returns=12, timeout=60, fetch_local=False)[1]
        (victim, *_) = holders_of(refs[-1])
        cluster.kill_node(alive.pop(victim))
        results = [each[0] for each in ray.get(refs, timeout=90)]
        ray.util.remove_placement_group(pg)
        return results

    expected = program(ray.util.placement_group, nodes)
    assert program(rpg.placement_group, nodes) == expected
