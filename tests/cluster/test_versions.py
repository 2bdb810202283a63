"""Releases whose protocols differ say so at once, and leave running work alone."""

import json
import re

import grpc

from ray_pg_resize import compat
from ray_pg_resize.client import outdated
from tests.support import *

NODES = ONE_NODE
pytestmark = pytest.mark.usefixtures("clean")


@contextlib.contextmanager
def service_of_protocol(number):
    """The service's actor is replaced by one of a release that differs only in that."""

    class Other(launch.ResizeService):
        def __init__(self, port):
            protocol.PROTOCOL, protocol.RELEASE = number, "9.9"
            protocol.SERVICE_NAME = f"ray_pg_resize.v{number}.ResizeService"
            sys.modules.pop("ray_pg_resize.service.server", None)
            super().__init__(port)

    # The same port, so that a process finds it there without looking it up.
    port = endpoint().address.rpartition(":")[2]
    stop_service()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "ResizeService", Other)
        patch.setenv(protocol.PORT_VARIABLE, port)
        assert launch.start(60).protocol == number
    try:
        yield
    finally:
        if endpoint().protocol == number:
            launch.restart()


@pytest.mark.parametrize(
    ("ahead", "cure"),
    [(-1, "run: ray-pg-resize restart-service"), (1, "Restart it on the service's release")],
    ids=["older", "newer"],
)
def test_each_call_fails_at_once_and_work_goes_on_with_a_service_that_is(
    cli, tmp_path, ahead, cure
):
    pg, gate = ready_group([CPU, CPU]), Gate(tmp_path)
    (actor, pid), running = started(pg, 0), call.options(**within(pg, 1)).remote(gate, "done")
    until(gate.arrivals)
    with service_of_protocol(protocol.PROTOCOL + ahead), impatient(3600):
        for use in (
            lambda: pg.add_bundles([CPU]),
            lambda: pg.remove_bundles([0]),
            lambda: rpg.placement_group([CPU]),
            lambda: call.options(**within(pg, 1)).remote(int),
            pg.ready,
            pg.wait,
        ):
            with pytest.raises(rpg.ServiceUnavailableError, match=rf"release 9\.9 .*{cure}"):
                use()
        gate.open()
        assert (ray.get(running, timeout=60), pid_of(actor)) == ("done", pid)
        assert "need" not in cli("restart-service")
    assert ray.get(call.options(**within(pg, 1)).remote(own_index), timeout=60) == 1
    assert rpg.list_placement_groups() == [pg] and states(pg) == {0: "READY", 1: "READY"}
    assert pid_of(actor) == pid


def test_the_service_answers_no_call_of_another_protocol():
    ready_group([])
    with transport.open_channel(endpoint().address) as channel:
        method = channel.unary_unary("/ray_pg_resize.v1.ResizeService/ListGroups")
        with pytest.raises(grpc.RpcError) as raised:
            method(b"", 30, transport.metadata())
    assert raised.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_restart_service_names_the_live_jobs_that_joined_with_another_protocol(cluster, cli):
    pg, _ = ready_group([CPU], name="shared"), ready_group([], name="current")
    code = """
        def submit(pg):
            session.current().process.protocol = 0
            ray.get(call.options(**within(pg, 0)).remote(int))
            return os.getpid()

        pg, worker = rpg.get_placement_group("shared"), Worker.options(num_cpus=0).remote()
        print(ray.get_runtime_context().get_job_id(), submit(pg), run_in(worker, submit, pg))
        input()
    """
    with start_script(code, cluster.address) as old:
        try:
            job_id, *pids = next(line for line in old.stdout if "logging.cc" not in line).split()
            (job,) = json.loads(cli("restart-service", "--format", "json"))["jobs_to_restart"]
            assert (job["job_id"], job["groups"]) == (job_id, ["shared"])
            assert sorted(each.split()[1] for each in job["processes"]) == sorted(pids)
            assert re.search(rf"warning +service .*ray job stop.*Job {job_id}", cli("check"))
        finally:
            old.kill()
    until(lambda: not outdated.jobs())
    assert states(pg) == {0: "READY"}


def test_an_unsupported_ray_is_refused_unless_the_user_insists(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ray, "__version__", "2.62.0")
        with pytest.raises(ImportError, match=r"supports Ray 2.57 to 2.61, and this is Ray 2.62.0"):
            rpg.list_placement_groups()
        patch.setenv(compat.ANY_RAY_VARIABLE, "1")
        assert rpg.list_placement_groups() == []


def test_check_passes_on_a_full_cluster_and_leaves_nothing(cli):
    pg = ready_group([{"CPU": 4}])
    rival, before = ray.util.placement_group([CPU]), set(natives())
    lines = cli("check").splitlines()
    checks = ["ray", "package", "service", "network", "autoscaler", "records", "resize"]
    assert [line.split()[:2] for line in lines] == [["ok", each] for each in checks], lines
    assert "None runs" in lines[4]
    until_equal(lambda: set(natives()), before | {rival.id.hex()})
    assert rpg.list_placement_groups() == [pg]


def test_check_fails_on_a_silent_service(cli):
    ready_group([])
    with paused(endpoint().pid):
        said = cli("check", "--timeout", "3", code=1)
    assert re.search(r"failed +service .*no answer in 3 s.*restart-service\nskipped", said)
