"""The code in the manual and in docstrings runs."""

import doctest
import re

import ray_pg_resize.torch as rtorch
from tests.support import *

NODES = ONE_LARGE_NODE


@pytest.mark.parametrize("page", ["README.md", *sorted(p.name for p in ROOT.glob("docs/*.md"))])
def test_the_manuals_code_runs_and_its_links_lead_somewhere(cluster, page):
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


def test_the_docstrings_examples_run(cluster):
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner()
    classes = rpg.ResizablePlacementGroup, rpg.ElasticExecutor, rpg.BindAtSubmission
    for owner in (rpg.placement_group, *classes, rpg.ActorGroup, rtorch.run):
        for test in filter(lambda each: each.examples, finder.find(owner)):
            test.globs = {"rpg": rpg, "ray": ray, "pg": ready_group([CPU])}
            runner.run(test)
            remove_everything()
    assert (runner.failures, runner.tries > 10) == (0, True)
