"""Ray cannot create an id again whose group was removed between reserving and committing."""

import grpc
import pytest
import ray
from ray.exceptions import ActorDiedError

from ray_pg_resize.local import local_cluster
from tests.support import *

pytestmark = pytest.mark.slow
# Slow writes widen that moment from microseconds to something that a test can hit.
SLOW_WRITES = {"testing_asio_delay_us": "GcsInMemoryStore.Put=200000:200000"}
DISK = {"disk": 1}
ON_DISK = {"num_cpus": 0, "resources": {"disk": 0.25}}


def spoil(group_id):
    """False if the moment was missed."""
    create_native(group_id, CPU)
    until(
        lambda: process.native_table(ray.PlacementGroupID.from_hex(group_id))["state"] != "PENDING"
    )
    remove_native(group_id)
    return record_of(group_id).stats.end_to_end_creation_latency_us == 0


def spoiled_bundle(pg, meanwhile=lambda index: None):
    """A pending bundle, as a service leaves it that dies just after removing its carrier."""
    while True:
        # A batch waits as a probe, so its carriers' ids are unused.
        index, sibling = pg.add_bundles([DISK, {"memory": 1}])
        result, carrier = meanwhile(index), carriers(pg)[index]
        with paused(endpoint().pid):
            spoiled = spoil(carrier)
            kill_service()
        if spoiled:
            return index, carrier, result
        pg.remove_bundles([index, sibling])


def test_a_bundle_whose_id_is_spoiled_is_placed_under_another():
    with local_cluster({"num_cpus": 2, "_system_config": SLOW_WRITES}) as local:
        pg = ready_group([CPU])
        witness, pid = started(pg, 0)

        def submit(index):
            actor = Worker.options(**within(pg, index, max_restarts=-1, **ON_DISK)).remote()
            return call.options(**within(pg, index, **ON_DISK)).remote(own_index), actor

        used, used_id, (task, actor) = spoiled_bundle(pg, submit)
        with pytest.raises(ActorDiedError):
            pid_of(actor)

        # This process's view still has the spoiled id when it submits.
        unused, unused_id, _ = spoiled_bundle(pg)
        work = {index: submit(index) for index in (unused, used)}
        local.add_node(resources={"disk": 2})
        assert ray.get(task, timeout=60) == used
        for index, (task, actor) in work.items():
            assert ray.get(task, timeout=60) == run_in(actor, own_index) == index
            assert run_in(actor, ray.util.get_current_placement_group) == pg

        pids = [pid_of(actor) for _, actor in work.values()]
        kill_service()
        assert pg.wait(60)
        assert {used_id, unused_id}.isdisjoint(carriers(pg).values())
        until_equal(reservations, {pg.id.hex(), *carriers(pg).values()})
        assert [pid_of(actor) for _, actor in work.values()] == pids
        assert pid_of(witness) == pid
        remove_everything()


def test_ray_crashes_if_a_spoiled_id_is_created_again():
    """The reason for generations. It fails when a release of Ray has cured this."""
    with local_cluster({"num_cpus": 1, "_system_config": SLOW_WRITES}) as local:
        spoiled = next(filter(spoil, iter(fresh_id, None)))
        with contextlib.suppress(grpc.RpcError):
            create_native(spoiled, {"memory": 1})
        until(lambda: process_of(local.cluster.head_node, "gcs_server").poll() is not None)
