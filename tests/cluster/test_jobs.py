"""Unchanged programs under a limit, a priority and a queue."""

import itertools
import json
import threading
import types
from collections import Counter

from ray.exceptions import RayActorError, TaskUnschedulableError
from ray.util import scheduling_strategies as strategies

from tests.support import *

NODES = HEAD_AND_THREE_NODES
GPU = {"GPU": 1}


def node_named(name):
    return next(node["NodeID"] for node in ray.nodes() if node["Labels"].get("name") == name)


def stays(read, expected, for_s=1.0):
    until_equal(read, expected)
    time.sleep(for_s)
    assert read() == expected


def test_all_of_a_jobs_work_counts_against_its_limit_and_nothing_stays_held(jobs, tmp_path):
    job, gate = jobs(limit={"CPU": 4}), Gate(tmp_path)

    def begin(kept):
        kept.actor = Worker.remote()
        kept.group = ray.util.placement_group([CPU])
        ray.get([kept.actor.pid.remote(), kept.group.ready()])
        # From a task that needs nothing, in a process that never heard of the settings.
        nest = ray.remote(num_cpus=0)(lambda: ray.get([call.remote(gate, n) for n in range(5)]))
        kept.refs = nest.remote()

    job(begin)
    stays(gate.arrivals, 2)
    assert (job.held(), free()) == (4, 8)

    def at_the_limit(kept):
        with pytest.raises(ValueError, match="needs 5 CPU, and the job's limit is 4"):
            call.options(num_cpus=5).remote(int)
        assert run_in(kept.actor, ray.util.get_current_placement_group) is None
        assert list(ray.util.placement_group_table()) == [kept.group.id.hex()]
        until(lambda: "CPU" not in ray.available_resources())
        return ray.get(call.options(num_cpus=0).remote(int)), ray.cluster_resources()["CPU"]

    assert job(at_the_limit) == (0, 4)
    job.set(limit={"CPU": 6})
    stays(gate.arrivals, 4)
    gate.open()
    assert job(lambda kept: ray.get(kept.refs)) == list(range(5))
    until_equal(job.held, 2)
    job(lambda kept: (ray.kill(kept.actor), ray.util.remove_placement_group(kept.group)))
    until_equal(free, 12)


def test_programs_that_finish_on_a_cluster_of_the_limits_size_finish(jobs, tmp_path):
    job, gate = jobs(limit={"CPU": 4, "GPU": 2}), Gate(tmp_path)

    def parents_of_larger_children(kept):
        def parent(number):
            gate()
            return ray.get(call.options(num_cpus=2).remote(abs, -number))

        return ray.get([call.remote(parent, number) for number in range(4)])

    job.start(parents_of_larger_children)
    until_equal(gate.arrivals, 4)
    gate.open()
    assert job.result() == [0, 1, 2, 3]

    def other_ways_to_block(kept):
        whole = call.options(num_cpus=4)

        def chain(depth):
            return depth and 1 + ray.get(call.options(num_cpus=2).remote(chain, depth - 1))

        def polls():
            ref = whole.remote(int, 1)
            while not ray.wait([ref], timeout=0.005)[0]:
                pass
            return 1

        def streams():
            return len(list(ray.remote(num_cpus=4)(lambda: (yield 1)).remote()))

        def waits_for_an_actor():
            return run_in(Worker.options(num_cpus=4).remote(), int, 1)

        def waits_for_a_group():
            ray.get((group := ray.util.placement_group([{"CPU": 4}])).ready())
            ray.util.remove_placement_group(group)
            return 1

        found = [ray.get(call.remote(chain, 3))]
        for each in (polls, streams, waits_for_an_actor, waits_for_a_group):
            found.append(ray.get(call.remote(each)))
        for each in (polls, waits_for_an_actor, waits_for_a_group):
            found.append(ray.get(call.options(num_gpus=1).remote(each)))
        return found

    def a_parent_awaits_an_actor_of_its_own_size(_kept):
        size = {"num_cpus": 2, "num_gpus": 1}
        parent = call.options(**size)
        return ray.get(parent.remote(lambda: run_in(Worker.options(**size).remote(), int, 1)))

    def a_detached_actor_awaits_work_that_needs_its_room(kept):
        @ray.remote(num_gpus=2, lifetime="detached")
        class Server:
            def __init__(self, weights):
                self.weights = weights

            def read(self):
                return self.weights

        prepared = call.remote(time.sleep, 1)
        server = Server.remote(call.options(num_gpus=2).remote(lambda _: 5, prepared))
        found = ray.get(server.read.remote())
        ray.kill(server)
        return found

    assert job(other_ways_to_block) == [3] + [1] * 7
    assert job(a_detached_actor_awaits_work_that_needs_its_room) == 5
    job.set(limit={"CPU": 2})
    assert job(a_parent_awaits_an_actor_of_its_own_size) == 1
    until_equal(free, 12)


