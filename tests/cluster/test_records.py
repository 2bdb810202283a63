"""The GCS never forgets a native group, so a group that keeps changing uses its ids again."""

import pytest
import ray
from ray.exceptions import RayError

from tests.support import *

NODES = TWO_NODES
pytestmark = pytest.mark.usefixtures("clean")
SMALL = {"CPU": 0.25}


def records_of(pg):
    ours = (each for each in process.native_table() if ids.kind_of(each) != ids.FOREIGN)
    return sum(ids.group_of(each) == pg.id.hex() for each in ours)


def churn(pg):
    """Adds and removes 25 bundles. Returns the ids that they had."""
    added = pg.resize(25, SMALL).added
    assert pg.wait(30)
    had = set(map(carriers(pg).get, added))
    pg.resize(0, SMALL)
    return had


def churn_until_reused(pg, wanted):
    until(lambda: wanted & churn(pg), 120)


def add_one_with_an_old_id(pg):
    (index,) = pg.add_bundles([SMALL])
    is_old = ids.number_of(carriers(pg)[index]) != index
    return index if is_old else pg.remove_bundles([index])


def test_records_follow_the_size_and_work_knows_its_bundle():
    pg, seen = ready_group([]), set()

    def reuses_every_id():
        had = churn(pg)
        return had <= seen or seen.update(had)

    for _ in range(10):
        until(reuses_every_id, 120)
    assert records_of(pg) <= pg.bundle_count - 250 + 1

    index = until(lambda: add_one_with_an_old_id(pg))
    actor, pid = started(pg, index, num_cpus=0.125)
    for _ in range(2):
        assert run_in(actor, own_index) == index
        for target in (index, -1):
            task = call.options(**within(pg, target, num_cpus=0.125))
            assert ray.get(task.remote(own_index), timeout=60) == index
        kill_service()
    assert pid_of(actor) == pid


@pytest.mark.slow
def test_a_new_broker_finds_its_leases_under_an_id_that_is_used_again(tmp_path):
    pg, gate = ready_group([]), Gate(tmp_path)
    seen = churn(pg) | churn(pg)
    churn_until_reused(pg, seen)
    index = until(lambda: add_one_with_an_old_id(pg))
    task = call.options(**within(pg, num_cpus=0.25, max_retries=0)).remote(gate, "finished")
    until(gate.arrivals)
    kill_broker()
    pg.remove_bundles([index], drain_timeout_s=float("inf"))
    assert ray.wait([task], timeout=15)[0] == []  # A new broker ends no drain in its first 10 s.
    gate.open()
    assert ray.get(task, timeout=60) == "finished"
    until_equal(pg.bundles, [])


def test_no_work_of_a_removed_bundle_returns_in_the_one_that_gets_its_id(tmp_path):
    pg, gate = ready_group([SMALL]), Gate(tmp_path)
    (old_id,) = carriers(pg).values()
    actor, _ = started(pg, 0, num_cpus=0, max_restarts=-1)
    task = call.options(**within(pg, 0, num_cpus=0.25, max_retries=-1)).remote(gate)
    until(gate.arrivals)
    pg.remove_bundles([0])
    churn_until_reused(pg, {old_id})
    with pytest.raises(RayError):
        ray.get(task, timeout=0)
    assert (actor_state(actor), gate.arrivals()) == ("DEAD", 1)


def test_no_id_is_reused_while_a_submitter_might_still_send_work_to_it():
    pg, seen = ready_group([SMALL]), set()
    submitter = Worker.options(num_cpus=0).remote()
    run_in(submitter, lambda: ray.get(call.options(**within(pg, 0, num_cpus=0)).remote(int)))
    pg.remove_bundles([0])
    with paused(pid_of(submitter)):
        churn(pg)  # It may have seen the first removal.
        for _ in range(8):
            had = churn(pg)
            assert seen.isdisjoint(had)
            seen |= had
    churn_until_reused(pg, seen)


def test_what_shows_the_autoscaler_waiting_bundles_uses_its_ids_again():
    pg = ready_group([])
    for count in (2, 3) * 8:
        pg.resize(count, {"CPU": 9})
        until_equal(lambda: sum(map(len, demand_of(pg))), count)
    assert records_of(pg) < 8


def demand_of(pg):
    waiting = natives(ids.PROBE, ids.CARRIER, state="PENDING")
    return [table["bundles"] for id, table in waiting.items() if ids.group_of(id) == pg.id.hex()]
