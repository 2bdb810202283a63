"""Which of its bundles Serve's controller keeps, hands out and gives up."""

import math

from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.client.sizing import shape_of
from ray_pg_resize.protos import records_pb2
from ray_pg_resize.serve.controller.pool import Demand, Holding, Need, Pool

SPECS = [records_pb2.BundleSpec(parts=[{"resources": {"CPU": cpus}}]) for cpus in (1, 2)]
SMALL, LARGE = map(shape_of, SPECS)
READY = {"state": "READY", "node_ids": ["a"]}
PENDING = {}


def pool_of(*bundles, strategy="PACK", held=(), floors=(), **need):
    """Of small bundles. One that is None has been removed since the pool's last update."""
    update = records_pb2.Update(
        group={"version": 1, "next_index": len(bundles)},
        bundles=[
            {"index": index, "spec": SPECS[0], "version": 1, **bundle}
            for index, bundle in enumerate(bundles)
            if bundle is not None
        ],
    )
    group = CachedGroup(update, None, "", None, lambda group: None)
    demand = Demand({(SMALL,): Need(**need)}, dict(floors))
    pool = Pool("pool", strategy, group=group, demand=demand, held=dict(held))
    working = (i for i, each in enumerate(bundles) if (each or {}).get("state") != "DRAINING")
    pool.update(dict.fromkeys(working, SMALL))
    return pool


def running(name="a", **fields):
    return Holding("app", {name}, running=True, **fields)


def draining(reason):
    return {**READY, "state": "DRAINING", "drain_deadline_ms": 9000, "yields": {"reason": reason}}


def test_a_spare_that_has_gone_is_not_handed_out_and_is_replaced():
    pool = pool_of(None, READY, spares=2)
    assert pool.ready_for((SMALL,), ()) == [1]
    assert pool.rebalance() == ({SMALL: 1}, [0])


def test_a_spare_on_a_draining_node_is_not_handed_out_whoever_hears_of_the_drain_first():
    pool = pool_of({**READY, "node_draining": True}, READY, spares=2)
    assert (pool.ready_for((SMALL,), ()), pool.ready_for((SMALL,), ["a"])) == ([1], [])
    assert pool.rebalance() == ({SMALL: 1}, [0])


def test_a_spare_on_a_node_that_serve_is_emptying_is_handed_out_last():
    pool = pool_of(READY, {**READY, "node_ids": ["b"]}, spares=2)
    pool.demand.compacting = "a"
    assert pool.ready_for((SMALL,), ()) == [1, 0]


def test_a_removal_that_failed_is_asked_for_again_and_its_bundle_is_not_handed_out():
    pool = pool_of(READY)
    assert pool.rebalance() == ({}, [0])
    pool.update({0: SMALL})
    pool.demand.needs[SMALL,].waiting = 1
    assert (pool.ready_for((SMALL,), ()), pool.rebalance()) == ([], ({SMALL: 1}, [0]))


def test_a_bundle_whose_add_went_unanswered_is_used_and_not_added_again():
    pool = pool_of(READY, READY, held={0: running()}, waiting=1)
    assert (pool.ready_for((SMALL,), ()), pool.rebalance()) == ([1], ({}, []))


def test_a_held_bundle_counts_as_work_until_it_is_released():
    pool = pool_of(READY, draining("PREEMPTED"), expected=1)
    pool.free[1] = SMALL  # It has begun to drain since the last update.
    assert (pool.hold(0, running()), pool.hold(1, running())) == (True, False)
    assert pool.group.view.busy() == [0]
    pool.release(0)
    assert (pool.group.view.busy(), pool.rebalance()) == ([], ({}, []))


def test_only_a_replica_that_waits_for_another_to_drain_gets_a_second_bundle():
    drains, dead = running(stopping=True), Holding(stopping=True)
    assert pool_of(READY, held={0: drains}, waiting=1).rebalance() == ({SMALL: 1}, [])
    assert pool_of(READY, held={0: dead}, waiting=1).rebalance() == ({}, [])
    assert pool_of(READY, held={0: drains}, expected=1).rebalance() == ({}, [])
    assert pool_of(READY, held={0: drains}, spares=1).rebalance() == ({}, [])


def test_an_unplaced_spare_gives_way_to_a_replica_of_another_shape():
    pool = pool_of(PENDING, READY, spares=2)
    pool.demand.needs[LARGE,] = Need(waiting=1)
    assert pool.rebalance() == ({LARGE: 1}, [0])


def test_the_spare_that_stays_suits_the_strategy():
    bundles = READY, READY, {**READY, "node_ids": ["b"]}
    for strategy, surplus in (("PACK", 2), ("SPREAD", 1)):
        pool = pool_of(*bundles, strategy=strategy, held={0: running()}, spares=1)
        assert pool.rebalance() == ({}, [surplus])


def test_a_moves_new_bundle_is_kept_for_the_moved_replica():
    new = {**READY, "replaces": {"index": 0, "off_node_ids": ["a"]}}
    before = pool_of(READY, new, held={0: running()})
    after = pool_of(draining("MOVED"), READY, held={0: running()})
    assert (before.ready_for((SMALL,), ()), before.rebalance()) == ([], ({}, []))
    assert (after.ready_for((SMALL,), ()), after.rebalance()) == ([1], ({}, []))
    assert after.evictions() == {"app": {"a": 9}}


def test_a_moved_replica_is_not_evicted_before_its_new_bundle_can_be_handed_out():
    pool = pool_of(draining("MOVED"), READY, held={0: running()})
    pool.shapes[0] = SMALL  # It has begun to drain since the last update.
    assert pool.evictions() == {}


def test_spares_are_offered_and_replicas_only_beyond_a_floor():
    held = {0: Holding("app", {"starting"}), 1: running("b"), 2: running("c")}
    for floors, offered in (({}, {4}), ({"app": 1}, {0, 2, 4}), ({"app": 2}, {0, 4})):
        pool = pool_of(*[READY] * 5, held=held, floors=floors, waiting=1, spares=1)
        pool.renew_offers()
        assert pool.offered == offered


def test_a_replica_whose_node_is_lost_does_not_count_towards_the_floor():
    held = {0: running("lost"), 1: running()}
    pool = pool_of({"state": "RESCHEDULING"}, READY, held=held, floors={"app": 1})
    pool.offered = {1}
    pool.renew_offers()
    assert pool.offered == {0}


def test_a_preempted_replica_goes_at_once_unless_the_floor_has_come_to_need_it():
    for other_runs, deadline in ((True, 0), (False, 9)):
        held = {0: running("other", stopping=not other_runs), 1: running()}
        pool = pool_of(READY, draining("PREEMPTED"), held=held, floors={"app": 1})
        pool.offered = {1}
        pool.renew_offers()
        assert (pool.evictions(), 1 in pool.offered) == ({"app": {"a": deadline}}, other_runs)


def test_only_replicas_that_are_not_stopping_yet_are_moved_off_a_draining_node():
    leaving = {**READY, "node_draining": True}
    held = {0: running("stays"), 1: running("goes"), 2: running(stopping=True), 3: running("lost")}
    pool = pool_of(READY, leaving, leaving, None, held=held)
    assert pool.evictions() == {"app": {"goes": math.inf}}
