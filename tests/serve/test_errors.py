"""Deployment errors that people can act on."""

import pickle

import pytest
import ray
from ray import serve

import ray_pg_resize.serve as rserve
from tests.serve.support import *

NODES = ONE_NODE
pytestmark = pytest.mark.usefixtures("serving")


class Broken(App):
    def __init__(self, label):
        raise KeyError("no [bold]weights[/bold]")


@pytest.mark.parametrize(
    ("make", "options", "resource", "words"),
    [
        (elastic, {"ray_actor_options": {"num_gpus": 4}}, "GPU", "the most 'GPU' that a .* is 3"),
        (plain, {"cpus": 5}, "CPU", r"needs \{'CPU': 5.0\} on one node"),
        (plain, {"ray_actor_options": {"label_selector": {"zone": "x"}}}, "zone", "label zone: x"),
        (
            elastic,
            {
                "placement_group_bundles": [{"CPU": 3}] * 2,
                "placement_group_strategy": "STRICT_PACK",
            },
            "CPU",
            r"needs \{'CPU': 6.0\}",
        ),
    ],
)
def test_a_replica_that_can_never_fit_fails_fast(make, options, resource, words):
    with pytest.raises(rserve.InsufficientResources, match=words) as raised:
        run(make(graceful_shutdown_timeout_s=1, **options), timeout_s=10)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.application, copy.deployment, copy.resource) == ("app", "App", resource)


def test_it_waits_while_a_busy_node_could_free_up_or_if_asked_to(capsys):
    tenant = ray.util.placement_group([{"CPU": 4}])
    assert tenant.wait(30)
    with pytest.raises(rserve.DeploymentTimeout, match="app/App is UPDATING, with 0 of 1"):
        run(elastic(), timeout_s=5)
    with pytest.raises(rserve.DeploymentTimeout):
        run(elastic(cpus=5), "huge", timeout_s=5, fail_fast=False)
    capsys.readouterr()
    rserve.print_app_status()
    printed = capsys.readouterr().out
    for line in (
        "app  DEPLOYING",
        "  App  UPDATING",
        "    replicas: 1 starting (1 wanted)",
        "    bundles:  1 pending in serve/app/App/PACK",
        "    Bundle 0 {'CPU': 1} waits: the 1 node that could take it is busy",
    ):
        assert line in printed
    ray.util.remove_placement_group(tenant)
    rserve.wait_for_deployment("app", timeout_s=60)
    assert "app/App: 1/1 replicas, HEALTHY" in capsys.readouterr().err


@pytest.mark.parametrize("make", [elastic, plain])
def test_a_failing_constructor_is_reported_with_its_traceback_beside_a_healthy_app(make, capsys):
    targets = [
        rserve.RunTarget(elastic().bind(), "good", None),
        rserve.RunTarget(
            make("Model", cls=Broken, max_constructor_retry_count=2).bind(""), "bad", None
        ),
    ]
    with pytest.raises(rserve.FailedDeployment) as raised:
        rserve.run_many(targets, timeout_s=90)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.application, error.deployment) == ("bad", "Model")
    assert "in __init__" in error.traceback and "KeyError" in error.traceback
    rserve.wait_for_deployment(["good"], timeout_s=60)
    rserve.print_app_status()
    printed = capsys.readouterr().out
    assert "bad  DEPLOY_FAILED" in printed and "no [bold]weights[/bold]" in printed


def test_deleting_shows_and_unknown_names_are_errors(capsys):
    run(elastic(graceful_shutdown_wait_loop_s=3))
    serve.delete("app", _blocking=False)
    until(lambda: rserve.print_app_status() or "app  DELETING" in capsys.readouterr().out)
    with pytest.raises(rserve.DeploymentException, match="is being deleted"):
        rserve.wait_for_deployment("app")
    with pytest.raises(rserve.DeploymentException, match="no application 'other'"):
        rserve.wait_for_deployment("other")
    with pytest.raises(ValueError, match="no deployment 'Other'"):
        rserve.placement_group_of("Other", "app")


def test_a_controller_without_the_integration_is_pointed_out(capsys, cli):
    serve.shutdown()
    rserve.print_app_status()
    assert "Serve is not running." in capsys.readouterr().out.splitlines()
    turned_off = {"runtime_env": {"env_vars": {compat.CALLBACK_VARIABLE: ""}}}
    serve.start(proxy_location="Disabled", controller_options=turned_off)
    with pytest.raises(rserve.DeploymentException, match=r"without ray-pg-resize.*keeps its repl"):
        run(elastic())
    rserve.print_app_status()
    assert "without ray-pg-resize" in capsys.readouterr().out
    assert "without ray-pg-resize" in cli("serve", "status")
    assert compat.applications() == {}
