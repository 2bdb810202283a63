"""`ray-pg-resize serve check`, which needs no cluster."""

import json

import pytest
import ray
import yaml
from click.testing import CliRunner

from ray_pg_resize.cli.main import main
from ray_pg_resize.serve.controller.admission import keep_settings_of_models
from tests.support import ROOT

EXAMPLE = (ROOT / "examples" / "serve_apps.yaml").read_text()
JSON = json.dumps(yaml.safe_load(EXAMPLE))


@pytest.fixture
def check(tmp_path):
    def run(content, *options, name="apps.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        done = CliRunner().invoke(main, ["serve", "check", str(tmp_path / name), *options])
        assert not isinstance(done.exception, Exception) and not ray.is_initialized()
        return done.exit_code, done.output

    return run


def changed(old, new):
    assert old in EXAMPLE
    return EXAMPLE.replace(old, new, 1)


def deployment(options, top="", app=""):
    return (
        f"{top}\napplications:\n- {{import_path: a.b, {app} deployments: [{{name: D, {options}}}]}}"
    )


def with_callback(value):
    variables = {"RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": value}
    return deployment("", f"controller_options: {{runtime_env: {{env_vars: {variables}}}}}")


def bomb(level):
    """Each of 30 anchors uses the one before it many times."""
    return "a0: &a0 {k: v}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {level(f'*a{n}')}\n" for n in range(30)
    )


@pytest.mark.parametrize(
    "content",
    [
        EXAMPLE,
        "\ufeff" + EXAMPLE.replace("\n", "\r\n"),
        changed("HEADROOM: 1", 'headroom: " 1"'),
        changed("HEADROOM: 1", "HEADROOM: 1.0"),
    ],
)
def test_a_sound_file_passes_however_it_is_typed(check, content):
    code, output = check(content, "--format", "json")
    found = {each["where"]: each["text"] for each in json.loads(output)}
    assert (code, found["model/Model"]) == (0, "Elastic: SPREAD, headroom 1, priority 10.")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (changed("HEADROOM", "HEADROM"), "model/Model: Unknown setting 'RAY_PG_RESIZE_HEADROM'"),
        (changed("spread", "sprad"), "Invalid RAY_PG_RESIZE_STRATEGY 'SPRAD'"),
        (changed("HEADROOM: 1", "HEADROOM:"), "Invalid RAY_PG_RESIZE_HEADROOM ''"),
        (changed("HEADROOM: 1", "PREEMPTIBLE: maybe"), "must be true or false"),
        (changed("HEADROOM: 1", "GROUP: Text"), "Conflicting strategies for group 'text'"),
        (changed("num_cpus: 0.5", "num_gpus: 1.5"), "must be a whole number"),
        (changed("num_replicas: 2", "max_replicas_per_node: 2"), "with STRICT_PACK"),
        (changed("import_path: serve_app:model", ""), "applications.0.import_path: Field required"),
        (changed("  - name: model", "\t- name: model"), "cannot be read as YAML"),
        (EXAMPLE.encode("utf-16"), "only UTF-8"),
        ("", "error    file:"),
    ],
)
def test_an_error_is_named(check, content, words):
    code, output = check(content, "--allow-warnings")
    assert code == 1 and words in output


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (changed("RESIZE_HEADROOM", "RESIZ_HEADROOM"), "Did you mean RAY_PG_RESIZE_HEADROOM?"),
        (changed("          runtime_env:", "        runtime_env:"), "does nothing here"),
        (EXAMPLE + "extra: &loop [*loop, RAY_PG_RESIZE_GROUP=a]", "does nothing here"),
    ],
)
def test_a_setting_that_would_do_nothing_is_a_warning(check, content, words):
    code, output = check(content)
    assert (code, words in output, check(content, "--allow-warnings")[0]) == (1, True, 0)


@pytest.mark.parametrize(
    ("content", "place", "words"),
    [
        (
            changed("num_cpus", "num_gpu"),
            "0.ray_actor_options",
            "'num_gpu' here. Did you mean num_gpus?",
        ),
        (deployment("num_gpu: 1"), "deployments.0", "mean ray_actor_options.num_gpus?"),
        (deployment("max_replicas: 2"), "deployments.0", "mean autoscaling_config.max_replicas?"),
        (deployment("numReplicas: 2"), "deployments.0", "mean num_replicas?"),
        (deployment("route_prefix: /a"), "deployments.0", "route_prefix, under applications?"),
        (deployment("priority: 1"), "deployments.0", "Set RAY_PG_RESIZE_PRIORITY in"),
        (deployment("strategy: pack"), "deployments.0", "Set RAY_PG_RESIZE_STRATEGY in"),
        (deployment("", app="headroom: 1,"), "applications.0", "Set RAY_PG_RESIZE_HEADROOM in"),
        (deployment("7: 1"), "deployments.0", "ignores the key 7 here."),
        (changed("max_replicas", "max_replica"), "autoscaling_config", "mean max_replicas?"),
        (
            deployment("autoscaling_config: {policy: {policy_func: a.b}}"),
            "policy",
            "policy_function?",
        ),
        (
            deployment("", app="autoscaling_policy: {policy_func: a.b},"),
            "policy",
            "policy_function?",
        ),
        (deployment("gang_scheduling_config: {gang_size: 2, zzz: 1}"), "config", "'zzz'"),
        (deployment("request_router_config: {max_backof_s: 1}"), "config", "max_backoff_s?"),
        (
            deployment("deployment_actors: [{name: a, actor_class: a.B, init_arg: []}]"),
            "actors.0",
            "init_args?",
        ),
        (deployment("", app="runtime_env: {env_var: {A: b}},"), "runtime_env", "mean env_vars?"),
        (deployment("", "http_options: {prot: 1}"), "http_options", "mean port?"),
        (deployment("", "x: &x {port: 1}\nhttp_option: *x"), "file", "mean http_options?"),
        (deployment("<<: *x", "x: &x {num_replica: 1}"), "deployments.0", "mean num_replicas?"),
        (deployment("num_replicas: 1,\n 'num_replicas': 2"), "deployments.0", "on lines 3, 4."),
        (deployment("user_config: {1: a, 0x1: b}"), "user_config", "1 is repeated"),
        (deployment("<<: *x, <<: *x", "x: &x {}"), "deployments.0", "'<<' is repeated"),
        (EXAMPLE + "applications: []", "file", "'applications' is repeated"),
        (with_callback(""), "controller_options", "CALLBACK_IMPORT_PATH is empty"),
    ],
)
def test_what_serve_would_drop_is_named_once_with_its_place(check, content, place, words):
    code, output = check(content, "--format", "json")
    (found,) = (each for each in json.loads(output) if each["level"] != "ok")
    assert (code, found["level"]) == (1, "warning")
    assert found["where"].endswith(place) and words in found["text"]


