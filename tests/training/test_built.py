"""DDP and FSDP2, built anew whenever the workers change, give one process's weights."""

import gc
import itertools
import pickle
import random
import re
import weakref
from types import SimpleNamespace

import fsspec

from ray_pg_resize.torch import peers, shards
from ray_pg_resize.torch.tensors import local
from tests.training.built import *

NODES = TWO_NODES
pytestmark = pytest.mark.usefixtures("clean")


def sizes_in(folder):
    return [size for size, _ in itertools.groupby(size for _, size in attempts_in(folder))]


def repeats_in(folder):
    numbers = [number for number, _ in attempts_in(folder)]
    return sorted({each for each in numbers if numbers.count(each) > 1})


@pytest.mark.parametrize("kind", ["DDP", "FSDP"])
def test_a_join_and_a_drain_lose_no_step_and_a_death_few(tmp_path, kind, capsys):
    def at(point, step):
        if point == "before":
            change_at(step, 2, tmp_path, lambda pg: pg.resize(3))
            change_at(step, 9, tmp_path, drain_own)
            die_at(step, 22, tmp_path)
        if point == "start" and (tmp_path / "once-die-22").exists():  # The survivor goes first.
            until(lambda: 1 in sizes_in(tmp_path), 120)

    pg = ready_group([CPU] * 2)
    weights = rtorch.run(program(kind, tmp_path, at), pg, mirror_every=5, timeout_s=3600)
    assert_same(weights, one_process())
    assert sizes_in(tmp_path)[:4] == [2, 3, 2, 1] and len(list(tmp_path.glob("pid-*"))) <= 4
    assert repeats_in(tmp_path) == ([22] if kind == "DDP" else [20, 21, 22])
    assert ("Step 20: 1 worker (lost" in capsys.readouterr().err) == (kind == "FSDP")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("TRAINING_SEEDS", 1))))
def test_workers_are_killed_at_random_points_of_a_step_a_mirror_and_a_reshard(tmp_path, seed):
    chance = random.Random(seed)
    number, point = chance.randrange(3, 12), chance.choice(["before", "after", "end"])
    victims = {
        each: (chance.random(), chance.randrange(6)) for each in ("step", "mirror", "reshard")
    }

    def die_if_chosen(name, join):
        if join.rank == int(victims[name][0] * join.world_size) and once(tmp_path, name):
            die()

    def kill_within(name, is_due):
        method, swap = getattr(shards.Shards, name), peers.Peers._swap

        def doomed(self, group, given):
            rounds = itertools.count()

            def swap_or_die(*args):
                if next(rounds) == victims[name][1] and is_due(given):
                    die_if_chosen(name, group.join)
                swap(*args)

            group._swap = lambda *args: swap_or_die(group, *args)
            return method(self, group, given)

        setattr(shards.Shards, name, doomed)

    def at(where, step):
        if where == "start":
            peers.BUCKET_BYTES = 256  # So that there are many rounds.
            kill_within("mirror", lambda live: live.step >= 16)
            kill_within("reshard", lambda plan: plan.source.step >= 24)
        elif (where, step.number) == (point, number):
            die_if_chosen("step", step)
        elif where == "before":
            change_at(step, 25, tmp_path, lambda pg: pg.resize(4))

    train, pg = program("FSDP", tmp_path, at), ready_group([CPU] * 3)
    assert_same(rtorch.run(train, pg, min_workers=3, mirror_every=4), one_process())
    assert {"once-step", "once-mirror", "once-reshard"} <= {x.name for x in tmp_path.iterdir()}
    numbers = [number for number, _ in attempts_in(tmp_path)]
    assert all(before - after < 4 for before, after in itertools.pairwise(numbers))


