"""`make test-gpu`. With one GPU, two workers share it over Gloo. NCCL needs one for each."""

from ray_pg_resize.torch import tensors
from tests.training.built import *

GPUS = torch.cuda.device_count()
NODES = [{"num_cpus": 4, "num_gpus": GPUS}]
pytestmark = [pytest.mark.skipif(not GPUS, reason="needs a GPU"), pytest.mark.usefixtures("clean")]
two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")


def job_on_gpus(folder, workers):
    def train(run):
        torch.manual_seed(0)
        layers = nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1)
        model = nn.Sequential(*layers).double().to(run.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        for step in run.steps(20, state=[model, optimizer]):
            with step:
                grow_at(step, 2, workers)
                grow_at(step, 10, workers)
                optimizer.zero_grad()
                rows = rows_of(step.number, 3)[step.rank :: step.world_size].to(run.device)
                (loss := error_of(model, rows)).backward()
                die_at(step, 8, folder)
                step.average_gradients(model)
                optimizer.step()
                if step.number == 15 and step.world_size > 1:  # The survivor waits in item().
                    die_at(step, 15, folder)
                    dist.all_reduce(loss := loss.detach())
                    loss.item()
        return model.state_dict(), run.device.type, dist.is_initialized() and dist.get_backend()

    return train


@pytest.mark.parametrize(
    "share, workers, backend",
    [(1, 1, "nccl"), (0.5, 2, "gloo"), pytest.param(1, 2, "nccl", marks=two_gpus)],
)
def test_growth_and_kills_give_one_processs_weights(tmp_path, share, workers, backend):
    train, pg = job_on_gpus(tmp_path, workers), ready_group([{"CPU": 1, "GPU": share}])
    weights, device, used = rtorch.run(train, pg, timeout_s=3600)
    assert_same(weights, train(Alone())[0])
    assert device == "cuda" and backend in used
    assert len(list(tmp_path.glob("once-*"))) == 2 * (workers - 1)


@pytest.mark.parametrize("kind", ["DDP", "FSDP"])
@pytest.mark.parametrize(
    "share, workers, backend",
    [(1, 1, "nccl"), (0.25, 3, "gloo"), pytest.param(1, 2, "nccl", marks=two_gpus)],
)
def test_a_built_state_gives_one_processs_weights(tmp_path, kind, share, workers, backend):
    def at(point, step):
        if point == "before":
            assert backend in dist.get_backend() and next(step.state[0].parameters()).is_cuda
            if workers > 1:
                change_at(step, 2, tmp_path, lambda pg: pg.resize(workers))
        elif point == "after" and step.number == 22:
            until(lambda: [*saved.glob("step-*/.metadata"), *saved.glob("checkpoint.pt")])
            die_at(step, 22, tmp_path, rank=step.world_size - 1)

    saved, pg = tmp_path / "saved", ready_group([{"CPU": 1, "GPU": share}])
    saving = {"checkpoint_dir": saved, "checkpoint_every": 20}
    weights = rtorch.run(program(kind, tmp_path, at), pg, timeout_s=3600, **saving)
    assert_same(weights, one_process(device="cuda"))
    assert (tmp_path / "once-die-22").exists()


def test_a_workers_device_memory_falls_with_its_shard():
    def train(run):
        from torch.distributed.fsdp import fully_shard

        def build():
            with torch.device("meta"):
                model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(64)))
            for each in (*model, model):
                fully_shard(each)
            return model, torch.optim.AdamW(model.parameters(), foreach=False)

        def init(model):
            for each in model:
                each.reset_parameters()

        peaks = []
        for step in run.steps(10, build=build, init=init):
            with step:
                grow_at(step, 2, 2)
                model, optimizer = step.state
                step.backward(model(torch.ones(2, 1024, device=run.device)).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                peaks.append(torch.cuda.max_memory_allocated())
                torch.cuda.reset_peak_memory_stats()
        return peaks if run.world_size == 2 else None

    peaks = rtorch.run(train, ready_group([{"CPU": 1, "GPU": 0.5}]))
    assert peaks[-1] < 0.6 * peaks[1] and max(peaks) <= peaks[1] + tensors.BUCKET_BYTES


def test_a_join_and_a_checkpoint_add_at_most_a_bucket_on_the_device(tmp_path):
    def train(run):
        model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8))).to(run.device)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in run.steps(12, state=[model, optimizer]):
            with step:
                grow_at(step, 3, 2)
                optimizer.zero_grad()
                model(torch.ones(2, 2048, device=run.device)).square().mean().backward()
                step.average_gradients(model)
                optimizer.step()
                if step.number == 2:
                    steady = torch.cuda.max_memory_allocated()
        peaks = gathered(torch.cuda.max_memory_allocated())
        return [each - steady for each in peaks] if run.rank == 0 else None

    pg = ready_group([{"CPU": 1, "GPU": 0.5}])
    added = rtorch.run(train, pg, checkpoint_dir=tmp_path, checkpoint_every=5)
    assert len(added) == 2 and max(added) <= tensors.BUCKET_BYTES


@two_gpus
def test_each_worker_uses_its_own_gpu_when_ray_hides_none(cluster):
    code = """
        from tests.training.support import *

        def train(run):
            list(run.steps(1, state=[]))
            cuda = torch.cuda
            return gathered((run.device.index, cuda.current_device(), cuda.device_count()))

        hides_none = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        ray.init(runtime_env={"env_vars": hides_none})
        seen = rtorch.run(train, ready_group([{"GPU": 1}] * 2))
        assert seen[0][0] != seen[1][0] and all(a == b and count > 1 for a, b, count in seen), seen
    """
    output_of(start_script(code, RAY_ADDRESS=cluster.address))
