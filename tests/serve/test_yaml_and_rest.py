"""Ray's own ways to deploy, with the example's YAML."""

import concurrent.futures
import json
import subprocess

import pytest
import yaml

import ray_pg_resize.serve as rserve
from ray_pg_resize.local import local_cluster
from tests.serve.support import *

EXAMPLES = ROOT / "examples"
SERVE = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]


@pytest.fixture(scope="module")
def dashboard():
    port = free_port()
    head = {"num_cpus": 4, "include_dashboard": True, "dashboard_port": port}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(EXAMPLES))
        with local_cluster(head, log_to_driver=False) as local:
            patch.setenv("RAY_ADDRESS", local.address)
            yield f"http://127.0.0.1:{port}"


@pytest.fixture
def config(dashboard, tmp_path):
    settings = yaml.safe_load((EXAMPLES / "serve_apps.yaml").read_text())
    settings["http_options"] = {"host": "127.0.0.1", "port": free_port()}
    (tmp_path / "apps.yaml").write_text(yaml.safe_dump(settings))
    yield settings, tmp_path / "apps.yaml"
    until_equal(compat.controller_id, None, 60)
    assert_nothing_reserved()


def rest(dashboard, method, body=None):
    reply = http(method, f"{dashboard}/api/serve/applications/", json=body)
    assert reply.ok, reply.text
    return reply.text


def assert_both_are_served(settings):
    until(lambda: len(compat.applications()) == 2, 90)
    rserve.wait_for_deployment(timeout_s=120)
    assert settle(1, 1, "Model", "model").strategy == "SPREAD"
    assert settle(2, 0, "Tokenizer", "tokenizer").name == "serve/text/STRICT_PACK"
    url = f"http://127.0.0.1:{settings['http_options']['port']}"
    assert http("GET", f"{url}/tokenize?text=a+b").json() == ["a", "b"]
    assert http("GET", f"{url}/model").json() == {"node": own_node()[:8]}


@pytest.mark.slow
def test_serve_run(config):
    with subprocess.Popen([*SERVE, "run", config[1]], preexec_fn=hear_ctrl_c) as process:
        try:
            assert_both_are_served(config[0])
        finally:
            process.send_signal(signal.SIGINT)


def test_serve_deploy_and_shutdown(dashboard, config):
    subprocess.run([*SERVE, "deploy", config[1], "--address", dashboard], check=True)
    assert_both_are_served(config[0])
    subprocess.run([*SERVE, "shutdown", "--yes", "--address", dashboard], check=True)


@pytest.mark.slow
def test_the_rest_api(dashboard, config):
    settings = config[0]
    rest(dashboard, "PUT", settings)
    assert_both_are_served(settings)
    described = json.loads(rest(dashboard, "GET"))["applications"]
    assert {name: app["status"] for name, app in described.items()} == dict.fromkeys(
        described, "RUNNING"
    )

    before = pids("Tokenizer", "tokenizer")
    del settings["applications"][0]
    settings["applications"][0]["deployments"][0]["num_replicas"] = 3
    rest(dashboard, "PUT", settings)
    pg = settle(3, 0, "Tokenizer", "tokenizer")
    until_equal(rpg.list_placement_groups, [pg])
    assert before < pids("Tokenizer", "tokenizer")
    rest(dashboard, "DELETE")


def variables_of(settings):
    (deployment,) = settings["applications"][0]["deployments"]
    return deployment["ray_actor_options"]["runtime_env"]["env_vars"]


@pytest.mark.slow
def test_mistakes_in_a_file_stop_no_replica_and_spares_follow_the_capacity(dashboard, config):
    settings, path = config
    del settings["applications"][1]
    variables_of(settings)["RAY_PG_RESIZE_HEADROOM"] = 2
    del variables_of(settings)["RAY_PG_RESIZE_PRIORITY"]
    settings["applications"][0]["runtime_env"] = {"env_vars": {"RAY_PG_RESIZE_PRIORITY": 5}}
    rest(dashboard, "PUT", settings)
    until(lambda: replicas("Model", "model"), 90)
    pg, before = settle(1, 2, "Model", "model"), pids("Model", "model")
    assert pg.sharing["priority"] == 5

    with no_request_fails(f"http://127.0.0.1:{settings['http_options']['port']}", "model"):
        variables_of(settings)["RAY_PG_RESIZE_HEADROM"] = "1"
        path.write_text(yaml.safe_dump(settings))
        subprocess.run([*SERVE, "deploy", path, "--address", dashboard], check=True)
        with pytest.raises(rserve.FailedDeployment, match="Did you mean RAY_PG_RESIZE_HEADROOM"):
            rserve.wait_for_deployment("model", 60)
        del variables_of(settings)["RAY_PG_RESIZE_HEADROM"]
        rest(dashboard, "PUT", settings | {"target_capacity": 50})
        settle(1, 1, "Model", "model")
    assert pids("Model", "model") == before
    rest(dashboard, "PUT", settings | {"target_capacity": 0})
    settle(0, 0, "Model", "model")
    rest(dashboard, "DELETE")


