"""RAY_PG_RESIZE_JOB and --limit, as people write them."""

import math
import os
import subprocess
import sys

import pytest

from ray_pg_resize.cli import parsing
from ray_pg_resize.client import job_settings


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("{}", {}),
        ('\ufeff{"priority": -1,\r\n "queue": null}\r\n', {"priority": -1}),
        (
            '{"notice_s": Infinity, "limit": {"GPU": 0}}',
            {"notice_s": math.inf, "limit": {"GPU": 0}},
        ),
    ],
)
def test_good_settings(text, settings):
    assert job_settings.read(text) == settings


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{priority: 1}", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("1", "must be a JSON object"),
        ('{"priority": 1, "priority": 2}', "'priority' twice"),
        ('{"Notice": 1}', "Did you mean notice_s"),
        ('{"min_bundles": 1}', "Unknown key"),
        ('{"priority": "high"}', "priority must be an int"),
        ('{"preemptible": "false"}', "True or False"),
        ('{"notice_s": -1}', "zero or more"),
        ('{"limit": 4}', "must be a dict"),
        ('{"limit": {"cpu": 4}}', "Did you mean 'CPU'"),
        ('{"limit": {"CPU": -4}}', "limit"),
        ('{"limit": {"CPU": NaN}}', "limit"),
    ],
)
def test_bad_settings_name_the_variable_and_the_cause(text, cause):
    with pytest.raises(ValueError, match=f"RAY_PG_RESIZE_JOB.*{cause}|{cause}.*RAY_PG_RESIZE_JOB"):
        job_settings.read(text)


def test_a_limit_may_be_zero_or_none():
    assert parsing.limit("CPU=2, GPU=0,memory=1KiB") == {"CPU": 2, "GPU": 0, "memory": 1024}
    assert parsing.limit("None") == {}
    with pytest.raises(ValueError, match="must name a resource"):
        parsing.limit("")


def test_an_adaptor_is_off_with_a_message_on_a_release_that_it_does_not_know():
    program = "import ray; ray.__version__ = '2.99.0'; import ray.data._internal.cluster_autoscaler"
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"RAY_PG_RESIZE_JOB": "{}"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "and not 2.99), so Ray Data sizes itself to the whole cluster" in done.stderr
