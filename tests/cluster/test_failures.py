"""Real processes, killed with SIGKILL."""

import concurrent.futures
import threading
from collections import Counter

import pytest
import ray

import ray_pg_resize as rpg
from ray_pg_resize import protocol
from ray_pg_resize.client import groups, launch, session
from ray_pg_resize.client.connection import Connection
from ray_pg_resize.compat import process
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.service import journal, records
from tests.support import *

NODES = ONE_LARGE_NODE
SMALL = {"CPU": 0.01}
NEWER = records.FORMAT_VERSION + 1
pytestmark = pytest.mark.usefixtures("clean")


@pytest.fixture(scope="module", autouse=True)
def empty_journal(shared_cluster):
    """The first test replays events across restarts, so its journal must not be compacted."""
    shared_cluster.stop()


def carriers_of(pg):
    return set(carriers(pg).values())


def assert_ray_matches(pg):
    assert pg.wait(60), pg.explain()
    until_equal(reservations, carriers_of(pg) | {pg.id.hex()})
    until_equal(lambda: set(natives()), carriers_of(pg) | {pg.id.hex()})


def test_the_service_dies_in_the_middle_of_an_add_and_of_a_remove():
    pg = ready_group([CPU])
    actor, pid = started(pg, 0)
    watch = pg.watch()

    added = pg.add_bundles([SMALL] * 300)
    until(lambda: len(reservations()) > 10)
    kill_service()
    assert len(natives(ids.CARRIER)) < 301
    assert ray.get(call.options(**within(pg, 0, num_cpus=0)).remote(int), timeout=30) == 0
    assert_ray_matches(pg)

    service = endpoint().pid
    pg.remove_bundles(added)
    os.kill(service, signal.SIGKILL)
    assert len(natives(ids.CARRIER)) > 1
    assert_ray_matches(pg)
    assert (pid_of(actor), pg.bundle_indexes) == (pid, [0])

    ray.util.remove_placement_group(pg)
    events = list(watch)[1:]
    assert not any(event.snapshot for event in events)
    assert Counter(event.state for event in events) == {
        "PENDING": 300,
        "READY": 300,
        "REMOVED": 301,
    }


def test_calls_in_flight_when_the_service_dies_apply_once():
    pg = ready_group([])
    ready = pg.ready(min_ready=120)
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        calls = [threads.submit(pg.add_bundles, [SMALL]) for _ in range(120)]
        for landmark in (calls[20], calls[80]):
            landmark.result()
            kill_service()
    assert sorted(each.result()[0] for each in calls) == list(range(120)) == pg.bundle_indexes
    assert ray.get(ready, timeout=60) == pg
    assert_ray_matches(pg)


def test_a_request_repeated_after_a_restart_gets_its_first_answer():
    pg = ready_group([])
    spec = {"parts": [{"resources": CPU}]}
    request = service_pb2.AddBundlesRequest(group_id=pg.id.hex(), request_id="one", bundles=[spec])
    client = session.current().client
    assert client.call(request).added == [0]
    kill_service()
    assert client.call(request).added == [0]
    assert list(states(pg)) == [0]


def test_a_caller_that_dies_in_mid_call_resizes_whole_or_not_at_all(cluster):
    pg = ready_group([], name="shared")
    job = start_script(
        """
        pg = rpg.get_placement_group("shared")
        while True:
            pg.remove_bundles(pg.add_bundles([{"CPU": 0.01}] * 7))
        """,
        cluster.address,
    )
    until(lambda: pg.bundle_count > 70)
    job.kill()
    job.communicate()
    assert len(pg.bundles()) in (0, 7)
    assert_ray_matches(pg)
    assert pg.bundle_count % 7 == 0


def test_an_anchor_whose_creator_died_at_once_is_listed_and_can_be_removed():
    ready_group([])
    group_id = ids.make_group_id("cd" * 6, ray.get_runtime_context().get_job_id(), False)
    groups._create_anchor(session.current().gcs, group_id, "half", detached=True)
    assert ray.util.placement_group_table()[group_id]["state"] == "PENDING"
    ray.util.remove_placement_group(rpg.get_placement_group("half"))
    ready_group([CPU], name="half")


def test_a_job_that_ends_while_the_service_is_down_leaves_nothing(cluster):
    job = start_script("ready_group([CPU, CPU]); print('made'); time.sleep(600)", cluster.address)
    assert job.stdout.readline() == "made\n"
    with paused(endpoint().pid):
        job.kill()
        job.communicate()
        until_equal(lambda: natives(ids.ANCHOR), {})
        kill_service()
    assert_nothing_reserved()


def test_a_carrier_removed_behind_its_back_comes_back_with_its_restartable_actor():
    pg = ready_group([CPU, CPU])
    (actor, pid), (other, other_pid) = (
        started(pg, index, max_restarts=-1, max_task_retries=-1) for index in range(2)
    )
    watch = pg.watch()
    remove_native(carriers(pg)[0])
    assert [next(watch).state for _ in range(4)] == ["READY", "READY", "RESCHEDULING", "READY"]
    assert pid_of(actor) != pid
    assert pid_of(other) == other_pid