def test_it_pauses_when_a_drain_leaves_too_few_and_mixes_precisions(tmp_path, capsys):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    def at(point, step):
        if point == "before":
            change_at(step, 2, tmp_path, drain_own)
        if point == "end" and step.number == 7:
            step.stop()

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    train = program("FSDP", tmp_path, at, dtype=torch.float32, mp_policy=policy)
    pg = ready_group([CPU] * 2)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        result = thread.submit(rtorch.run, train, pg, min_workers=2)
        until(lambda: len(pg.bundles()) == 1 or result.done(), 120)
        pg.resize(2)
        weights = result.result(120)
    assert "with 1 worker (the one in bundle" in capsys.readouterr().err
    assert attempts_in(tmp_path) == [(number, 2) for number in range(8)]
    # One step more or less moves the weights by 0.0026 on average.
    expected = one_process(8, torch.float32)
    assert torch.cat([(weights[x] - expected[x]).flatten() for x in expected]).abs().mean() < 5e-4


@pytest.mark.slow
def test_a_sharded_checkpoint_is_whole_is_pytorchs_and_resumes_at_any_size(tmp_path, capsys):
    from torch.distributed import checkpoint as dcp

    def await_checkpoint(number):
        until(lambda: list(folder.glob(f"step-{number:08}-*/.metadata")))

    def at(point, step):
        if point == "before" and step.number == 7:  # Or the next might be left out.
            await_checkpoint(4)
        if point == "after" and step.number == 10 and step.world_size == 2:
            await_checkpoint(8)
            if step.rank == 0:  # Both die, so no shard is left, and one comes back.
                pg.remove_bundles([1 - own_index()])
                die()
            time.sleep(60)
        if point == "after" and step.number == 14 and once(tmp_path, "error"):
            raise KeyError("bad batch")

    folder, pg = tmp_path / "saved", ready_group([CPU] * 2)
    saving = {"checkpoint_dir": f"file://{folder}", "checkpoint_every": 4}
    with pytest.raises(KeyError, match="bad batch"):
        rtorch.run(train := program("FSDP", tmp_path, at), pg, **saving)
    assert re.search(r"Step 8: 1 worker .*resuming from what was saved", capsys.readouterr().err)
    (saved,) = folder.glob("step-*")
    plain = {"state": [Model(torch.double).state_dict()]}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(plain, checkpoint_id=saved, no_dist=True)
    assert_same(plain["state"][0], one_process(14))

    (folder / "step-00000020-0123abcd-1-0").mkdir()  # As a run that was killed leaves it.
    pg.resize(2)
    assert pg.wait(30)
    assert_same(rtorch.run(train, pg, min_workers=2, **saving), one_process())
    assert [each.name[:13] for each in folder.glob("step-*")] == [f"step-{STEPS:08}"]


def test_a_rank_that_is_a_checkpoint_ahead_of_another_loses_neither(tmp_path, monkeypatch):
    from ray_pg_resize.torch import keeping, messages, sharded_checkpoint

    def note(step, rank):
        name, sharding = keeping.name_for(step, "0123abcd", 1, 0), messages.Sharding(step, 1, 2)
        return keeper.note(messages.Written(name, sharding, {rank: (step, rank)}))

    committed = []
    monkeypatch.setattr(
        sharded_checkpoint, "commit", lambda _, receipts: committed.append(receipts)
    )
    with keeping.keeper_for(tmp_path) as keeper:
        assert [note(4, 0), note(8, 0), note(4, 1), note(8, 1)] == [False, False, True, True]
    assert committed == [[(4, 0), (4, 1)], [(8, 0), (8, 1)]]


@pytest.mark.parametrize(("on_node", "overlaps"), [([0, 1, 2], False), ([0, 1, 0], True)])
def test_cpus_overlap_the_reduction_only_across_nodes(on_node, overlaps):
    from ray_pg_resize.torch.overlap import BUCKET_BYTES, Overlap

    def agrees(local_rank):
        join = SimpleNamespace(world_size=3, local_rank=local_rank)
        overlap = Overlap(SimpleNamespace(join=join, wire=torch.device("cpu")))
        return overlap.is_worth_it([torch.empty(BUCKET_BYTES + 1, dtype=torch.uint8)])

    assert all(map(agrees, on_node)) == overlaps


