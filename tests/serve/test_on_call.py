"""Seeing and changing running deployments from the command line."""

import json

import pytest
from ray import serve

import ray_pg_resize.serve as rserve
from ray_pg_resize.serve.controller.overrides import Overrides
from ray_pg_resize.serve.controller.start import ENABLED_KEY
from tests.serve.support import *

NODES = TWO_NODES
pytestmark = pytest.mark.usefixtures("serving")


def test_status_show_and_explain(cli):
    apart = {
        "placement_group_bundles": [{"CPU": 1.5}] * 2,
        "placement_group_strategy": "STRICT_SPREAD",
    }
    run(elastic(headroom=2, priority=3, **apart))
    run(plain(cpus=0), "other")
    pg = rserve.placement_group_of("App", "app")
    until_equal(lambda: states(pg), {0: "READY", 1: "READY", 2: "PENDING"})

    found = json.loads(cli("serve", "status", "--format", "json"))
    (ours,), (other,) = (app["deployments"] for app in found["applications"])
    assert found["integration"] and ours["elastic"] and not other["elastic"]
    assert {ours["replicas"][0]["bundle"], *ours["spares"]} == {0, 1}
    assert [len(each["node_ids"]) for each in ours["group"]["bundles"]] == [2, 2, 0]

    table = cli("serve", "status")
    (row,) = (line.split("  ") for line in table.splitlines() if line.startswith("app/App  "))
    nodes = " ".join(sorted(node["NodeID"][:8] for node in ray.nodes()))
    cells = "HEALTHY", "1 running (1 wanted)", "2 ready, 1 pending", "1 of 2", "3", nodes
    assert [cell.strip() for cell in row if cell.strip()] == ["app/App", *cells]
    assert "The integration is on." in table and "app/App: Bundle 2 {'CPU': 3} waits" in table

    shown = cli("show", "app")
    assert (shown.count("CPU=1.5"), shown.count("CPU=3")) == (4, 1)
    assert "Bundle 2" in cli("explain", "app/App")
    assert "has no resizable group" in cli("show", "other", code=1)


@pytest.mark.slow
def test_set_restarts_nothing_and_lasts_until_a_deploy_changes_that_setting(serving, cli):
    run(elastic())
    pg, before = settle(1), pids()
    with no_request_fails(serving):
        said = cli("serve", "set", "app/App", "--headroom", "2", "--priority", "-7")
        assert "headroom 2 and priority -7" in said
        assert (settle(1, spares=2).sharing["priority"], pids()) == (-7, before)
        kill_controller()
        assert rserve.configure("App", "app", preemptible=True)["headroom"] == 2
        assert (settle(1, spares=2), pids()) == (pg, before)
    run(elastic(priority=4), label="new")
    assert settle(1, spares=2).sharing["priority"] == 4
    run(elastic(priority=0, headroom=1))
    assert settle(1, spares=1).sharing["priority"] == 0
    serve.delete("app")
    run(elastic(headroom=1))
    assert not rserve.configure("App", "app")["preemptible"]


def test_set_refuses_what_it_cannot_do(cli):
    run(plain(cpus=0))
    assert "is not elastic" in cli("serve", "set", "app/App", "--headroom", "1", code=1)
    assert "APP/DEPLOYMENT" in cli("serve", "set", "app", "--headroom", "1", code=2)
    with pytest.raises(ValueError, match="no deployment 'Other'"):
        rserve.configure("Other", "app", headroom=1)
    with pytest.raises(ValueError, match="HEADROOM '-1'"):
        rserve.configure("App", "app", headroom=-1)


@pytest.mark.slow
def test_a_controller_of_another_protocol_is_named_and_restarts_under_its_replicas(serving, cli):
    run(elastic(headroom=1))
    pg, before = settle(1, spares=1), pids()
    process.kv_put(ENABLED_KEY, compat.controller_id().encode(), protocol.NAMESPACE)
    cure = "ray-pg-resize serve restart-controller"
    with no_request_fails(serving):
        assert cure in cli("restart-service") and cure in cli("serve", "status")
        for use in (rserve.start, lambda: rserve.configure("App", "app", headroom=2)):
            with pytest.raises(rserve.DeploymentException, match=cure):
                use()
        cli("serve", "restart-controller")
        assert "The integration is on." in cli("serve", "status")
        assert (settle(1, spares=1), pids()) == (pg, before)
    scale(2)
    settle(2, spares=1)


@pytest.mark.slow
def test_draining_a_node_moves_replicas_and_spares_and_fails_no_request(serving, cli):
    def sees_no_group():
        assert rpg.get_current_placement_group() is None
        assert ray.get_runtime_context().get_placement_group_id() is None
        return ray.util.get_current_placement_group() is None

    handle = run(elastic(strategy="SPREAD", num_replicas=2, headroom=2))
    pg = settle(2, spares=2)
    going, staying = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])
    assert handle.call.remote(sees_no_group).result()
    leaving = {each["actor_id"] for each in replicas() if each["node_id"] == going}
    assert going in nodes_of(pg)
    try:
        with no_request_fails(serving):
            cli("drain-node", going, "--yes", "--timeout", "120")
            assert nodes_of(settle(2, spares=2)) == [staying] * 4
    finally:
        resume_nodes()
    assert leaving.isdisjoint(each["actor_id"] for each in replicas())
    assert "to empty the node" in cli("history", "app/App")
    assert "priority 4" in cli("set", pg.id.hex(), "--priority", "4")
    assert "bundle" in cli("watch", "app/App", "--timeout", "0")


def test_stored_overrides_open_whole():
    sample = Path(ROOT, "tests", "unit", "serve_overrides.json").read_bytes()
    process.kv_put(b"serve-overrides", sample, protocol.NAMESPACE)
    overrides = Overrides(json.loads(sample)["controller"])
    assert overrides.of(("app", "Model")) == {"headroom": 2, "priority": -7, "preemptible": True}
