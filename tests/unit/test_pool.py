"""Which of its bundles Serve's controller keeps, hands out and gives up."""

from collections import Counter

from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.client.sizing import shape_of
from ray_pg_resize.protos import records_pb2
from ray_pg_resize.serve.controller.pool import Holding, Pool

SPECS = [records_pb2.BundleSpec(parts=[{"resources": {"CPU": cpus}}]) for cpus in (1, 2)]
SMALL, LARGE = map(shape_of, SPECS)
READY = {"state": "READY", "node_ids": ["a"]}
PENDING = {}


def pool_of(*bundles, **fields):
    """Of small bundles. One that is None has been removed since the pool's last update."""
    update = records_pb2.Update(
        group={"version": 1, "next_index": len(bundles)},
        bundles=[
            {"index": index, "spec": SPECS[0], "version": 1, **bundle}
            for index, bundle in enumerate(bundles)
            if bundle is not None
        ],
    )
    pool = Pool("pool", "PACK", CachedGroup(update, None, "", None, None), **fields)
    pool.update(dict.fromkeys(range(len(bundles)), SMALL))
    return pool


def test_a_spare_that_has_gone_is_not_handed_out_and_is_replaced():
    pool = pool_of(None, READY, spares=Counter({SMALL: 2}))
    assert pool.ready_for(SMALL, ()) == [1]
    assert pool.rebalance() == ({SMALL: 1}, [0])


def test_a_spare_on_a_draining_node_is_not_handed_out_whoever_hears_of_the_drain_first():
    pool = pool_of({**READY, "node_draining": True}, READY, spares=Counter({SMALL: 2}))
    assert (pool.ready_for(SMALL, ()), pool.ready_for(SMALL, ["a"])) == ([1], [])
    assert pool.rebalance() == ({SMALL: 1}, [0])


def test_a_removal_that_failed_is_asked_for_again_and_its_bundle_is_not_handed_out():
    pool = pool_of(READY)
    assert pool.rebalance() == ({}, [0])
    pool.update({0: SMALL})
    pool.waiting[SMALL] = 1
    assert (pool.ready_for(SMALL, ()), pool.rebalance()) == ([], ({SMALL: 1}, [0]))
    pool.update({})
    assert pool.rebalance() == ({SMALL: 1}, [])


def test_a_bundle_whose_add_went_unanswered_is_used_and_not_added_again():
    pool = pool_of(READY, READY, held={"replica": Holding(0)}, waiting=Counter({SMALL: 1}))
    assert (pool.ready_for(SMALL, ()), pool.rebalance()) == ([1], ({}, []))


def test_a_bundle_is_used_again_only_if_it_exists_and_no_children_may_be_left_in_it():
    held = {"plain": Holding(0), "parent": Holding(1, captures=True), "lost": Holding(7)}
    pool = pool_of(READY, READY, held=held, spares=Counter({SMALL: 1}))
    for replica in list(held):
        pool.release(replica)
    assert (pool.ready_for(SMALL, ()), pool.rebalance()) == ([0], ({}, [1, 7]))


def test_an_unplaced_spare_gives_way_to_a_replica_of_another_shape():
    pool = pool_of(PENDING, READY, spares=Counter({SMALL: 2}), waiting=Counter({LARGE: 1}))
    assert pool.rebalance() == ({LARGE: 1}, [0])


def test_only_replicas_that_are_not_stopping_yet_are_moved_off_a_draining_node():
    leaving = {**READY, "node_draining": True}
    held = {"stays": Holding(0), "goes": Holding(1), "going": Holding(2, True), "lost": Holding(3)}
    assert pool_of(READY, leaving, leaving, None, held=held).on_draining_nodes() == ["goes"]
