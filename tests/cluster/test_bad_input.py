"""Bad input is refused whole and by name, from Python and over raw gRPC."""

import math
import uuid

import grpc
import pytest

import ray_pg_resize as rpg
from ray_pg_resize.client.connection import Connection
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import service_pb2
from tests.support import *

NODES = ONE_NODE
BAD_VALUES = [
    ({}, "empty"),
    ({"CPU": 0, "GPU": 0}, "all zero"),
    ({"CPU": -1}, "'CPU' is -1, but must not be negative"),
    ({"CPU": math.nan}, "'CPU' is nan, but must be a finite number"),
    ({"CPU": math.inf}, "'CPU' is inf, but must be a finite number"),
    ({"memory": 1e30}, "'memory' is 1e\\+30, but must be at most"),
    ({"CPU": 0.00001}, "below Ray's precision"),
    ({"GPU": 1.5}, "'GPU' is 1.5, but must be a whole number"),
    ({"bundle": 1}, "'bundle' is reserved"),
    ({"node:__internal_implicit_resource_x": 1}, "is reserved"),
    ({"CPU_group_" + "a" * 36: 1}, "is reserved"),
    ({"": 1}, "empty name"),
]


@pytest.fixture(scope="module")
def pg(cluster):
    yield ready_group([CPU])
    remove_everything()


@pytest.fixture(autouse=True)
def nothing_changes(pg):
    yield
    assert (states(pg), pg.bundle_count) == ({0: "READY"}, 1)
    assert set(natives()) == {pg.id.hex(), ids.carrier_id(pg.id.hex(), 0)}


def refusal(request):
    connection = Connection(endpoint())
    with connection.channel, pytest.raises(grpc.RpcError) as raised:
        connection.call(request, 30)
    return raised.value.code().name, raised.value.details()


@pytest.mark.parametrize(("bundle", "why"), BAD_VALUES)
def test_a_bad_bundle_is_refused_the_same_way_everywhere(pg, bundle, why):
    with pytest.raises(ValueError, match=f"at position 1: .*{why}") as added:
        pg.add_bundles([CPU, bundle])
    with pytest.raises(ValueError) as created:
        rpg.placement_group([CPU, bundle])
    with pytest.raises(ValueError, match=why):
        pg.resize(2, bundle)
    assert str(created.value) == str(added.value)

    specs = [{"parts": [{"resources": each}]} for each in (CPU, bundle)]
    new_id = ids.make_group_id("0" * 12, "01000000", False)
    for request in (
        service_pb2.AddBundlesRequest(group_id=pg.id.hex(), request_id="r", bundles=specs),
        service_pb2.CreateGroupRequest(group_id=new_id, bundles=specs),
    ):
        assert refusal(request) == ("INVALID_ARGUMENT", str(added.value))


