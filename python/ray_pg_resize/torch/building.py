"""Calls users' ``build`` for each process group."""

from __future__ import annotations

import gc
import importlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ray_pg_resize.torch import meta
from ray_pg_resize.torch.generators import Generators
from ray_pg_resize.torch.guards import Refused
from ray_pg_resize.torch.state import State
from ray_pg_resize.torch.tensors import local
from ray_pg_resize.torch.wrappers import Wrappers, redirect


def _tensors_of(state: State) -> list[torch.Tensor]:
    """During a step, FSDP's modules hold gathered parameters in place of the state's."""
    own = (x for each in state.modules for x in (*each.parameters(False), *each.buffers(False)))
    return [*state.parameters, *own]


class Builder:
    def __init__(
        self, build: Callable[[], Any], init: meta.Init | None, device: torch.device
    ) -> None:
        self._build, self._init, self._device = build, init, device
        # The first optimizer would import this, for seconds, while all the other workers wait.
        importlib.import_module("torch._dynamo")
        # Every call starts from the same random numbers, in a survivor as in a newcomer.
        self._generators = Generators(device)
        self._random = self._generators.save()
        self._state: State | None = None
        self._retired: list[torch.Tensor] = []
        self._on_meta: list[torch.nn.Module] = []
        self._earlier: list[tuple[int, weakref.ref[Any]]] = []
        self.wrappers = Wrappers(())

    def dismantle(self) -> None:
        """Frees what it can of the last one, whose state is on the host."""
        if (state := self._state) is not None:
            self._state = None
            self._retired += _tensors_of(state)
            self.wrappers.retire()
            state.drop_gradients()
            for optimizer in state.optimizers:
                optimizer.state.clear()

    def build(self) -> State:
        self._generators.load(self._random, 0)
        if (built := self._build()) is None:
            raise TypeError("build must return the state, such as (model, optimizer).")
        state = self._state = State(built, self._device)
        self.wrappers = Wrappers(state.modules)
        for each in self.wrappers.unknown():
            raise Refused(
                f"A {type(each).__name__} cannot be built anew for other workers. Use fully_shard "
                "or DistributedDataParallel."
            )
        self._redirect_earlier_ones(state)
        self._empty_the_retired(state)
        return state

    def _empty_the_retired(self, state: State) -> None:
        """The function's last step and its last loss still refer to them."""
        kept = set(map(id, _tensors_of(state)))
        while self._retired:
            if id(each := self._retired.pop()) not in kept:
                local(each).data = local(each).new_empty(0)

    def _redirect_earlier_ones(self, state: State) -> None:
        """The function's variables still hold the last step's model and optimizer. Each becomes
        another name for its successor, so that it is never stale and keeps no memory."""
        present = set(map(id, state.saved))
        self._earlier = [each for each in self._earlier if each[1]() is not None]
        for place, find in self._earlier:
            if (old := find()) is not None and id(old) not in present and state.parts[place:]:
                redirect(old, state.parts[place])
        self._earlier += [
            (place, weakref.ref(each))
            for place, each in enumerate(state.parts)
            if isinstance(each, torch.nn.Module | Optimizer | LRScheduler)
        ]

    def other_names(self) -> list[Any]:
        return [find() for _, find in self._earlier]

    def allocate(self, state: State) -> None:
        """Once nothing refers to the last one, whose modules are full of cycles."""
        gc.collect()
        self._on_meta = list(filter(meta.is_on_meta, state.models))
        if self._on_meta and self._init is None:
            raise Refused(
                "The model was built on the meta device, so it has no values for step 0. Give "
                "init=, a function that takes the model and sets them."
            )
        for each in self._on_meta:
            meta.allocate(each, self._device)

    def initialize(self, state: State) -> None:
        """For step 0."""
        if self._init is not None:
            for each in self._on_meta or state.models[:1]:
                meta.initialize(each, self._init)
