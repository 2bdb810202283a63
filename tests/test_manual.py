"""The code in the manual and in docstrings runs."""

import doctest
import re

import ray_pg_resize.torch as rtorch
from tests.support import *

NODES = ONE_LARGE_NODE
PAGES = {path: path.name for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


@pytest.mark.parametrize("path", PAGES, ids=PAGES.get)
def test_the_manuals_code_runs_and_its_links_lead_somewhere(cluster, path):
    from ray import serve

    text = path.read_text()
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (path.parent / target).exists(), target
    names = {"__name__": "__main__"}
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    try:
        for block in blocks:
            exec(compile(block, path.name, "exec"), names)
    finally:
        if "rserve" in names:
            serve.shutdown()
            until_equal(rpg.list_placement_groups, [])
        rpg.uninstall()
        remove_everything()


def test_the_docstrings_examples_run(cluster):
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner()
    classes = rpg.ResizablePlacementGroup, rpg.ElasticExecutor, rpg.BindAtSubmission
    functions = rpg.placement_group, rpg.history, rpg.drain_node, rpg.resume_node, rtorch.run
    for owner in (*functions, rpg.set_queues, rpg.queues, rpg.usage, *classes, rpg.ActorGroup):
        for test in filter(lambda each: each.examples, finder.find(owner)):
            test.globs = {"rpg": rpg, "ray": ray, "pg": ready_group([CPU])}
            runner.run(test)
            remove_everything()
    assert (runner.failures, runner.tries > 10) == (0, True)
