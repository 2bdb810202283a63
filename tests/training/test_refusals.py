"""A loop that would train something other than one process does is stopped, and told why."""

import itertools
import types

from torch.utils.data import DataLoader

from ray_pg_resize.torch.fingerprint import are_identical, fingerprint, first_difference
from tests.training.support import *

NODES = ONE_NODE
pytestmark = pytest.mark.usefixtures("clean")


def forever(loader):
    while True:
        yield from loader


def program(mistake, folder):
    def train(run):
        model, optimizer = regression()
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100)
        parts = {"model": model, "optimizer": optimizer, "scheduler": schedule}
        parts.pop(mistake, None)
        loader = DataLoader(rows_of(0, 72), 4)
        rows = {"iterator": iter, "generator": forever}.get(mistake, itertools.cycle)
        rows = rows(loader if mistake in ("iterator", "generator") else list(loader))
        if mistake == "DDP":
            model = nn.parallel.DistributedDataParallel(model)
        elif mistake == "FSDP":
            from torch.distributed.fsdp import fully_shard

            fully_shard(model)
        steps = run.steps(6, state=parts)
        if mistake == "zip":
            steps = (step for step, _ in zip(steps, forever(loader), strict=False))
        for step in steps:
            with step:
                (folder / str(step.number)).touch()
                if mistake == "DDP in the loop":
                    model = nn.parallel.DistributedDataParallel(model)
                if mistake != "accumulation" or step.number % 3 == 0:
                    optimizer.zero_grad()
                if mistake == "two masked losses":
                    for labels in [0, 0], [0, -100]:
                        scores = model[0](rows_of(0, 2))
                        nn.functional.cross_entropy(scores, torch.tensor(labels)).backward()
                    step.average_gradients(model)
                labels = torch.tensor([-100 if mistake == "masked" else 0])
                wrapper = nn.Module()
                wrapper.model, wrapper.forward = model, lambda x, labels: error_of(wrapper.model, x)  # noqa: B023
                wrapper(next(rows), labels=labels).backward()
                if mistake != "accumulation" or step.number % 3 == 2:
                    step.average_gradients(wrapper)
                    optimizer.step()
                    schedule.step()

    return train


@pytest.mark.parametrize(
    "mistake, text, steps",
    [
        ("optimizer", "changed the optimizer AdamW, which is not in state", 1),
        ("scheduler", "changed the scheduler StepLR, which is not in state", 1),
        ("model", "changed a model's parameter of shape", 2),
        ("accumulation", "accumulate them within one step", 2),
        ("zip", "zipped with another iterator.*run.batches", 0),
        ("iterator", "reads on in a DataLoader's iterator.*run.batches", 2),
        ("generator", "reads on in a DataLoader's iterator", 2),
        ("masked", "Some labels are masked.*weight=tokens", 1),
        ("two masked losses", "Some labels are masked", 1),
        ("DDP", "DistributedDataParallel and FSDP keep their.*build=", 0),
        ("FSDP", "DistributedDataParallel and FSDP keep their.*build=", 0),
        ("DDP in the loop", "DistributedDataParallel and FSDP keep their.*build=", 1),
    ],
)
def test_it_is_refused_early_though_one_worker_would_get_by(tmp_path, mistake, text, steps):
    with pytest.raises(RuntimeError, match=text):
        rtorch.run(program(mistake, tmp_path), ready_group([CPU]), max_failures=9)
    assert len(list(tmp_path.iterdir())) == steps