def test_a_task_whose_other_thread_waits_lends_nothing_as_natively(jobs, tmp_path):
    def submit(kept, gate, count):
        def task():
            ref = call.options(num_cpus=0).remote(until, (gate.path / "open").exists, 120)
            threading.Thread(target=ray.get, args=[ref]).start()
            gate()

        kept.refs = [call.options(num_cpus=4).remote(task) for _ in range(count)]

    native, kept = Gate(tmp_path, "native"), types.SimpleNamespace()
    submit(kept, native, 4)
    stays(native.arrivals, 3, for_s=3)
    native.open()
    ray.get(kept.refs)
    jobs(limit={"CPU": 4})(submit, gate := Gate(tmp_path), 2)
    stays(gate.arrivals, 1, for_s=3)


def test_a_preempted_actor_that_is_killed_asks_for_no_more_room(jobs):
    job = jobs(preemptible=True, notice_s=0)

    def begin(kept):
        pid_of(actor := Worker.options(num_gpus=2, max_restarts=-1).remote())
        kept.actor = actor

    job(begin)
    ready_group([{"GPU": 2}], priority=1)
    until_equal(lambda: list(states(job.group).values()), ["PENDING"])
    job(lambda kept: ray.kill(kept.actor))
    until_equal(lambda: states(job.group), {})


def test_strategies_and_selectors_mean_what_they_do_natively(jobs, tmp_path):
    b, c, gone = node_named("b"), node_named("c"), ray.NodeID.from_random().hex()
    affinity, labels = (
        strategies.NodeAffinitySchedulingStrategy,
        strategies.NodeLabelSchedulingStrategy,
    )
    choices = [
        {"scheduling_strategy": affinity(b, soft=False)},
        {"scheduling_strategy": affinity(c, soft=True)},
        {"scheduling_strategy": affinity(c, soft=True, _spill_on_unavailable=True)},
        {"scheduling_strategy": affinity(gone, soft=True), "num_gpus": 1},
        {
            "scheduling_strategy": labels(
                {"rack": strategies.NotIn("1"), "name": strategies.Exists()}
            )
        },
        {
            "scheduling_strategy": labels(
                {"rack": strategies.In("1")}, soft={"name": strategies.In("b")}
            )
        },
        {"label_selector": {"rack": "2"}},
        {"label_selector": {"rack": "9"}, "fallback_strategy": [{"label_selector": {"name": "b"}}]},
    ]

    def where(_kept, gate):
        until_equal(free, 12)
        found = [ray.get(call.options(**each).remote(own_node)) for each in choices]
        for each in ({}, {"lifetime": "detached"}):
            actor = Worker.options(**choices[1], **each).remote()
            found.append(run_in(actor, own_node))
            ray.kill(actor)
        with pytest.raises(TaskUnschedulableError):
            ray.get(call.options(scheduling_strategy=affinity(gone, soft=False)).remote(int))
        seen = ray.get(
            call.options(num_gpus=1, num_cpus=2).remote(
                lambda: (
                    len(ray.get_gpu_ids()),
                    ray.get_runtime_context().get_assigned_resources()["CPU"],
                )
            )
        )
        until_equal(free, 12)
        # Two nodes would hold them. One after another, they might each reuse the last one's room.
        spread = call.options(scheduling_strategy="SPREAD")
        refs = [spread.remote(lambda: gate(own_node())) for _ in range(6)]
        until_equal(gate.arrivals, 6, 60)
        gate.open()
        nodes = set(ray.get(refs))
        return found, len(nodes), seen

    assert jobs()(where, Gate(tmp_path)) == where(None, Gate(tmp_path, "native"))


