"""Beside Serve's own packing of replicas, and its emptying of nodes."""

import pytest

import ray_pg_resize.serve as rserve
from tests.serve.support import *

NODES = HEAD_AND_THREE_NODES
pytestmark = [pytest.mark.usefixtures("serving"), pytest.mark.slow]
compacts = pytest.mark.skipif(ray.__version__ < "2.60", reason="Serve compacts since Ray 2.60")


@pytest.fixture
def url(cluster):
    """A controller that has emptied a node empties no other until that one has gone."""
    yield from serve_with(
        RAY_SERVE_USE_PACK_SCHEDULING_STRATEGY="1", RAY_SERVE_NODE_COMPACTION_DELAY_S="1"
    )


def test_two_models_share_a_node():
    targets = [rserve.RunTarget(elastic().bind(), app, None) for app in ("one", "two")]
    rserve.run_many(targets)
    assert replica_nodes(app="one") == replica_nodes(app="two")


@contextlib.contextmanager
def node_is_full(app):
    """What starts meanwhile has a node to itself, though the application's then has room for it."""
    (node,) = replica_nodes(app=app)
    tenant = ray.util.placement_group(
        [{"CPU": 3}], bundle_label_selector=[{"ray.io/node-id": node}]
    )
    assert tenant.wait(30)
    yield
    assert node not in replica_nodes()
    ray.util.remove_placement_group(tenant)


@compacts
@pytest.mark.parametrize("spares", [0, 1])
def test_compaction_moves_packed_replicas_and_their_spares_once(serving, spares):
    run(elastic(strategy="STRICT_PACK"), "fixed")
    with no_request_fails(serving, "fixed"):
        with node_is_full("fixed"):
            run(elastic(headroom=spares, graceful_shutdown_timeout_s=60))
        with no_request_fails(serving):
            pg = rserve.placement_group_of("App", "app")
            until(lambda: replicas(state="PENDING_MIGRATION"), 60)
            until_equal(lambda: nodes_of(pg), replica_nodes(app="fixed") * (1 + spares), 90)
    assert settle(1, spares).bundle_count == 2 + 2 * spares


@compacts
@pytest.mark.parametrize("kind", [plain, elastic])
def test_compaction_fills_a_node_in_use_though_an_empty_one_is_a_better_fit(serving, kind):
    run(elastic(strategy="STRICT_PACK", ray_actor_options={"num_gpus": 1}), "fixed")
    with node_is_full("fixed"):
        run(kind())
    with no_request_fails(serving):
        until_equal(replica_nodes, replica_nodes(app="fixed"), 90)


@compacts
def test_compaction_reserves_no_other_node_for_a_spare_that_does_not_fit(serving):
    run(elastic(strategy="STRICT_PACK"), "fixed")
    with node_is_full("fixed"):
        run(elastic(cpus=2, headroom=1))
        pg = settle(1, 1)
        (emptied,) = set(nodes_of(pg))
    (filled,) = replica_nodes(app="fixed")
    with no_request_fails(serving):
        until_equal(replica_nodes, [filled], 90)
        assert sorted(nodes_of(settle(1, 1))) == sorted([filled, emptied])
    assert pg.bundle_count == 3


@compacts
def test_compaction_gives_up_on_a_replica_that_cannot_move_and_goes_on_with_others(serving):
    def only(name, **options):
        return {"label_selector": {"name": name}, **options}

    run(elastic(strategy="STRICT_PACK", ray_actor_options=only("b")), "fixed")
    # Serve goes by its first choice, but its bundle has the fallback's selector.
    with node_is_full("fixed"):
        run(elastic(ray_actor_options=only("b", fallback_strategy=[only("c")])))
    before = pids()
    with no_request_fails(serving):
        until(lambda: is_in_the_controllers_log("Calling off the compaction"), 60)
        with node_is_full("fixed"):
            run(plain(ray_actor_options=only("!c")), "other")
        until_equal(lambda: replica_nodes(app="other"), replica_nodes(app="fixed"), 90)
    assert (pids(), settle(1).bundle_count) == (before, 2)


@compacts
def test_compaction_leaves_spread_replicas_alone_and_goes_on_with_others(serving):
    racked = {"num_replicas": 2, "ray_actor_options": {"label_selector": {"rack": "1"}}}
    apps = "SPREAD", "STRICT_SPREAD"
    for strategy in apps:
        run(elastic(strategy=strategy, **racked), strategy)
    before = [(pids(app=app), settle(2, app=app).bundle_count) for app in apps]
    tenant = ray.util.placement_group([{"CPU": 2}] * 2, bundle_label_selector=[{"rack": "1"}] * 2)
    assert tenant.wait(30)
    run(plain())
    (lone,) = replica_nodes()
    ray.util.remove_placement_group(tenant)
    with no_request_fails(serving, *apps):
        until(lambda: replica_nodes() not in ([], [lone]), 90)
    assert [(pids(app=app), settle(2, app=app).bundle_count) for app in apps] == before
    assert all(len(set(replica_nodes(app=app))) == 2 for app in apps)
