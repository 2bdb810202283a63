"""Nothing waits for ever on a removed bundle or group."""

import numpy
import pytest
import ray

from tests.support import *

NODES = ONE_NODE
pytestmark = pytest.mark.usefixtures("clean")

REMOVALS = {
    "bundle": lambda pg, index: pg.remove_bundles([index]),
    "group": lambda pg, index: ray.util.remove_placement_group(pg),
}


@pytest.mark.parametrize("removal", REMOVALS)
@pytest.mark.parametrize("submitter", ["driver", "actor"])
def test_every_kind_of_waiting_task_fails(removal, submitter, tmp_path):
    pg = ready_group([CPU])
    gate, slow_argument = Gate(tmp_path), Gate(tmp_path, "argument")

    def submit():
        inside = call.options(**within(pg, 0, max_retries=-1))
        argument = call.remote(slow_argument)
        running = inside.remote(gate)
        until(gate.arrivals)

        @ray.remote(**within(pg, 0, max_retries=-1))
        def stream():
            yield 1

        pair = call.options(**within(pg, 0, num_returns=2)).remote(lambda: (1, 2))
        kept.append(stream.remote())
        return [
            running,
            inside.remote(int),
            inside.remote(int, argument),
            pair[1],
            kept[0].completed(),
        ]

    kept = []
    owner = Worker.options(num_cpus=0).remote()
    refs = submit() if submitter == "driver" else run_in(owner, submit)
    ray.get(call.options(num_cpus=0).remote(REMOVALS[removal], pg, 0))
    for ref in refs:
        assert_fails_soon(ref)
    slow_argument.open()


@pytest.mark.parametrize("removal", REMOVALS)
def test_restartable_actors_die_whoever_made_them(removal, cluster):
    pg = ready_group([{"CPU": 2}], name="shared")
    mine, _ = started(pg, 0, max_restarts=-1, max_task_retries=-1)
    run_script(
        """
        pg = rpg.get_placement_group("shared")
        started(pg, 0, max_restarts=-1, max_task_retries=-1, name="orphan", lifetime="detached")
        os._exit(0)
        """,
        cluster.address,
    )
    queued = Worker.options(**within(pg, 0, max_restarts=-1)).remote()
    actors = [mine, ray.get_actor("orphan"), queued]
    REMOVALS[removal](pg, 0)
    until_equal(lambda: [actor_state(actor) for actor in actors], ["DEAD"] * 3, 5)
    for actor in actors:
        assert_fails_soon(actor.pid.remote())


@pytest.mark.parametrize("removal", REMOVALS)
def test_work_for_a_bundle_that_was_never_placed_fails(removal):
    pg = ready_group([])
    (index,) = pg.add_bundles([{"CPU": 64}])
    task = call.options(**within(pg, index)).remote(int)
    actor = Worker.options(**within(pg, index)).remote()
    REMOVALS[removal](pg, index)
    assert_fails_soon(task)
    assert_fails_soon(actor.pid.remote())


def test_an_existing_actor_that_was_only_looked_up_is_not_killed():
    pg = ready_group([CPU, CPU])
    actor, pid = started(pg, 0, name="only")
    assert started(pg, 1, name="only", get_if_exists=True)[1] == pid
    pg.remove_bundles([1])
    until_equal(free, 3)
    assert pid_of(actor) == pid


def test_finished_results_stay_readable_and_are_not_kept_alive():
    pg = ready_group([CPU])
    inside = call.options(**within(pg, 0))
    small, large, dropped = (inside.remote(numpy.ones, size) for size in (1, 1 << 20, 4 << 20))
    ray.wait([small, large, dropped], num_returns=3, fetch_local=False)
    store = ray.cluster_resources()["object_store_memory"]
    until(lambda: store - free("object_store_memory") > 32 << 20)
    del dropped
    until(lambda: store - free("object_store_memory") < 16 << 20)
    pg.remove_bundles([0])
    until_equal(free, 4)
    assert (ray.get(small).sum(), ray.get(large).sum()) == (1, 1 << 20)


def test_a_lost_result_of_a_removed_bundle_raises(cluster):
    node = cluster.add_node(num_cpus=2, resources={"far": 2})
    pg = ready_group([{"CPU": 1, "far": 1}])
    inside = call.options(**within(pg, 0))

    @ray.remote(**within(pg, 0))
    def stream():
        yield numpy.ones(1 << 20)

    direct = inside.remote(numpy.ones, 1 << 20)
    second = call.options(**within(pg, 0, num_returns=2)).remote(lambda: (1, numpy.ones(1 << 20)))[
        1
    ]
    (streamed,) = stream.remote()
    # Only its lineage refers to the result that came from the bundle.
    near_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.node_id, True)
    derived = call.options(scheduling_strategy=near_node).remote(
        numpy.copy, inside.remote(numpy.ones, 1 << 20)
    )
    refs = [direct, second, streamed, derived]
    ray.wait(refs, num_returns=len(refs), fetch_local=False)
    pg.remove_bundles([0])
    until_equal(lambda: free("far"), 2)

    cluster.kill_node(node)
    until(lambda: "far" not in ray.cluster_resources())
    for ref in refs:
        assert_fails_soon(ref)


def test_object_store_memory_never_reaches_ray():
    def live_nodes():
        return {node["NodeID"] for node in ray.nodes() if node["Alive"]}

    store, before = {"object_store_memory": 1 << 20}, live_nodes()
    with pytest.warns(DeprecationWarning):
        pg = ready_group([{**CPU, **store}, store, {**CPU, "object_store_memory": 1e13}])
    assert pg.bundle_specs[0] == {**CPU, **store}
    assert "object_store" not in repr(natives()) and "object_store_memory_" not in repr(
        ray.cluster_resources()
    )
    witness, pid = started(pg, 2)
    with pytest.warns(DeprecationWarning):
        started(pg, 0, **store)
    pg.remove_bundles([0, 1])
    until_equal(reservations, {pg.id.hex(), carriers(pg)[2]})
    assert pid_of(witness) == pid and live_nodes() == before
