"""Adds gradients up during the backward pass, on the guess that the step will be like the last.

It works on copies, in a process group of its own. ``average_gradients`` takes the sums only if no
rank's weight or gradients have turned out otherwise, so a wrong guess costs time and nothing else.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ray_pg_resize.torch.guards import Refused
from ray_pg_resize.torch.peers import Interrupted, Peers
from ray_pg_resize.torch.tensors import BUCKET_BYTES, checksum


@dataclass
class _Bucket:
    parameters: list[nn.Parameter]
    flat: torch.Tensor = field(init=False)
    #: In this step: how many gradients are still to come, and the checksums of those sent.
    awaited: int = 0
    sums: list[torch.Tensor | None] = field(default_factory=list)

    def rooms(self) -> list[tuple[nn.Parameter, torch.Tensor]]:
        pieces = self.flat.split([each.numel() for each in self.parameters])
        return [(x, y.view(x.shape)) for x, y in zip(self.parameters, pieces, strict=True)]

    def checksums(self) -> list[torch.Tensor | None]:
        return [None if x.grad is None else checksum(x.grad) for x in self.parameters]


def _type_of(parameter: nn.Parameter) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


def _in_buckets(parameters: list[nn.Parameter]) -> list[_Bucket]:
    """In the order in which their gradients are likely to come."""
    buckets: list[_Bucket] = []
    room = 0
    for each in reversed(parameters):
        if room < each.nbytes or _type_of(each) != _type_of(buckets[-1].parameters[0]):
            buckets.append(_Bucket([]))
            room = BUCKET_BYTES
        buckets[-1].parameters.append(each)
        room -= each.nbytes
    return buckets


class Overlap:
    """For one epoch. All ranks guess in the same steps."""

    def __init__(self, peers: Peers) -> None:
        self._peers, self._group = peers, None
        self._models: tuple[nn.Module, ...] = ()
        self._parameters: list[nn.Parameter] = []
        self._buckets: list[_Bucket] = []
        # The last total weight. After each wrong guess it rests for twice as many steps.
        self._total, self._rest, self._next_rest = 1.0, 0, 1
        # In a step in which it guesses.
        self._hooks: list[Any] = []
        self._works: list[Any] = []
        self._weight: float | None = None
        self._guessed = False

    def is_worth_it(self, parameters: list[nn.Parameter]) -> bool:
        """They fill more than a bucket, there is a wait to hide, and their copies have room."""
        size, join = sum(each.nbytes for each in parameters), self._peers.join
        if join.world_size == 1 or size <= BUCKET_BYTES:
            return False
        if self._peers.wire.type == "cuda":
            return bool(self._buckets) or torch.cuda.mem_get_info()[0] > 2 * size
        # On one node there is no network to wait for, and the sums take the pass's own cores.
        # Only the last rank can tell that, and its word is enough.
        return parameters[0].is_cuda or join.local_rank < join.world_size - 1

    def begin(self, weight_of: Callable[[tuple[nn.Module, ...]], float | None]) -> None:
        self._works, self._weight, self._rest = [], None, max(self._rest - 1, 0)
        self._guessed = bool(self._buckets)
        for bucket in self._buckets:
            bucket.awaited = len(bucket.parameters)
            hook = functools.partial(self._on_gradient, bucket, weight_of)
            self._hooks += [
                each.register_post_accumulate_grad_hook(hook)
                for each in bucket.parameters
                if each.requires_grad
            ]

    def _on_gradient(self, bucket: _Bucket, weight_of: Callable[..., Any], _: object) -> None:
        if self._weight is None:
            self._weight = 0
            with contextlib.suppress(Refused):
                self._weight = weight_of(self._models) or 0
        bucket.awaited -= 1
        with contextlib.suppress(Interrupted):  # It comes again, outside autograd.
            for each in self._buckets[len(self._works) :]:
                if each.awaited > 0:
                    break
                self._send(each)

    @torch.no_grad()
    def _send(self, bucket: _Bucket) -> None:
        for parameter, room in bucket.rooms():
            gradient = parameter.grad
            if gradient is None or gradient.layout != torch.strided or not self._weight:
                room.zero_()
            elif gradient.device == room.device:
                torch.mul(gradient, self._weight / self._total, out=room)
            else:
                room.copy_(gradient).mul_(self._weight / self._total)
        bucket.sums = bucket.checksums()
        self._works.append(self._peers.start_adding_up(bucket.flat, self._group))

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def was_right(self, parameters: list[nn.Parameter], weight: float) -> bool:
        """On this rank. It first sends what is left, as the others expect."""
        if not self._guessed:
            return False
        self.stop()
        self._weight = weight if self._weight is None else self._weight
        sent = self._buckets[: len(self._works)]
        for each in self._buckets[len(sent) :]:
            self._send(each)
        return (
            weight == self._weight
            and list(map(id, parameters)) == list(map(id, self._parameters))
            and all(each.sums == each.checksums() for each in sent)
        )

    @torch.no_grad()
    def finish(self, used: list[nn.Parameter] | None = None, total: float = 1) -> None:
        """Gives those parameters their means. With none, the guess was wrong."""
        if not self._guessed:
            return
        self.was_right([], 0) if len(self._works) < len(self._buckets) else self.stop()
        self._guessed, wanted = False, set(map(id, used or ()))
        for bucket, work in zip(self._buckets, self._works, strict=True):
            self._peers.finish(work, on_gpu=bucket.flat.is_cuda)
            for parameter, room in bucket.rooms():
                if id(parameter) in wanted:
                    gradient = parameter.grad
                    if gradient is None or gradient._base is not None:  # noqa: SLF001
                        gradient = parameter.grad = torch.empty_like(parameter, dtype=room.dtype)
                    gradient.copy_(room if total == self._total else room.mul_(self._total / total))
        self._peers.settle()
        if used is None:
            self._buckets, self._rest, self._next_rest = [], self._next_rest, 2 * self._next_rest

    def expect(
        self, models: tuple[nn.Module, ...], parameters: list[nn.Parameter], total: float
    ) -> None:
        """In the next step."""
        self._total = total or 1
        if not (self._buckets or self._rest):
            self._group = self._group or self._peers.another_group()
            self._models, self._parameters, self._buckets = (
                models,
                parameters,
                _in_buckets(parameters),
            )
            for each in self._buckets:
                size, dtype = sum(x.numel() for x in each.parameters), _type_of(each.parameters[0])
                each.flat = torch.empty(size, dtype=dtype, device=self._peers.wire)
