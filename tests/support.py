"""What the tests on real clusters share."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
import ray
import requests
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import ray_pg_resize as rpg
from ray_pg_resize import protocol
from ray_pg_resize.client import broker_link, launch, session
from ray_pg_resize.compat import gcs, process, signals, tasks, transport
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.service import keeper

ROOT = Path(__file__).parent.parent
CLI = [sys.executable, "-m", "ray_pg_resize"]
CPU = {"CPU": 1}

# For a module's NODES. Modules that name the same nodes share a cluster, so choose among these.
ONE_NODE = [{"num_cpus": 4, "num_gpus": 3, "resources": {"disk": 2}}]
ONE_LARGE_NODE = [{"num_cpus": 8, "num_gpus": 2}]
TWO_NODES = [{"num_cpus": 4}, {"num_cpus": 4}]
HEAD_AND_THREE_NODES = [
    {"num_cpus": 0},
    {"num_cpus": 4, "labels": {"name": "a", "rack": "1"}, "num_gpus": 2},
    {"num_cpus": 4, "labels": {"name": "b", "rack": "1"}},
    {"num_cpus": 4, "labels": {"name": "c", "rack": "2"}},
]
TWELVE_GPUS = [{"num_cpus": 0}, *[{"num_cpus": 4, "num_gpus": 4}] * 3]

# Workers cannot import the tests.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


def until(condition, timeout_s=30):
    """Waits for a condition to hold, and returns its value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout_s} s"
        time.sleep(0.03)
    return value