@pytest.mark.parametrize(
    "content",
    [
        deployment("user_config: {priority: 1}", app="args: {num_gpu: 1},"),
        deployment("ray_actor_options: {resources: {num_gpu: 1}}"),
        deployment(
            "", app="runtime_env: {env_vars: {priority: a}, my_plugin: 1, nsight: default},"
        ),
        deployment("autoscaling_config: {policy: {policy_kwargs: {a: 1}}}"),
        deployment("request_router_config: {request_router_kwargs: {a: 1}}"),
        deployment(
            "<<: [*x, *y], num_replicas: 3", "x: [&x {num_replicas: 1}, &y {num_replicas: 2}]"
        ),
        deployment("", "x: {env: &e {RAY_PG_RESIZE_HEADROOM: 1}}", "runtime_env: {env_vars: *e},"),
        deployment(
            "gang_scheduling_config: {gang_size: 2}",
            app="runtime_env: {env_vars: {RAY_PG_RESIZE_HEADROOM: 1}},",
        ),
        changed("num_cpus: 0.5", "num_cpus: 5E-01"),
        changed("num_cpus: 0.5", "memory: 1e3"),
        changed("min_replicas: 1", "upscale_delay_s: 1e3"),
        JSON.replace("0.5", "5E-01"),
        pytest.param(EXAMPLE + "#" * (1 << 20), id="large"),
    ],
)
def test_what_serve_reads_draws_no_warning(check, content):
    code, output = check(content)
    assert code == 0, output


def test_a_file_need_not_turn_the_integration_on(check):
    code, output = check(deployment(""))
    assert code == 0 and "is on where the head has" in output


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (deployment("ray_actor_options: {resources: {a: 5E-01}}"), "is the text '5E-01'"),
        (
            changed("max_replicas: 4", "max_replicas: 1e3"),
            "max_replicas: Input should be a valid int",
        ),
        (
            deployment("logging_config: {log_levl: INFO}"),
            "refuses the key 'log_levl' here. Did you",
        ),
        (changed("import_path: serve", "import_pth: serve"), "Did you mean import_path?"),
        (changed("num_cpus: 0.5", "num_cpus:\t0.5"), "cannot be read as YAML"),
        (deployment("request_router_config: {request_router_class: no.Such}"), "on PYTHONPATH"),
        (deployment("user_config: &loop [*loop]"), "too large"),
        pytest.param("[" * (1 << 20), "cannot be read as YAML", id="deep"),
    ],
)
def test_what_serve_would_refuse_is_an_error(check, content, words):
    code, output = check(content, "--allow-warnings")
    assert code == 1 and words in output


def test_json_is_read_as_the_rest_api_reads_it(check):
    content = JSON.replace('"num_cpus": 0.5', '"num_cpus":\t5E-01, "resources": {"a": 1e3}')
    code, output = check(content, name="apps.json")
    assert code == 0 and "Elastic: SPREAD" in output and "`serve deploy` reads it as text" in output
    code, output = check(JSON.replace("0.5", '0.5, "num_cpus": 1'), name="apps.json")
    assert code == 1 and "0.deployments.0.ray_actor_options: 'num_cpus' is repeated" in output


def test_aliases_are_never_written_out(check):
    wide = bomb(lambda alias: "{" + ", ".join(f"k{n}: {alias}" for n in range(60)) + "}")
    assert check(deployment("", wide))[0] == 0
    assert "too large" in check(deployment("user_config: *a30", wide))[1]
    keys = ", ".join(f"k{n}: 1" for n in range(3000))
    merges = f"x: &x {{{keys}}}\ny: &y {{<<: [{'*x, ' * 3000}]}}"
    assert "its merges (<<) come to more than" in check(deployment("", merges))[1]


def test_a_models_own_runtime_env_keeps_the_settings_that_it_would_replace():
    options = {"runtime_env": {"env_vars": {"RAY_PG_RESIZE_HEADROOM": 1, "OTHER": "x"}}}
    model = {
        "runtime_env": {"env_vars": {"A": "b"}},
        "deployment_config": {"ray_actor_options": options},
    }
    keep_settings_of_models({"llm_configs": [model, "a/path.yaml"]})
    assert model["runtime_env"] == {"env_vars": {"A": "b", "RAY_PG_RESIZE_HEADROOM": "1"}}
