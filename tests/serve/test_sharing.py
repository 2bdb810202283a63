"""Models and batch work share a full cluster by priority."""

import asyncio

import pytest

import ray_pg_resize.serve as rserve
from tests.serve.support import *

NODES = TWO_NODES
pytestmark = pytest.mark.usefixtures("serving")

#: Serve's autoscaler leaves it at its most.
AT_FULL_SIZE = {"initial_replicas": 3, "max_replicas": 3, "downscale_delay_s": 3600}


class Slow(App):
    async def __call__(self, request=None):
        await asyncio.sleep(0.3)


@pytest.fixture
def groups(serving):
    made = []
    yield lambda *args, **options: made.append(rpg.placement_group(*args, **options)) or made[-1]
    for each in made:
        ray.util.remove_placement_group(each)


def ready(pg):
    return len(pg.bundles(state="READY"))


def test_a_model_takes_room_from_batch_work_and_gives_it_back(serving, groups):
    batch = groups([CPU] * 8, preemptible=True, min_bundles=6)
    assert batch.wait(30)
    run(elastic(priority=1))
    with no_request_fails(serving):
        scale(3)
        until_equal(lambda: (len(pids()), ready(batch)), (2, 6), 60)
        scale(1)
        settle(1)
        until_equal(lambda: ready(batch), 7)


@pytest.mark.slow
def test_a_preempted_replica_drains_through_serve_and_min_replicas_stay(serving, tmp_path):
    scaling = {"min_replicas": 1, **AT_FULL_SIZE}
    run(elastic(cls=Slow, cpus=2, preemptible=True, autoscaling_config=scaling), "low")
    run(elastic(cpus=2, priority=5))
    low, before = settle(3, app="low"), pids(app="low")
    gate = Gate(tmp_path)
    _rivals = [call.remote(gate) for _ in range(2)]
    with no_request_fails(serving, "low", "app", clients=4):
        scale(4)
        until_equal(lambda: len(pids()), 3, 90)
        assert len(pids(app="low") & before) == ready(low) == 1
        assert "min_bundles" in rserve.placement_group_of("App", "app").explain()
        assert gate.arrivals() == 0
        gate.open()
        scale(1)
        settle(3, app="low")


@pytest.mark.slow
def test_a_moved_replica_serves_until_its_successor_runs(serving, groups, tmp_path):
    starting = Gate(tmp_path)

    class SlowToStart(Slow):
        def __init__(self, label):
            if starting.path.joinpath("first").exists():
                starting()
            starting.path.joinpath("first").touch()

    run(elastic(cls=SlowToStart, preemptible=True))
    (node,), before = nodes_of(settle(1)), pids()
    with no_request_fails(serving):
        whole = groups([{"CPU": 4}], bundle_label_selector=[{"ray.io/node-id": node}])
        until(starting.arrivals, 60)
        assert not whole.wait(1)
        assert {each["pid"] for each in replicas(state="PENDING_MIGRATION")} == before
        starting.open()
        assert whole.wait(60)
        assert nodes_of(settle(1)) == replica_nodes() != [node]


@pytest.mark.slow
def test_an_update_drains_a_replica_that_is_being_moved(serving, groups, tmp_path):
    starting, answering = Gate(tmp_path, "starting"), Gate(tmp_path, "answering")
    holds_starts = tmp_path / "hold"

    class Held(App):
        def __init__(self, label):
            if holds_starts.exists():
                starting()

        async def answer(self):
            await asyncio.to_thread(answering)
            return os.getpid()

    options = {"num_replicas": 2, "rolling_update_percentage": 1, "max_ongoing_requests": 1}
    deployment = elastic(cls=Held, strategy="SPREAD", preemptible=True, **options)
    handle = run(deployment)
    node, before = nodes_of(settle(2))[0], pids()
    calls = [handle.answer.remote() for _ in before]
    until_equal(answering.arrivals, 2)
    holds_starts.touch()
    groups([{"CPU": 4}], bundle_label_selector=[{"ray.io/node-id": node}])
    until(lambda: starting.arrivals() and replicas(state="PENDING_MIGRATION"), 60)
    with pytest.raises(rserve.DeploymentTimeout):
        run(deployment, label="new", timeout_s=1)
    until_equal(lambda: replicas(state="PENDING_MIGRATION"), [])
    answering.open()
    assert {each.result(timeout_s=60) for each in calls} == before


