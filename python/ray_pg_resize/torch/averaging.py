"""Gives every rank the gradients, and the normalization statistics, of the whole batch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ray_pg_resize.torch.fingerprint import STATISTICS
from ray_pg_resize.torch.peers import Peers
from ray_pg_resize.torch.tensors import in_memory_order


def shares_of(weights: Sequence[float | None]) -> list[float]:
    """A rank whose weight is unknown has run no model. If that goes for all, they count alike."""
    known = [each or 0 for each in weights]
    if all(each is None for each in weights):
        known = [1] * len(weights)
    total = sum(known)
    return [each and each / total for each in known]


def missing_among(parameters: list[nn.Parameter]) -> list[int]:
    """The places of those that have no gradient."""
    gradients = [each.grad for each in parameters]
    if any(each is not None and each.layout != torch.strided for each in gradients):
        raise TypeError("Cannot average sparse gradients. Make the layer with sparse=False.")
    return [place for place, each in enumerate(gradients) if each is None]


def used_by_any(parameters: list[nn.Parameter], messages: list[Any]) -> list[nn.Parameter]:
    unused = set.intersection(*(set(each["missing"]) for each in messages))
    return [each for place, each in enumerate(parameters) if place not in unused]


class Averager:
    """For one epoch, at whose start all ranks have the same statistics."""

    def __init__(self, peers: Peers, modules: list[nn.Module]) -> None:
        self._peers = peers
        self._places = [
            (module, name)
            for module in modules
            for name, _ in module.named_buffers(recurse=False)
            if name in STATISTICS
        ]
        # Only the change since then is averaged, so that a frozen layer's are not even rounded.
        self._agreed = [_flat(each) for each in self._statistics()]

    def _statistics(self) -> list[list[torch.Tensor]]:
        by_kind = defaultdict(list)
        for module, name in self._places:
            each = getattr(module, name)
            by_kind[each.device, each.dtype].append(each)
        return list(by_kind.values())

    @torch.no_grad()
    def average(
        self, parameters: list[nn.Parameter], share: float, *, statistics: bool = True
    ) -> None:
        """A missing gradient counts as zero."""
        if self._peers.join.world_size == 1:
            for parameter in [] if share else parameters:
                _flat_gradient(parameter).zero_()
            return
        flats, addresses = [], set[int]()
        for parameter in parameters:
            if parameter.grad is not None and parameter.grad.data_ptr() in addresses:
                parameter.grad = parameter.grad.clone()  # Or it would be scaled twice.
            flats.append(_flat_gradient(parameter))
            addresses.add(flats[-1].data_ptr())
        kinds = list(zip(self._statistics(), self._agreed, strict=True)) if statistics else []
        changes = [(_flat(alike) - agreed).double() for alike, agreed in kinds]
        self._peers.add_up([*flats, *changes], share)
        for (alike, agreed), change in zip(kinds, changes, strict=True):
            agreed += (change if agreed.is_floating_point() else change.round()).to(agreed.dtype)
            for each, mean in zip(alike, agreed.split([x.numel() for x in alike]), strict=True):
                # A later backward pass through the same graph must not see this as a change.
                each.data.copy_(mean.view_as(each))


def _flat_gradient(parameter: nn.Parameter) -> torch.Tensor:
    """A view, in the order in which the parameter lies in memory, as autograd makes it."""
    own = parameter.grad
    if own is None or own.stride() != parameter.stride():
        made = torch.zeros_like(parameter, dtype=parameter.grad_dtype or parameter.dtype)
        parameter.grad = own = made if own is None else made.copy_(own)
    return own.view(-1) if own.is_contiguous() else in_memory_order(own)


def _flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([each.detach().reshape(-1) for each in tensors])
