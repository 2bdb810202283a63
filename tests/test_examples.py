"""The examples, the demo and the manual's code, as a new user would run them."""

import doctest
import re
import subprocess

import pytest

import ray_pg_resize as rpg
from ray_pg_resize.local import local_cluster
from tests.support import *

EXPECTED = {
    "elastic_training.py": r"start: 3 workers.*node: 2 workers.*joined: 4 workers, error 0\.00",
    "node_maintenance.py": r"Counted to \[100, 100\]\nBundles left on the node: 0",
    "ray_data.py": r"Sum 568820 from bundles \[0\]\n.*Sum 568820 from bundles \[0, 1, 2\]",
    "serve_autoscaling.py": r"bundles:  2 ready.*3 bundles on 3 nodes answered",
}


def as_a_new_user():
    """Without the settings that keep the tests' clusters local: each must see to that."""
    return {
        name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "RPG_"))
    }


@pytest.mark.parametrize("name", EXPECTED)
def test_example(name):
    command = [sys.executable, ROOT / "examples" / name]
    done = subprocess.run(command, env=as_a_new_user(), capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert re.search(EXPECTED[name], done.stdout, re.DOTALL), done.stdout


@pytest.mark.parametrize("interrupt_at", [None, "Starting", "2. pg.add"])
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


@pytest.fixture(scope="module")
def roomy_cluster():
    with local_cluster({"num_cpus": 16, "num_gpus": 4}, log_to_driver=False):
        yield


@pytest.mark.parametrize("page", ["README.md", *sorted(p.name for p in ROOT.glob("docs/*.md"))])
def test_the_manuals_code_runs_and_its_links_lead_somewhere(roomy_cluster, page):
    from ray import serve

    path = ROOT / page if page == "README.md" else ROOT / "docs" / page
    text = path.read_text()
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (path.parent / target).exists(), target
    names = {"__name__": "__main__"}
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    try:
        for block in blocks:
            exec(compile(block, page, "exec"), names)
    finally:
        if "rserve" in names:
            serve.shutdown()
            until_equal(rpg.list_placement_groups, [])
        rpg.uninstall()
        remove_everything()


def test_the_docstrings_examples_run(roomy_cluster):
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner()
    for owner in (rpg.placement_group, rpg.ResizablePlacementGroup, rpg.ElasticExecutor):
        for test in filter(lambda each: each.examples, finder.find(owner)):
            test.globs = {"rpg": rpg, "ray": ray, "pg": ready_group([CPU])}
            runner.run(test)
            remove_everything()
    assert (runner.failures, runner.tries > 10) == (0, True)
