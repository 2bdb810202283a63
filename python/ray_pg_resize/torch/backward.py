"""Weights the backward passes of a step, for models that average their own gradients.

DDP and FSDP give each rank the same part in the mean. So each loss is first multiplied by its
weight over the ranks' mean weight.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ray_pg_resize.torch.attempt import Attempt
from ray_pg_resize.torch.averaging import missing_among, used_by_any
from ray_pg_resize.torch.guards import Refused
from ray_pg_resize.torch.tensors import local
from ray_pg_resize.torch.weights import plain_backward

_GIVE_WEIGHT = (
    "Give the number of items that each loss is a mean of: step.backward(loss, weight=n)."
)


def _leaves(losses: list[torch.Tensor]) -> list[Any]:
    unseen: list[Any] = [each.grad_fn for each in losses]
    seen = set()
    while unseen:
        if (node := unseen.pop()) is not None and node not in seen:
            seen.add(node)
            unseen += [each for each, _ in node.next_functions]
    return [each for each in seen if not each.next_functions]


def _nothing(gradients: Any) -> Any:
    return tuple(each if each is None else torch.zeros_like(each) for each in gradients)


class Backward:
    """Between two updates, the gradients become the mean over all the items of all the passes."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._within = attempt, attempt.within
        # Since the last update: all the ranks' weights that are averaged in, and this rank's.
        self._total = self._own = 0.0
        # This rank's that are only accumulated so far, and how often optimizers had stepped.
        self._deferred: list[float] = []
        self._updates = 0
        # The gradients as the last pass left them: their versions, and whether any was not zero.
        self._versions: list[int] = []
        self._had_any = False
        # Of the passes that are weighted by the model's rows: their sum, and whether one had none
        # or more than the whole share.
        self._rows: int | None = None
        self._is_vague = self.has_run = False

    def weighted(self, loss: torch.Tensor, weight: float | None) -> None:
        self._begin()
        self._within.passes.note(loss)
        self._run(loss, plain_backward, self._weight_of_a_part() if weight is None else weight)

    def plain(self, loss: Any, run: Callable[[Any], None]) -> None:
        """In place of ``loss.backward()``. Several of those could mean a sum or a mean."""
        attempt, within = self._attempt, self._within
        self._begin()
        if self._total or self._deferred or within.wrappers.defer():
            raise Refused(
                "Several calls of loss.backward() before one update cannot be weighted by the "
                "workers' shares. Accumulate with step.backward(loss), or add the losses up first."
            )
        self._run(loss, run, within.passes.weight(within.state.models, attempt.batch, attempt.rows))

    def _begin(self) -> None:
        attempt = self._attempt
        if attempt.failure:
            raise attempt.failure.bare()
        updates = self._within.outsiders.all_updates
        is_averaged = self._total and not self._deferred
        if is_averaged and (updates != self._updates or self._were_zeroed()):
            self._total = self._own = 0
        self._updates, self.has_run = updates, True

    def _gradients(self) -> list[torch.Tensor]:
        found = (each.grad for each in self._within.state.parameters)
        return list({x.data_ptr(): x for x in (local(y) for y in found if y is not None)}.values())

    def _read_versions(self) -> list[int]:
        found = (each.grad for each in self._within.state.parameters)
        return [each._version for each in found if each is not None]  # noqa: SLF001

    def _has_any(self) -> bool:
        return any(each.any() for each in sorted(self._gradients(), key=torch.numel))

    def _were_zeroed(self) -> bool:
        """By the function. One rank's shards can be zero by themselves, and so can all of them."""
        touched = self._had_any or self._versions != self._read_versions()
        messages = self._attempt.exchange("accumulating in", any=self._has_any(), touched=touched)
        return any(x["touched"] for x in messages) and not any(x["any"] for x in messages)

    def _weight_of_a_part(self) -> float | None:
        attempt, passes, models = self._attempt, self._within.passes, self._within.state.models
        if (labels := passes.labels(models, attempt.batch)) is not None:
            return labels
        if (rows := passes.rows(models)) is None:
            self._is_vague = True
            return attempt.rows
        if attempt.rows is None:
            return rows
        self._is_vague |= rows > attempt.rows > 0
        self._rows = (self._rows or 0) + rows
        return min(rows, attempt.rows)

    def _run(self, loss: Any, run: Callable[[Any], None], weight: float | None) -> None:
        attempt, within = self._attempt, self._within
        count, weight = attempt.peers.join.world_size, 0 if attempt.rows == 0 else weight
        # What an item's gradient is divided by in the sum so far.
        unit = self._total / count or 1
        if within.wrappers.defer():
            self._deferred.append(1 if weight is None else weight)
            return self._differentiate(loss, run, self._deferred[-1] / unit)
        messages = attempt.exchange_weights(
            "in a backward pass of", weight, deferred=sum(self._deferred), vague=self._is_vague
        )
        # As in average_gradients, one that has run no model counts only if none has.
        otherwise = float(all(each["weight"] is None for each in messages))
        weights = [otherwise if each["weight"] is None else each["weight"] for each in messages]
        deferred = sum(each["deferred"] for each in messages)
        if not (self._total or deferred):
            unit = sum(weights) / count or 1
        elif any(each["vague"] for each in messages):
            raise Refused(
                f"The model's inputs do not show how many rows each loss is for. {_GIVE_WEIGHT}"
            )
        weight = weights[attempt.peers.join.rank]
        self._differentiate(loss, run, weight / unit)

        own, added, self._deferred = weight + sum(self._deferred), sum(weights) + deferred, []
        self._own, self._total = self._own + own, self._total + added
        attempt.share = self._own and self._own / self._total
        self._average_the_rest(own and own / added)
        if self._total and unit != self._total / count and (gradients := self._gradients()):
            torch._foreach_mul_(gradients, unit * count / self._total)
        self._versions, self._had_any = self._read_versions(), self._has_any()

    def _differentiate(self, loss: Any, run: Callable[[Any], None], scale: float) -> None:
        losses = [loss] if isinstance(loss, torch.Tensor) else list(loss)
        # Zero times a NaN is no zero.
        hooks = [] if scale else [each.register_prehook(_nothing) for each in _leaves(losses)]
        self._within.leftovers.before_backward()
        try:
            run([each * scale for each in losses])
        finally:
            for each in hooks:
                each.remove()
        self._within.passes.begin()

    def _average_the_rest(self, share: float) -> None:
        """The parameters that no wrapper averages, and the statistics."""
        attempt, within = self._attempt, self._within
        trained = (each for each in within.state.parameters if each.requires_grad)
        rest: list[nn.Parameter] = [each for each in trained if not within.wrappers.average(each)]
        if rest:
            missing = missing_among(rest)
            messages = attempt.exchange(f"averaging {len(rest)} gradients in", missing=missing)
            used = used_by_any(rest, messages)
            within.averager.average(used, 1 / len(messages), statistics=False)
        within.averager.average([], share)

    def check(self) -> None:
        """At the end of the step."""
        if self._deferred:
            raise Refused(
                "The step ended with gradients that were only accumulated. Let its last backward "
                "pass synchronize them."
            )
        if self._rows is not None and self._rows < (self._attempt.rows or 0):
            raise Refused(
                f"The model was given {self._rows} rows of the {self._attempt.rows} in step.batch. "
                f"{_GIVE_WEIGHT}"
            )
