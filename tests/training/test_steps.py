"""What a function can do in and around its steps, and what it is told when it cannot."""

import torch.distributed as dist

from tests.training.support import *

NODES = ONE_NODE
pytestmark = pytest.mark.usefixtures("clean")


def test_gradients_become_their_plain_mean_in_their_own_type():
    kinds = torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64

    def train(run):
        torch.manual_seed(os.getpid())
        model = torch.nn.ParameterList([torch.rand(2, dtype=kind) for kind in (*kinds, *kinds[:2])])
        *each_kind, one_ranks, unused = model
        seen = []
        for step in run.steps(100, state=model):
            with step:
                for each in each_kind:
                    values = [40960 + 8192 * step.rank, 1 + 2**-40 * step.rank]
                    each.grad = torch.tensor(values, dtype=each.dtype)
                one_ranks.grad = torch.ones_like(one_ranks) if step.rank else None
                step.average_gradients(model)
                seen = [None] * step.world_size
                dist.all_gather_object(seen, (step.local_rank, unused.tolist()))
                break
        listening = {each.laddr.ip for each in psutil.Process().net_connections() if not each.raddr}
        return [each.grad for each in model], seen, dist.get_backend(), str(run.device), listening

    gradients, seen, *where, listening = rtorch.run(train, ready_group([CPU] * 2))
    expected = [torch.tensor([45056, 1 + 2**-41], dtype=kind) for kind in kinds]
    halves = torch.full([2], 0.5, dtype=torch.float64)
    torch.testing.assert_close(gradients, [*expected, halves, None], rtol=0, atol=0)
    assert seen == [(0, seen[0][1]), (1, seen[0][1])]
    assert where == ["gloo", "cpu"]
    assert {each.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}


def test_an_exception_ends_the_run_as_itself_and_leaves_no_actor(tmp_path):
    class DivergedError(RuntimeError):
        pass

    def at(point, step):
        if (step.number, step.rank) == (3, 1):
            raise DivergedError("the loss is nan")

    pg = ready_group([CPU] * 2)
    with pytest.raises(DivergedError, match=r"^the loss is nan$") as raised:
        Training(pg, tmp_path, 10, at).result()
    assert "in at" in str(raised.value.__cause__)
    until(lambda: len(pg.bundles(idle=True)) == 2)


@pytest.mark.parametrize("how", ["stop", pytest.param("break", marks=pytest.mark.slow)])
def test_any_rank_can_end_the_loop_for_all(how, capsys):
    def train(run):
        tally = Tally()
        for step in run.steps(100, state=[tally]):
            with step:
                tally.numbers.append(step.number)
                dist.barrier()
                step.average_gradients(torch.nn.Linear(1, 1))
                if (step.number, step.rank) == (2, 1):
                    if how == "break":
                        break
                    step.stop()
        if how == "stop":
            dist.barrier()
        return run.rank, tally.numbers

    assert rtorch.run(train, ready_group([CPU] * 2), timeout_s=3600) == (0, [0, 1, 2])
    shown = capsys.readouterr().err
    assert "Stopped at step 3 of 100." in shown and "Paused" not in shown


def test_no_rank_keeps_a_step_beyond_the_one_that_was_made_the_last():
    def train(run):
        tally = Tally()
        for step in run.steps(100, state=[tally]):
            with step:
                tally.numbers.append(step.number)
                if step.number == 2:  # The next one needs no other rank.
                    step.average_gradients(torch.nn.Linear(1, 1))
                    if step.rank == 1:
                        step.stop()
        return tally.numbers

    assert rtorch.run(train, ready_group([CPU] * 2), timeout_s=3600) == [0, 1, 2]


@pytest.mark.parametrize(
    "habit",
    [
        "plain",
        "updates after the block",
        "fused",
        pytest.param("writes to data early", marks=pytest.mark.slow),
        pytest.param("writes to data late", marks=pytest.mark.slow),
    ],
)
def test_a_failed_step_leaves_no_trace_in_the_state(habit):
    updates_after_the_block = habit in ("updates after the block", "fused")

    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.BatchNorm1d(2))
        model.double()
        model.register_buffer("passes", torch.zeros(()), persistent=False)
        optimizer = torch.optim.Adam(
            model.parameters(), lr=torch.tensor(0.1), fused=habit == "fused"
        )
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return model, optimizer, schedule, torch.amp.GradScaler("cpu", 4)

    def work(state, number, step, average):
        model, optimizer, schedule, scaler = state
        with step:
            model.passes = model.passes + 1
            if habit == "writes to data early":
                model[0].weight.data.add_(0.5)
            inputs = torch.randn(4, 2, generator=torch.Generator().manual_seed(number)).double()
            scaler.scale(model(inputs).sin().sum()).backward()
            scaler.unscale_(optimizer)
            model.eval()
            average(model)
            model.train()
            if not updates_after_the_block:
                optimizer.step()
            scaler.update()
        if updates_after_the_block:
            optimizer.step()
        if habit == "writes to data late":
            model[0].weight.data.add_(0.5)
        optimizer.zero_grad()
        schedule.step()
        return model.state_dict(), model.passes, schedule.get_last_lr()

    def train(run):
        state, real = build(), dist.all_reduce

        def fails_once(*_, **__):
            dist.all_reduce = real
            raise RuntimeError("connection reset")

        attempts = 0
        for attempts, step in enumerate(run.steps(5, state), 1):
            if attempts == 3:
                dist.all_reduce = fails_once
            result = work(state, step.number, step, step.average_gradients)
        return attempts, result

    state = build()
    *_, expected = [work(state, number, contextlib.nullcontext(), id) for number in range(5)]
    torch.testing.assert_close(rtorch.run(train, ready_group([CPU])), (6, expected))


