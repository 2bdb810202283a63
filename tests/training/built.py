"""A language model with tied and frozen weights: under DDP, under FSDP, and in one process."""

from tests.training.support import *

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

WORDS, WIDTH, BATCH_SIZE, EPOCHS = 13, 8, 7, 8
#: Each epoch ends with a batch of one row.
TEXTS = torch.randint(WORDS, (22, 6), generator=torch.Generator().manual_seed(1))
STEPS = 4 * EPOCHS


class Model(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH, dtype=dtype)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH, dtype=dtype) for _ in range(2))
        self.head = nn.Linear(WIDTH, WORDS, bias=False, dtype=dtype)
        self.head.weight = self.embed.weight
        self.blocks[0].bias.requires_grad_(False)
        self.scale = nn.Parameter(torch.empty(1, dtype=dtype))  # Most ranks have none of it.
        self.register_buffer("offsets", torch.empty(WIDTH, dtype=dtype), persistent=False)

    def forward(self, words):
        hidden = self.embed(words) + self.offsets
        for block in self.blocks:
            hidden = block(hidden).tanh()
        return self.head(hidden) * self.scale


def set_values(model):
    torch.manual_seed(0)
    for each in (*model.parameters(), model.offsets):
        nn.init.normal_(each, std=0.5)


def parts_for(model):
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=0.01)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)


def builder(kind, device, dtype=torch.double, **options):
    def build():
        with torch.device("meta" if kind == "FSDP" else device):
            model = Model(dtype)
        if kind == "DDP":
            set_values(model)
            return parts_for(nn.parallel.DistributedDataParallel(model))
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for each in (*model.blocks, model):
            fully_shard(each, mesh=mesh, **options)
        return parts_for(model)

    return {"build": build, "init": set_values if kind == "FSDP" else None}


def loss_of(model, texts):
    """Rows have unequal numbers of labels, and some have none."""
    labels = texts[:, 1:].masked_fill(
        torch.arange(5, device=texts.device) >= texts[:, :1] % 6, -100
    )
    scores = model(texts[:, :-1]).flatten(0, 1)
    return nn.functional.cross_entropy(scores, labels.flatten())


def update(model, optimizer, schedule):
    nn.utils.clip_grad_norm_(model.parameters(), 0.2)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()


def weights_of(model):
    named = getattr(model, "module", model).state_dict().items()
    return {name: (x.full_tensor() if hasattr(x, "full_tensor") else x).cpu() for name, x in named}


def one_process(steps=STEPS, dtype=torch.double, device="cpu"):
    with torch.device(device):
        set_values(model := Model(dtype))
    parts = parts_for(model)
    for number in range(steps):
        order = torch.randperm(len(TEXTS), generator=torch.Generator().manual_seed(number // 4))
        loss_of(model, TEXTS[order.split(BATCH_SIZE)[number % 4]].to(device)).backward()
        update(*parts)
    return weights_of(model)


@contextlib.contextmanager
def only_accumulating(model):
    if hasattr(model, "no_sync"):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def backward_in_some_way(step, model, texts):
    """Each gives the same gradient."""
    if step.number % 4 == 0:
        return loss_of(model, texts).backward()
    if step.number % 4 == 3:
        return step.backward(loss_of(model, texts))
    first, rest = texts[:1], texts[1:]
    with only_accumulating(model) if step.number % 4 == 1 else contextlib.nullcontext():
        step.backward(loss_of(model, first))
    if len(rest):
        return step.backward(loss_of(model, rest))
    return step.backward(loss_of(model, first) * torch.nan, weight=0)


def program(kind, folder, at=lambda *_: None, **options):
    def train(run):
        at("start", run)
        source = builder(kind, run.device, **options)
        for step in run.batches(TEXTS, BATCH_SIZE, epochs=EPOCHS, **source):
            with step:
                model, *others = step.state
                if step.rank == 0:
                    with (folder / "attempts").open("a") as file:
                        print(step.number, step.world_size, file=file)
                (folder / f"pid-{os.getpid()}").touch()
                at("before", step)
                backward_in_some_way(step, model, step.batch.to(run.device))
                at("after", step)
                update(model, *others)
                at("end", step)
        return weights_of(model)

    return train


def attempts_in(folder):
    """Rank 0's: each step's number and how many workers did it."""
    lines = (folder / "attempts").read_text().splitlines()
    return [tuple(map(int, each.split())) for each in lines]


def change_at(step, number, folder, change):
    """Holds that step until the workers are to stop after it, or the next."""
    if (step.number, step.rank) == (number, 0) and once(folder, f"change-{number}"):
        peers = step._attempt.peers
        change(rpg.get_current_placement_group())
        until(lambda: peers._link.should_stop(peers.join.epoch), 120)


def drain_own(pg):
    pg.remove_bundles([own_index()], drain_timeout_s=600)
