"""The last good step is saved, released files open, and no file's code runs."""

import collections
import math
import operator
import shutil
import types

import numpy as np

from ray_pg_resize.torch import checkpoint
from ray_pg_resize.torch.state import State
from tests.training import released
from tests.training.support import *

NODES = ONE_NODE
pytestmark = pytest.mark.usefixtures("clean")


def ending(how, count=100):
    def train(run):
        model, optimizer = regression()
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        steps = run.steps(count, state=[model, optimizer, schedule])
        numbered = enumerate(steps if how == "break, wrapped" else ())
        for step in (each for _, each in numbered) if how == "break, wrapped" else steps:
            with step:
                if step.number == 6 and how == "break first":
                    break
                optimizer.zero_grad()
                rows = torch.randn(3, 4).double()[step.rank :: step.world_size]
                error_of(model, rows).backward()
                step.average_gradients(model)
                optimizer.step()
                if (step.number, step.rank, how) == (6, 1, "raise"):
                    raise KeyError("no such metric")
                if how:
                    step.log(rank=step.rank)
            if (step.number, how) == (6, "raise later"):
                raise KeyError("no such metric")
            schedule.step()
            if step.number == 6 and how in ("break", "break, wrapped", f"rank {step.rank} breaks"):
                break
        weights = {name: each.clone() for name, each in model.state_dict().items()}
        model[0].weight.data.zero_()  # As one that loads its best weights does.
        return weights

    return train


@pytest.mark.parametrize(
    "how, done, finished",
    [
        ("break", 7, 7),
        ("break first", 6, 6),
        ("break, wrapped", 6, 7),
        pytest.param("rank 0 breaks", 7, 7, marks=pytest.mark.slow),
        pytest.param("rank 1 breaks", 7, 7, marks=pytest.mark.slow),
        ("raise", 6, 6),
        ("raise later", 6, 6),
    ],
)
def test_the_last_good_step_is_saved_however_the_loop_is_left(tmp_path, how, done, finished):
    pg, logged = ready_group([CPU] * 2), []
    with pytest.raises(KeyError) if "raise" in how else contextlib.nullcontext():
        weights = rtorch.run(
            ending(how), pg, checkpoint_dir=tmp_path, on_log=lambda *x: logged.append(x)
        )
        assert_same(weights, ending(None, finished)(Alone()))
    saved = torch.load(tmp_path / "checkpoint.pt")
    assert saved["step"] == done
    assert logged == [(number, {"rank": pytest.approx(1 / 3)}) for number in range(finished)]
    assert_same(saved["state"][0], ending(None, done)(Alone()))
    if how == "break":  # Its generators go on too.
        resumed = rtorch.run(ending(None, 10), pg, checkpoint_dir=tmp_path)
        assert_same(resumed, ending(None, 10)(Alone()))


def test_an_exception_from_on_log_ends_the_run_once_the_state_is_saved(tmp_path):
    def on_log(number, values):
        raise ConnectionError("the tracker is down")

    with pytest.raises(ConnectionError, match="tracker"):
        rtorch.run(
            ending("logs", 10**6), ready_group([CPU]), checkpoint_dir=tmp_path, on_log=on_log
        )
    saved = torch.load(tmp_path / "checkpoint.pt")
    assert_same(saved["state"][0], ending(None, saved["step"])(Alone()))


def test_ctrl_c_ends_the_run_once_the_state_is_saved(tmp_path):
    def on_log(number, values):
        if number == 2:
            signal.raise_signal(signal.SIGINT)

    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 10**6, "on_log": on_log}
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            rtorch.run(ending("logs", 10**6), ready_group([CPU]), **options)
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    saved = torch.load(tmp_path / "checkpoint.pt")
    assert saved["step"] > 2
    assert_same(saved["state"][0], ending(None, saved["step"])(Alone()))


def test_a_released_checkpoint_opens_whole(tmp_path):
    shutil.copy(Path(__file__).with_name("checkpoint_0.2.0.pt"), tmp_path / "checkpoint.pt")
    weights, history, numbers = rtorch.run(
        released.program(8), ready_group([CPU]), checkpoint_dir=tmp_path
    )
    alone = released.program(8)(Alone())
    assert_same(weights, alone[0])
    assert (history, numbers) == (alone[1], [4, 5, 6, 7])


def test_a_released_sharded_checkpoint_opens_whole(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("checkpoint_0.3.0.zip"), tmp_path)
    train = released.sharded_program(8)
    weights, numbers = rtorch.run(train, ready_group([CPU]), checkpoint_dir=tmp_path)
    alone = released.build_sharded(lambda model: model)
    for number in range(8):
        released.sharded_step(number, *alone)
    assert_same(weights, alone[0].state_dict())
    assert numbers == [4, 5, 6, 7]