def test_a_higher_priority_takes_tasks_room_and_then_actors_and_all_come_back(jobs, tmp_path):
    job, gate = jobs(priority=-1, preemptible=True, notice_s=1), Gate(tmp_path)

    def fill(kept):
        kept.actors = [Worker.options(max_restarts=-1, max_task_retries=-1).remote() for _ in "ab"]
        kept.mortal = Worker.options(num_cpus=2).remote()
        pids = list(map(pid_of, [*kept.actors, kept.mortal]))
        # A preemption uses none of a task's retries.
        kept.refs = [call.options(num_cpus=2, max_retries=1).remote(gate, n) for n in range(4)]
        return pids

    pids = job(fill)
    until_equal(gate.arrivals, 4)
    for arrivals in (4, 8):
        until_equal(gate.arrivals, arrivals)
        began = time.time()
        rival = ready_group([{"CPU": 2}] * 4)
        assert time.time() - began >= 1
        assert not any(map(has_exited, pids))
        if arrivals == 4:
            ray.util.remove_placement_group(rival)
    assert rival.wait(30, bundles=rival.add_bundles([CPU] * 4))
    until(lambda: all(map(has_exited, pids)))
    ray.util.remove_placement_group(rival)
    gate.open()

    def afterwards(kept):
        with pytest.raises(RayActorError) as raised:
            pid_of(kept.mortal)
        return ray.get(kept.refs), len(set(map(pid_of, kept.actors))), raised.value.preempted

    assert job(afterwards) == ([0, 1, 2, 3], 2, True)


def test_a_bundle_of_its_own_group_comes_back_under_its_old_index(jobs):
    job, specs = jobs(preemptible=True, notice_s=0), [{"CPU": 1, "GPU": 1}, {"GPU": 1}, CPU]

    def begin(kept):
        ray.get((group := ray.util.placement_group(specs)).ready())
        kept.group, again = group, {"max_restarts": -1, "max_task_retries": -1, "num_cpus": 0}
        kept.actors = [started(group, index, num_gpus=0.5, **again)[0] for index in (0, 1)]

    def seen(kept):
        table = ray.util.placement_group_table(kept.group)
        assert kept.group.bundle_specs == specs
        assert (table["bundles"], kept.group.bundle_count) == (dict(enumerate(specs)), 3)
        return table["state"], [bool(node) for node in table["bundles_to_node_id"].values()]

    def submit_meanwhile(kept):
        there = within(kept.group, 0, num_gpus=0.25, num_cpus=0.5)
        kept.ref, kept.late = (
            call.options(**there).remote(ray.get_gpu_ids),
            Worker.options(**there).remote(),
        )
        with pytest.raises(ValueError, match="cannot fit"):
            call.options(**within(kept.group, 1)).remote(int)

    def devices(kept):
        first, second = (run_in(each, ray.get_gpu_ids) for each in kept.actors)
        assert first == ray.get(kept.ref) == run_in(kept.late, ray.get_gpu_ids) != second
        ray.kill(kept.late)

    job(begin)
    for _ in range(2):
        rival = ready_group([GPU, GPU], priority=1)
        assert job(seen) == ("RESCHEDULING", [False, False, True])
        job(submit_meanwhile)
        ray.util.remove_placement_group(rival)
        job(devices)
        assert job(seen) == ("CREATED", [True] * 3)


