import concurrent.futures
import sys
import threading

import pytest
import ray
from ray import serve

import ray_pg_resize.serve as rserve
from ray_pg_resize.client import session
from ray_pg_resize.compat import process
from ray_pg_resize.compat import serve as compat
from tests.support import *

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


class App:
    def __init__(self, label=""):
        self.label = label

    def __call__(self, request=None):
        return self.label

    def call(self, function, *args):
        return function(*args)


def plain(name="App", cls=App, cpus=1, **options):
    options["ray_actor_options"] = {"num_cpus": cpus, **options.get("ray_actor_options", {})}
    options.setdefault("graceful_shutdown_wait_loop_s", 0.1)
    return serve.deployment(name=name, **options)(cls)


def elastic(name="App", **options):
    names = "strategy", "headroom", "group", "priority", "preemptible", "queue"
    settings = {name: options.pop(name) for name in names if name in options}
    return rserve.elastic(**settings)(plain(name, **options))


def with_variables(options=None, **variables):
    return plain(ray_actor_options={"runtime_env": {"env_vars": variables}}, **options or {})


def run(deployment, app="app", label="", **options):
    """Serve's own autoscaler decides if the deployment has one. Otherwise `scale` does."""
    options.setdefault("timeout_s", 90)
    options["external_scaler_enabled"] = not deployment._deployment_config.autoscaling_config
    return rserve.run(deployment.bind(label), name=app, route_prefix=f"/{app}", **options)


@contextlib.contextmanager
def no_request_fails(url, *apps, clients=2):
    """Keeps requests going to each application meanwhile. Yields the answers so far."""
    done, answers = threading.Event(), []

    def load(app):
        while not done.wait(0.05):
            reply = http("GET", f"{url}/{app}")
            assert reply.status_code == 200, reply.text
            answers.append(reply.text)

    targets = (apps or ("app",)) * clients
    with concurrent.futures.ThreadPoolExecutor(len(targets)) as threads:
        loads = [threads.submit(load, app) for app in targets]
        try:
            yield answers
            seen = len(answers)
            until(lambda: len(answers) > seen + len(targets) or any(each.done() for each in loads))
        finally:
            done.set()
    assert [each.result() for each in loads] == [None] * len(loads)


def described(name="App", app="app"):
    return compat.applications()[app]["deployments"][name]


def controller():
    return ray.get_actor(compat.SERVE_CONTROLLER_NAME, namespace=compat.SERVE_NAMESPACE)


def scale(count, name="App", app="app"):
    """As an external autoscaler does, so that no replica is replaced."""
    from ray.serve._private.common import DeploymentID

    ray.get(controller().update_deployment_replicas.remote(DeploymentID(name, app), count))


def replicas(name="App", app="app", state="RUNNING"):
    deployment = compat.applications().get(app, {"deployments": {}})["deployments"].get(name)
    found = deployment["replicas"] if deployment else []
    return [each for each in found if state in (None, each["state"])]


def pids(name="App", app="app"):
    return {each["pid"] for each in replicas(name, app)}


def replica_nodes(name="App", app="app"):
    return [each["node_id"] for each in replicas(name, app)]


def carrier_of(replica):
    return session.current().gcs.placement_of_actor(replica["actor_id"])


def settle(count, spares=0, name="App", app="app", timeout_s=90):
    """Waits for exactly this many running replicas, each alone in a bundle, and ready spares."""
    pg = rserve.placement_group_of(name, app)

    def now():
        return [each["state"] for each in replicas(name, app, None)], list(states(pg).values())

    until_equal(now, (["RUNNING"] * count, ["READY"] * (count + spares)), timeout_s)
    used = {carrier_of(each) for each in replicas(name, app)}
    assert len(used) == count and used <= set(carriers(pg).values())
    return pg


def is_in_the_controllers_log(text):
    logs = Path(process.worker.node.get_logs_dir_path(), "serve").glob("controller_*.log")
    return any(text in log.read_text() for log in logs)


def kill_controller():
    pid = ray.get(controller().get_pid.remote())
    os.kill(pid, signal.SIGKILL)
    until(lambda: has_exited(pid))


def serve_with(**variables):
    """For a fixture. The variables are the controller's."""
    port = free_port()
    rserve.start(
        proxy_location="HeadOnly",
        http_options={"host": "127.0.0.1", "port": port},
        controller_options={"runtime_env": {"env_vars": variables}},
    )
    yield f"http://127.0.0.1:{port}"
    serve.shutdown()
    assert_nothing_reserved()


@pytest.fixture(scope="module")
def url(cluster):
    yield from serve_with()


@pytest.fixture
def serving(url):
    """Fails the test if deleting its applications leaves anything reserved."""
    yield url
    open_gates()
    for name in compat.applications():
        serve.delete(name, _blocking=False)
    until_equal(compat.applications, {}, 90)
    remove_native_groups()
    assert_nothing_reserved()
