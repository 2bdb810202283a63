"""Trains a small network on handwritten digits, while workers join, drain and die.

It needs the extra `torch`, and scikit-learn, which ships the digits. They are UCI's "Optical
Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

from ray_pg_resize.local import local_cluster  # Before Ray. On a real cluster, call ray.init().

# isort: split
import tempfile
import threading
import time
from pathlib import Path

import torch
from torch import nn

import ray_pg_resize as rpg
import ray_pg_resize.torch as rtorch

STEPS = 1000
BATCH_SIZE = 48  # For all workers together. Any number of them up to four divides it.
HELD_OUT = 300


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    from sklearn.datasets import load_digits

    data = load_digits()
    return torch.tensor(data.images / 16).float().unsqueeze(1), torch.tensor(data.target)


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(512, 10)),
    )
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def loss(model: nn.Module, data: tuple, number: int, rank: int, world_size: int) -> torch.Tensor:
    """The step's number decides the batch, and the workers of the moment share it."""
    images, labels = data
    chance = torch.Generator().manual_seed(number)
    own = torch.randint(HELD_OUT, len(labels), [BATCH_SIZE], generator=chance)[rank::world_size]
    return nn.functional.cross_entropy(model(images[own]), labels[own])


def keep_the_show_going(step: rtorch.Step, marks: Path) -> None:
    """Only for this example, whose steps are so quick that it would end before a worker starts."""
    (marks / f"{step.world_size} workers").touch()
    if not (marks / "done").exists():
        time.sleep(0.1)


def main() -> None:
    images, labels = data = digits()

    def train(run: rtorch.Run) -> dict:
        model, optimizer = build()
        for step in run.steps(STEPS, state=[model, optimizer]):
            with step:
                optimizer.zero_grad()
                loss(model, data, step.number, step.rank, step.world_size).backward()
                step.average_gradients(model)
                optimizer.step()
                keep_the_show_going(step, marks)
        return model.state_dict()

    def wait_for(workers: int) -> None:
        while not (marks / f"{workers} workers").exists():
            time.sleep(0.1)

    def disturb() -> None:
        wait_for(2)
        pg.resize(4)
        wait_for(4)
        (marks / "3 workers").unlink(missing_ok=True)
        pg.remove_bundles([3], drain_timeout_s=60)
        wait_for(3)
        cluster.kill_node(first)
        (marks / "done").touch()

    with tempfile.TemporaryDirectory() as folder, local_cluster({}, log_to_driver=False) as cluster:
        marks, first = Path(folder), cluster.add_node(num_cpus=1)
        pg = rpg.placement_group([{"CPU": 1}])
        pg.wait(30)
        cluster.add_node(num_cpus=3)
        pg.resize(2)
        threading.Thread(target=disturb, daemon=True).start()
        weights = rtorch.run(train, pg, min_workers=2)

    model, _ = build()
    model.load_state_dict(weights)
    right = model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
    print(f"It reads {right.float().mean():.0%} of {HELD_OUT} digits that it has not seen.")


if __name__ == "__main__":
    main()
