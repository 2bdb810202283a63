"""A mistake in the settings stops no replica, and no deployment turns plain without a word."""

import pickle

import pytest
from ray import serve

import ray_pg_resize.serve as rserve
from tests.serve.support import *

NODES = ONE_NODE
pytestmark = pytest.mark.usefixtures("serving")

REFUSED = {
    "Did you mean RAY_PG_RESIZE_HEADROOM": lambda: with_variables(RAY_PG_RESIZE_HEADROM="1"),
    "one of PACK, SPREAD, STRICT_PACK": lambda: with_variables(RAY_PG_RESIZE_STRATEGY="tight"),
    "quotes around 'THREADS'": lambda: with_variables(RAY_PG_RESIZE_HEADROOM="1", THREADS=4),
    "max_replicas_per_node cannot be used in a shared": lambda: elastic(
        group="all", max_replicas_per_node=2
    ),
    "gang_scheduling_config cannot be used with STRICT_PACK": lambda: elastic(
        strategy="STRICT_PACK", num_replicas=2, gang_scheduling_config={"gang_size": 2}
    ),
    "placement_group_strategy cannot be a bundle: .*STRICT_PACK": lambda: elastic(
        strategy="STRICT_SPREAD", placement_group_bundles=[CPU, CPU]
    ),
}


@pytest.mark.parametrize("make", [elastic, plain])
def test_a_refused_update_leaves_the_replicas_serving(serving, make):
    run(make(num_replicas=2), label="old")
    before = pids()
    with no_request_fails(serving) as answers:
        for words, mistaken in REFUSED.items():
            with pytest.raises(rserve.FailedDeployment, match=words) as raised:
                run(mistaken(), label="new")
            assert raised.value.deployment == "App"
            assert [each["state"] for each in replicas(state=None)] == ["RUNNING"] * 2
    assert (pids(), set(answers)) == (before, {"old"})
    handle = run(with_variables(ray_pg_resize_strategy=" Strict-Pack "), label="new")
    assert settle(1).strategy == "STRICT_PACK"
    assert (handle.remote().result(), described()["message"]) == ("new", "")


@pytest.mark.slow
def test_one_mistake_holds_back_the_whole_application_also_for_a_restarted_controller(serving):
    def deploy(back, label):
        front = elastic("Front", cls=Relay).bind(back.bind(label))
        return serve.run(front, name="app", route_prefix="/app")

    class Relay:
        def __init__(self, back):
            self.back = back

        async def __call__(self, request):
            return await self.back.remote()

    deploy(plain(), "old")
    before = pids("Front"), pids()
    with no_request_fails(serving) as answers:
        with pytest.raises(RuntimeError, match=r"Deployment 'App': .*RAY_PG_RESIZE_HEADROOM '-1'"):
            deploy(with_variables(RAY_PG_RESIZE_HEADROOM="-1"), "new")
        kill_controller()
        until_equal(lambda: (pids("Front"), pids()), before)
        with pytest.raises(rserve.FailedDeployment, match="HEADROOM '-1'"):
            rserve.wait_for_deployment("app", 30)
    assert set(answers) == {"old"}


def test_a_refused_deploy_under_other_names_leaves_the_old_ones_in_charge(serving):
    run(elastic("Old", autoscaling_config={"max_replicas": 2}), label="old")
    mistaken = with_variables(
        {"autoscaling_config": {"max_replicas": 2}}, RAY_PG_RESIZE_HEADROOM="x"
    )
    with no_request_fails(serving), pytest.raises(rserve.FailedDeployment):
        rserve.run(mistaken.bind(), name="app", route_prefix="/other")
    assert serve.get_app_handle("app").remote().result(timeout_s=30) == "old"
    assert compat.applications()["app"]["route_prefix"] == "/app"
    settle(1, name="Old")
    run(elastic(autoscaling_config={"max_replicas": 2}), label="new")
    assert http("GET", f"{serving}/app").text == "new"


def test_a_first_deploy_that_wants_no_replica_yet_fails_at_once():
    scaling = {"autoscaling_config": {"min_replicas": 0, "max_replicas": 1}}
    with pytest.raises(RuntimeError, match="RAY_PG_RESIZE_STRATEGY 'SPRAD'"):
        serve.run(with_variables(scaling, RAY_PG_RESIZE_STRATEGY="sprad").bind(), name="app")
    assert described()["status"] == "DEPLOY_FAILED"
    with pytest.raises(serve.exceptions.DeploymentUnavailableError):
        serve.get_app_handle("app").remote().result(timeout_s=30)
    handle = run(with_variables(scaling, RAY_PG_RESIZE_STRATEGY="spread"), label="up")
    assert handle.remote().result(timeout_s=60) == "up"


def test_numbers_and_booleans_need_no_quotes():
    run(with_variables(RAY_PG_RESIZE_HEADROOM=1, RAY_PG_RESIZE_PREEMPTIBLE=True))
    assert settle(1, spares=1).sharing["preemptible"]


def test_other_actor_options_keep_the_decorators_settings():
    changed = elastic(strategy="SPREAD", headroom=2).options(
        ray_actor_options={
            "num_cpus": 0.5,
            "runtime_env": {"env_vars": {"ray_pg_resize_headroom": "1"}},
        }
    )
    run(changed.options(ray_actor_options={"num_cpus": 0.25}))
    pg = settle(1, spares=1)
    assert (pg.strategy, pg.bundles()[0].resources) == ("SPREAD", {"CPU": 0.25})
    assert type(pickle.loads(ray.cloudpickle.dumps(changed))) is serve.Deployment

    off = {"runtime_env": {"env_vars": {"RAY_PG_RESIZE_ELASTIC": "no"}}}
    run(changed.options(ray_actor_options=off))
    until_equal(rpg.list_placement_groups, [])
    assert described()["message"] == ""


def test_settings_that_do_nothing_are_pointed_out(capsys):
    def warning(deployment, label=""):
        run(deployment, label=label)
        message = described()["message"]
        assert message.partition("warning: ")[2] in capsys.readouterr().err
        assert "It is scheduled as a plain deployment" in message
        return message

    assert "Did you mean RAY_PG_RESIZE_HEADROOM?" in warning(
        with_variables(RAY_PG_RESIZ_HEADROOM=1)
    )
    run(elastic())
    assert "It has lost its settings" in warning(plain())
    # As ray.serve.llm builds it from an LLMConfig with a runtime_env.
    lost = {"ray_actor_options": {"runtime_env": {"env_vars": {"RAY_PG_RESIZE_HEADROOM": "1"}}}}
    assert "LLMConfig's runtime_env replaces" in warning(plain(), {"deployment_config": lost})
    assert is_in_the_controllers_log("'RAY_PG_RESIZ_HEADROOM' is not a setting")


def test_a_shared_group_changes_strategy_only_with_all_its_deployments():
    def targets(*strategies):
        return [
            rserve.RunTarget(elastic(group="both", strategy=strategy, cpus=0.5).bind(), app, None)
            for app, strategy in zip(("one", "two"), strategies, strict=False)
        ]

    rserve.run_many(targets("PACK", "PACK"))
    before = pids(app="one")
    with pytest.raises(rserve.FailedDeployment, match="Conflicting strategies for group 'both'"):
        rserve.run_many(targets("SPREAD"))
    assert pids(app="one") == before
    rserve.run_many(targets("SPREAD", "SPREAD"), timeout_s=90)
    until_equal(lambda: [pg.strategy for pg in rpg.list_placement_groups()], ["SPREAD"])
