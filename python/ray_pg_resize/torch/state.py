"""What users list as ``state``: packed for another worker, and put back after a failed step."""

from __future__ import annotations

import copy
import io
from collections.abc import Iterable
from typing import Any

import ray.cloudpickle
import torch


def to_bytes(value: Any) -> bytes:
    file = io.BytesIO()
    torch.save(value, file, pickle_module=ray.cloudpickle)
    return file.getvalue()


def from_bytes(content: bytes | memoryview) -> Any:
    """With its tensors on the CPU, since the reader may have no GPU."""
    return torch.load(io.BytesIO(content), "cpu", weights_only=False)


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else None


class Weights:
    """The parameters' values at one moment. Only they show a change made through ``.data``."""

    def __init__(self, parameters: list[torch.nn.Parameter]) -> None:
        self._pairs = [(each, each.detach().clone()) for each in parameters]

    def have_changed(self) -> bool:
        return not all(torch.equal(now, before) for now, before in self._pairs)


class State:
    def __init__(self, parts: Any) -> None:
        if isinstance(parts, dict):
            parts = parts.values()
        elif hasattr(parts, "state_dict") or not isinstance(parts, Iterable):
            parts = [parts]
        self._parts = list(parts)
        for part in self._parts:
            if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                raise TypeError(
                    "Everything in state must have state_dict() and load_state_dict(), but a "
                    f"{type(part).__name__} does not."
                )
        self._optimizers = [each for each in self._parts if isinstance(each, torch.optim.Optimizer)]
        self._updates = 0
        for optimizer in self._optimizers:
            optimizer.register_step_post_hook(self._count_update)
        models = torch.nn.ModuleList(
            each for each in self._parts if isinstance(each, torch.nn.Module)
        )
        if any(map(torch.nn.parameter.is_lazy, (*models.parameters(), *models.buffers()))):
            raise ValueError(
                "A model in state has lazy parameters, which each worker would fill differently. "
                "Run one forward pass before run.steps()."
            )
        self._modules, self._parameters = list(models.modules()), list(models.parameters())
        self._with_buffers = [each for each in self._modules if list(each.buffers(recurse=False))]

    def pack(self, step: int) -> bytes:
        state = [part.state_dict() for part in self._parts]
        trainable = [each.requires_grad for each in self._parameters]
        return to_bytes({"step": step, "state": state, "trainable": trainable})

    def unpack(self, content: bytes | memoryview) -> int:
        """Returns the step."""
        saved = from_bytes(content)
        if len(saved["state"]) != len(self._parts):
            raise ValueError(
                f"The saved state has {len(saved['state'])} parts, but run.steps() was given "
                f"{len(self._parts)}."
            )
        for part, each in zip(self._parts, saved["state"], strict=True):
            part.load_state_dict(each)
        for parameter, trainable in zip(self._parameters, saved["trainable"], strict=True):
            parameter.requires_grad_(trainable)
        return int(saved["step"])

    def _count_update(self, *_: Any) -> None:
        self._updates += 1

    def changes(self) -> int:
        """It grows when an optimizer steps, or a parameter is changed in place. PyTorch has no
        public name for the latter, and does not count a fused optimizer's work as that."""
        return self._updates + sum(each._version for each in self._parameters)  # noqa: SLF001

    def weights(self) -> Weights:
        return Weights(self._parameters)

    def has_gradients(self) -> bool:
        return any(each.grad is not None for each in self._parameters)

    def drop_gradients(self) -> None:
        for each in self._parameters:
            each.grad = None
        for optimizer in self._optimizers:
            optimizer.zero_grad()

    def mark(self, *, whole: bool) -> None:
        """Unless ``whole``, it leaves out parameters and optimizers' tensors, which are large."""
        self._copies = [
            (part, copy.deepcopy(part.state_dict()))
            for part in self._parts
            if whole or not isinstance(part, torch.nn.Module | torch.optim.Optimizer)
        ]
        self._modes = [each.training for each in self._modules]
        self._buffers = [
            (module, name, buffer, buffer.clone())
            for module in self._with_buffers
            for name, buffer in module.named_buffers(recurse=False)
        ]
        self._options = [
            (group, name, value, _cloned(value))
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for name, value in group.items()
        ]

    @torch.no_grad()
    def roll_back(self) -> None:
        for module, training in zip(self._modules, self._modes, strict=True):
            module.training = training
        for module, name, buffer, before in self._buffers:
            setattr(module, name, buffer.copy_(before))
        for group, name, value, before in self._options:
            group[name] = value if before is None else value.copy_(before)
        for part, saved in self._copies:
            part.load_state_dict(saved)
            if isinstance(part, torch.amp.GradScaler) and part.is_enabled():
                # Its state_dict leaves out whether this step's gradients have been unscaled.
                part._per_optimizer_states.clear()  # noqa: SLF001
        self.drop_gradients()
