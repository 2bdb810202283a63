"""A deployment's group follows its replica count."""

import asyncio
import concurrent.futures

import pytest
import ray
from ray import serve

import ray_pg_resize as rpg
import ray_pg_resize.serve as rserve
from tests.serve.support import *

NODES = HEAD_AND_THREE_NODES
pytestmark = pytest.mark.usefixtures("serving")

QUICK = {
    "target_ongoing_requests": 2,
    "metrics_interval_s": 0.2,
    "look_back_period_s": 1,
    "upscale_delay_s": 0,
    "downscale_delay_s": 2,
}


class Slow(App):
    async def __call__(self, request=None):
        await asyncio.sleep(0.2)
        return "ok"


def test_under_load_that_rises_and_falls_no_request_fails(serving):
    config = {"min_replicas": 1, "max_replicas": 4, **QUICK}
    rserve.run(elastic(cls=Slow, autoscaling_config=config).bind(), name="app")
    settle(1)
    first, clients, answers = pids(), [16], []

    def load(number):
        while number < clients[0]:
            answers.append(http("GET", serving).status_code)

    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        loads = [threads.submit(load, number) for number in range(16)]
        try:
            settle(4)
            assert first < pids()
            clients[0] = 1
            settle(1)
        finally:
            clients[0] = 0
    assert [each.result() for each in loads] == [None] * 16
    assert set(answers) == {200}
    assert pids() == first


def test_it_scales_to_zero_and_back():
    config = {"min_replicas": 0, "max_replicas": 2, **QUICK}
    handle = rserve.run(
        elastic(autoscaling_config=config).bind("up"), name="app", route_prefix=None
    )
    for _ in range(2):
        pg = settle(0)
        assert handle.remote().result(timeout_s=60) == "up"
    assert pg.bundle_count == 2


def test_a_bundle_goes_only_after_its_replica_has_drained(tmp_path):
    gate = Gate(tmp_path)

    class Holding(App):
        async def hold(self):
            return await asyncio.to_thread(gate, "finished")

    handle = run(elastic(cls=Holding, graceful_shutdown_timeout_s=120))
    pg, response = settle(1), handle.hold.remote()
    until(gate.arrivals)
    scale(0)
    until(lambda: replicas(state="STOPPING"))
    assert [event.state for event in pg.watch(timeout_s=1.5)] == ["READY"]
    gate.open()
    assert response.result() == "finished"
    settle(0)


@pytest.mark.slow
def test_strict_spread_holds_at_every_size_and_through_an_update_on_a_full_cluster():
    run(elastic(strategy="strict_spread"), label="old")
    for count in (2, 3):
        scale(count)
        settle(count)
        assert len(set(replica_nodes())) == count

    before = pids()
    scale(4)
    until_equal(
        lambda: sorted(states(rserve.placement_group_of("App", "app")).values())[0], "PENDING"
    )
    scale(3)
    settle(3)
    assert pids() == before

    handle = run(elastic(strategy="STRICT_SPREAD", num_replicas=3, cpus=2), label="new")
    pg = settle(3)
    assert handle.remote().result() == "new"
    assert len(set(replica_nodes())) == 3
    assert [bundle.resources for bundle in pg.bundles()] == [{"CPU": 2}] * 3


def test_scaling_down_frees_a_node():
    run(elastic(cpus=2, num_replicas=3))
    settle(3)
    scale(2)
    assert len(set(nodes_of(settle(2)))) == 1


def test_scaling_a_spread_deployment_down_leaves_it_spread():
    racked = {"ray_actor_options": {"label_selector": {"rack": "1"}}}
    run(elastic(strategy="SPREAD", headroom=1, num_replicas=3, **racked))
    settle(3, spares=1)
    scale(2)
    settle(2, spares=1)
    assert len(set(replica_nodes())) == 2
    scale(1)
    assert len(set(nodes_of(settle(1, spares=1)))) == 2


@pytest.mark.slow
def test_deployments_that_share_a_strict_pack_group_stay_on_one_node():
    shared = {"strategy": "STRICT_PACK", "group": "together", "cpus": 0.5}
    targets = [
        rserve.RunTarget(elastic(name, **shared).bind(), app, None, external_scaler_enabled=True)
        for name, app in (("A", "one"), ("B", "two"))
    ]
    rserve.run_many(targets)
    pg = rserve.placement_group_of("A", "one")
    assert pg == rserve.placement_group_of("B", "two")
    for a, b in ((3, 1), (1, 2)):
        scale(a, "A", "one"), scale(b, "B", "two")
        until_equal(
            lambda: (len(pids("A", "one")), len(pids("B", "two")), len(pg.bundles())),
            (a, b, a + b),
            60,
        )
        assert len({*replica_nodes("A", "one"), *replica_nodes("B", "two")}) == 1

    with pytest.raises(
        rserve.FailedDeployment, match="Conflicting strategies for group 'together'"
    ):
        run(elastic("C", strategy="SPREAD", group="Together"), "three")
    kept = pids("B", "two")
    serve.delete("one")
    until_equal(lambda: len(pg.bundles()), 2)
    assert pids("B", "two") == kept
    serve.delete("three"), serve.delete("two")
    until_equal(rpg.list_placement_groups, [])


