"""Each step is applied once, whatever goes wrong in it."""

import random

import torch.distributed as dist

from ray_pg_resize.torch import coordinator, messages, worker
from tests.training.support import *

NODES = TWO_NODES
pytestmark = pytest.mark.usefixtures("clean")


@pytest.mark.parametrize("seed", range(int(os.environ.get("TRAINING_SEEDS", 1))))
def test_workers_are_killed_at_random_points_of_a_step(tmp_path, seed):
    chance = random.Random(seed)
    points = chance.sample(["before", "during", "after", "end"], 4)
    plan = {
        number: (point, chance.random(), chance.random() / 500)
        for number, point in zip(chance.sample(range(40), 4), points, strict=True)
    }

    def at(point, step):
        when, which, delay_s = plan.get(getattr(step, "number", None), (None, 0, 0))
        mine = point == when or (point, when) == ("before", "during")
        if mine and step.rank == int(which * step.world_size) and once(tmp_path, step.number):
            threading.Timer(delay_s, die).start() if when == "during" else die()

    training = Training(ready_group([CPU] * 4), tmp_path, 40, at, min_workers=2)
    assert_as_alone(training.result(), 40)
    assert len(list(tmp_path.glob("once-*"))) == 4 and len(training.pids()) <= 8


def test_a_collective_that_succeeds_on_only_some_ranks(tmp_path):
    def at(point, step):
        fails = {3: [0], 6: [1], 9: [0, 1], 11: [0]}.get(getattr(step, "number", None), [])
        if point == "before" and step.rank in fails and once(tmp_path, (step.number, step.rank)):
            real = dist.all_reduce

            def succeeds_elsewhere(*args, **kwargs):
                dist.all_reduce = real
                real(*args, **kwargs).wait()
                raise RuntimeError("connection reset")

            dist.all_reduce = succeeds_elsewhere

    training = Training(ready_group([CPU] * 2), tmp_path, 12, at)
    assert_as_alone(training.result(), 12)
    assert len(training.pids()) == 2
    assert [sum(each[0] == n for each in training.attempts()) for n in (3, 9, 11)] == [2, 4, 2]


def test_a_step_is_undone_when_users_own_collective_fails_after_the_update(tmp_path):
    def at(point, step):
        if point == "end":
            if step.number == 5 and step.rank == 1 and once(tmp_path, "kill"):
                die()
            dist.all_reduce(total := torch.ones(1))
            assert total == step.world_size

    training = Training(ready_group([CPU] * 2), tmp_path, 10, at)
    assert_as_alone(training.result(), 10)
    assert training.repeats() == [5] and len(training.pids(rank=0)) == 1


@pytest.mark.slow
def test_a_frozen_worker_is_killed_after_the_time_out_and_no_other(tmp_path, capsys):
    def at(point, step):
        if point == "before" and (step.number, step.rank) == (5, 0) and once(tmp_path, "freeze"):
            os.kill(os.getpid(), signal.SIGSTOP)

    training = Training(ready_group([CPU] * 3), tmp_path, 10, at, timeout_s=5)
    assert_as_alone(training.result(), 10)
    assert len(training.pids(step=0) & training.pids(step=9)) == 2
    assert capsys.readouterr().err.count("hangs") == 1


def test_survivors_do_not_wait_for_the_time_out_once_ray_knows_of_a_loss(tmp_path):
    def at(point, step):
        if point == "before" and (step.number, step.rank) == (5, 1) and once(tmp_path, "freeze"):
            # Its sockets stay open, as those of a machine that has lost its power seem to.
            if os.fork() == 0:
                os.setsid()
                (tmp_path / "child").write_text(str(os.getpid()))
                time.sleep(300)
            until((tmp_path / "child").exists)
            ray.kill(ray.get_runtime_context().current_actor)
            time.sleep(300)

    training = Training(ready_group([CPU] * 2), tmp_path, 10, at, timeout_s=3600)
    try:
        assert_as_alone(training.result(), 10)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(int((tmp_path / "child").read_text()), signal.SIGKILL)


def test_broken_connections_to_the_driver_cost_no_worker_and_no_step(tmp_path):
    training = Training(ready_group([CPU] * 2), tmp_path, 300, slow=True)
    pids = training.reach(2)
    assert all(map(break_connections_to, pids))
    assert_as_alone(training.result(), 300)
    assert (training.pids(), training.repeats()) == (set(pids), [])


def test_a_worker_that_dies_while_the_group_forms_holds_nobody_up(tmp_path):
    def at(point, step):
        if point == "end" and (step.number, step.rank) == (4, 1):
            dist.init_process_group = lambda *_, **__: die()

    pg = ready_group([CPU] * 2)
    training = Training(pg, tmp_path, 5, at, timeout_s=3600)
    assert_as_alone(training.result(), 5)


@pytest.mark.slow
def test_the_result_is_rank_0s_even_if_that_dies_after_the_loop(tmp_path):
    def at(point, run):
        if point == "result" and run.rank == 0 and once(tmp_path, "kill"):
            die()

    training = Training(ready_group([CPU]), tmp_path, 5, at)
    assert_as_alone(training.result(), 5)
    assert len(training.attempts()) == 5


@pytest.mark.slow
def test_a_worker_that_always_dies_at_one_step_ends_the_run(tmp_path, monkeypatch, capsys):
    def at(point, step):
        if step.number == 7:
            until((tmp_path / "saved" / "checkpoint.pt").exists)
            die()

    monkeypatch.setattr(coordinator, "MOST_SETBACKS", 2)
    options = {"checkpoint_dir": tmp_path / "saved", "checkpoint_every": 5}
    training = Training(ready_group([CPU]), tmp_path, 10, at, **options)
    with pytest.raises(RuntimeError, match="bundle 0 was lost 2 times"):
        training.result()
    assert [each[0] for each in training.attempts()][:11] == [*range(8), 5, 6, 7]
    assert "no worker with the state is left; resuming" in capsys.readouterr().err


def test_a_driver_that_is_killed_in_mid_write_leaves_the_previous_checkpoint(cluster, tmp_path):
    code = f"""
        import resource
        from tests.training.support import *

        def train(run):
            tally = Tally()
            for step in run.steps(10, state=[tally]):
                until(lambda: not step.number or os.path.exists("{tmp_path}/checkpoint.pt"))
                tally.numbers.append(bytes(2_000_000 * step.number))

        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # A write past the limit now kills.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
        rtorch.run(train, ready_group([CPU]), checkpoint_dir="{tmp_path}", checkpoint_every=1)
    """
    script = start_script(code, cluster.address)
    _, errors = script.communicate(timeout=120)
    assert script.returncode == -signal.SIGXFSZ, errors
    assert (tmp_path / "checkpoint.partial").stat().st_size == 1_000_000
    saved = torch.load(tmp_path / "checkpoint.pt", weights_only=False)
    assert saved == {"step": 1, "state": [{"numbers": [b""]}], "trainable": []}


def test_a_worker_that_the_driver_has_not_heard_of_holds_up_no_drain():
    pg = ready_group([CPU])
    with rpg.ActorGroup(pg, worker.Trainer, messages.Settings(300, None, None)) as workers:
        workers.members(at_least=1, timeout_s=60)
        pg.remove_bundles([0], drain_timeout_s=3600)
        until_equal(pg.bundles, [])
