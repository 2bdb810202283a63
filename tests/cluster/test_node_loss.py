"""A node dies: its bundles are placed again under their indexes, within the strategy."""

from collections import Counter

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


def restartable(pg):
    options = {"max_restarts": -1, "max_task_retries": -1}
    return [started(pg, index, **options) for index in pg.bundle_indexes]


def lose(cluster, nodes, pg, node_id):
    cluster.kill_node(nodes[node_id])
    until(lambda: node_id not in nodes_of(pg))


@pytest.mark.parametrize(
    ("strategy", "count", "per_node"),
    [
        ("PACK", 5, [4, 1]),
        ("SPREAD", 4, [2, 2]),
        ("STRICT_PACK", 3, [3]),
        ("STRICT_SPREAD", 2, [1, 1]),
    ],
)
def test_bundles_and_restartable_actors_return(cluster, nodes, strategy, count, per_node):
    pg = ready_group([CPU] * count, strategy=strategy)
    actors, before = restartable(pg), nodes_of(pg)
    victim = Counter(before).most_common(1)[0][0]
    lose(cluster, nodes, pg, victim)
    assert pg.wait(30)
    after = nodes_of(pg)
    assert sorted(Counter(after).values(), reverse=True) == per_node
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
    assert ray.util.placement_group_table(pg)["state"] == "CREATED"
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
