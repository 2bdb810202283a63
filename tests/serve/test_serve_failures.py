"""Replicas, nodes, the service and the controller die."""

import pytest
import ray
from ray import serve

import ray_pg_resize.serve as rserve
from tests.serve.support import *

NODES = ONE_LARGE_NODE
pytestmark = [pytest.mark.usefixtures("serving"), pytest.mark.slow]
WATCHFUL = {"health_check_period_s": 0.5}


def test_a_crashed_replica_is_replaced():
    run(elastic(num_replicas=2, **WATCHFUL))
    settle(2)
    victim, survivor = pids()
    os.kill(victim, signal.SIGKILL)
    until(lambda: victim not in pids())
    settle(2)
    assert survivor in pids()


@pytest.mark.parametrize("how", ["dies", "drains"])
def test_replicas_and_spares_leave_a_node_that(cluster, how):
    zone = {"ray_actor_options": {"label_selector": {"zone": how}}}
    old = cluster.add_node(num_cpus=2, labels={"zone": how})
    run(elastic(headroom=1, **zone, **WATCHFUL))
    assert nodes_of(settle(1, spares=1)) == [old.node_id] * 2
    new = cluster.add_node(num_cpus=2, labels={"zone": how})
    cluster.kill_node(old) if how == "dies" else drain_node(old.node_id)
    until_equal(replica_nodes, [new.node_id], 90)
    until_equal(lambda: nodes_of(settle(1, spares=1)), [new.node_id] * 2)
    until(lambda: not any(n["Alive"] for n in ray.nodes() if n["NodeID"] == old.node_id), 60)


def test_a_replica_in_a_preempted_bundles_room_outlives_the_controller():
    cpus = int(ray.cluster_resources()["CPU"])
    batch = ready_group([CPU] * cpus, priority=-1, preemptible=True)
    held = set(carriers(batch).values())
    handle = run(elastic())
    settle(1)
    before = pids()
    assert carrier_of(replicas()[0]) in held
    assert handle.call.remote(lambda: rpg.get_current_bundle()).result() is None
    kill_controller()
    scale(2)
    settle(2)
    assert before < pids() and len(batch.bundles(state="READY")) == cpus - 2
    ray.util.remove_placement_group(batch)


def test_a_restarted_controller_asks_for_no_spare_beyond_max_replicas(serving):
    run(elastic(headroom=1, autoscaling_config={"min_replicas": 1, "max_replicas": 1}, **WATCHFUL))
    pg = settle(1)
    with no_request_fails(serving):
        kill_controller()
        (before,) = settle(1) and pids()
    os.kill(before, signal.SIGKILL)  # Its successor shows that the controller is at work again.
    until(lambda: pids() - {before}, 60)
    assert settle(1) == pg and pg.bundle_count == 1


def test_a_silent_service_holds_up_no_other_deployment():
    handle = run(elastic(), label="still here")
    settle(1)
    with paused(endpoint().pid):
        scale(2)
        run(plain(), "plain")
        # A call to a silent service takes 30 s, so a loop that made one would be seen here.
        health = ray.get(controller().get_health_metrics.remote())
        assert health["loop_duration_s"]["max"] < 25
        assert handle.remote().result() == "still here"
        kill_service()
    settle(2)


def test_replicas_keep_their_processes_and_bundles_when_the_controller_is_killed():
    run(elastic(num_replicas=2, headroom=1, **WATCHFUL))
    pg = settle(2, spares=1)
    before = {each["pid"]: carrier_of(each) for each in replicas()}

    kill_controller()
    assert settle(2, spares=1) == pg
    assert {each["pid"]: carrier_of(each) for each in replicas()} == before
    assert pg.bundle_count == 3

    scale(5)
    until(lambda: replicas(state="STARTING"))
    kill_controller()
    settle(5, spares=1)
    assert before.items() < {each["pid"]: carrier_of(each) for each in replicas()}.items()

    victim, *survivors = pids()
    with paused(ray.get(controller().get_pid.remote())) as controller_pid:
        os.kill(victim, signal.SIGKILL)
        os.kill(controller_pid, signal.SIGKILL)
    until(lambda: victim not in pids(), 60)
    settle(5, spares=1)
    assert set(survivors) < pids()
    scale(1)
    settle(1, spares=1)


def test_deleting_one_application_frees_its_group_only_even_if_the_controller_dies():
    run(elastic(headroom=1), "one")
    run(elastic(), "two")
    kept, kept_pids = settle(1, app="two"), pids(app="two")
    serve.delete("one", _blocking=False)
    until_equal(lambda: replicas(app="one"), [])
    kill_controller()
    until_equal(rpg.list_placement_groups, [kept], 60)
    until_equal(lambda: pids(app="two"), kept_pids)


def test_shutdown_leaves_nothing_even_if_the_controller_dies_half_way():
    run(elastic(num_replicas=2, headroom=1, graceful_shutdown_wait_loop_s=3))
    settle(2, spares=1)
    controller().graceful_shutdown.remote(False)
    until_equal(replicas, [])
    kill_controller()
    serve.shutdown()
    assert_nothing_reserved()

    rserve.start(proxy_location="Disabled")
    run(elastic(headroom=1))
    settle(1, spares=1)
    serve.shutdown()
    assert_nothing_reserved()
