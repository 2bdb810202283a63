"""An any-bundle task is Ray's own, but for where its worker comes from."""

import ctypes
from collections import Counter

import numpy
from ray.exceptions import TaskCancelledError

from tests.support import *

NODES = ONE_LARGE_NODE
pytestmark = pytest.mark.usefixtures("clean")
either = pytest.mark.parametrize(
    "make", [ray.util.placement_group, rpg.placement_group], ids=["native", "resizable"]
)


def test_objects_that_workers_own_outlive_drains():
    pg = ready_group([CPU] * 3)
    task = call.options(**within(pg))
    refs = [task.remote(lambda n: time.sleep(0.02) or [ray.put(n)], n) for n in range(500)]
    for number in range(10):
        ray.wait(refs, num_returns=45 * (number + 1), timeout=60)
        pg.resize(2, drain_timeout_s=float("inf"))
        pg.resize(3)
    assert ray.get([each for (each,) in ray.get(refs, timeout=60)], timeout=60) == list(range(500))


@either
def test_a_function_that_is_slow_to_load_costs_no_worker(make, tmp_path):
    def load():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(1)

    class Slow:
        def __reduce__(self):
            return load, ()

    slow = Slow()
    task = ray.remote(lambda: (slow, [ray.put(os.getpid())])[1]).options(**within(make([CPU] * 4)))
    pids = ray.get([each for (each,) in ray.get([task.remote() for _ in range(16)], timeout=60)])
    loaders = {int(each.name) for each in tmp_path.iterdir()}
    assert loaders == set(pids) and not any(map(has_exited, loaders))


@either
def test_tasks_that_each_have_a_shape_of_their_own(make):
    pg = make([{"CPU": 1, "memory": 1 << 29}] * 2)
    refs = [call.options(**within(pg, memory=(1 << 20) + n)).remote(abs, -n) for n in range(200)]
    assert ray.get(refs, timeout=120) == list(range(200))


def test_tasks_start_while_their_submitter_holds_the_gil(tmp_path):
    task, log = call.options(**within(ready_group([CPU] * 2))), tmp_path / "log"
    assert ray.get(task.remote(int), timeout=60) == 0

    def note():
        with log.open("a") as file:
            file.write("x")

    refs = [task.remote(lambda: time.sleep(0.05) or note()) for _ in range(40)]
    # A call through PyDLL keeps the GIL.
    wait = f"timeout 60 sh -c 'until [ \"$(cat {log} 2>&1)\" = {'x' * 40} ]; do sleep 0.1; done'"
    assert ctypes.PyDLL(None).system(wait.encode()) == 0
    assert ray.get(refs) == [None] * 40


def test_generators_follow_growth_and_drains(tmp_path):
    pg, gate = ready_group([CPU]), Gate(tmp_path)

    @ray.remote(max_retries=0)
    def stream():
        yield gate(own_index())
        yield numpy.ones(1 << 18)

    streams = [stream.options(**within(pg)).remote() for _ in range(6)]
    until_equal(gate.arrivals, 1)
    pg.resize(3)
    until_equal(gate.arrivals, 3)
    pg.remove_bundles([0], drain_timeout_s=600)
    until(lambda: "any-bundle tasks to end" in pg.explain())
    gate.open()
    yielded = [ray.get(list(each), timeout=60) for each in streams]
    assert {index for index, _ in yielded} == {0, 1, 2}
    until_equal(lambda: list(states(pg)), [1, 2])


def test_each_task_has_the_gpu_of_its_bundle(tmp_path):
    pg, gate = ready_group([{"CPU": 1, "GPU": 1}] * 2), Gate(tmp_path)

    def look():
        held = ray.get_runtime_context().get_assigned_resources()
        return own_index(), ray.get_gpu_ids(), os.environ["CUDA_VISIBLE_DEVICES"], held

    named = [call.options(**within(pg, index, num_gpus=1)).remote(look) for index in (0, 1)]
    expected = ray.get(named, timeout=60)
    refs = [call.options(**within(pg, num_gpus=1)).remote(lambda: gate(look())) for _ in range(2)]
    until_equal(gate.arrivals, 2)
    gate.open()
    assert sorted(ray.get(refs, timeout=60)) == expected


