"""What users list as ``state``: packed for another worker, and put back after a failed step."""

from __future__ import annotations

import copy
import io
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import ray.cloudpickle
import torch


def _undo_for(part: Any, whole: bool) -> Callable[[], object]:
    if whole or not isinstance(part, torch.nn.Module | torch.optim.Optimizer):
        return partial(part.load_state_dict, copy.deepcopy(part.state_dict()))
    if isinstance(part, torch.nn.Module):
        buffers = {name: each.clone() for name, each in part.named_buffers()}
        return partial(part.load_state_dict, buffers, strict=False)
    groups = [dict(each) for each in part.param_groups]
    return lambda: [now.update(then) for now, then in zip(part.param_groups, groups, strict=False)]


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
        self._undo: list[Callable[[], object]] = []

    def pack(self, step: int) -> bytes:
        file, content = io.BytesIO(), [part.state_dict() for part in self._parts]
        torch.save({"step": step, "state": content}, file, pickle_module=ray.cloudpickle)
        return file.getvalue()

    def unpack(self, content: bytes | memoryview) -> int:
        """Returns the step."""
        saved = torch.load(io.BytesIO(content), "cpu", weights_only=False)
        if len(saved["state"]) != len(self._parts):
            raise ValueError(
                f"The saved state has {len(saved['state'])} parts, but run.steps() was given "
                f"{len(self._parts)}."
            )
        for part, each in zip(self._parts, saved["state"], strict=True):
            part.load_state_dict(each)
        self._drop_gradients()
        return int(saved["step"])

    def mark(self, *, whole: bool) -> None:
        """Unless ``whole``, it leaves out parameters and optimizers' tensors, which are large and
        change only once gradients have been averaged."""
        self._undo = [_undo_for(part, whole) for part in self._parts]

    def roll_back(self) -> None:
        for undo in self._undo:
            undo()
        self._drop_gradients()

    def _drop_gradients(self) -> None:
        for part in self._parts:
            if isinstance(part, torch.nn.Module | torch.optim.Optimizer):
                part.zero_grad()
