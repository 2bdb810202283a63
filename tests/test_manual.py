"""The code in the manual and in docstrings runs, and prints what the manual says."""

import doctest
import re

import ray_pg_resize.torch as rtorch
from tests.support import *

NODES = TWO_NODES  # As in the quickstart.
PAGES = sorted(str(x.relative_to(ROOT)) for x in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ (.+)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def without_ids(text):
    return re.sub(r"\b[0-9a-f]{8,}\b", "ID", text)


def check_session(session, folder, address):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for command, expected in COMMAND.findall(session):
        done = subprocess.run(
            ["bash", "-c", command],
            cwd=folder,
            env=os.environ | {"RAY_ADDRESS": address, "PATH": path, "COLUMNS": "100"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=180,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        # Ray's log lines, which the manual leaves out, are in colour.
        printed = re.sub(r"(?m)^\x1b.*\n", "", done.stdout)
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        agrees = doctest.OutputChecker().check_output
        assert agrees(without_ids(expected), without_ids(printed), flags), f"$ {command}\n{printed}"


@pytest.mark.parametrize("page", PAGES)
def test_the_manuals_code_runs(clean, page, tmp_path):
    """A block with a title is a file to save, and a console block is a session in that folder."""
    names = {"__name__": "__main__"}
    for language, title, text in BLOCK.findall((ROOT / page).read_text()):
        if title:
            (tmp_path / title).write_text(text)
        elif language == "python":
            exec(compile(text, page, "exec"), names)
        elif language == "console":
            check_session(text, tmp_path, clean.address)


def test_the_errors_under_troubleshooting_are_the_products():
    sources = [*ROOT.glob("python/**/*.py"), *ROOT.glob("src/cpp/**/*.cc")]
    source = "".join(path.read_text() for path in sources if "tests" not in path.parts[-2:])
    quoted = re.findall(r"(?m)^### `(.+?)`", (ROOT / "docs/troubleshooting.md").read_text())
    assert quoted and [each for each in quoted if each not in source] == []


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
