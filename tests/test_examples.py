"""The examples and the demo, as a new user would run them."""

import re
import subprocess

import pytest

from tests.support import *

EXPECTED = {
    "elastic_training.py": (
        r"24 steps.*agree(?=.*, loss \d).*3 workers.*2 left.*lost the one in bundle 0"
    ),
    "job_beside_serve.py": r"has 1 GPUs, and the job 3.*4 GPUs.*job 0.*job 3.*1000 rows, each once",
    "node_maintenance.py": r"Counted to \[100, 100\]\nBundles left on the node: 0",
    "ray_data.py": r"takes 1.*Shrinking to 1.*300 rows, each once, from [2-4] bundles",
    "serve_autoscaling.py": r"bundles:  2 ready.*3 bundles on 3 nodes answered",
    "sharing_gpus.py --seconds 24": r"queues: [1-9]\d% of GPU.*fixed split: [1-9]\d% of GPU",
}


def as_a_new_user():
    """Without the settings that keep the tests' clusters local: each must see to that."""
    return {
        name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "RPG_"))
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_example(name):
    command = [sys.executable, ROOT / "examples" / name.split()[0], *name.split()[1:]]
    done = subprocess.run(command, env=as_a_new_user(), capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert re.search(EXPECTED[name], done.stdout + done.stderr, re.DOTALL), done.stdout


@pytest.mark.parametrize(
    "interrupt_at", [None, "Starting", pytest.param("2. pg.add", marks=pytest.mark.slow)]
)
def test_the_demo_cleans_up_however_it_ends(interrupt_at):
    demo = psutil.Popen(
        [*CLI, "demo"],
        env=as_a_new_user() | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=hear_ctrl_c,
    )
    output, family = "", set()
    for line in demo.stdout:
        output += line
        if interrupt_at and line.startswith(interrupt_at):
            until(lambda: len(demo.children()) > 1)
            family.update(demo.children(recursive=True))
            demo.send_signal(signal.SIGINT)
        elif line.startswith("1. "):
            family.update(demo.children(recursive=True))
    assert demo.wait() == (130 if interrupt_at else 0)
    assert interrupt_at or ("(unchanged)" in output and "kept its process" in output)
    assert family
    until_equal(lambda: [each for each in family if not has_exited(each.pid)], [])
