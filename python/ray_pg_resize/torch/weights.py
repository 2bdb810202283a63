"""Finds how many items a worker's loss is a mean of, when the function does not say."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ray_pg_resize.torch.guards import Refused, refuse_if_distributed

#: The label that PyTorch's and Hugging Face's losses pass over.
_MASKED = -100
_MEAN = 1
#: The nodes of autograd that only scale, reshape or add up a loss's terms.
_ARITHMETIC = "Add Sub Mul Div Neg Mean Sum Stack Clone ToCopy View Squeeze Unsqueeze"
_ARITHMETIC_NODES = {f"{name}Backward{number}" for name in _ARITHMETIC.split() for number in (0, 1)}
plain_backward = torch.autograd.backward


class _Term(NamedTuple):
    """A mean cross-entropy."""

    #: What it is a mean of.
    items: torch.Tensor
    labels: int

    def is_masked(self) -> bool:
        return bool(self.items != self.items.new_tensor(self.labels))


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if value.dim() and not value.is_nested:
            yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(each)


def _terms(loss: Any) -> Iterator[_Term | None]:
    """None for each that is no mean cross-entropy."""
    unseen, seen = [getattr(loss, "grad_fn", None)], set()
    while unseen:
        if (node := unseen.pop()) is None or node in seen:
            continue
        seen.add(node)
        if (name := node.name()) in _ARITHMETIC_NODES:
            unseen += [each for each, _ in node.next_functions]
        elif name.startswith("NllLoss") and node._saved_reduction == _MEAN:  # noqa: SLF001
            yield _Term(node._saved_total_weight, node._saved_target.numel())  # noqa: SLF001
        else:
            yield None


class Passes:
    """The forward and backward passes of one step.

    The hook is global, since one on a module would be copied and pickled with it. PyTorch has none
    that shows the loss, so ``torch.autograd.backward`` is wrapped while the loop runs.
    """

    def __init__(
        self, models: list[nn.Module], wrappers: Container[nn.Module], device: torch.device
    ) -> None:
        #: It takes the place of each plain backward pass, and is given the loss and how to run it.
        self.instead: Callable[[Any, Callable[[Any], None]], None] | None = None
        self._wrappers = wrappers
        # An earlier model that is now another name for one of these has the same attributes.
        self._by_attributes = {id(vars(each)): each for each in models}
        # For each call, the shape of its first tensor and its labels.
        self._calls: dict[nn.Module, list[tuple[Sequence[int], Any]]] = {}
        # Each backward pass's terms.
        self._losses: list[list[_Term | None]] = []
        # Compiled code can count its rows and masked labels in a tensor, and go by a module's
        # type, without being compiled anew for each count or module.
        self._kinds = tuple(map(type, models))
        self._compiled = torch.zeros(2, dtype=torch.long, device=device)
        # The weight of the latest averaging, until there is another backward pass.
        self._averaged: list[float | None] = []
        self._hook: Any = None

    def begin(self) -> None:
        self._calls, self._losses, self._averaged = {}, [], []
        self._compiled.zero_()
        if self._hook is None:
            self._hook = nn.modules.module.register_module_forward_hook(self._see, with_kwargs=True)
            torch.autograd.backward = self._see_backward

    def end(self) -> None:
        hook, self._hook, self.instead = self._hook, None, None
        if hook is not None:
            hook.remove()
            torch.autograd.backward = plain_backward

    def _see(self, module: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
        if not torch.is_grad_enabled() or torch.compiler.is_exporting():
            return
        if torch.compiler.is_compiling():
            if type(module) in self._kinds and (given := list(_tensors((args, kwargs)))):
                masked = sum((x == _MASKED).sum() for x in given if x.dtype == torch.long)
                self._compiled[0] += given[0].shape[0]
                self._compiled[1] += masked
            return
        module = self._by_attributes.get(id(vars(module)), module)
        if module not in self._wrappers:
            refuse_if_distributed(module)
        if (first := next(_tensors(args or kwargs), None)) is not None:
            self._calls.setdefault(module, []).append((first.shape, kwargs.get("labels")))

    def _see_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> None:
        # Not one that activation checkpointing runs inside another.
        if torch._C._current_graph_task_id() < 0:  # noqa: SLF001
            self.note(tensors)
            if self.instead is not None:
                return self.instead(tensors, lambda loss: plain_backward(loss, *args, **kwargs))
        plain_backward(tensors, *args, **kwargs)

    def note(self, loss: Any) -> None:
        if self._averaged:
            self._losses, self._averaged = [], []
        self._losses.append(list(_terms(loss)) or [None])

    def weight(self, models: Sequence[nn.Module], batch: Any, rows: int | None) -> float | None:
        """``rows`` is the size of ``batch``, if that is known. None if no model has been run."""
        if self._averaged and not self._called(models):
            return self._averaged[0]
        if (labels := self.labels(models, batch)) is not None:
            return labels
        return self.rows(models) if rows is None else rows

    def labels(self, models: Sequence[nn.Module], batch: Any) -> float | None:
        """Those that count, if the loss is a mean cross-entropy."""
        counts = [{x and float(x.items) for x in terms} for terms in self._losses]
        is_masked = any(x and x.is_masked() for terms in self._losses for x in terms)
        # Several passes may be parts of one loss or losses of their own, which masks make matter.
        is_plain = all(len(each) == 1 and None not in each for each in counts)
        if counts and is_plain and not (is_masked and counts[1:]):
            return sum(count or 0 for each in counts for count in each)
        calls = self._calls[called[-1]] if (called := self._called(models)) else []
        labels = _tensors([batch, [each for _, each in calls]])
        if (
            is_masked
            or self._compiled[1]
            or any(each.dtype == torch.long and (each == _MASKED).any() for each in labels)
        ):
            raise Refused(
                "Some labels are masked or weighted, so the loss may not be a mean over the rows. "
                "Give the number of items that it is a mean of, as weight=tokens, to "
                "step.average_gradients() or step.backward()."
            )
        return None

    def rows(self, models: Sequence[nn.Module]) -> int | None:
        """That the model was given."""
        for module in (called := self._called(models)):
            shapes = [shape for shape, _ in self._calls[module]]
            if vars(module).get("batch_first") is False and len(shapes[0]) == 3:
                return sum(each[1] for each in shapes)
        calls = self._calls[called[-1]] if called else []
        return int(self._compiled[0]) or (sum(shape[0] for shape, _ in calls) if calls else None)

    def _called(self, models: Sequence[nn.Module]) -> list[nn.Module]:
        """In the order of their first returns, but with the models themselves last."""
        inside = {each for model in models for each in model.modules()}
        return sorted(filter(inside.__contains__, self._calls), key=models.__contains__)

    def averaged(self, models: Sequence[nn.Module], weight: float | None) -> None:
        self._averaged = [weight]
        for each in self._called(models):
            del self._calls[each]
