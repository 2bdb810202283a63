"""A snapshot is a fixed group for code that expects a native one."""

import pickle

import pytest
import ray

import ray_pg_resize as rpg
from tests.support import *

NODES = ONE_LARGE_NODE
pytestmark = pytest.mark.usefixtures("clean")


def regrown():
    """Its READY bundles are 0, 2 and 3."""
    pg = ready_group([CPU, CPU, {"CPU": 2}])
    pg.remove_bundles([1])
    assert pg.wait(30, bundles=pg.add_bundles([CPU]))
    pg.add_bundles([{"CPU": 64}])
    return pg


def seen():
    return ray.util.get_current_placement_group(), rpg.get_current_placement_group(), own_index()


def test_it_is_numbered_from_zero_and_stays_as_it_was():
    pg = regrown()
    snapshot = pickle.loads(pickle.dumps(pg.snapshot()))
    pg.add_bundles([CPU])
    specs = [CPU, {"CPU": 2}, CPU]
    assert isinstance(snapshot, PlacementGroup) and snapshot.id not in (pg.id, pg.snapshot([0]).id)
    assert (snapshot.bundle_specs, snapshot.bundle_count, snapshot.indexes) == (specs, 3, [0, 2, 3])
    assert snapshot.wait(5) and ray.get(snapshot.ready(), timeout=30) == snapshot
    table = ray.util.placement_group_table(snapshot)
    assert table == ray._private.state.state.placement_group_table(snapshot.id)
    assert (table["placement_group_id"], table["state"]) == (snapshot.id.hex(), "CREATED")
    assert table["bundles"] == dict(enumerate(specs))
    assert table["bundles_to_node_id"] == dict.fromkeys(range(3), own_node())


def test_work_inside_sees_the_snapshot_and_the_real_bundle():
    pg = regrown()
    snapshot = pg.snapshot([3, 2])

    @ray.remote(**within(snapshot, 0))
    def stream():
        yield seen()

    assert ray.get(next(stream.remote())) == (snapshot, pg, 3)
    assert ray.get(call.options(**within(snapshot, 1)).remote(seen)) == (snapshot, pg, 2)
    assert ray.get(call.options(**within(pg, 2)).remote(seen)) == (pg, pg, 2)
    actor, _ = started(snapshot, 0, capture=True)

    def family():
        child = Worker.remote()
        return seen(), run_in(child, seen), ray.get(call.remote(seen)), seen()[0].bundle_specs

    own, child, task, specs = run_in(actor, family)
    assert (own, child, task) == ((snapshot, pg, 3), (snapshot, pg, 2), (snapshot, pg, 2))
    assert specs == snapshot.bundle_specs
    other, _ = started(pg, 0)
    assert run_in(other, seen) == (pg, pg, 0)
    # Unpickling their class again changes neither's mind.
    assert run_in(other, lambda: run_in(actor, lambda: Worker and seen())) == (snapshot, pg, 3)
    assert run_in(actor, lambda: run_in(other, lambda: Worker and seen())) == (pg, pg, 0)
    given = call.options(**within(pg, 2)).remote(lambda handle: seen(), actor)
    assert ray.get(given) == (pg, pg, 2)


def test_any_bundle_work_stays_within_it_even_when_it_is_full(tmp_path):
    pg, gate = regrown(), Gate(tmp_path)
    snapshot = pg.snapshot([0, 3])
    tasks = [call.options(**within(snapshot)).remote(lambda: gate(own_index())) for _ in range(6)]
    until_equal(gate.arrivals, 2)
    actors = [Worker.options(**within(snapshot)).remote() for _ in range(2)]
    bound = call.options(scheduling_strategy=rpg.BindAtSubmission(snapshot)).remote(own_index)
    with pytest.raises(ValueError, match="cannot fit into any bundle"):
        call.options(**within(snapshot, num_cpus=2)).remote(int)
    gate.open()
    assert sorted(run_in(each, own_index) for each in actors) == [0, 3]
    for each in actors:
        ray.kill(each)
    assert set(ray.get([*tasks, bound], timeout=60)) == {0, 3}


def test_work_for_members_that_have_gone_is_refused_or_ended(tmp_path):
    pg, gate = regrown(), Gate(tmp_path)
    snapshot = pg.snapshot([0, 3])
    pg.remove_bundles([0])
    for index in (0, 2):
        with pytest.raises(rpg.InvalidBundleIndexError):
            call.options(**within(snapshot, index)).remote(int)
    assert ray.util.placement_group_table(snapshot)["bundles"] == {0: {}, 1: CPU}
    tasks = [call.options(**within(snapshot)).remote(gate) for _ in range(3)]
    until(gate.arrivals)
    pg.remove_bundles([3])
    for ref in tasks:
        assert_fails_soon(ref)
    for use in (lambda: started(snapshot), snapshot.wait):
        with pytest.raises(rpg.InvalidBundleIndexError):
            use()


def test_removing_it_changes_nothing():
    pg = regrown()
    snapshot, before = pg.snapshot(), states(pg)
    actor, pid = started(snapshot, 1)
    ray.util.remove_placement_group(snapshot)
    assert (states(pg), pid_of(actor)) == (before, pid)


def test_only_ready_bundles_can_be_in_it():
    pg = regrown()
    for bundles, words in (
        ([1], "removed"),
        ([4], "not READY"),
        ([9], "index 9"),
        ([0, 0], "once"),
    ):
        with pytest.raises(ValueError, match=words):
            pg.snapshot(bundles)
    assert (pg.snapshot([]).bundle_specs, pg.snapshot([]).bundle_count) == ([], 0)
