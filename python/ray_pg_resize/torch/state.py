"""What users list as ``state``: read as one tree, and loaded from one."""

from __future__ import annotations

import concurrent.futures
import contextlib
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ray_pg_resize.torch import fingerprint
from ray_pg_resize.torch.generators import Generators, as_part
from ray_pg_resize.torch.tensors import is_sharded

#: As ``checkpoint.pt`` has it. docs/reference/training.md lists the keys.
Tree = dict[str, Any]


def _labelled(parts: Any) -> dict[str, Any]:
    if not isinstance(parts, dict):
        alone = hasattr(parts, "state_dict") or not isinstance(parts, Iterable)
        parts = dict(enumerate([parts] if alone else parts))
    labelled = {}
    for key, part in parts.items():
        kind = type(part).__name__
        if isinstance(part, DataLoader):
            raise TypeError(
                f"A {kind} cannot be in state, because an iterator that is running does not go "
                "back when a step is done again. Use run.batches(dataset, ...)."
            )
        part = labelled[f"state[{key!r}] ({kind})"] = as_part(part)
        if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
            raise TypeError(
                "Everything in state must have state_dict() and load_state_dict(), but a "
                f"{kind} does not."
            )
    return labelled


def _saved_by(parts: list[Any]) -> list[Any]:
    """The parts, and then all that they save in turn, such as a trainer's model and optimizer."""
    found = {id(each): each for each in parts}

    def see(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_name == "state_dict" and "self" in frame.f_locals:
            found.setdefault(id(frame.f_locals["self"]), frame.f_locals["self"])

    def watch() -> None:
        sys.setprofile(see)
        for each in parts:
            each.state_dict()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # This one may have a profiler.
        thread.submit(watch).result()
    return list(found.values())


@contextlib.contextmanager
def _in_place(optimizer: Optimizer, is_going_back: bool) -> Iterator[None]:
    """Loading would replace the groups, to which the function may hold references. It would also
    hold the old tensors until it has made the new ones."""
    groups, moments = optimizer.param_groups, optimizer.state

    def make_room(_: Optimizer, saved: dict[str, Any]) -> None:
        moments.clear()
        if is_going_back:  # The failed step may have added some.
            del groups[len(saved["param_groups"]) :]

    with optimizer.register_load_state_dict_pre_hook(make_room):
        yield
    if optimizer.param_groups is not groups:
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            for name, value in loaded.items():
                if isinstance(value, torch.Tensor) and isinstance(group.get(name), torch.Tensor):
                    loaded[name] = group[name].copy_(value)
            group.clear()
            group.update(loaded)
        optimizer.param_groups = groups
    if optimizer.state is not moments:
        moments.update(optimizer.state)
        optimizer.state = moments


def _is_read_only(tensor: torch.Tensor) -> bool:
    return tensor.is_inference() or (tensor.layout == torch.strided and 0 in tensor.stride())


class State:
    def __init__(self, parts: Any, device: torch.device) -> None:
        self._parts, self._device = _labelled(parts), device
        #: As the function gave them, and as a list.
        self.given, self.parts = parts, list(self._parts.values())
        self.models = [each for each in self.parts if isinstance(each, torch.nn.Module)]
        #: With what is inside them.
        self.saved = _saved_by(self.parts)
        self.optimizers = [each for each in self.saved if isinstance(each, Optimizer)]
        models = torch.nn.ModuleList(x for x in self.saved if isinstance(x, torch.nn.Module))
        if any(map(torch.nn.parameter.is_lazy, (*models.parameters(), *models.buffers()))):
            raise ValueError(
                "A model in state has lazy parameters, which each worker would fill differently. "
                "Run one forward pass before the loop."
            )
        self.modules, self.parameters = list(models.modules())[1:], list(models.parameters())
        self.was_on_meta = any(each.is_meta for each in (*self.parameters, *models.buffers()))
        #: That of its DTensors, if it is sharded.
        self.mesh: Any = next((x.device_mesh for x in self.parameters if is_sharded(x)), None)  # type: ignore[attr-defined]
        self._generators = Generators(device)
        # As of the latest tree. A step may put another tensor in a buffer's place.
        self._buffers: dict[int, dict[str, Any]] = {}

    def tree(self) -> Tree:
        """Its tensors are the live ones."""
        tables = (each._buffers for each in self.modules)  # noqa: SLF001
        self._buffers = {index: dict(each) for index, each in enumerate(tables) if each}
        return {
            "state": [part.state_dict() for part in self.parts],
            "trainable": [each.requires_grad for each in self.parameters],
            "training": [each.training for each in self.modules],
            "buffers": self._buffers,
        }

    def random(self) -> dict[str, Any]:
        return self._generators.save()

    def placed_by_pytorch(self) -> set[int]:
        """The addresses of the tensors that a module or an optimizer loads onto its device."""
        moments = (each.values() for one in self.optimizers for each in one.state.values())
        buffers = (each.values() for each in self._buffers.values())
        return {
            each.data_ptr()
            for some in (self.parameters, *moments, *buffers)
            for each in some
            if isinstance(each, torch.Tensor) and each.layout == torch.strided
            if not is_sharded(each)
        }

    def load(self, tree: Tree, *, is_going_back: bool = False) -> None:
        """The parts may keep its tensors."""
        if len(tree["state"]) != len(self.parts):
            raise ValueError(
                f"The saved state has {len(tree['state'])} parts, but the loop was given "
                f"{len(self.parts)}."
            )
        self.drop_gradients()
        for each in tree.get("on_device", ()):
            each.data = each.to(self._device)
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for index, buffers in tree.get("buffers", {}).items():
                self._load_buffers(index, buffers)
            for optimizer in self.optimizers:
                stack.enter_context(_in_place(optimizer, is_going_back))
            for part, saved in zip(self.parts, tree["state"], strict=True):
                part.load_state_dict(saved)
        for parameter, trainable in zip(self.parameters, tree["trainable"], strict=False):
            parameter.requires_grad_(trainable)
        if len(tree.get("training", ())) == len(self.modules):
            for module, training in zip(self.modules, tree.get("training", ()), strict=True):
                module.training = training
        for each in self.saved:
            if isinstance(each, torch.amp.GradScaler) and each.is_enabled():
                # Its state_dict leaves out whether this step's gradients have been unscaled.
                each._per_optimizer_states.clear()  # noqa: SLF001
        self._generators.load(tree.get("random", {}), tree["step"])

    def _load_buffers(self, index: int, buffers: dict[str, Any]) -> None:
        table = self.modules[index]._buffers  # noqa: SLF001
        for name, saved in buffers.items():
            own = self._buffers.get(index, {}).get(name)
            if saved is None or own is None:
                table[name] = saved if saved is None else saved.to(self._device)
            elif (own.shape, own.dtype) != (saved.shape, saved.dtype) or _is_read_only(own):
                table[name] = saved.to(own.device)
            else:
                table[name] = own.copy_(saved)

    def drop_gradients(self) -> None:
        for each in self.parameters:
            each.grad = None
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def _named(self, tree: Tree) -> Iterator[tuple[str, Any]]:
        for label, saved in zip(self._parts, tree["state"], strict=True):
            yield from fingerprint.leaves(saved, label)

    def digest(self) -> int:
        return fingerprint.digest(self._named(self.tree()))

    def fingerprint(self, tree: Tree) -> fingerprint.Fingerprint:
        groups = [each["params"] for one in self.optimizers for each in one.param_groups]
        optimized = {id(each) for group in groups for each in group}
        trained = {
            f"{label}.{name}"
            for label, part in self._parts.items()
            if isinstance(part, torch.nn.Module)
            for name, each in part.named_parameters()
            if id(each) in optimized
        }
        return fingerprint.fingerprint(self._named(tree), trained)
