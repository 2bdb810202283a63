"""Refuses a loop that would go wrong once the workers change, as soon as that can be seen."""

from __future__ import annotations

import functools
import gc
import traceback
import types
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ray_pg_resize.torch import wrappers
from ray_pg_resize.torch.backup import Copy
from ray_pg_resize.torch.state import State
from ray_pg_resize.torch.tensors import checksum, is_sharded, local

#: What is costly to watch is watched for so many of a worker's first steps.
_FIRST_STEPS = 3
_DDP = (
    "DistributedDataParallel and FSDP keep their process group when the workers change. Apply them "
    "in the function that you give as build=, and have that return the model."
)
_ITERATOR = (
    "{}. It would start again in a worker that joins, and skip a batch when a step is done again. "
    "Use run.batches(dataset, ...), or choose the batch by step.number."
)
_LEFT_OUT = (
    "A step changed {}, which is not in state. A worker that joins would not get it, and a failed "
    "step would not put it back. Add it to state=[...], or to what build returns."
)


class Refused(RuntimeError):
    """The loop would train something other than one process does."""


def refuse_if_distributed(module: nn.Module) -> None:
    if wrappers.is_distributed(module):
        raise Refused(_DDP)


def explained(error: BaseException) -> BaseException:
    """Before the loop, DDP and FSDP fail for want of a process group."""
    modules = (
        each.f_globals.get("__name__", "") for each, _ in traceback.walk_tb(error.__traceback__)
    )
    if dist.is_initialized() or not any(each.startswith(wrappers.MODULES) for each in modules):
        return error
    refusal = Refused(_DDP)
    refusal.__cause__ = error
    return refusal


def _batches_given(source: Any) -> int:
    """By a loader's iterator, or by those that a generator is running."""
    inner = [source]
    if isinstance(source, types.GeneratorType):
        inner = gc.get_referents(source, source.gi_frame)
    return sum(x._num_yielded for x in inner if issubclass(type(x), _BaseDataLoaderIter))  # noqa: SLF001


@dataclass
class _Outsider:
    """Something outside the state, which the steps must not change."""

    find: Callable[[], Any]
    measure: Callable[[Any], object]
    refusal: str
    #: For how many more steps it is watched, and in how many more it may change.
    steps: float = float("inf")
    changes: int = 0
    before: object = None


