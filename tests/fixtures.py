"""Modules that name the same NODES run one after another, on one cluster."""

import contextlib
import os
import subprocess
import warnings

import hypothesis
import pytest
import ray
from click.testing import CliRunner

import ray_pg_resize as rpg
from ray_pg_resize.cli import connection
from ray_pg_resize.cli.main import main
from ray_pg_resize.client import session
from ray_pg_resize.local import local_cluster
from tests import support
from tests.jobs import Job

# Property tests are seeded, and no test is timed.
hypothesis.settings.register_profile(
    "tests",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("tests")


def nodes_of(module):
    return getattr(module, "NODES", None)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: repr(nodes_of(item.module)))


class SharedCluster(contextlib.ExitStack):
    nodes = local = None

    def start(self, nodes):
        if nodes != self.nodes:
            self.stop()
            started = local_cluster(*nodes, namespace="tests", log_to_driver=False)
            self.nodes, self.local = nodes, self.enter_context(started)
        return self.local

    def stop(self):
        self.nodes = self.local = None
        self.close()


@pytest.fixture(scope="session")
def shared_cluster():
    with SharedCluster() as shared:
        yield shared


@pytest.fixture(scope="module", autouse=True)
def one_cluster_at_a_time(request, shared_cluster):
    """A module without NODES starts its own clusters, or needs none."""
    if nodes_of(request.module) is None:
        shared_cluster.stop()


@pytest.fixture(scope="module")
def cluster(request, shared_cluster):
    local, failed_before = shared_cluster.start(request.module.NODES), request.session.testsfailed

    def nodes():
        """Ray goes on listing one that has come and gone."""
        return set(local.cluster.worker_nodes), len(ray.nodes())

    before = nodes()
    yield local
    if request.session.testsfailed > failed_before or nodes() != before:
        shared_cluster.stop()


@pytest.fixture
def clean(cluster):
    """Removes what the test made, and fails it if anything then stays reserved or pending."""
    yield cluster
    rpg.uninstall()
    support.remove_everything()


@pytest.fixture
def jobs(clean):
    """Starts jobs that have settings of their own. Once they have ended, nothing may be left."""
    started = []
    yield lambda **settings: started.append(Job(clean.address, **settings)) or started[-1]
    support.open_gates()
    for each in started:
        each.end()


@pytest.fixture
def cli(cluster, monkeypatch):
    """Runs a command in this process, which has joined the cluster already."""
    monkeypatch.setattr(connection, "connect", lambda address, namespace: None)
    # Ray prints news of the test's own job, which a command in a job of its own would not get.
    monkeypatch.setattr(ray._private.worker, "print_worker_logs", lambda *_, **__: None)

    def run(*arguments, code=0, answer=""):
        # A command may change how warnings are shown, and how long calls wait.
        with warnings.catch_warnings(), support.impatient(session.current().client.patience_s):
            done = CliRunner().invoke(
                main, arguments, answer, {"COLUMNS": "80"}, catch_exceptions=False
            )
        assert done.exit_code == code, done.output
        return done.stdout if code == 0 else done.output

    return run


@pytest.fixture
def cli_process(cluster):
    """Runs a command as a user does."""

    def run(*arguments, code=0):
        done = subprocess.run(
            [*support.CLI, *arguments],
            env=os.environ | {"RAY_ADDRESS": cluster.address},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == code, done.stdout + done.stderr
        assert "logging.cc" not in done.stdout + done.stderr
        return done.stdout if code == 0 else done.stderr

    return run
