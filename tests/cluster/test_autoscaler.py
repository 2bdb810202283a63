"""Ray's real cluster autoscaler sees the unplaced bundles, and nothing else."""

import pytest
from ray import serve

import ray_pg_resize as rpg
import ray_pg_resize.serve as rserve
from ray_pg_resize.compat import gcs
from tests.autoscaling import autoscaling_cluster, worker_nodes
from tests.serve.support import *


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with autoscaling_cluster(tmp_path_factory.mktemp("autoscaler"), {"small": ({"CPU": 2}, 3)}):
        yield


@pytest.fixture(autouse=True)
def shrinks_to_nothing(clean):
    yield
    remove_everything()
    until_equal(worker_nodes, [], 90)


def demand():
    with transport.open_gcs_channel() as channel:
        stub = gcs.autoscaler_pb2_grpc.AutoscalerStateServiceStub(channel)
        status = stub.GetClusterStatus(
            gcs.autoscaler.GetClusterStatusRequest(), metadata=transport.gcs_metadata()
        )
    gangs = status.cluster_resource_state.pending_gang_resource_requests
    return sorted([each.resources_bundle["CPU"] for each in gang.requests] for gang in gangs)


def test_it_adds_nodes_for_what_is_unplaced_and_removes_those_that_a_shrink_emptied():
    pg = rpg.placement_group([CPU, CPU])
    assert pg.wait(90)
    actor, pid = started(pg, 0)
    assert (len(worker_nodes()), demand()) == (1, [])

    new = pg.add_bundles([{"CPU": 2}, CPU])
    until_equal(demand, [[2, 1]])
    until(lambda: "The autoscaler is adding a node (small)" in pg.explain())
    assert pg.wait(90)
    assert (len(worker_nodes()), demand()) == (3, [])

    pg.remove_bundles(new)
    until_equal(lambda: [node["NodeID"] for node in worker_nodes()], nodes_of(pg)[:1], 90)
    assert pid_of(actor) == pid


def test_strict_spread_gets_new_nodes_for_as_many_adds_as_max_workers_allows():
    pg = rpg.placement_group([], strategy="STRICT_SPREAD")
    pg.add_bundles([{"CPU": 64}])
    for _ in range(4):
        pg.add_bundles([{"CPU": 0.5}])
    assert pg.wait(150, min_ready=3)
    assert len({bundle.node_id for bundle in pg.bundles(state="READY")}) == len(worker_nodes()) == 3
    until_equal(demand, [[0.5], [64]])
    until_equal(lambda: pg.explain().count("The autoscaler can add no node for it"), 2)


@pytest.mark.slow
def test_serve_waits_for_a_node_that_can_come_and_fails_fast_for_one_that_cannot():
    rserve.start(proxy_location="Disabled")
    try:
        run(elastic(cpus=2))
        for make in (elastic, plain):
            with pytest.raises(rserve.InsufficientResources, match="The autoscaler can add none"):
                run(make(cpus=3, graceful_shutdown_timeout_s=1), make.__name__, timeout_s=10)
    finally:
        serve.shutdown()
    until_equal(rpg.list_placement_groups, [])