@pytest.mark.slow
def test_replicas_that_a_failed_update_has_left_in_an_old_group_are_not_preempted(serving, groups):
    class Broken:
        def __init__(self, label):
            raise KeyError

    run(elastic(num_replicas=3, preemptible=True))
    old = settle(3)
    assert old.sharing["preemptible"]
    with no_request_fails(serving):
        with pytest.raises(rserve.FailedDeployment):
            run(elastic(cls=Broken, num_replicas=3, group="new", max_constructor_retry_count=1))
        until_equal(lambda: (ready(old), old.sharing["preemptible"]), (2, False))
        before = pids()
        assert not groups([CPU] * 7, priority=1).wait(3)
    assert pids() == before and ready(old) == 2


def test_a_spare_yields_to_a_higher_priority_but_a_replica_does_not(serving, groups):
    run(elastic(cpus=4, headroom=1), "cheap")
    cheap, before = settle(1, spares=1, app="cheap"), pids(app="cheap")
    with no_request_fails(serving, "cheap"):
        equal = groups([{"CPU": 4}])
        assert not equal.wait(1)
        ray.util.remove_placement_group(equal)
        run(elastic(cpus=4, priority=1))
        assert not groups([CPU], priority=2).wait(1)
    assert (pids(app="cheap"), ready(cheap)) == (before, 1)


@pytest.mark.slow
def test_a_spare_that_was_used_while_the_service_was_away_is_kept(serving, groups):
    run(elastic(cpus=4, headroom=1))
    pg = settle(1, spares=1)
    urgent = groups([], priority=9)
    with paused(endpoint().pid):
        scale(2)
        until_equal(lambda: len(pids()), 2, 60)
        kill_service()
    before = pids()
    with no_request_fails(serving):
        urgent.add_bundles([CPU])
        assert not urgent.wait(3)
    until_equal(lambda: (pids(), ready(pg)), (before, 2))


def test_a_failed_deployment_holds_no_spares():
    class Broken:
        def __init__(self, label):
            raise KeyError

    with pytest.raises(rserve.FailedDeployment):
        run(elastic(cls=Broken, headroom=2, max_constructor_retry_count=1))
    until_equal(rserve.placement_group_of("App", "app").bundles, [])


def test_a_deployment_that_is_short_of_room_updates_in_the_room_that_it_has(serving):
    cpus = ray.cluster_resources()["CPU"] / 4

    def deploy(label):
        deployment = elastic(num_replicas=4, cpus=cpus, preemptible=True)
        serve._run(deployment.bind(label), name="app", route_prefix="/app", _blocking=False)

    deploy("old")
    until(lambda: len(pids()) == 4, 90)
    rival = ready_group([{"CPU": cpus}], priority=1)
    until(lambda: len(pids()) == 3)
    old, fewest = pids(), 3

    def is_updated():
        nonlocal fewest
        fewest = min(fewest, len(now := pids()))
        return len(now) == 3 and now.isdisjoint(old)

    with no_request_fails(serving):
        deploy("new")
        until(is_updated, 120)
    assert fewest == 2 and http("GET", f"{serving}/app").text == "new"
    assert states(rival) == {0: "READY"}
    ray.util.remove_placement_group(rival)


@pytest.mark.slow
def test_an_update_does_not_stop_the_last_replica_while_room_may_yet_come(serving, groups):
    tenant = groups([{"CPU": 4}])
    assert tenant.wait(30)
    run(elastic(cpus=4), label="old")
    old = pids()
    with no_request_fails(serving):
        deployment = elastic(cpus=4, num_replicas=2).bind("new")
        serve._run(deployment, name="app", route_prefix="/app", _blocking=False)
        pg = rserve.placement_group_of("App", "app")
        until(lambda: pg.bundles(state="PENDING"))
        waits = service_pb2.ListGroupsRequest()
        until(lambda: any(g.waited_s > 6 for g in session.current().client.call(waits).groups))
        assert pids() == old
        tenant.resize(0)
        until(lambda: len(pids() - old) == 2, 120)
