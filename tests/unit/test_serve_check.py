"""`ray-pg-resize serve check`, which needs no cluster."""

import json

import pytest
import ray
from click.testing import CliRunner

from ray_pg_resize.cli.main import main
from ray_pg_resize.serve.controller.admission import keep_settings_of_models
from tests.support import ROOT

EXAMPLE = (ROOT / "examples" / "serve_apps.yaml").read_text()


@pytest.fixture
def check(tmp_path):
    def run(content, *options):
        (tmp_path / "apps.yaml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        done = CliRunner().invoke(main, ["serve", "check", str(tmp_path / "apps.yaml"), *options])
        assert not isinstance(done.exception, Exception) and not ray.is_initialized()
        return done.exit_code, done.output

    return run


def changed(old, new):
    assert old in EXAMPLE
    return EXAMPLE.replace(old, new, 1)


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
        (changed("controller_options", "other"), "runs without ray-pg-resize"),
        (changed("          runtime_env:", "        runtime_env:"), "does nothing here"),
        (EXAMPLE + "extra: &loop [*loop, RAY_PG_RESIZE_GROUP=a]", "does nothing here"),
    ],
)
def test_a_setting_that_would_do_nothing_is_a_warning(check, content, words):
    code, output = check(content)
    assert (code, words in output, check(content, "--allow-warnings")[0]) == (1, True, 0)


def test_a_models_own_runtime_env_keeps_the_settings_that_it_would_replace():
    options = {"runtime_env": {"env_vars": {"RAY_PG_RESIZE_HEADROOM": 1, "OTHER": "x"}}}
    model = {
        "runtime_env": {"env_vars": {"A": "b"}},
        "deployment_config": {"ray_actor_options": options},
    }
    keep_settings_of_models({"llm_configs": [model, "a/path.yaml"]})
    assert model["runtime_env"] == {"env_vars": {"A": "b", "RAY_PG_RESIZE_HEADROOM": "1"}}