def test_a_sharded_checkpoints_metadata_runs_no_code(tmp_path):
    from ray_pg_resize.torch import sharded_checkpoint
    from ray_pg_resize.torch.state import State

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"step": 1, "state": [], "trainable": []}, tmp_path / "state.pt")
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ValueError, match=r"metadata needs 'posix\.mkdir'"):
        sharded_checkpoint.read(str(tmp_path), State([], Alone.device), print, 0, 1, int)
    assert not (tmp_path / "ran").exists()


def test_what_would_train_something_else_is_refused():
    def train(run):
        def refused(text, action):
            with pytest.raises(RuntimeError, match=text):
                action()

        with pytest.raises(TypeError, match="either state or build"):
            run.steps(1, state=[], build=list)
        for step in run.batches(TEXTS, BATCH_SIZE, **builder("FSDP", run.device)):
            with step:
                model, optimizer, _ = step.state
                loss_of(model, step.batch).backward()
                if step.number == 0:
                    refused("Accumulate with step.backward", loss_of(model, step.batch).backward)
                    refused("in place of", lambda: step.average_gradients(model))  # noqa: B023
                optimizer.step()  # And no zero_grad().

    with pytest.raises(RuntimeError, match="added to the gradients of an earlier one"):
        rtorch.run(train, ready_group([CPU]))


def test_a_model_on_the_meta_device_needs_a_value_for_everything():
    from ray_pg_resize.torch import meta

    with torch.device("meta"):
        model = Model(torch.double)
    meta.allocate(model, Alone.device)
    with pytest.raises(RuntimeError, match="init gave no value to offsets"):
        meta.initialize(model, lambda model: [each.zero_() for each in model.parameters()])
    assert model.head.weight is model.embed.weight


@pytest.mark.parametrize("dtype", [torch.long, torch.bool, torch.cfloat])
def test_so_does_a_buffer_whose_type_has_no_nan(dtype):
    from ray_pg_resize.torch import meta

    model = nn.Module()
    model.register_buffer("mask", torch.ones(3, dtype=dtype, device="meta"))
    meta.allocate(model, Alone.device)
    with pytest.raises(RuntimeError, match="init gave no value to mask"):
        meta.initialize(model, lambda _: None)
    meta.initialize(model, lambda model: model.mask.zero_())


def test_init_gives_shards_the_values_of_one_process_however_it_writes():
    def make():
        return nn.Sequential(nn.Embedding(5, 3, 4), *(nn.Linear(3, 5) for _ in range(3)))

    @torch.no_grad()
    def init(model):
        torch.manual_seed(0)
        for each in model:
            each.reset_parameters()
        _, a, b, c = model
        first, rest = a.bias[:1], a.bias.data[1:]
        a.bias.normal_()
        first.fill_(1)
        rest.mul_(2)
        a.weight.copy_(torch.randn_like(a.weight) * b.weight.std())
        nn.init.orthogonal_(b.weight)
        nn.init.trunc_normal_(b.bias)
        nn.init.eye_(c.weight)
        c.weight[3] = a.weight[0]
        c.load_state_dict({"bias": torch.arange(5.0)}, strict=False)

    def train(run):
        from torch.distributed.fsdp import fully_shard

        def build():
            with torch.device("meta"):
                model = make()
            return fully_shard(model)

        list(run.steps(1, build=build, init=init))
        return weights_of(run.state)

    init(expected := make())
    assert_same(rtorch.run(train, ready_group([CPU] * 2), min_workers=2), expected.state_dict())