@pytest.mark.parametrize(
    ("use", "error", "why"),
    [
        (lambda pg: pg.add_bundles(CPU), TypeError, "bundles must be a list"),
        (lambda pg: pg.add_bundles(["CPU"]), TypeError, "position 0 must be a dict"),
        (lambda pg: pg.add_bundles([{"CPU": "1"}]), TypeError, "'CPU' .* must be a number"),
        (lambda pg: pg.add_bundles([{"CPU": True}]), TypeError, "'CPU' .* must be a number"),
        (lambda pg: pg.add_bundles([{1: 1}]), TypeError, "name .* must be a string"),
        (lambda pg: pg.add_bundles([{"\ud800": 1}]), ValueError, "not valid Unicode"),
        (lambda pg: pg.add_bundles([{"CPU": 10**400}]), ValueError, "finite"),
        (lambda pg: pg.add_bundles([CPU] * 10_000), ValueError, "limit of 10000"),
        (lambda pg: pg.add_bundles([CPU] * 1_000_000), ValueError, "at most 10000"),
        (lambda pg: pg.add_bundles([CPU], bundle_label_selector=[{}, {}]), ValueError, "one each"),
        (lambda pg: pg.add_bundles([CPU], bundle_label_selector=[{"a": "in("}]), ValueError, "'a'"),
        (lambda pg: pg.remove_bundles(0), TypeError, "list of indexes"),
        (lambda pg: pg.remove_bundles(["0"]), TypeError, "index must be an int"),
        (lambda pg: pg.remove_bundles([False]), TypeError, "index must be an int"),
        (lambda pg: pg.remove_bundles([0, 1]), rpg.InvalidBundleIndexError, "index 1: .* never"),
        (lambda pg: pg.remove_bundles([0, -1]), rpg.InvalidBundleIndexError, "index -1"),
        (lambda pg: pg.remove_bundles([2**32]), rpg.InvalidBundleIndexError, "index 4294967296"),
        (lambda pg: pg.remove_bundles([2**99]), rpg.InvalidBundleIndexError, "too large"),
        (lambda pg: pg.remove_bundles([0], drain_timeout_s=-1), ValueError, "drain_timeout_s"),
        (
            lambda pg: pg.remove_bundles([0], drain_timeout_s=math.nan),
            ValueError,
            "drain_timeout_s",
        ),
        (lambda pg: pg.resize(-1), ValueError, "count -1"),
        (lambda pg: pg.resize(10_001), ValueError, "count 10001"),
        (lambda pg: pg.resize(1.0), TypeError, "count must be an int"),
        (lambda pg: pg.wait(-1), ValueError, "timeout_seconds"),
        (lambda pg: pg.wait(bundles=[5]), rpg.InvalidBundleIndexError, "index 5"),
        (lambda pg: pg.wait(bundles=[0], min_ready=2), ValueError, "min_ready 2"),
        (lambda pg: pg.bundles(state="UP"), ValueError, "one of PENDING, READY"),
        (lambda pg: pg.watch(since=-1), ValueError, "since"),
        (lambda pg: started(pg, 1), rpg.InvalidBundleIndexError, "index 1"),
        (lambda pg: started(pg, -2), rpg.InvalidBundleIndexError, "index -2"),
        (
            lambda pg: Worker.options(
                scheduling_strategy=rpg.BindAtSubmission(pg), label_selector={"a": "b"}
            ).remote(),
            ValueError,
            "label_selector",
        ),
        (lambda pg: started(pg, "0"), TypeError, "must be an int"),
        (lambda pg: rpg.placement_group([CPU], strategy="pack"), ValueError, "one of PACK"),
        (lambda pg: rpg.placement_group([CPU], lifetime="ever"), ValueError, "lifetime"),
        (lambda pg: rpg.placement_group([CPU], name=3), ValueError, "name must be a string"),
        (
            lambda pg: rpg.placement_group([CPU], _soft_target_node_id="a"),
            ValueError,
            "STRICT_PACK",
        ),
        (
            lambda pg: rpg.placement_group([], topology_strategy={"a": "PACK"}),
            ValueError,
            "topology",
        ),
        (lambda pg: rpg.placement_group([], "PACK", topology_strategy={}), ValueError, "not both"),
    ],
)
def test_a_bad_argument_is_named(pg, use, error, why):
    with pytest.raises(error, match=why):
        use(pg)


def test_raw_calls_cannot_get_around_the_checks(pg):
    group_id, request_id = pg.id.hex(), uuid.uuid4().hex
    remove = service_pb2.RemoveBundlesRequest(
        group_id=group_id, request_id=request_id, indexes=[0, 7]
    )
    assert refusal(remove) == (
        "OUT_OF_RANGE",
        "Invalid bundle index 7: the group never had it. The group's bundles are 0.",
    )
    assert "request_id" in refusal(service_pb2.AddBundlesRequest(group_id=group_id))[1]
    assert "group_id 'x'" in refusal(service_pb2.GetGroupRequest(group_id="x"))[1]
    # A job that the GCS does not know would crash it.
    no_anchor = service_pb2.CreateGroupRequest(
        group_id=ids.make_group_id("0" * 12, "77777777", False),
        settings={"job_id": "77777777"},
        bundles=[{"parts": [{"resources": CPU}]}],
    )
    assert refusal(no_anchor)[0] == "NOT_FOUND"


@pytest.mark.parametrize(("typed", "meant"), [("cpu", "CPU"), ("Gpu", "GPU"), ("Memory", "memory")])
def test_a_likely_misspelling_gets_a_warning(pg, typed, meant):
    with pytest.warns(UserWarning, match=f"Did you mean '{meant}'") as caught:
        pg.resize(0, {typed: 1})
    assert caught[0].filename == __file__


def test_two_million_names_are_refused_unread(pg):
    class Unreadable(dict):
        def __len__(self):
            return self.size

        def __iter__(self):
            raise AssertionError("The names were read.")

        items = __iter__

    names = Unreadable()
    for size, call_with in (
        (2_000_000, lambda: pg.add_bundles([names])),
        (2_000_000, lambda: pg.resize(1, names)),
        (2_000_000, lambda: pg.resize(1, CPU, label_selector=names)),
        (200, lambda: rpg.placement_group([names] * 10_000)),
        (64, lambda: pg.add_bundles([names] * 10_000)),
    ):
        names.size = size
        with pytest.raises(ValueError, match=r"more than \d+ (resources|labels)"):
            call_with()