@pytest.mark.slow
def test_a_files_actor_options_keep_the_decorators_settings(dashboard, config, tmp_path):
    settings = config[0]
    (tmp_path / "decorated.py").write_text(
        "from serve_app import Model\nimport ray_pg_resize.serve as rserve\n"
        "app = rserve.elastic(strategy='SPREAD', headroom=1)(Model).bind()\n"
    )
    deployment = {"name": "Model", "ray_actor_options": {"num_cpus": 0.25}}
    environment = {"env_vars": {"PYTHONPATH": f"{tmp_path}:{EXAMPLES}"}}
    settings["applications"] = [
        {"import_path": "decorated:app", "runtime_env": environment, "deployments": [deployment]}
    ]
    rest(dashboard, "PUT", settings)
    until(lambda: replicas("Model", "default"), 90)
    pg = settle(1, 1, "Model", "default")
    assert (pg.strategy, pg.bundles()[0].resources) == ("SPREAD", {"CPU": 0.25})
    rest(dashboard, "DELETE")


@pytest.mark.slow
def test_an_applications_settings_reach_a_deployment_with_variables_of_its_own(
    dashboard, config, tmp_path
):
    (tmp_path / "own.py").write_text(
        "from serve_app import Model\n"
        "options = {'runtime_env': {'env_vars': {'RAY_PG_RESIZE_STRATEGY': 'SPREAD'}}}\n"
        "app = Model.options(ray_actor_options=options).bind()\n"
    )
    variables = {"RAY_PG_RESIZE_STRATEGY": "PACK", "RAY_PG_RESIZE_HEADROOM": 1}
    environment = {"env_vars": {"PYTHONPATH": f"{tmp_path}:{EXAMPLES}", **variables}}
    application = {"import_path": "own:app", "runtime_env": environment}
    rest(dashboard, "PUT", config[0] | {"applications": [application]})
    until(lambda: replicas("Model", "default"), 90)
    assert settle(1, 1, "Model", "default").strategy == "SPREAD"
    rest(dashboard, "DELETE")


@pytest.mark.slow
def test_a_rest_delete_leaves_nothing_even_if_the_controller_dies_half_way(dashboard, config):
    settings = config[0]
    del settings["applications"][0]
    settings["applications"][0]["deployments"][0]["graceful_shutdown_wait_loop_s"] = 3
    rest(dashboard, "PUT", settings)
    until(lambda: replicas("Tokenizer", "tokenizer"), 90)
    settle(2, 0, "Tokenizer", "tokenizer")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(http, "DELETE", f"{dashboard}/api/serve/applications/")
        until_equal(lambda: replicas("Tokenizer", "tokenizer"), [])
        assert rpg.list_placement_groups()
        kill_controller()


@pytest.mark.slow
def test_a_file_works_on_a_controller_that_was_started_for_another_purpose(
    dashboard, config, tmp_path
):
    settings = config[0]
    (tmp_path / "own.py").write_text(
        f"def callback():\n    print('called', file=open({str(tmp_path / 'calls')!r}, 'a'))\n"
    )
    variables = {"PYTHONPATH": f"{tmp_path}:{EXAMPLES}", compat.CALLBACK_VARIABLE: "own.callback"}
    serve.start(
        proxy_location="EveryNode",
        http_options=settings["http_options"],
        controller_options={"runtime_env": {"env_vars": variables}},
    )
    rest(dashboard, "PUT", settings)
    assert_both_are_served(settings)
    assert (tmp_path / "calls").read_text() == "called\n"
    serve.shutdown()