def test_a_newcomer_trains_the_parameters_that_the_others_do():
    def train(run):
        model, frozen = torch.nn.Linear(1, 1), []
        for step in run.steps(10**6, state=[model]):
            with step:
                if step.number == 0:
                    model.bias.requires_grad_(False)
                    rpg.get_current_placement_group().resize(2)
                step.average_gradients(model)
                time.sleep(0.05)
                if step.world_size == 2:
                    frozen = [None] * 2
                    dist.all_gather_object(frozen, not model.bias.requires_grad)
                    step.stop()
        return frozen

    assert rtorch.run(train, ready_group([CPU])) == [True, True]


def test_gradients_cannot_be_accumulated_across_steps():
    def train(run):
        model = torch.nn.Linear(1, 1)
        for step in run.steps(4, state=[model]):
            with step:
                model(torch.ones(1)).backward()

    with pytest.raises(RuntimeError, match="accumulate them within one step"):
        rtorch.run(train, ready_group([CPU]))


def test_mistakes_in_the_function_are_named():
    def train(run):
        def refused(error, text, function, *args):
            with pytest.raises(error, match=text):
                function(*args)

        model = torch.nn.Embedding(2, 2, sparse=True)
        refused(RuntimeError, "no rank until", lambda: run.rank)
        refused(ValueError, "Invalid count -1", run.steps, -1, [])
        refused(TypeError, "but a Tensor does not", run.steps, 1, [torch.ones(1)])
        refused(ValueError, "lazy parameters", run.steps, 1, [torch.nn.LazyLinear(1)])
        for step in run.steps(1, state=[model]):
            refused(RuntimeError, "inside `with step:`", step.average_gradients, model)
            with step:
                model(torch.tensor(0)).sum().backward()
                refused(TypeError, "sparse", step.average_gradients, model)
                refused(TypeError, "Modules", step.average_gradients, model.parameters())
                model.zero_grad()
        refused(RuntimeError, "only once", run.steps, 1, [])
        sys.exit(3)

    with pytest.raises(RuntimeError, match=r"raised SystemExit\(3\)"):
        rtorch.run(train, ready_group([CPU]))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose GPUs are only numbers")
def test_a_bundle_with_a_gpu_asks_for_nccl():
    pg = ready_group([{"GPU": 1}])
    with pytest.raises(RuntimeError, match=r"NCCL needs a GPU.*backend='gloo'"):
        rtorch.run(print, pg)
    assert rtorch.run(lambda run: len(list(run.steps(2, []))), pg, backend="gloo") == 2


def test_bad_arguments_are_refused_before_any_worker_starts(tmp_path):
    pg = rpg.placement_group([])
    (tmp_path / "checkpoint.pt").write_bytes(b"cut short")
    for error, text, options in [
        (ValueError, "Invalid min_workers 0", {"min_workers": 0}),
        (TypeError, "min_workers must be an int", {"min_workers": "2"}),
        (ValueError, "Invalid timeout_s nan", {"timeout_s": float("nan")}),
        (ValueError, "Invalid checkpoint_every 0", {"checkpoint_every": 0}),
        (ValueError, "Invalid backend 'mpi'", {"backend": "mpi"}),
        (ValueError, "a folder on the driver's machine", {"checkpoint_dir": "s3://bucket/run"}),
        (ValueError, r"Cannot resume from .*checkpoint\.pt", {"checkpoint_dir": tmp_path}),
        (FileExistsError, r"checkpoint\.pt", {"checkpoint_dir": tmp_path / "checkpoint.pt"}),
    ]:
        with pytest.raises(error, match=text):
            rtorch.run(print, pg, **options)
    with pytest.raises(TypeError, match="group must come from"):
        rtorch.run(print, None)
    with pytest.raises(TypeError, match="plain function"):
        rtorch.run(pg, print)