def test_a_removal_uses_a_retry_and_the_last_error_says_why(tmp_path):
    pg, gate = ready_group([CPU], name="named"), Gate(tmp_path)
    ref = call.options(**within(pg, max_retries=1)).remote(gate)
    for index in (0, 1):
        until_equal(gate.arrivals, index + 1)
        pg.add_bundles([CPU])
        pg.remove_bundles([index])
    with pytest.raises(TaskCancelledError, match=r"Bundle 1 of .* 'named' .* was removed while"):
        ray.get(ref, timeout=30)
    assert gate.arrivals() == 2


@pytest.mark.parametrize("in_a_job", [False, True])
def test_a_worker_that_is_ended_between_two_tasks_loses_none(cluster, tmp_path, in_a_job):
    """Its owner is stopped meanwhile, and what the worker owns would draw out a graceful exit."""
    owner = start_script(
        f"""
        gate, owner = Gate({str(tmp_path)!r}), os.getpid()

        def work(number):
            if number == 0 and not gate.arrivals():
                gate()
                os.kill(owner, signal.SIGSTOP)
                (gate.path / "pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
            return [ray.put(number), number]

        task = call if {in_a_job} else call.options(**within(ready_group([CPU])))
        refs = [task.remote(work, number) for number in range(30)]
        gate.open()
        print([number for _, number in ray.get(refs, timeout=60)])
        """,
        cluster.address,
        RAY_worker_lease_timeout_milliseconds="600000",
        **{protocol.JOB_VARIABLE: '{"limit": {"CPU": 1}}' * in_a_job},
    )
    try:
        path = tmp_path / "gate" / "pid"
        child = int(until(lambda: path.exists() and path.read_text(), 60))
        worker = psutil.Process(child).parent()
        until(lambda: worker.cmdline()[0].startswith("ray::IDLE"))
        time.sleep(0.2)  # It takes that title just before its task is over.
        worker.terminate()
        psutil.wait_procs([worker], timeout=1)
    finally:
        owner.send_signal(signal.SIGCONT)
    assert str(list(range(30))) in output_of(owner)  # Ray tells of the death there too.
    until(lambda: has_exited(child))


def test_a_preemption_uses_no_retry_and_nobody_is_told_of_a_lack_of_memory(cluster, tmp_path):
    output = run_script(
        f"""
        ray.init(address={cluster.address!r})
        pg = ready_group([{{"CPU": 8}}], preemptible=True, notice_s=0)
        gate, once = Gate({str(tmp_path)!r}), Gate({str(tmp_path)!r}, "once")
        patient = call.options(**within(pg, max_retries=1)).remote(gate, "done")
        impatient = call.options(**within(pg, max_retries=0)).remote(once)
        until(once.arrivals)
        for attempt in (1, 2):
            until_equal(gate.arrivals, attempt)
            ray.util.remove_placement_group(ready_group([{{"CPU": 1}}], priority=1))
        gate.open()
        assert ray.get(patient, timeout=60) == "done"
        with pytest.raises(ray.exceptions.TaskCancelledError, match="Bundle 0 .* was preempted"):
            ray.get(impatient)
        """
    )
    assert "runs again. Bundle 0 of placement group" in output and "was preempted" in output
    assert "oom" not in output.lower()


def test_the_autoscaler_is_shown_no_node_and_no_demand(tmp_path):
    pg, gate = ready_group([CPU]), Gate(tmp_path)
    refs = [call.options(**within(pg)).remote(gate) for _ in range(20)]
    until(lambda: "19 tasks" in pg.explain())
    # Once the backlog of these is there, so is any other.
    plain = [call.options(num_cpus=0, resources={"missing": 1}).remote(int) for _ in range(20)]
    until(lambda: sum(each.count for each in autoscaler_input().pending_resource_requests) >= 20)
    assert task_demand() == [{"missing": 1}]
    assert len(ray.nodes()) == len(autoscaler_input().node_states) == 1
    for each in plain:
        cancel_native(each)
    gate.open()
    ray.get(refs, timeout=60)