def test_replicas_with_their_own_bundles_keep_their_children():
    class Parallel(App):
        def __init__(self, label):
            self.children = [Worker.remote() for _ in range(2)]
            self.child_pids = [pid_of(child) for child in self.children]

        def describe(self):
            own = ray.util.get_current_placement_group()
            seen = [run_in(child, ray.util.get_current_placement_group) for child in self.children]
            assert seen == [own, own] and own.bundle_specs == [{"CPU": 0.5}, CPU, CPU]
            return os.getpid(), self.child_pids

    def families(count):
        found = {}
        until(lambda: found.update([handle.describe.remote().result()]) or len(found) == count)
        return found

    bundles = {
        "placement_group_bundles": [{"CPU": 0.5}, CPU, CPU],
        "placement_group_strategy": "STRICT_PACK",
    }
    handle = run(elastic(cls=Parallel, strategy="STRICT_SPREAD", headroom=1, cpus=0.5, **bundles))
    pg = settle(1, spares=1)
    assert [bundle.resources for bundle in pg.bundles()] == [{"CPU": 2.5}] * 2
    scale(2)
    settle(2, spares=1)
    both = families(2)
    scale(1)
    settle(1, spares=1)
    ((survivor, children),) = families(1).items()
    assert children == both.pop(survivor) and not any(map(has_exited, children))
    until(lambda: all(has_exited(pid) for orphans in both.values() for pid in orphans))


def test_a_replicas_own_bundles_can_span_nodes():
    bundles = {"placement_group_bundles": [CPU] * 3, "placement_group_strategy": "STRICT_SPREAD"}
    run(elastic(**bundles))
    settle(1)
    carrier = natives()[carrier_of(replicas()[0])]
    assert len(set(carrier["bundles_to_node_id"].values())) == 3


@pytest.mark.slow
def test_headroom_lets_a_deployment_scale_up_on_a_full_cluster():
    run(elastic(headroom=2), "spares")
    run(elastic(), "none")
    settle(1, spares=2, app="spares")
    until_equal(free, 8)
    assert ray.util.placement_group([CPU] * 8).wait(30)

    scale(2, app="none"), scale(3, app="spares")
    until_equal(lambda: len(pids(app="spares")), 3, 60)
    assert len(pids(app="none")) == 1
    spares = rserve.placement_group_of("App", "spares")
    assert list(states(spares).values()) == ["READY"] * 3 + ["PENDING"] * 2
    remove_native_groups()
    settle(3, spares=2, app="spares"), settle(2, app="none")


def test_headroom_stops_at_max_replicas():
    config = {"min_replicas": 2, "max_replicas": 3}
    rserve.run(elastic(headroom=5, autoscaling_config=config).bind(), name="app", route_prefix=None)
    assert settle(2, spares=1).bundle_count == 3


def test_only_the_controller_may_change_or_use_the_group():
    run(elastic(cpus=0))
    pg = settle(1)
    assert not pg.bundles()[0].idle
    for use in (
        lambda: pg.add_bundles([CPU]),
        lambda: pg.remove_bundles([0]),
        lambda: pg.resize(0),
        lambda: ray.util.remove_placement_group(pg),
        lambda: started(pg, 0, num_cpus=0),
    ):
        with pytest.raises(rpg.ResizeError, match="belongs to 'Ray Serve controller"):
            use()


@pytest.mark.slow
def test_a_deployment_can_opt_in_change_strategy_and_opt_out():
    run(plain())
    assert rpg.list_placement_groups() == []
    assert carrier_of(replicas()[0]).strip("f") == ""
    for strategy in ("PACK", "SPREAD"):
        run(elastic(strategy=strategy))
        pg = settle(1)
        until_equal(rpg.list_placement_groups, [pg])
        assert pg.strategy == strategy
    run(plain())
    until_equal(rpg.list_placement_groups, [])
    with pytest.raises(ValueError, match="is not elastic"):
        rserve.placement_group_of("App", "app")