def until_equal(read, expected, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while (value := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.03)
    assert value == expected, f"{value!r} is not {expected!r} after {timeout_s} s"


def within(group, index=-1, capture=None, **options):
    strategy = PlacementGroupSchedulingStrategy(group, index, capture)
    return {"scheduling_strategy": strategy, **options}


def ready_group(bundles, **options):
    group = rpg.placement_group(bundles, **options)
    assert group.wait(30), group.explain()
    return group


def yielding(bundles, **options):
    return ready_group(bundles, **{"preemptible": True, "notice_s": 600, **options})


@ray.remote(num_cpus=1)
class Worker:
    def pid(self):
        return os.getpid()

    def call(self, function, *args):
        return function(*args)


@ray.remote
def call(function, *args):
    return function(*args)


def started(group, index=-1, **options):
    """A running actor, and its process id."""
    actor = Worker.options(**within(group, index, **options)).remote()
    return actor, pid_of(actor)


def pid_of(actor):
    return ray.get(actor.pid.remote(), timeout=60)


def run_in(actor, function, *args):
    return ray.get(actor.call.remote(function, *args), timeout=60)


def own_index():
    return rpg.get_current_bundle().index


def own_node():
    return ray.get_runtime_context().get_node_id()


_gates = []


class Gate:
    """Lets a test hold tasks, in any process, until it opens."""

    def __init__(self, folder, name="gate"):
        self.path = Path(folder, name)
        self.path.mkdir(exist_ok=True)
        _gates.append(self)

    def __call__(self, value=None):
        (self.path / f"arrived-{os.getpid()}-{time.monotonic_ns()}").touch()
        while not (self.path / "open").exists():
            time.sleep(0.02)
        return value

    def arrivals(self):
        return len(list(self.path.glob("arrived-*")))

    def open(self):
        (self.path / "open").touch()


def outlast_the_leases():
    """Ray gives a worker its owner's next task until the lease is half a second old."""
    time.sleep(0.5)


def cancel_native(ref, *, force=False):
    """Only for rivals, which are outside resizable groups and start and end at any moment.

    ``ray.cancel`` can abort this process if the task has just begun or ended.
    """
    tasks.cancel(ref, force=force, recursive=True)


def cancel_once_settled(ref, *, force=False):
    """``ray.cancel``, for a task that stands still, once Ray's thread has caught up with it."""
    signals.on_rays_thread(int)
    ray.cancel(ref, force=force)


def assert_fails_soon(ref):
    with pytest.raises(RayError) as raised:
        ray.get(ref, timeout=5)
    assert not isinstance(raised.value, GetTimeoutError)


def hear_ctrl_c():
    """For preexec_fn. A shell has what it starts in the background ignore SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def break_connections_to(pid):
    """This process's, as a fault in the network would. Returns how many there were."""
    ports = {each.laddr.port for each in psutil.Process(pid).net_connections() if not each.raddr}
    own = [
        each
        for each in psutil.Process().net_connections()
        if each.raddr and each.raddr.port in ports
    ]
    for each in own:
        with socket.socket(fileno=os.dup(each.fd)) as connection:
            connection.shutdown(socket.SHUT_RDWR)
    return len(own)


def niceness(pid):
    """Of each of its threads, because Linux keeps one for each."""
    found = set()
    for thread in psutil.Process(pid).threads():
        with contextlib.suppress(ProcessLookupError):
            found.add(os.getpriority(os.PRIO_PROCESS, thread.id))
    return found


def actor_state(actor):
    return ray._private.state.actors(actor._actor_id.hex())["State"]


def states(group):
    return {bundle.index: bundle.state for bundle in group.bundles()}


def nodes_of(group):
    return [bundle.node_id for bundle in group.bundles()]


def free(resource="CPU"):
    return ray.available_resources().get(resource, 0)


def natives(*kinds, state=None):
    """Ray's own records of the groups that are not removed, by id."""
    return {
        group_id: table
        for group_id, table in process.native_table().items()
        if table["state"] != "REMOVED"
        and state in (None, table["state"])
        and (not kinds or ids.kind_of(group_id) in kinds)
    }


def reservations():
    """The groups that raylets hold something for. A leak shows here and nowhere else."""
    return {name[-36:] for name in ray.cluster_resources() if name.startswith("bundle_group_")}


def carriers(group):
    """The id of each live bundle's carrier, by index."""
    request = service_pb2.GetGroupRequest(group_id=group.id.hex())
    return {
        each.index: each.transfer.carrier
        or each.reused_carrier
        or ids.carrier_id(group.id.hex(), each.index, each.generation)
        for each in session.current().client.call(request).update.bundles
    }


def gcs_call(service, method, request):
    with transport.open_gcs_channel() as channel:
        stub = getattr(gcs.gcs_service_pb2_grpc, f"{service}Stub")(channel)
        return getattr(stub, method)(request, metadata=transport.gcs_metadata(), timeout=30)


def autoscaler_status():
    with transport.open_gcs_channel() as channel:
        stub = gcs.autoscaler_pb2_grpc.AutoscalerStateServiceStub(channel)
        request = gcs.autoscaler.GetClusterStatusRequest()
        return stub.GetClusterStatus(request, metadata=transport.gcs_metadata())


def autoscaler_input():
    return autoscaler_status().cluster_resource_state


def demand():
    """The bundles of each waiting native group that the autoscaler is told of."""
    gangs = autoscaler_input().pending_gang_resource_requests
    return [[dict(each.resources_bundle) for each in gang.requests] for gang in gangs]


def task_demand():
    return [
        dict(each.request.resources_bundle) for each in autoscaler_input().pending_resource_requests
    ]


def fresh_id():
    return os.urandom(14).hex() + ray.get_runtime_context().get_job_id()


def create_native(group_id, resources, selector=None):
    job_id = ray.get_runtime_context().get_job_id()
    part = {"resources": resources, "label_selector": selector or {}}
    request = gcs.creation_request(
        group_id, "", job_id, [records_pb2.Part(**part)], is_detached=True
    )
    gcs_call("PlacementGroupInfoGcsService", "CreatePlacementGroup", request)
    return PlacementGroup(ray.PlacementGroupID.from_hex(group_id), [resources])


def rival_for(resource="CPU"):
    """A native group that waits for ever. Beside it, lone bundles wait as their own carriers."""
    return ray.util.placement_group([{resource: 1000}])


def record_of(group_id):
    request = gcs.messages.GetPlacementGroupRequest(placement_group_id=bytes.fromhex(group_id))
    reply = gcs_call("PlacementGroupInfoGcsService", "GetPlacementGroup", request)
    return reply.placement_group_table_data


def remove_native(group_id):
    process.remove_native_group(ray.PlacementGroupID.from_hex(group_id))


def process_of(node, name):
    return node.all_processes[name][0].process


def drain_node(node_id, deadline_ms=2**62):
    accepted, why = process.worker.gcs_client.drain_node(
        node_id, gcs.autoscaler.DRAIN_NODE_REASON_PREEMPTION, "maintenance", deadline_ms
    )
    assert accepted, why


def assert_nothing_reserved():
    until_equal(natives, {})
    until_equal(reservations, set())
    for name in ("CPU", "GPU"):
        until_equal(lambda name=name: free(name), ray.cluster_resources().get(name, 0))


def open_gates():
    while _gates:
        _gates.pop().open()


def remove_native_groups():
    for group_id in natives(ids.FOREIGN):
        remove_native(group_id)


def resume_nodes():
    for node in ray.nodes() if launch.find_actor() else ():
        rpg.resume_node(node["NodeID"])


def remove_everything():
    open_gates()
    for group in rpg.list_placement_groups():
        ray.util.remove_placement_group(group)
    remove_native_groups()
    assert_nothing_reserved()
    if rpg.queues():
        rpg.set_queues({})


# Above those of Ray's workers, and below those that Linux gives to any socket that names none.
_PORTS = iter(random.Random().sample(range(20000, 32768), 5000))


def free_port():
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("No port is free.")


def http(method, url, **options):
    """With the cluster's token, and never through a proxy."""
    with requests.Session() as session:
        session.trust_env = False
        return session.request(
            method, url, headers=dict(transport.metadata()), timeout=120, **options
        )


def endpoint():
    return service_pb2.Endpoint.FromString(
        process.kv_get(protocol.ENDPOINT_KEY, protocol.NAMESPACE, 30)
    )


def stored(prefix=b""):
    """The package's values in the GCS, by key."""
    client, namespace = process.worker.gcs_client, protocol.NAMESPACE.encode()
    return {
        key: client.internal_kv_get(key, namespace)
        for key in client.internal_kv_keys(prefix, namespace)
    }


def kill_service():
    pid = endpoint().pid
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    return pid


def kill_broker():
    pid = broker_link.stored_record().pid
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    return pid


def stop_service():
    """For good, until a call starts another."""
    if (actor := launch.find_actor()) is not None:
        pid = launch.start(30).pid
        ray.kill(actor)
        until(lambda: has_exited(pid) and launch.find_actor() is None)


def forget_service():
    """Leaves the cluster as if it had never had a service."""
    stop_service()
    keeper.kill_broker()
    # This process would go on looking for the broker where that says it is.
    for key in stored().keys() - {protocol.BROKER_KEY}:
        process.worker.gcs_client.internal_kv_del(key, False, protocol.NAMESPACE.encode())


@contextlib.contextmanager
def impatient(patience_s):
    """This process gives up on the service that much sooner."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session.current().client, "patience_s", patience_s)
        yield


@contextlib.contextmanager
def paused(pid, *, watched=False):
    """With its watchdog, if it has one, so that it stays away for as long as the test likes."""
    children = () if watched else psutil.Process(pid).children()
    watchdogs = [each.pid for each in children if "watchdog.py" in " ".join(each.cmdline())]
    for each in (*watchdogs, pid):
        os.kill(each, signal.SIGSTOP)
    try:
        until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        yield pid
    finally:
        for each in (pid, *watchdogs):
            with contextlib.suppress(ProcessLookupError):
                os.kill(each, signal.SIGCONT)


def start_script(code, address=None, **env):
    """Runs code in a new Python process, as a job on the cluster at ``address`` if one is given."""
    prelude = (
        "import os, sys, time, ray\nimport ray_pg_resize as rpg\nfrom tests.support import *\n"
    )
    if address:
        prelude += f"ray.init(address={address!r}, namespace='tests', log_to_driver=False)\n"
    return subprocess.Popen(
        [sys.executable, "-u", "-c", prelude + textwrap.dedent(code)],
        cwd=ROOT,
        env={**os.environ, **env},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(script, timeout_s=180):
    try:
        out, err = script.communicate(timeout=timeout_s)
    finally:
        script.kill()
    assert script.returncode == 0, f"{out}\n{err}"
    return out.strip()


def run_script(code, address=None, **env):
    return output_of(start_script(code, address, **env))