def test_a_state_larger_than_a_piece_or_a_bucket_arrives_whole(tmp_path):
    def train(run):
        model = nn.Sequential(nn.Linear(2700, 2700), nn.Conv2d(3, 4, 2))
        model.to(memory_format=torch.channels_last)
        for step in run.steps(count, state=[model]):
            with step:
                for each in model.parameters():
                    each.grad = torch.arange(each.numel()).view_as(each) % 7.0 * step.rank
                step.average_gradients(model)
                for each in model.parameters():
                    each.data += each.grad
        return gathered([each.double().sum() for each in model.parameters()]), model.state_dict()

    pg, count = ready_group([CPU] * 2), 1
    _, first = rtorch.run(train, pg, checkpoint_dir=tmp_path)
    count = 2
    sums, second = rtorch.run(train, pg, checkpoint_dir=tmp_path)
    assert sums[0] == sums[1]
    for name, each in first.items():
        assert torch.equal(second[name], each + torch.arange(each.numel()).view_as(each) % 7.0 / 2)


class Calls:
    def __init__(self, *call, state=None):
        self.call = call[0], call[1:], state

    def __reduce__(self):
        return self.call


class Log:
    def __init__(self, path):
        Path(path).touch()


def save(folder, value):
    tree = {"step": 1, "state": [{"numbers": value}], "trainable": []}
    torch.save(tree, folder / "checkpoint.pt", pickle_module=ray.cloudpickle)


def read(folder, own=()):
    tally = Tally()
    tally.numbers = own
    with (folder / "checkpoint.pt").open("rb") as file:
        assert checkpoint.read_step(file) == 1
        file.seek(0)
        tree = checkpoint.read(file, State([tally], torch.device("cpu")), read)
    return tree["state"][0]["numbers"]


def test_a_file_that_would_run_code_is_refused_and_stays_as_it_is(tmp_path):
    save(tmp_path, Calls(os.mkdir, str(tmp_path / "ran")))
    content = (tmp_path / "checkpoint.pt").read_bytes()
    with pytest.raises(ValueError, match=r"Cannot resume from .*checkpoint\.pt.*'posix\.mkdir'"):
        rtorch.run(
            lambda run: list(run.steps(3, [Tally()])), ready_group([CPU]), checkpoint_dir=tmp_path
        )
    assert not (tmp_path / "ran").exists() and (tmp_path / "checkpoint.pt").read_bytes() == content


def test_no_other_way_into_a_pickle_runs_code(tmp_path):
    mark = tmp_path / "ran"

    class Foreign:
        def __setstate__(self, state):
            mark.touch()

    foreign, inner = Foreign(), ray.cloudpickle.dumps(Calls(os.mkdir, str(mark)))
    foreign.field = 1
    Foreign.__module__ = "elsewhere"
    for value in [
        foreign,
        Calls(lambda: mark.touch()),
        Calls(mark.touch),
        Calls(exec, f"open({str(mark)!r}, 'w')"),
        Calls(torch.storage._load_from_bytes, inner),
        Calls(torch._tensor._rebuild_from_type_v2, os.mkdir, torch.Tensor, (str(mark),), {}),
        collections.defaultdict(mark.touch),
        Calls(Log, str(mark)),
        collections.defaultdict(Log),
        Calls(types.SimpleNamespace, state={"__reduce_ex__": str, "__module__": "this"}),
    ]:
        save(tmp_path, value)
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            # An object of the program's own class may be made, but not by its constructor.
            assert type(read(tmp_path, own=[torch.eye(2).to_sparse()])) is Log
        assert not mark.exists()
    torch.jit.script(nn.Linear(1, 1)).save(tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match="Cannot resume"):
        rtorch.run(print, rpg.placement_group([]), checkpoint_dir=tmp_path)


def test_what_the_programs_state_holds_opens_and_users_can_allow_more(tmp_path):
    def decay(rate):
        return lambda x: rate * x

    own = [lambda x: math.sin(x), lambda x: math.cos(x), decay(0.5), decay(0.9)]
    own += [lambda x: sum(each for each in [x]), math.cos, abs, np.exp, operator.neg]
    others = [torch.lt, nn.functional.gelu, torch.channels_last, np.random.default_rng(3)]
    save(tmp_path, [own, others, nn.Linear(2, 3)])
    functions, (*same, generator), layer = read(tmp_path, [own, others])
    assert [each(2) for each in functions] == [each(2) for each in own] and same == others[:3]
    assert generator.random() == others[3].random() and layer(torch.ones(2)).shape == (3,)
    save(tmp_path, collections.UserList([3]))
    with pytest.raises(ValueError, match=r"'collections\.UserList'.*add_safe_globals"):
        read(tmp_path)
    with torch.serialization.safe_globals([collections.UserList]):
        assert read(tmp_path) == [3]
