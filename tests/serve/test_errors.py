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


def with_variables(**variables):
    return plain(ray_actor_options={"runtime_env": {"env_vars": variables}})


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (
            lambda: with_variables(RAY_PG_RESIZE_STRATEGY="tight"),
            "one of PACK, SPREAD, STRICT_PACK",
        ),
        (lambda: elastic(max_replicas_per_node=2), "max_replicas_per_node works .* only with"),
        (
            lambda: elastic(num_replicas=2, gang_scheduling_config={"gang_size": 2}),
            "gang_scheduling_config cannot be used",
        ),
        (
            lambda: elastic(ray_actor_options={"fallback_strategy": [{"label_selector": {}}]}),
            "fallback_strategy cannot be used",
        ),
        (
            lambda: elastic(strategy="STRICT_SPREAD", max_surge_percent=50),
            "max_surge_percent cannot be used with STRICT_SPREAD",
        ),
        (
            lambda: elastic(strategy="STRICT_SPREAD", placement_group_bundles=[CPU, CPU]),
            "placement_group_strategy cannot be a bundle: .*STRICT_PACK",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make, words):
    with pytest.raises(rserve.FailedDeployment, match=words):
        run(make())
    run(with_variables(ray_pg_resize_strategy=" Strict-Pack "))
    assert settle(1).strategy == "STRICT_PACK"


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


def test_a_controller_without_the_integration_is_pointed_out(capsys):
    serve.shutdown()
    rserve.print_app_status()
    assert "Serve is not running." in capsys.readouterr().out.splitlines()
    serve.start(proxy_location="Disabled")
    with pytest.raises(rserve.DeploymentException, match=r"without ray-pg-resize.*serve.shutdown"):
        run(elastic())
    rserve.print_app_status()
    assert "without ray-pg-resize" in capsys.readouterr().out
    assert compat.applications() == {}
