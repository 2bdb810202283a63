"""What training needs to know of DistributedDataParallel and FSDP2."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.distributed._composable_state import _module_state_mapping
from torch.nn.parallel import DistributedDataParallel

from ray_pg_resize.torch.tensors import is_sharded

#: Their modules, and those of their kin.
MODULES = (
    "torch.nn.parallel.distributed",
    "torch.distributed.fsdp",
    "torch.distributed._composable.replicate",
)


@functools.lru_cache(maxsize=1024)
def _is_distributed(kind: Any) -> bool:
    return any(each.__module__.startswith(MODULES) for each in kind.__mro__)


def is_distributed(module: nn.Module) -> bool:
    kind: Any = type(module)
    return _is_distributed(kind)


def redirect(old: Any, new: Any) -> None:
    """Makes the one another name for the other."""
    old.__class__, old.__dict__ = type(new), vars(new)
    if new in _module_state_mapping:  # FSDP finds its state by the module's identity.
        _module_state_mapping[old] = _module_state_mapping[new]


class Wrappers:
    """Those among some modules."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.modules: list[Any] = list(filter(is_distributed, modules))
        self._ddp = [each for each in self.modules if isinstance(each, DistributedDataParallel)]
        self._fsdp = [each for each in self.modules if hasattr(each, "set_requires_gradient_sync")]
        in_ddp = (x for each in self._ddp for x in each._module_parameters)  # noqa: SLF001
        # DDP passes over one that is frozen now, even once it no longer is.
        self._in_ddp = {id(each) for each in in_ddp if each.requires_grad}

    def unknown(self) -> list[nn.Module]:
        fully_sharded = [each for each in self._fsdp if hasattr(each, "_get_fsdp_state")]
        return [each for each in self.modules if each not in (*self._ddp, *fully_sharded)]

    def average(self, parameter: nn.Parameter) -> bool:
        """Whether one of them averages its gradient."""
        return is_sharded(parameter) or id(parameter) in self._in_ddp

    def defer(self) -> bool:
        """Whether the next backward pass only accumulates, as under ``no_sync``."""
        return not (
            all(each.require_backward_grad_sync for each in self._ddp)
            and all(each.reduce_grads for each in self._parameter_groups())
        )

    def _parameter_groups(self) -> list[Any]:
        groups = (each._get_fsdp_state()._fsdp_param_group for each in self._fsdp)  # noqa: SLF001
        return [each for each in groups if each is not None]

    def retire(self) -> None:
        """Their process group has ended. The next may wrap the same modules."""
        while self._ddp:
            self._ddp.pop()._remove_autograd_hooks()  # noqa: SLF001
        for each in self._parameter_groups():
            while each.fsdp_params:
                # It holds its shard's memory, and a hook on its layer holds it.
                vars(each.fsdp_params.pop()).clear()
        if "torch.distributed.tensor" in sys.modules:
            from torch.distributed.tensor import debug

            # An equal mesh would be given results that name the old one.
            debug._clear_sharding_prop_cache()  # noqa: SLF001
