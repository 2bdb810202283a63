"""The programs that wrote the checkpoint_* samples, each with that release, after four steps.

They are pickled by value, as a script is, so a file can hold the code of their classes.
"""

import collections
import dataclasses
import enum
import sys

import numpy as np
import ray.cloudpickle
import torch

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

Point = collections.namedtuple("Point", "step loss")


class Phase(enum.Enum):
    WARM = 1
    STEADY = 2


@dataclasses.dataclass
class Best:
    point: Point
    bias: list


class History:
    def __init__(self):
        self.best, self.phase = None, Phase.WARM
        self.recent, self.counts = collections.deque(maxlen=3), collections.defaultdict(int)
        self.total, self.seen, self.last = np.zeros(2), frozenset(), np.float32(0)

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, saved):
        vars(self).update(saved)


def program(count):
    def train(run):
        torch.manual_seed(0)
        model, history = torch.nn.Linear(2, 1).double(), History()
        model.bias.requires_grad_(False)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 6])
        numbers = []
        for step in run.steps(count, state=[model, optimizer, schedule, history]):
            with step:
                numbers.append(step.number)
                optimizer.zero_grad()
                model(torch.ones(1, 2).double() * step.number).square().mean().backward()
                step.average_gradients(model)
                optimizer.step()
                schedule.step()
                if step.number == 2:
                    history.best, history.phase = Best(Point(2, 0.5), [1.5]), Phase.STEADY
                history.recent.append(step.number)
                history.counts[step.number % 2] += 1
                history.total, history.last = history.total + step.number, history.last + 1
                history.seen |= {step.number}
        return model.state_dict(), repr(vars(history)), numbers

    return train


def build_sharded(shard):
    torch.manual_seed(0)
    model = shard(torch.nn.Linear(2, 3).double())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 6])


def sharded_step(number, model, optimizer, schedule):
    optimizer.zero_grad()
    model(torch.ones(1, 2).double() * number).square().mean().backward()
    optimizer.step()
    schedule.step()


def sharded_program(count):
    """Two workers wrote checkpoint_0.3.0.zip."""

    def train(run):
        from torch.distributed.fsdp import fully_shard

        numbers = []
        for step in run.steps(count, build=lambda: build_sharded(fully_shard)):
            with step:
                numbers.append(step.number)
                sharded_step(step.number, *step.state)
        return {name: x.full_tensor() for name, x in run.state[0].state_dict().items()}, numbers

    return train
