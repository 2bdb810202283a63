"""Serve, training and batch work are three teams on twelve GPUs."""

import math

import pytest
from ray.serve.schema import ServeDeploySchema

import ray_pg_resize.serve as rserve
from tests.cluster.test_queues import GPU, guarantee, held, team
from tests.serve.support import *
from tests.training.support import Training, assert_as_alone

NODES = TWELVE_GPUS
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("serving")]
ONE_GPU = {"cpus": 0, "ray_actor_options": {"num_gpus": 1}}


@pytest.fixture(scope="module")
def url(cluster):
    yield from serve_with(RAY_PG_RESIZE_QUEUE="of the job that started Serve")


def test_a_config_is_not_put_in_the_queue_of_the_job_that_started_serve(tmp_path):
    (tmp_path / "other.py").write_text(
        "from ray import serve\napp = serve.deployment(name='App')(lambda: '').bind()\n"
    )
    environment = {"env_vars": {"PYTHONPATH": str(tmp_path)}}
    config = {"name": "app", "import_path": "other:app", "runtime_env": environment}
    ray.get(controller().apply_config.remote(ServeDeploySchema(applications=[config])))
    until(replicas, 60)
    assert rpg.list_placement_groups() == []


def test_a_deploy_to_an_unknown_queue_changes_nothing(serving):
    rpg.set_queues({"Team A": {"guarantee": {"CPU": 2}}})
    run(with_variables(RAY_PG_RESIZE_QUEUE="Team A"))
    before = pids()
    with no_request_fails(serving), pytest.raises(rserve.FailedDeployment, match="no queue 'B'"):
        run(elastic(queue="B"))
    assert (pids(), rpg.queues()["Team A"]["held"]) == (before, {"CPU": 1})
    serve.delete("app")
    until_equal(rpg.list_placement_groups, [])
    rpg.set_queues({})


def test_only_a_preemptible_deployment_borrows(capfd):
    rpg.set_queues({"a": {"guarantee": {"CPU": 1}}})
    with pytest.raises(rserve.DeploymentTimeout):
        run(elastic(queue="a", cpus=2), timeout_s=8)
    assert "only within their queue's guarantee" in capfd.readouterr().err
    rserve.configure("App", "app", preemptible=True)
    group = settle(1)
    rserve.configure("App", "app", preemptible=False)
    until(lambda: is_in_the_controllers_log("stays preemptible, and does not grow"))
    rpg.set_queues({"a": {"guarantee": {"CPU": 2}}})
    until(lambda: not group.sharing["preemptible"])
    serve.delete("app")
    until_equal(rpg.list_placement_groups, [])
    rpg.set_queues({})


def test_three_teams_through_a_day_and_kills_of_the_service(cluster, serving, tmp_path):
    def ends_as(split):
        until_equal(lambda: (held(), len(pids())), (split, int(split[0])), 120)

    guarantee(4, 4, 4)
    batch = team("batch", priority=1_000_000, min_bundles=12, notice_s=math.inf)
    batch.resize(12, GPU)
    assert batch.wait(30)
    group = team("training")
    group.resize(12, GPU)

    def stop_at_night(point, step):
        if (point, step.rank) == ("end", 0) and not (tmp_path / "slow").exists():
            step.stop()

    options = {"max_workers": 2, "backend": "gloo", "quiet": True}
    training = Training(group, tmp_path, 6000, stop_at_night, slow=True, **options)
    ends_as("0/6/6")
    training.reach(2)
    model = elastic(queue="serving", preemptible=True, **ONE_GPU)
    run(model)
    scale(6)
    kill_service()
    ends_as("4/4/4")
    scale(0)
    guarantee(4, 4, 4, training={"weight": 3})
    ends_as("0/7/5")
    guarantee(2, 4, 2, serving={"priority": 1, "max_notice_s": 60})
    kill_service()
    scale(6)
    ends_as("6/4/2")
    with no_request_fails(serving):
        guarantee(2, 4, 2, serving={"max_notice_s": 60})  # So Serve's replicas are reclaimed.
        ends_as("4/5/3")
        scale(2)
        ends_as("2/6/4")
    guarantee(6, 3, 3)
    scale(12)
    ends_as("6/3/3")
    workers = {each.node_id for each in group.bundles(idle=False)}
    cluster.kill_node(next(n for n in cluster.cluster.worker_nodes if n.node_id not in workers))
    kill_service()
    ends_as("4/2/2")
    training.reach(2)
    result = training.result()  # Rank 1 may have begun a step beyond the one that rank 0 ended on.
    assert_as_alone(
        result, [number for number, rank, *_ in training.attempts() if not rank][-1] + 1
    )
    for each in batch, group:
        ray.util.remove_placement_group(each)
