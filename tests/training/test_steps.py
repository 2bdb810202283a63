"""What a function can do in and around its steps, and what it is told when it cannot."""

import random

import numpy as np
from torchdata.stateful_dataloader import StatefulDataLoader

from ray_pg_resize.torch import nccl
from tests.training.support import *

NODES = ONE_NODE
pytestmark = pytest.mark.usefixtures("clean")


def test_gradients_that_no_model_made_become_their_plain_mean_in_their_own_type():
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


@pytest.mark.parametrize("fused", [False, True])
def test_a_failed_step_leaves_no_trace_in_the_state(fused):
    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.BatchNorm1d(2))
        model.double()
        model.register_buffer("passes", torch.zeros(()), persistent=False)
        optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1), fused=fused)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return model, optimizer, schedule, torch.amp.GradScaler("cpu", 4)

    def work(state, number, step, average):
        model, optimizer, schedule, scaler = state
        with step:
            with torch.inference_mode():
                model.passes = model.passes + 1
            if number == 2:
                optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 1})
                schedule.base_lrs.append(1)
            model[0].weight.data.add_(0.5)
            inputs = torch.randn(4, 2, generator=torch.Generator().manual_seed(number)).double()
            scaler.scale(model(inputs).sin().sum()).backward()
            scaler.unscale_(optimizer)
            model.eval()
            average(model)
            model.train()
            if not fused:
                optimizer.step()
            scaler.update()
        if fused:
            optimizer.step()
        model[0].weight.data.mul_(0.5)
        optimizer.zero_grad()
        schedule.step()
        return model.state_dict(), model.passes, schedule.get_last_lr()

    def train(run):
        def fails(_):
            raise dist.DistNetworkError("connection reset")

        state, attempts = build(), 0
        for attempts, step in enumerate(run.steps(5, state), 1):
            average = fails if attempts == 3 else step.average_gradients
            result = work(state, step.number, step, average)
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


def test_settings_and_generators_are_one_processs_through_a_join_and_a_retry(tmp_path):
    def train(run):
        model, optimizer = regression()
        group, own = optimizer.param_groups[0], np.random.default_rng(1)
        random.seed(2)
        np.random.seed(3)
        for step in run.steps(12, state=[model, optimizer, own]):
            with step:
                grow_at(step, 3, 2)
                group["lr"] *= 0.9
                rows = (
                    torch.randn(3, 4).double() + random.random() + np.random.rand() + own.random()
                )
                optimizer.zero_grad(set_to_none=False)
                error_of(model, rows[step.rank :: step.world_size]).backward()
                die_at(step, 8, tmp_path, rank=step.world_size - 2)  # The newcomer survives.
                step.average_gradients(model)
                optimizer.step()
        return model.state_dict()

    assert_same(rtorch.run(train, ready_group([CPU])), train(Alone()))
    assert (tmp_path / "once-die-8").exists()


def test_generators_that_were_not_seeded_alike_stay_apart_and_repeat_no_step():
    def train(run):
        torch.manual_seed(own_index())
        for step in run.steps(10**6, state=[]):
            with step:
                grow_at(step, 1, 2)
                drawn = gathered((torch.rand(()).item(), random.random(), np.random.rand()))
                if step.world_size == 2:
                    step.stop()
        return drawn

    first, newcomer = rtorch.run(train, ready_group([CPU]))
    assert not set(first) & set(newcomer)
    assert newcomer[0] != torch.rand((), generator=torch.Generator().manual_seed(1))


