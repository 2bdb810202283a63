"""Who holds a drain: a process that has submitted to the group, and no process that only reads."""

import math

from tests.support import *

NODES = ONE_NODE
pytestmark = pytest.mark.usefixtures("clean")


def outsider():
    actor = Worker.options(num_cpus=0).remote()
    return actor, pid_of(actor)


def submit_once(pg):
    return ray.get(call.options(**within(pg, 0)).remote(int))


def test_a_frozen_reader_holds_no_drain_and_catches_up():
    pg = ready_group([CPU, CPU, CPU], name="read")
    (reader, reader_pid), (trainer, trainer_pid) = outsider(), started(pg, 2)
    assert run_in(reader, lambda: (pg.name, pg.bundle_count, pg.resize(3))) == ("read", 3, ([], []))
    assert run_in(trainer, own_index) == 2
    with paused(reader_pid), paused(trainer_pid):
        pg.remove_bundles([1], drain_timeout_s=math.inf)
        until_equal(lambda: list(states(pg)), [0, 2])
    until_equal(lambda: run_in(reader, lambda: pg.bundle_indexes), [0, 2])


def test_a_reader_holds_drains_from_its_first_submission_and_is_named():
    pg = ready_group([CPU, CPU])
    actor, pid = outsider()
    run_in(actor, lambda: pg.name)
    run_in(actor, submit_once, pg)
    with paused(pid):
        pg.remove_bundles([1], drain_timeout_s=math.inf)
        expected = f"The drain of bundle 1 waits for process {pid} on 127.0.0.1"
        until(lambda: pg.explain().startswith(expected) and "\n" not in pg.explain())
        assert "has not acknowledged the drain" in pg.explain()
        assert states(pg)[1] == "DRAINING"
    until_equal(lambda: list(states(pg)), [0])
    assert pg.explain() == "No bundle is waiting."


def test_a_first_submission_avoids_a_drain_that_the_reader_had_not_seen():
    pg = ready_group([CPU, CPU])
    resident, _ = started(pg, 1)
    actor, _ = outsider()

    def read_with_no_stream():
        session.current().subscription.start = lambda: None
        return pg.bundle_indexes

    def submit():
        with pytest.raises(rpg.InvalidBundleIndexError):
            call.options(**within(pg, 1, num_cpus=0)).remote(int)

    assert run_in(actor, read_with_no_stream) == [0, 1]
    pg.remove_bundles([1], drain_timeout_s=math.inf)
    run_in(actor, submit)
    assert pid_of(resident)


def test_a_reader_that_begins_to_submit_knows_of_the_actors_there():
    pg = ready_group([CPU, CPU])
    actor, _ = outsider()
    run_in(actor, lambda: pg.name)
    resident, _ = started(pg, 0)
    anywhere = lambda: ray.get(call.options(**within(pg)).remote(own_index), timeout=30)  # noqa: E731
    assert [run_in(actor, anywhere) for _ in range(4)] == [1] * 4
    assert pid_of(resident)


def test_explain_names_the_actors_and_the_tasks_that_hold_drains(tmp_path):
    pg, gate = ready_group([CPU, CPU]), Gate(tmp_path)
    actor, _ = started(pg, 0, name="trainer")
    task = call.options(**within(pg, 1)).remote(gate)
    pg.remove_bundles([0, 1], drain_timeout_s=math.inf)
    worker = f"{os.getpid()} on 127.0.0.1 (worker {process.worker_id()[:12]})"
    expected = {
        f"The drain of bundle 0 waits for actor trainer ({actor._actor_id.hex()[:12]}) to end.",
        f"The drain of bundle 1 waits for tasks from process {worker}.",
    }
    until_equal(lambda: set(pg.explain().splitlines()), expected)
    gate.open()
    ray.get(task)
