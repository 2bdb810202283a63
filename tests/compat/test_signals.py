"""The private means by which refs are handed out early and tasks ask before they start."""

import re

import pytest
import ray

import ray_pg_resize as rpg
from ray_pg_resize.compat import placeholders, signals, tasks
from tests.support import *

NODES = ONE_NODE
pytestmark = pytest.mark.usefixtures("clean")


def test_another_process_rings_a_bell_and_waits_for_a_flag():
    bells = signals.Bells()
    bell, flag = bells.make(), signals.Flag(bells.owner)

    def ask(bell_id, flag_id, owner):
        answer = signals.borrow(flag_id, owner)
        signals.ring(bell_id, owner)
        until(lambda: tasks.has_ended(answer))
        return signals.bytes_in(answer)

    ids = bell.ref.binary(), flag.ref.binary(), bells.owner
    asked = call.remote(ask, *ids)
    assert ray.wait([bell.ref], timeout=30)[0]
    assert not tasks.has_ended(asked)
    flag.set(signals.status_of(b"first"))
    flag.set(signals.status_of(b"second"))
    assert ray.get(asked, timeout=30) == b"first"
    del bell, flag
    assert ray.get(call.remote(ask, *ids), timeout=30) is None


def test_a_placeholder_keeps_its_value_or_error_when_its_stream_is_gone():
    def fill(*, cancelled):
        bell, object_id = made.make()
        ref = ray.ObjectRef(object_id)
        if cancelled:
            tasks.cancel(ref)
            assert ray.wait([ref], timeout=30)[0]
        made.fill(bell, object_id, placeholders.value([1]))
        return ref

    bells = signals.Bells()
    made = placeholders.Placeholders(bells)
    filled, cancelled = fill(cancelled=False), fill(cancelled=True)
    # An item that was never read shows when Ray has been through the streams.
    bell, object_id = made.make()
    _unread = ray.ObjectRef(object_id)
    signals.on_rays_thread(int)
    bells.end(bell)
    process.worker.core_worker.async_delete_object_ref_stream(bell.ref)
    until(lambda: object_id not in tasks.ids_in_scope())
    made.close()
    assert ray.get(filled, timeout=5) == [1]
    with pytest.raises(ray.exceptions.TaskCancelledError):
        ray.get(cancelled, timeout=5)


def test_a_task_can_be_cancelled_as_ray_takes_up_its_arguments():
    ready = call.remote(int)
    ray.wait([ready])
    for _ in range(100):
        ref = call.options(resources={"missing": 1}).remote(abs, ready)
        tasks.cancel(ref)
    assert_fails_soon(ref)


def test_a_task_can_be_cancelled_as_ray_takes_up_its_results():
    # With so many, the first is ready long before Ray is through with the task.
    for _ in range(20):
        refs = call.options(num_returns=3000).remote(list, range(3000))
        assert ray.get(refs[0], timeout=60) == 0
        tasks.cancel(refs[0])
        assert ray.get(refs[-1], timeout=60) == 2999


def test_every_device_that_ray_counts_one_by_one_is_known():
    raylet = Path(ray.__file__).parent / "core/src/ray/raylet/raylet"
    devices = re.search(rb"neuron_cores(,\w+)+", raylet.read_bytes())[0].decode().split(",")
    for name in ["GPU", *devices]:
        with pytest.raises(ValueError, match="whole number"):
            rpg.placement_group([{name: 1.5}])
