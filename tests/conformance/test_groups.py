"""Creating groups, waiting for them, finding them and reading their tables."""

import pickle

import pytest
import ray
from ray.exceptions import GetTimeoutError, RaySystemError
from ray.util import placement_group, remove_placement_group

from tests.conformance.kinds import *
from tests.support import *

NODES = HEAD_AND_THREE_NODES
pytestmark = pytest.mark.usefixtures("cluster")


def test_the_suite_does_test_two_kinds(kind):
    assert isinstance(placement_group([CPU]), rpg.ResizablePlacementGroup) == (kind == "resizable")


@pytest.mark.parametrize(
    "arguments",
    [
        {"bundles": CPU},
        {"bundles": [{}]},
        {"bundles": [{"CPU": 0}]},
        {"bundles": ["CPU"]},
        {"bundles": [{"CPU": "1"}]},
        {"bundles": [{1: 1}]},
        {"strategy": "pack"},
        {"lifetime": "for ever"},
        {"_soft_target_node_id": "a" * 56},
        {"_soft_target_node_id": "nonsense", "strategy": "STRICT_PACK"},
        {"bundle_label_selector": {"rack": "1"}},
        {"bundle_label_selector": [{}, {}]},
        {"bundle_label_selector": [{"rack": 1}]},
        {"bundle_label_selector": [{"not a label": "1"}]},
        {"topology_strategy": {"rack": "SPREAD"}},
        {"topology_strategy": {"rack": "STRICT_PACK"}, "strategy": "PACK"},
    ],
    ids=str,
)
def test_a_bad_argument_is_a_value_error(arguments):
    with pytest.raises(ValueError):
        placement_group(**{"bundles": [CPU], **arguments})
    assert natives() == {}


def test_object_store_memory_is_deprecated():
    with pytest.warns(DeprecationWarning, match="object_store_memory"):
        # It must not be placed, because removing it could then abort the raylet.
        placement_group([{"CPU": 64, "object_store_memory": 1}])


def test_a_handle_describes_its_bundles_and_survives_pickling():
    pg = placement_group([{"CPU": 1, "GPU": 1}, {"CPU": 0.5}])
    for each in (pg, pickle.loads(pickle.dumps(pg)), ray.get(pg.ready(), timeout=30)):
        assert each == pg and hash(each) == hash(pg) and not each.is_empty
        assert (each.bundle_specs, each.bundle_count) == ([{"CPU": 1, "GPU": 1}, {"CPU": 0.5}], 2)
        assert each.bundle_cache == each.bundle_specs


def test_a_group_is_ready_only_once_all_of_it_fits():
    first, second = ready([{"CPU": 4}] * 2), placement_group([{"CPU": 4}] * 2)
    assert not second.wait(0.5)
    with pytest.raises(GetTimeoutError):
        ray.get(second.ready(), timeout=0.5)
    until_equal(free, 4)
    remove_placement_group(first)
    assert ray.get(second.ready(), timeout=30) == second


def test_waiting_for_a_removed_group_raises():
    pg = placement_group([{"CPU": 64}])
    waiting = pg.ready()
    remove_placement_group(pg)
    remove_placement_group(pg)
    assert table(pg)["state"] == "REMOVED"
    assert_fails_soon(waiting)
    with pytest.raises(Exception, match=r"does not exist|was removed"):
        pg.wait(5)


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ({"strategy": "PACK"}, 1),
        ({"strategy": "STRICT_PACK"}, 1),
        ({"strategy": "SPREAD"}, 3),
        ({"strategy": "STRICT_SPREAD"}, 3),
        ({"strategy": "SPREAD", "bundle_label_selector": [{"rack": "1"}] * 3}, 2),
    ],
    ids=str,
)
def test_every_table_says_where_work_in_each_bundle_runs(options, nodes):
    pg = ready([CPU] * 3, name="tabled", **options)
    where = {i: ray.get(call.options(**within(pg, i)).remote(own_node)) for i in range(3)}
    assert len(set(where.values())) == nodes
    state = ray._private.state.state
    for found in (
        table(pg),
        ray.util.placement_group_table()[pg.id.hex()],
        state.placement_group_table(pg.id),
        state.placement_group_table()[pg.id.hex()],
        state.get_placement_group_by_name("tabled", "tests"),
    ):
        assert (found["bundles_to_node_id"], found["bundles"]) == (where, dict.fromkeys(where, CPU))
        assert (found["name"], found["strategy"]) == ("tabled", options["strategy"])
        assert (found["state"], found["stats"]["scheduling_state"]) == ("CREATED", "FINISHED")
    live = [
        id for id, each in ray.util.placement_group_table().items() if each["state"] != "REMOVED"
    ]
    assert live == [pg.id.hex()]


@pytest.mark.parametrize(
    ("bundles", "options", "why"),
    [
        ([{"CPU": 64}], {}, "INFEASIBLE"),
        ([CPU], {"bundle_label_selector": [{"rack": "9"}]}, "INFEASIBLE"),
        ([CPU] * 5, {"strategy": "STRICT_SPREAD"}, "INFEASIBLE"),
        ([CPU] * 4, {"strategy": "STRICT_SPREAD"}, "NO_RESOURCES"),
        ([CPU] * 5, {"strategy": "STRICT_PACK"}, "INFEASIBLE"),
        ([{"CPU": 4}], {}, "NO_RESOURCES"),
        ([{"CPU": 3}] * 4, {}, "NO_RESOURCES"),
    ],
    ids=str,
)
def test_a_waiting_groups_table_says_why(bundles, options, why):
    ready([CPU] * 3, strategy="STRICT_SPREAD")
    pg = placement_group(bundles, **options)
    until_equal(lambda: table(pg)["stats"]["scheduling_state"], why)
    assert (table(pg)["state"], set(table(pg)["bundles_to_node_id"].values())) == ("PENDING", {""})


def test_each_node_has_one_address_and_the_heads_marker_is_whole():
    ready([CPU])
    until(reservations)
    for resources in ray._private.state.available_resources_per_node().values():
        names = [name for name in resources if name.startswith("node:")]
        assert len(set(names) - {"node:__internal_head__"}) == 1


def test_a_name_is_taken_until_its_group_is_removed():
    pg = ready([CPU], name="one")
    assert ray.util.get_placement_group("one") == pg
    with pytest.raises(RaySystemError, match="already exists"):
        placement_group([CPU], name="one")
    remove_placement_group(pg)
    for name in ("one", ""):
        with pytest.raises(ValueError):
            ray.util.get_placement_group(name)
    assert ready([CPU], name="one") == ray.util.get_placement_group("one") != pg


@pytest.mark.parametrize("bundles", [[{"CPU": 64}], [{"CPU": 4}] * 4], ids=["one", "several"])
def test_an_operator_without_the_package_can_remove_what_is_stuck(cluster, bundles):
    running, stuck = ready([CPU]), placement_group(bundles)
    assert not stuck.wait(1)
    script = f"""
import ray
from ray.util.placement_group import PlacementGroup
ray.init(address={cluster.address!r}, log_to_driver=False)
for id, table in ray.util.placement_group_table().items():
    if table["state"] == "PENDING":
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(id)))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    until_equal(lambda: (table(stuck)["state"], natives(state="PENDING")), ("REMOVED", {}))
    assert table(running)["state"] == "CREATED"