class Outsiders:
    def __init__(self, state: State, loop: types.CodeType) -> None:
        """``loop`` is the code of the generator that the function iterates."""
        self._saved = {id(each) for each in (*state.saved, *state.parameters)}
        self._watched: dict[int, _Outsider] = {}
        #: How often each optimizer has stepped, and how often any has, though it may be gone.
        self.updates: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self.all_updates = 0
        register_optimizer_step_post_hook(self._count)
        self._optimized: set[int] | None = None
        # A part of the program's own may save a parameter, or a clone, without its module.
        others = [each for each in state.parts if not isinstance(each, nn.Module | Optimizer)]
        self._shapes = {x.shape for each in others for x in Copy.of(each.state_dict()).tensors}
        kinds = Optimizer, LRScheduler, torch.amp.GradScaler, nn.Parameter
        sources = _BaseDataLoaderIter, types.GeneratorType
        everything = gc.get_objects()
        # Not by isinstance, which would wake lazy proxies.
        wanted = {x for x in set(map(type, everything)) if issubclass(x, (*kinds, *sources, zip))}
        for each in [each for each in everything if type(each) in wanted]:
            if not isinstance(each, zip):
                self._watch(each)
            elif any(getattr(x, "gi_code", 0) is loop for x in each.__reduce__()[1]):
                raise Refused(_ITERATOR.format("The steps are zipped with another iterator"))
        for optimizer in state.optimizers:
            for group in optimizer.param_groups:
                for each in group["params"]:
                    self._watch(each)

    def follow(self, state: State, other_names: Iterable[Any]) -> None:
        """It has been built anew."""
        self._saved = {id(each) for each in (*state.saved, *state.parameters, *other_names)}

    def count_updates(self) -> dict[int, int]:
        """By the optimizer's id."""
        return {id(each): count for each, count in self.updates.items()}

    def _count(self, optimizer: Optimizer, *_: object) -> None:
        self.updates[optimizer] = self.updates.get(optimizer, 0) + 1
        self.all_updates += 1

    def _of_optimizer(self, optimizer: Optimizer) -> object:
        """Plain SGD at a steady rate has nothing to lose."""
        updates = self.updates.get(optimizer, 0) if any(optimizer.state.values()) else 0
        return updates, [repr(each.get("lr")) for each in optimizer.param_groups]

    def _watch(self, each: Any) -> None:
        if isinstance(each, Optimizer):
            self.updates.setdefault(each, 0)
        if id(each) in self._saved or id(each) in self._watched:
            return
        find, kind = weakref.ref(each), type(each).__name__
        if isinstance(each, Optimizer):
            outsider = _Outsider(
                find, self._of_optimizer, _LEFT_OUT.format(f"the optimizer {kind}")
            )
        elif isinstance(each, LRScheduler):
            refusal = _LEFT_OUT.format(f"the scheduler {kind}")
            outsider = _Outsider(find, lambda x: getattr(x, "last_epoch", None), refusal)
        elif isinstance(each, torch.amp.GradScaler):
            outsider = _Outsider(find, lambda x: x.state_dict(), _LEFT_OUT.format(f"a {kind}"))
        elif isinstance(each, torch.Tensor):
            plain = type(each) in (torch.Tensor, nn.Parameter) and each.layout == torch.strided
            # FSDP frees the memory of a parameter that it has gathered.
            if not plain or each.is_meta or each.shape in self._shapes or not each.data_ptr():
                return
            # One for evaluation is not loaded anew in every step.
            refusal = _LEFT_OUT.format(f"a model's parameter of shape {list(each.shape)}")
            outsider = _Outsider(find, lambda x: int(checksum(x)), refusal, _FIRST_STEPS, 1)
        else:
            # One for validation is not read in every step.
            refusal = _ITERATOR.format("Each step reads on in a DataLoader's iterator")
            outsider = _Outsider(find, _batches_given, refusal, steps=2, changes=1)
        self._watched[id(each)] = outsider

    def unoptimized(self, parameter: nn.Parameter) -> bool:
        """There are optimizers, and none has it. Its gradients may pile up unused."""
        if self._optimized is None:
            groups = [each["params"] for one in self.updates for each in one.param_groups]
            self._optimized = {id(each) for group in groups for each in group}
        return bool(self._optimized) and id(parameter) not in self._optimized

    def before_step(self) -> None:
        self._optimized = None
        for key, outsider in list(self._watched.items()):
            if outsider.steps and (each := outsider.find()) is not None:
                outsider.before = outsider.measure(each)
            else:
                del self._watched[key]

    def after_step(self) -> None:
        for outsider in self._watched.values():
            outsider.steps -= 1
            if (each := outsider.find()) is not None and outsider.measure(each) != outsider.before:
                if not outsider.changes:
                    raise Refused(outsider.refusal)
                outsider.changes -= 1
        for each in list(self.updates):  # It was made in this step, and has outlived it.
            self._watch(each)


class Leftovers:
    """The gradients that a step finds. They are not in the state, so it must not add to them."""

    def __init__(self, parameters: list[nn.Parameter], outsiders: Outsiders) -> None:
        self._parameters, self._outsiders = parameters, outsiders
        # All by the parameter's id. A hook lasts only as long as its node of autograd is held.
        self._nodes: dict[int, tuple[object, Any]] = {}
        self._found: dict[int, weakref.ref[torch.Tensor]] = {}
        self._added_to: dict[int, torch.Tensor] = {}

    def before_step(self) -> None:
        self._found, self._added_to = {}, {}
        for each in self._parameters:
            if (
                each.grad is not None
                and each.requires_grad
                and not self._outsiders.unoptimized(each)
            ):
                self._found[id(each)] = weakref.ref(each.grad)
                if id(each) not in self._nodes and not is_sharded(each):
                    node = torch.autograd.graph.get_gradient_edge(each).node
                    hook = node.register_prehook(functools.partial(self._before_adding, each))
                    self._nodes[id(each)] = node, hook

    def stop(self) -> None:
        while self._nodes:
            self._nodes.popitem()[1][1].remove()

    def before_backward(self) -> None:
        """FSDP adds to a shard's gradient outside autograd."""
        for each in filter(is_sharded, self._parameters if self._found else ()):
            self._before_adding(each, None)

    def _is_found(self, parameter: nn.Parameter) -> bool:
        found = self._found.get(id(parameter))
        return found is not None and parameter.grad is not None and found() is parameter.grad

    def _before_adding(self, parameter: nn.Parameter, _: object) -> None:
        if parameter.grad is not None and self._is_found(parameter):
            # Once it has been zeroed it is this step's own. No GPU is waited for here.
            self._added_to[id(parameter)] = local(parameter.grad).any() & self._added_to.get(
                id(parameter), True
            )

    def check(self, parameters: Iterable[nn.Parameter]) -> None:
        for each in parameters if self._added_to else ():
            if self._is_found(each) and self._added_to.get(id(each), False):
                raise Refused(
                    "This step added to the gradients of an earlier one. They would be lost when "
                    "the workers change, so call optimizer.zero_grad() in each step. To train on "
                    "several small batches at once, accumulate them within one step."
                )
