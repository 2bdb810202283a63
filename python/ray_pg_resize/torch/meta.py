"""Gives a model that was built on the meta device its memory, and its first values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ray_pg_resize.torch.dtensors import take_apart
from ray_pg_resize.torch.guards import Refused
from ray_pg_resize.torch.tensors import is_sharded, local

Init = Callable[[Any], object]


def _tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()


def is_on_meta(model: nn.Module) -> bool:
    return any(each.is_meta for _, each in _tensors(model))


@torch.no_grad()
def allocate(model: nn.Module, device: torch.device) -> None:
    """Parameters stay the same objects, so optimizers and ties hold. NaN marks what is unset."""

    def allocated(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        made = torch.empty_like(tensor, device=device)
        local(made).fill_(math.nan if made.is_floating_point() else 0)
        return made

    swapped = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model._apply(allocated)  # noqa: SLF001
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swapped)


class _AsInOneProcess(TorchDispatchMode):
    """A sharded tensor takes its rows of a whole one, which exists only for that moment.

    Left alone, each rank on a CPU would draw the same numbers for its shard, and on a GPU other
    numbers than one process does.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target, kwargs = args[0] if args else None, kwargs or {}
        if not (is_sharded(target) and func.__name__.partition(".")[0].endswith("_")):
            return func(*args, **kwargs)
        draws = torch.Tag.nondeterministic_seeded in func.tags
        copies = func is torch.ops.aten.copy_.default and not is_sharded(args[1])
        if not (draws or copies):
            return func(*args, **kwargs)
        tensor: Any = target
        (form, shard), mesh = take_apart(tensor), tensor.device_mesh
        if draws:
            whole = torch.empty(form.shape, dtype=form.dtype, device=shard.device)
            func(whole, *args[1:], **kwargs)
        else:
            whole = args[1].expand(form.shape)
        rows = form.rows(mesh.get_local_rank(), mesh.size())
        shard.copy_(whole.movedim(form.dim, 0)[rows.start : rows.stop])
        return target


@torch.no_grad()
def initialize(model: nn.Module, init: Init) -> None:
    with _AsInOneProcess():
        init(model)
    for name, each in _tensors(model):
        if local(each).isnan().any():
            raise Refused(f"init gave no value to {name}, which was built on the meta device.")