def test_all_ranks_have_the_same_batch_norm_statistics():
    def build():
        model = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4).eval(), nn.Linear(4, 1)).double()
        model[1].running_mean.fill_(0.1)
        return model

    def train(run):
        model, seen = build(), []
        for step in run.steps(4, state=[model]):
            with step:
                model.zero_grad()
                error_of(model, rows_of(step.number, 7)[step.rank :: step.world_size]).backward()
                step.average_gradients(model)
                seen.append(gathered(dict(model.named_buffers())))
        return seen

    model = build()
    for number, (first, second) in enumerate(rtorch.run(train, ready_group([CPU] * 2))):
        model(rows_of(number, 7))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        assert_same(first["0.running_mean"], model[0].running_mean)
        assert first["0.num_batches_tracked"] == number + 1
        assert first["1.running_mean"].tolist() == [0.1] * 4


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
        refused(TypeError, "Use run.batches", run.steps, 1, [StatefulDataLoader([1])])
        for error, text, dataset, size, options in [
            (TypeError, "a length and take indexes", iter([1]), 1, {}),
            (ValueError, "Invalid batch_size 0", [1], 0, {}),
            (ValueError, "Invalid epochs -1", [1], 1, {"epochs": -1}),
            (ValueError, "Invalid min_share 3", [1], 2, {"min_share": 3}),
            (ValueError, "not enough for one batch", [1], 2, {"drop_last": True}),
            (TypeError, "takes no sampler", [1], 1, {"sampler": [0]}),
            (TypeError, "num_wrokers", [1], 1, {"num_wrokers": 1}),
        ]:
            with pytest.raises(error, match=text):
                run.batches(dataset, size, state=[], **options)
        for step in run.steps(1, state=[model]):
            refused(RuntimeError, "inside `with step:`", step.average_gradients, model)
            with step:
                model(torch.tensor(0)).sum().backward()
                refused(TypeError, "sparse", step.average_gradients, model)
                refused(TypeError, "Modules", step.average_gradients, model.parameters())
                model.zero_grad()
                for error, weight in (ValueError, -1), (ValueError, np.nan), (TypeError, "3"):
                    with pytest.raises(error, match="weight"):
                        step.average_gradients(model, weight=weight)
                with pytest.raises(TypeError, match="loss must be a number"):
                    step.log(loss=torch.ones(2))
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


@pytest.mark.parametrize(
    "assigned, visible, index",
    [("2", "2", 0), (2, None, 2), ("5", "4,5", 1), ("GPU-b", "GPU-a,GPU-b", 1)],
)
def test_the_device_is_the_one_that_ray_assigned_whichever_are_visible(assigned, visible, index):
    assert nccl.index_of(assigned, visible) == index


def test_the_store_serves_users_groups_and_opens_no_port():
    def train(run):
        for step in run.steps(1, state=[]):
            with step:
                dist.all_reduce(total := torch.ones(1), group=dist.new_group([0, 1]))
                store = dist.distributed_c10d._get_default_store()
                counts = gathered(store.add("count", 1))
                firsts = gathered(store.compare_set("first", "", str(step.rank)))
                ports = gathered(listening(driver))
        return total.item(), sorted(counts), len(set(firsts)), ports

    def listening(pid):
        return {
            each.laddr for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"
        }

    driver, pg = os.getpid(), ready_group([CPU] * 2)
    assert rtorch.run(train, pg) == (2, [1, 2], 1, [listening(driver)] * 2)


def test_bad_arguments_are_refused_before_any_worker_starts(tmp_path):
    pg = rpg.placement_group([])
    (tmp_path / "checkpoint.pt").write_bytes(b"cut short")
    for error, text, options in [
        (ValueError, "Invalid min_workers 0", {"min_workers": 0}),
        (TypeError, "min_workers must be an int", {"min_workers": "2"}),
        (ValueError, "Invalid max_workers 1: it must be 2", {"min_workers": 2, "max_workers": 1}),
        (ValueError, "Invalid max_failures -1", {"max_failures": -1}),
        (TypeError, "on_log must be a function", {"on_log": "wandb"}),
        (ValueError, "Invalid timeout_s nan", {"timeout_s": float("nan")}),
        (ValueError, "Invalid checkpoint_every 0", {"checkpoint_every": 0}),
        (ValueError, "Invalid backend 'mpi'", {"backend": "mpi"}),
        (ValueError, "Invalid checkpoint_dir.*not known", {"checkpoint_dir": "s33://bucket/run"}),
        (ValueError, "Invalid mirror_every 0", {"mirror_every": 0}),
        (ValueError, r"Cannot resume from .*checkpoint\.pt", {"checkpoint_dir": tmp_path}),
        (FileExistsError, r"checkpoint\.pt", {"checkpoint_dir": tmp_path / "checkpoint.pt"}),
    ]:
        with pytest.raises(error, match=text):
            rtorch.run(print, pg, **options)
    with pytest.raises(TypeError, match="group must come from"):
        rtorch.run(print, None)
    with pytest.raises(TypeError, match="plain function"):
        rtorch.run(pg, print)