def test_what_only_looks_like_those_mistakes_is_trained(tmp_path):
    def train(run):
        (model, optimizer), (critic, plain) = regression(), regression(torch.optim.SGD)
        trainer = types.SimpleNamespace(
            state_dict=lambda: [model.state_dict(), optimizer.state_dict()],
            load_state_dict=lambda x: (
                model.load_state_dict(x[0]),
                optimizer.load_state_dict(x[1]),
            ),
        )
        plain.param_groups[0]["params"].pop()  # The gradients of that one pile up unused.
        unused, validation = regression(), forever(DataLoader(rows_of(0, 8)))
        for step in run.steps(6, state=[trainer, critic]):
            with step:
                rows = rows_of(step.number, 4)[step.rank :: step.world_size]
                if step.number % 3 == 0:
                    unused[0].load_state_dict(model.state_dict())
                    unused[0](next(validation))
                noise = torch.zeros(4, requires_grad=True)
                inner = torch.optim.Adam([noise])
                noise.grad = torch.ones(4)
                inner.step()
                optimizer.zero_grad()
                # As in a GAN, this adds to the critic's old gradients, which are then dropped.
                error_of(critic, model(rows) + rows + noise.detach()).backward()
                step.average_gradients(model)
                optimizer.step()
                plain.zero_grad(set_to_none=False)
                error_of(critic, rows).backward()
                die_at(step, 3, tmp_path)
                step.average_gradients(critic)
                plain.step()
        return model.state_dict(), critic.state_dict()

    assert_same(rtorch.run(train, ready_group([CPU] * 2)), train(Alone()))


def drifting(at, by, count=10**6, breaks_at=None):
    def train(run):
        model = nn.Sequential(nn.Linear(64, 64))
        for step in run.steps(count, state={"net": model}):
            with step:
                step.average_gradients(model)
                model[0].bias.data.add_(1)
                if (step.number, step.rank) == (at, 1):
                    model[0].weight.data.mul_(1 + by)
            if step.number == breaks_at:
                break
        return gathered(model[0].weight.data) if breaks_at is None else None

    return train


@pytest.mark.parametrize(
    "train, after, options",
    [
        (drifting(0, 1e-3), 1, {}),
        (drifting(5, 1e-3), 100, {}),
        (drifting(5, 1e-3), 8, {"checkpoint_every": 4}),
        (drifting(5, 1e-3, count=7), 7, {}),
        (drifting(5, 1e-3, breaks_at=6), 7, {}),
    ],
    ids=["at first", "now and then", "checkpoint", "result", "break"],
)
def test_ranks_that_disagree_raise_and_name_the_tensor(tmp_path, train, after, options):
    text = rf"After {after} steps, .* disagree on state\['net'\] \(Sequential\)\.0\.weight\."
    with pytest.raises(RuntimeError, match=text):
        rtorch.run(train, ready_group([CPU] * 2), checkpoint_dir=tmp_path, **options)
    saved = [torch.load(each)["step"] for each in tmp_path.glob("*.pt")]
    assert saved == ([4] if options else [])


def test_ranks_that_differ_only_by_rounding_get_rank_0s_state(capsys):
    first, second = rtorch.run(drifting(5, 2e-7, count=7), ready_group([CPU] * 2))
    assert torch.equal(first, second) and "differ by rounding" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, torch.float32, torch.int64])
def test_a_fingerprint_sees_another_order_and_a_few_percent_in_any_type(kind):
    chance = torch.Generator().manual_seed(0)
    values, noise = 100 * torch.randn(2, 3001, generator=chance)
    first, same, *others = (
        fingerprint([("w", each.to(kind))], ())
        for each in (values, torch.cat([noise, values])[3001:], values.roll(2), values + noise / 30)
    )
    assert are_identical(first, same)
    assert [first_difference(first, x, only_trained=False) for x in others] == ["w", "w"]


@pytest.mark.parametrize("size", [0, 1, 5, 4096])
def test_a_fingerprint_tells_a_small_drift_from_rounding_whatever_the_values(size):
    for seed in range(100):
        values = torch.randn(size, generator=torch.Generator().manual_seed(seed))
        first, *others = (fingerprint([("w", values * (1 + by))], ()) for by in (0, 2e-7, 1e-4))
        found = [first_difference(first, each, only_trained=False) for each in others]
        assert found == [None, "w" if size else None]


def test_a_rank_that_does_not_average_is_named():
    def train(run):
        model = nn.Linear(1, 1)
        for step in run.steps(3, state=[model]):
            with step:
                if step.rank == 0:
                    step.average_gradients(model)

    with pytest.raises(RuntimeError, match=r"while rank 1 is at the end of step 0.*weight=0"):
        rtorch.run(train, ready_group([CPU] * 2))
