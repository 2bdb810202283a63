"""Gives a model that was built on the meta device its memory, and its first values."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ray_pg_resize.torch.dtensors import take_apart
from ray_pg_resize.torch.guards import Refused
from ray_pg_resize.torch.tensors import as_bytes, in_memory_order, is_sharded, local

Init = Callable[[Any], object]
#: Each byte of a tensor that has no value yet, and whose type has no NaN.
_UNSET = 0xA5
_aten = torch.ops.aten
_GIVE_A_SHARDED_ONE = _aten.detach.default, _aten.alias.default, _aten.empty_like.default
_OVERWRITE = _aten.copy_, _aten.fill_, _aten.zero_, _aten.normal_, _aten.uniform_


def _tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()


def is_on_meta(model: nn.Module) -> bool:
    return any(each.is_meta for _, each in _tensors(model))


@torch.no_grad()
def allocate(model: nn.Module, device: torch.device) -> None:
    """Parameters stay the same objects, so optimizers and ties hold."""

    def allocated(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        made = torch.empty_like(tensor, device=device)
        if made.is_floating_point():
            local(made).fill_(math.nan)
        else:
            as_bytes(in_memory_order(local(made))).fill_(_UNSET)
        return made

    swapped = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model._apply(allocated)  # noqa: SLF001
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swapped)


def _is_unset(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return bool(tensor.numel() and (as_bytes(in_memory_order(tensor)) == _UNSET).all())


def _written_by(func: Any, args: Any, kwargs: Any) -> list[Any]:
    declared = func._schema.arguments  # noqa: SLF001
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return tree_leaves([given.get(each.name) for each in declared if each.is_write])


class _AsInOneProcess(TorchDispatchMode):
    """An operation sees a sharded tensor whole, and the shard takes its rows of what is written.
    The whole exists only for that moment, or for as long as there is a view of it.

    Left alone, each rank on a CPU would draw the same numbers for its shard, and on a GPU other
    numbers than one process does. A write to ``weight[0]`` would go to a copy, and be lost.
    """

    def __init__(self) -> None:
        super().__init__()
        # By the storage of each whole tensor, the sharded one that it stands for.
        self._sharded: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _GIVE_A_SHARDED_ONE:
            return func(*args, **kwargs or {})
        is_overwritten = func.overloadpacket in _OVERWRITE and is_sharded(args[0])
        args, kwargs = tree_map_only(torch.Tensor, self._plain, (args, kwargs or {}))
        for whole, sharded in self._among([args[is_overwritten:], kwargs]):
            whole.copy_(sharded.detach().full_tensor())
        result = func(*args, **kwargs)
        for whole, sharded in self._among(_written_by(func, args, kwargs)):
            (form, shard), mesh = take_apart(sharded), sharded.device_mesh
            rows = form.rows(mesh.get_local_rank(), mesh.size())
            shard.copy_(whole.movedim(form.dim, 0)[rows.start : rows.stop])
        return result

    def _plain(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_sharded(tensor):
            return tensor
        whole = local(tensor).new_empty(tensor.shape)
        self._sharded[whole.untyped_storage()] = tensor
        return whole

    def _among(self, values: Any) -> Iterator[tuple[torch.Tensor, Any]]:
        """The whole tensors that they are views of, each with its sharded one."""
        for each in tree_leaves(values):
            is_dense = isinstance(each, torch.Tensor) and each.layout == torch.strided
            if is_dense and (sharded := self._sharded.get(each.untyped_storage())) is not None:
                whole = local(sharded).new_empty(0).set_(each.untyped_storage())
                yield whole.view(sharded.shape), sharded


@torch.no_grad()
def initialize(model: nn.Module, init: Init) -> None:
    with _AsInOneProcess():
        init(model)
    for name, each in _tensors(model):
        if _is_unset(local(each)):
            raise Refused(f"init gave no value to {name}, which was built on the meta device.")