def test_actors_that_are_preempted_while_their_processes_start_fare_as_running_ones(jobs, tmp_path):
    job, gate = jobs(preemptible=True, notice_s=0), Gate(tmp_path)
    # A worker imports this first. Only those of the actors stop, as the leases' have no such path.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, pathlib, sys, time\n"
        "if sys.orig_argv[1].endswith('default_worker.py'):\n"
        f"    gate = pathlib.Path({str(gate.path)!r})\n"
        "    (gate / f'arrived-{os.getpid()}').touch()\n"
        "    while not (gate / 'open').exists(): time.sleep(0.02)\n"
    )

    def begin(kept):
        slow = {"num_cpus": 0, "num_gpus": 1, "runtime_env": {"env_vars": {"PYTHONPATH": path}}}
        kept.restarts = Worker.options(max_restarts=1, max_task_retries=-1, **slow).remote()
        kept.dies = Worker.options(**slow).remote()

    def after(kept):
        with pytest.raises(RayActorError) as raised:
            pid_of(kept.dies)
        return raised.value.preempted, len(run_in(kept.restarts, ray.get_gpu_ids))

    path = str(tmp_path)
    job(begin)
    until_equal(gate.arrivals, 2)
    rival = rpg.placement_group([{"GPU": 2}], priority=1)
    stays(lambda: list(states(job.group).values()).count("DRAINING"), 2)
    gate.open()
    assert rival.wait(30)
    ray.util.remove_placement_group(rival)
    assert job(after) == (True, 1)


def test_a_rival_that_comes_as_actors_are_placed_gets_its_room_and_they_all_return(jobs):
    job, half = jobs(preemptible=True, notice_s=0), {"GPU": 0.5}
    rival = rpg.placement_group([], priority=1)

    def begin(kept, lifetime=None):
        lasting = {"max_restarts": 1, "max_task_retries": -1, "lifetime": lifetime}
        kept.actors = [Worker.options(num_cpus=0, num_gpus=0.5, **lasting).remote() for _ in "abc"]

    def end(kept):
        pids = {pid_of(each) for each in kept.actors}
        for each in kept.actors:
            ray.kill(each)
        return len(pids)

    assert (job(begin), job(end)) == (None, 3)
    for lifetime, placed in itertools.product((None, "detached"), (0.5, 1, 1.5)):
        until_equal(lambda: job.held("GPU"), 0)
        job.start(begin, lifetime)
        deadline = time.monotonic() + 30
        while job.held("GPU") < placed:  # The moment lasts only some milliseconds.
            assert time.monotonic() < deadline
        indexes = rival.add_bundles([half] * 4)
        assert rival.wait(25), rival.explain()  # Sooner than the end of a back-off.
        rival.remove_bundles(indexes)
        assert (job.result(), job(end)) == (None, 3)


def test_a_queue_within_its_guarantee_takes_back_what_a_job_has_borrowed(jobs, tmp_path):
    rpg.set_queues({"team": {"guarantee": {"CPU": 8}}, "batch": {"limit": {"CPU": 10}}})
    borrowing, owning = Gate(tmp_path, "borrowing"), Gate(tmp_path, "owning")

    def submit(kept, gate, count):
        kept.refs = [call.options(num_cpus=2).remote(gate, n) for n in range(count)]

    borrower, owner = jobs(queue="batch", preemptible=True, notice_s=0), jobs(queue="team")
    borrower(submit, borrowing, 6)
    stays(borrowing.arrivals, 5)
    owner(submit, owning, 5)
    stays(owning.arrivals, 4)  # It is not preemptible, so it may not borrow.
    assert (borrower.held(), owner.held()) == (4, 8)
    open_gates()
    assert [each(lambda kept: sum(ray.get(kept.refs))) for each in (borrower, owner)] == [15, 10]
    for each in (borrower, owner):
        each.end()


def test_the_limit_and_every_result_outlast_the_broker_and_the_service(jobs, tmp_path):
    job, gate = jobs(limit={"CPU": 3}), Gate(tmp_path)

    def submit(kept):
        kept.pid = pid_of(actor := Worker.remote())
        kept.actor, kept.refs = (
            actor,
            [call.options(max_retries=0).remote(gate, n) for n in range(6)],
        )

    job(submit)
    until_equal(gate.arrivals, 2)
    broker = kill_broker()
    kill_service()
    until(lambda: broker_link.stored_record().pid != broker, 60)
    stays(gate.arrivals, 2, for_s=3)
    assert job.held() == 3
    gate.open()
    assert job(lambda kept: (ray.get(kept.refs), pid_of(kept.actor) - kept.pid)) == ([*range(6)], 0)
    until_equal(job.held, 1)