def test_carriers_and_probes_that_no_table_owns_are_removed():
    pg = ready_group([CPU])
    pg.remove_bundles(pg.add_bundles([CPU]))
    until_equal(lambda: len(natives()), 2)
    unknown = ids.make_group_id("ab" * 6, ray.get_runtime_context().get_job_id(), False)
    probe_id = unknown[:27] + str(ids.PROBE) + unknown[28:]
    native = ray.util.placement_group([CPU])
    for stray in (ids.carrier_id(pg.id.hex(), 1), ids.carrier_id(unknown, 0)):
        assert create_native(stray, CPU).wait(30)
    create_native(probe_id, {"CPU": 64})
    until_equal(lambda: set(natives()), {pg.id.hex(), native.id.hex(), *carriers_of(pg)})


def test_a_service_that_has_been_replaced_cannot_write():
    pg = ready_group([CPU])
    old = endpoint()
    rival = ray.remote(num_cpus=0)(launch.ResizeService).remote(launch.own_ports())
    new = service_pb2.Endpoint.FromString(ray.get(rival.endpoint.remote()))

    def add(where, request_id):
        spec = {"parts": [{"resources": CPU}]}
        request = service_pb2.AddBundlesRequest(
            group_id=pg.id.hex(), request_id=request_id, bundles=[spec]
        )
        connection = Connection(where)
        with connection.channel:
            return list(connection.call(request, 30).added)

    assert add(new, "to the new") == [1]
    with pytest.raises(Exception, match="UNAVAILABLE"):
        add(old, "to the old")
    until(lambda: has_exited(old.pid))
    ray.kill(rival)
    assert list(states(pg)) == [0, 1]
    assert_ray_matches(pg)


def test_a_subscriber_that_does_not_read_holds_nothing_up_and_gets_a_snapshot():
    pg = ready_group([CPU])
    connection, done = Connection(endpoint()), threading.Event()

    def requests():
        yield service_pb2.SubscribeRequest(groups={pg.id.hex(): 0})
        done.wait()

    with connection.channel:
        stream = connection.subscribe(requests())
        assert next(stream).whole
        watch = pg.watch()
        next(watch)
        # More than gRPC's windows and buffers hold. None is placed, so Ray has little to do.
        wordy = {f"{n}{'x' * 240}": 1 for n in range(8)}
        for _ in range(80):
            pg.remove_bundles(pg.add_bundles([wordy] * 100))
        (last,) = pg.add_bundles([CPU])
        updates = []
        while not updates or updates[-1].group.next_index <= last:
            updates.append(next(stream))
        done.set()
    assert any(update.whole for update in updates)
    assert sum(len(update.bundles) for update in updates) < 16000
    assert next(watch).snapshot


@pytest.mark.slow
def test_the_store_stays_small_and_whole_through_many_resizes():
    pg = ready_group([CPU])
    oldest = max(stored(b"journal/"))
    for _ in range(1500):
        pg.remove_bundles(pg.add_bundles([{"CPU": 64}]))
    until(lambda: oldest not in stored(b"journal/"))
    before = ray.util.placement_group_table(pg)
    kill_service()
    assert ray.util.placement_group_table(pg)["bundles_state"].keys() >= {0, 1500}
    until_equal(lambda: len(ray.util.placement_group_table(pg)["bundles"]), 1001)
    assert before["bundles_to_node_id"][0] == nodes_of(pg)[0]


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (records_pb2.StoredRecord(format_version=NEWER).SerializeToString(), f"has format {NEWER}"),
        (records.encode("w", [{"compaction": True}])[0][:-3] + b"xyz", "is damaged"),
        (records.encode("w", [{"changes": [{"group": {"id": "x"}}]}])[0], "its id is malformed"),
        (records.encode("w", [{"changes": [{"left": ["x" * (1 << 21)]}]}])[0], "a piece of record"),
    ],
    ids=["newer", "damaged", "nonsense", "incomplete"],
)
def test_an_unreadable_record_is_reported_and_nothing_is_touched(value, why):
    pg = ready_group([CPU])
    actor, pid = started(pg, 0)
    client, namespace = process.worker.gcs_client, protocol.NAMESPACE.encode()
    stop_service()
    key = journal.key_of(int(max(stored(b"journal/"))[-12:], 16) + 1)
    client.internal_kv_put(key, value, False, namespace)
    before = stored(b"journal/")
    try:
        with pytest.raises(rpg.ServiceUnavailableError, match=f"left them untouched: .*{why}"):
            pg.add_bundles([CPU])
        assert stored(b"journal/") == before
        assert pid_of(actor) == pid
    finally:
        client.internal_kv_del(key, False, namespace)
    assert pg.add_bundles([CPU]) == [1]


def test_the_service_has_the_priority_of_the_gcs_even_after_a_restart(cluster):
    pg = ready_group([CPU])
    gcs_pid = process_of(cluster.cluster.head_node, "gcs_server").pid
    assert niceness(endpoint().pid) == niceness(gcs_pid)
    kill_service()
    _, worker_pid = started(pg, *pg.add_bundles([CPU]))
    assert niceness(endpoint().pid) == niceness(gcs_pid) != niceness(worker_pid)


def test_a_silent_service_is_an_error_not_a_hang():
    pg = ready_group([CPU])
    with impatient(3), paused(endpoint().pid), concurrent.futures.ThreadPoolExecutor() as threads:
        calls = threads.submit(pg.resize, 1), threads.submit(pg.wait, 3)
        assert not pg.wait(1)
        for each in calls:
            with pytest.raises(rpg.ServiceUnavailableError, match="gave no answer"):
                each.result(60)