@pytest.mark.parametrize("kind", ["DDP", "FSDP"])
def test_awkward_loops_get_one_processs_gradients_and_keep_no_old_model(tmp_path, kind):
    def train(run):
        from torch.distributed.fsdp import fully_shard

        def build():
            model = nn.Sequential(nn.Linear(1, 2, bias=False), nn.Linear(2, 1, bias=False))
            for each in model.parameters():
                nn.init.ones_(each)
            model[0].requires_grad_(False)
            model = (fully_shard if kind == "FSDP" else nn.parallel.DistributedDataParallel)(model)
            return model, torch.optim.SGD(model.parameters(), lr=0)

        def gradients():
            found = (each.grad for each in model.parameters() if each.grad is not None)
            return [(x.full_tensor() if kind == "FSDP" else x).mean().item() for x in found]

        model, seen, storages = None, [], []
        for step in run.steps(6, build=build):
            with step:
                if model is None:  # It is to follow the later ones.
                    model, optimizer = step.state
                change_at(step, 1, tmp_path, lambda pg: pg.resize(2))
                rows = torch.full((1, 1), 2.0 + (2 * step.rank - 1) * (step.world_size - 1))
                if step.number == 0:
                    old = list(model.parameters())
                    storages = [weakref.ref(local(each).untyped_storage()) for each in old]
                    old += model.modules()  # FSDP's hooks on a layer refer to its shards.
                if step.number == 5 and kind == "DDP":
                    model.requires_grad_(True)
                optimizer.zero_grad()
                step.backward(model(rows).mean() * 7)
                optimizer.zero_grad(set_to_none=False)
                step.backward(model(rows).mean() * 0)
                with only_accumulating(model):
                    step.backward(model(rows).mean())
                step.backward(model(rows).mean() * 2)
                gc.collect()
                step.backward(model(rows).mean() * 3)
                seen.append(gradients())
                optimizer.step()
                if step.number == 5:
                    optimizer.zero_grad()
                    losses = [model(rows).mean(), model(rows).mean()]
                    step.backward(losses[0])
                    with pytest.raises(RuntimeError, match="how many rows each loss is for"):
                        step.backward(losses[1])
        return seen, run.world_size, [each() is None for each in storages]

    seen, workers, freed = rtorch.run(train, ready_group([CPU]))
    assert seen == [[3]] * 5 + [[3, 3] if kind == "DDP" else [3]]
    assert (workers, freed) == (2, [True, True])


def test_a_replicated_state_goes_from_a_leaver_to_a_newcomer_and_overlaps_safely(
    tmp_path, monkeypatch
):
    """Gradients are summed during the backward pass, in some steps in vain."""
    from ray_pg_resize.torch import coordinator, overlap

    def train(run):
        (model, optimizer), finish, sums = regression(), overlap.Overlap.finish, []
        if not isinstance(run, Alone):
            overlap.BUCKET_BYTES = 64
            overlap.Overlap.finish = lambda self, used=None, total=1: (
                self._guessed and sums.append((step.number, used is not None)),
                finish(self, used, total),
            )
        for step in run.steps(14, state=[model, optimizer]):
            with step:
                if not isinstance(run, Alone):
                    change_at(step, 1, tmp_path, hand_over)
                optimizer.zero_grad()
                rows = rows_of(step.number, 5)[step.rank :: step.world_size]
                if step.number == 9:
                    for each in rows.split(1):
                        (error_of(model, each) / len(rows)).backward()
                else:
                    error_of(model, rows).backward()
                if step.number == 7:
                    model[2].weight.grad.data.mul_(2)
                step.average_gradients(model)
                optimizer.step()
        return model.state_dict(), sums

    def hand_over(pg):
        """The next two are ready by the time that the driver hears of the drain."""
        apart = [{"ray.io/node-id": each["NodeID"]} for each in ray.nodes()]
        pg.add_bundles([CPU] * 2, bundle_label_selector=apart)
        until(lambda: len(list(tmp_path.glob("halted-*"))) == 3, 120)
        drain_own(pg)
        until(lambda: list(tmp_path.glob("is_leaving-*")))

    def tell_of(news):
        hear = getattr(coordinator.Coordinator, news)

        def told(self, key, *args):
            hear(self, key, *args)
            (tmp_path / f"{news}-{hash(key)}").touch()

        monkeypatch.setattr(coordinator.Coordinator, news, told)

    tell_of("halted")
    tell_of("is_leaving")
    saving = {"checkpoint_dir": "memory://handed-over", "checkpoint_every": 1000}
    weights, sums = rtorch.run(train, ready_group([CPU]), **saving)
    assert_same(weights, train(Alone())[0])
    assert [each for each in sums if 6 <= each[0] <= 12] == [
        *((6, True), (7, False), (9, False), (12, True))
    ]
    with fsspec.open("memory://handed-over/checkpoint.pt") as file:
        assert torch.load(file)["step"] == 14