def test_a_killed_job_keeps_only_its_detached_actor_which_stays_within_the_limit(jobs, tmp_path):
    job, gate, later = jobs(limit={"CPU": 4}), Gate(tmp_path), Gate(tmp_path, "later")

    def submit(kept):
        pid_of(Worker.options(name="kept", lifetime="detached", num_cpus=2).remote())
        kept.group = ray.util.placement_group([CPU])
        kept.group.wait(30)
        kept.work = [call.remote(gate) for _ in range(3)], Worker.options(num_cpus=2).remote()

    job(submit)
    until_equal(gate.arrivals, 1)
    job.driver.kill()
    until_equal(free, 10)
    survivor = ray.get_actor("kept")
    ref = survivor.call.remote(lambda: ray.get([call.remote(later, 1) for _ in range(3)]))
    stays(later.arrivals, 2)
    later.open()
    assert ray.get(ref) == [1, 1, 1]
    ray.kill(survivor)
    until_equal(natives, {})


def test_it_is_one_row_and_the_commands_take_its_id(jobs, cli, tmp_path):
    rpg.set_queues({"batch": {"limit": {"CPU": 12}}})
    job, gate = jobs(queue="batch", preemptible=True, limit={"CPU": 3}), Gate(tmp_path)

    def submit(kept):
        kept.groups = [ray.util.placement_group([CPU], name=name) for name in "ab"]
        ray.get([each.ready() for each in kept.groups])
        kept.refs = [call.remote(gate) for _ in range(3)]

    job(submit)
    until_equal(gate.arrivals, 1)
    name = f"job-{job.id}"
    (row,) = json.loads(cli("list", "--format", "json"))
    assert (row["name"], row["resources"], row["limit"]) == (name, {"CPU": 3}, {"CPU": 3})
    top = json.loads(cli("top", "--format", "json"))
    holders = Counter(id for node in top["nodes"] for id in node["held"])
    assert {*holders, *(each["id"] for each in top["groups"])} == {job.group_id}
    assert len(top["queue"]) == 1
    assert name in cli("top")
    assert "limit" in cli("explain", job.id).splitlines()[1]
    assert "limit {'CPU': 5}" in cli("set", job.id, "--limit", "CPU=5", "--priority", "2")
    until_equal(gate.arrivals, 3)
    assert job(lambda kept: kept.groups[0].sharing["priority"]) == 2
    assert [each.event for each in rpg.history(job.id)][:2] == ["GROUP_CREATED", "SETTINGS_CHANGED"]
    assert name in cli("history", job.id)
    until(lambda: name in cli("usage", "--by", "group"))
    assert cli("usage", "--by", "group").count(name) == 1
    ready_group([], name="plain")
    assert "Only a job" in cli("set", "plain", "--limit", "CPU=1", code=2)


def test_run_gives_its_settings_and_passes_on_signals_and_the_exit_code(clean):
    program = """
import signal, sys, time, ray
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
print(ray.get(ray.remote(lambda: ray.cluster_resources()["CPU"]).remote()), flush=True)
time.sleep(60)
"""
    options = "--priority", "-1", "--notice", "1m", "--limit", "CPU=2,GPU=0"
    with subprocess.Popen(
        [*CLI, "run", *options, "--", sys.executable, "-c", program],
        env=os.environ
        | {"RAY_ADDRESS": clean.address, protocol.JOB_VARIABLE: '{"preemptible": true}'},
        stdout=subprocess.PIPE,
        text=True,
    ) as run:
        assert float(run.stdout.readline()) == 2
        (group_id,) = filter(ids.is_work_group, natives())
        assert rpg.ResizablePlacementGroup.from_hex(group_id).sharing == {
            "priority": -1,
            "preemptible": True,
            "min_bundles": 0,
            "notice_s": 60,
            "limit": {"CPU": 2, "GPU": 0},
        }
        run.send_signal(signal.SIGUSR1)
    assert run.returncode == 7
    missing = subprocess.run([*CLI, "run", "no-such-program"], capture_output=True, text=True)
    assert (missing.returncode, "Cannot run" in missing.stderr) == (127, True)


def test_a_job_whose_queue_does_not_exist_runs_nothing(jobs):
    def submit(_kept):
        for _ in range(2):
            with pytest.raises(ValueError, match="nowhere"):
                call.remote(int)

    jobs(queue="nowhere")(submit)
