"""The tracker of a process's tasks, when things go wrong."""

import numpy

from ray_pg_resize.client import _view
from ray_pg_resize.compat import tasks
from ray_pg_resize.submission import binding, routing, tracker
from tests.support import *

NODES = ONE_NODE
pytestmark = pytest.mark.usefixtures("clean")


def test_a_task_whose_bundle_went_between_binding_and_submitting_is_cancelled():
    pg, need = ready_group([CPU]), _view.Need(CPU)
    group = routing.join(pg.id.hex())
    index = binding.bind(group, 0, need, str)
    pg.remove_bundles([0])
    until_equal(reservations, {pg.id.hex()})
    assert_fails_soon(routing.submit_bound(call, (int,), {}, {}, group, index, need))


def test_a_task_that_cannot_be_submitted_holds_no_drain():
    pg = ready_group([CPU])
    with pytest.raises(TypeError):
        call.options(**within(pg, 0)).remote()
    pg.remove_bundles([0], drain_timeout_s=600)
    until_equal(pg.bundles, [])


def test_a_round_that_raises_is_logged_and_its_tasks_are_still_cancelled(
    monkeypatch, caplog, tmp_path
):
    pg, cancel = ready_group([CPU]), tasks.cancel

    def fail_once(*refs, force):
        monkeypatch.setattr(tasks, "cancel", cancel)
        raise RuntimeError("not this time")

    monkeypatch.setattr(tasks, "cancel", fail_once)
    task = call.options(**within(pg, 0)).remote(int, call.remote(Gate(tmp_path)))
    pg.remove_bundles([0])
    assert_fails_soon(task)
    assert "could not look after its tasks" in caplog.text and "not this time" in caplog.text


def test_it_forgets_a_task_that_failed_and_a_result_that_was_dropped():
    def tracked():
        here = tracker.current()
        results = [*here._finished, *here._rebuildable]
        return len(here._outstanding), [result[0] for result in results]

    inside = call.options(**within(ready_group([CPU]), 0))
    failed, large = inside.remote(int, "x"), inside.remote(numpy.ones, 1 << 20)
    ray.wait([failed, large], num_returns=2, fetch_local=False)
    object_id = large.binary()
    until(lambda: failed.binary() not in tracked()[1] and object_id in tracked()[1])
    del large
    until(lambda: tracked()[0] == 0 and object_id not in tracked()[1])


@pytest.mark.parametrize("ray_ends_them", [True, False], ids=["queued", "waiting for an argument"])
def test_a_long_queue_ends_and_what_ray_leaves_is_cancelled_oldest_first(
    ray_ends_them, tmp_path, monkeypatch
):
    pg, cancel, cancelled = ready_group([CPU]), tasks.cancel, []
    monkeypatch.setattr(
        tasks, "cancel", lambda *refs, force: (cancelled.extend(refs), cancel(*refs, force=force))
    )
    blocker, _ = started(pg, 0)
    argument = 0 if ray_ends_them else call.remote(Gate(tmp_path))
    inside = call.options(**within(pg, 0))
    refs = [inside.remote(int, argument) for _ in range(1500)]
    pg.remove_bundles([0])
    assert not ray.wait(refs, num_returns=len(refs), timeout=60)[1]
    assert all(map(tasks.has_failed, refs))
    assert ray_ends_them or cancelled[:1500] == refs
    del blocker