def test_a_new_process_needs_no_second_attempt():
    pg = ready_group([CPU])
    first = lambda: ray.get(call.options(**within(pg, max_retries=0)).remote(own_index))  # noqa: E731
    fresh = [Worker.options(num_cpus=0).remote() for _ in range(4)]
    assert ray.get([each.call.remote(first) for each in fresh], timeout=60) == [0] * 4


def test_an_owner_that_dies_frees_its_requests_and_leases(tmp_path):
    pg, gate, owner = ready_group([CPU] * 2), Gate(tmp_path), Worker.options(num_cpus=0).remote()
    run_in(owner, lambda: len([call.options(**within(pg)).remote(gate) for _ in range(9)]))
    until_equal(gate.arrivals, 2)
    os.kill(pid_of(owner), signal.SIGKILL)
    until_equal(lambda: [each.idle for each in pg.bundles()], [True, True])
    until_equal(pg.explain, "No bundle is waiting.")
    assert started(pg) and gate.arrivals() == 2


def assert_no_lease_is_out(pg):
    until_equal(lambda: {each.idle for each in pg.bundles()}, {True})
    markers = [f"bundle_group_{carrier}" for carrier in carriers(pg).values()]
    until_equal(lambda: set(map(free, markers)), {1000})


def test_a_drain_waits_for_the_leases_of_a_broker_that_was_killed(tmp_path):
    pg, gate = ready_group([CPU] * 2), Gate(tmp_path)
    task = call.options(**within(pg, max_retries=0))
    refs = [task.remote(lambda: gate(own_index())) for _ in range(6)]
    until_equal(gate.arrivals, 2)
    kill_broker()
    pg.remove_bundles([0], drain_timeout_s=float("inf"))
    pg.add_bundles([CPU])
    until_equal(gate.arrivals, 3, 60)
    until(lambda: "any-bundle tasks to end" in pg.explain())
    gate.open()
    assert ray.get(refs, timeout=60).count(0) == 1 and gate.arrivals() == 6
    until_equal(lambda: list(states(pg)), [1, 2])
    assert_no_lease_is_out(pg)


def test_no_task_fails_or_runs_twice_and_no_lease_leaks_whenever_the_broker_is_killed(tmp_path):
    pg, log, refs = ready_group([CPU] * 3), tmp_path / "log", []

    def note(number, *_):
        with log.open("a") as file:
            file.write(f"{number}\n")

    task = call.options(**within(pg, max_retries=0))
    for end in (kill_broker, keeper.kill_broker, kill_broker):
        # Each of those with a large argument takes a lease of its own.
        large = [[ray.put(bytes(200_000))][: n % 2] for n in range(200)]
        refs += [task.remote(note, len(refs) + n, *each) for n, each in enumerate(large)]
        ray.wait(refs, num_returns=len(refs) - 60, timeout=60)
        end()
        ray.get(refs, timeout=90)
    assert Counter(log.read_text().split()) == dict.fromkeys(map(str, range(600)), 1)
    assert_no_lease_is_out(pg)


def test_queued_tasks_follow_a_broker_that_lost_its_port(tmp_path, monkeypatch):
    pg, gate = ready_group([CPU]), Gate(tmp_path)
    blocker, _ = started(pg, 0)
    refs = [call.options(**within(pg, max_retries=0)).remote(gate, n) for n in range(5)]
    until(lambda: "5 tasks" in pg.explain())
    stop_service()
    keeper.kill_broker()
    monkeypatch.setenv(protocol.BROKER_PORT_VARIABLE, str(port := free_port()))
    launch.restart()
    until_equal(lambda: broker_link.stored_record().port, port)
    ray.kill(blocker)
    gate.open()
    assert ray.get(refs, timeout=60) == list(range(5))
    assert_no_lease_is_out(pg)


def test_tasks_that_each_have_a_name_are_counted_once():
    pg = ready_group([CPU])
    blocker, _ = started(pg, 0)
    refs = [call.options(**within(pg, name=f"task {n}")).remote(abs, n) for n in range(10)]
    until_equal(lambda: pg.explain(as_data=True)["waiting"]["tasks"], 10)
    ray.kill(blocker)
    assert ray.get(refs, timeout=60) == list(range(10))
