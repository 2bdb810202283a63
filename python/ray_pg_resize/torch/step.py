"""One attempt at a step."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch

from ray_pg_resize.torch.attempt import Attempt
from ray_pg_resize.torch.averaging import missing_among, shares_of, used_by_any
from ray_pg_resize.torch.backward import Backward
from ray_pg_resize.torch.guards import Refused
from ray_pg_resize.torch.peers import Interrupted


def _number(value: Any, what: str) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, numbers.Real):
        kind = type(value).__name__
        raise TypeError(f"{what} must be a number or a tensor of one, but is a {kind}.")
    return float(value)


def _weight(value: Any) -> float:
    if not 0 <= (weight := _number(value, "weight")) < math.inf:
        raise ValueError(f"Invalid weight {weight}: it must be zero or more, and finite.")
    return weight


class Step:
    """One attempt at a step. If a worker is lost, ``with step:`` ends early and it comes again."""

    def __init__(self, attempt: Attempt, backward: Backward) -> None:
        join = attempt.peers.join
        #: The step's number, from 0.
        self.number = attempt.number
        #: This worker's rank. It may change between steps, but survivors keep their order.
        self.rank = join.rank
        #: Its rank among the workers on its node.
        self.local_rank = join.local_rank
        #: The number of workers in this step.
        self.world_size = join.world_size
        #: This worker's share of the batch, on the CPU. Only ``run.batches`` sets it.
        self.batch: Any = attempt.batch
        #: The epoch, from 0. Only ``run.batches`` sets it.
        self.epoch: Any = attempt.epoch
        #: What ``build`` returned for these workers, or else what was given as ``state``.
        self.state: Any = attempt.within.state.given
        self._attempt, self._backward, self._inside = attempt, backward, False

    def __enter__(self) -> Step:
        self._inside = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._inside, attempt = False, self._attempt
        attempt.after_block()
        if error is not None and attempt.peers.is_to_blame_for(error):
            error = Interrupted(str(error))
        if isinstance(error, Interrupted):
            attempt.failure = attempt.failure or error.bare()
            return True
        attempt.raised |= error is not None
        return False

    def average_gradients(self, *models: torch.nn.Module, weight: Any = None) -> None:
        """Gives every parameter the gradient that one process would get from the whole batch.

        ``weight`` is the number of items that this worker's loss is a mean of, such as its tokens.
        With zero it adds nothing. By default it is the size of ``step.batch``, or else the rows
        that the model was given, but for a mean cross-entropy it is the labels that count.

        Gradients are averaged in their own type. A missing one counts as zero, and stays None if it
        is missing everywhere. Sparse ones are refused.
        """
        if not self._inside:
            raise RuntimeError("Call step.average_gradients() inside `with step:`.")
        if not models or not all(isinstance(each, torch.nn.Module) for each in models):
            raise TypeError("step.average_gradients() takes one or more torch.nn.Modules.")
        attempt = self._attempt
        if attempt.failure:
            raise attempt.failure.bare()
        everything = dict.fromkeys(each for model in models for each in model.parameters())
        if not (parameters := [each for each in everything if each.requires_grad]):
            raise ValueError("Cannot average gradients: no parameter requires one.")
        within, missing = attempt.within, missing_among(parameters)
        if any(map(within.wrappers.average, parameters)):
            raise Refused(
                "DistributedDataParallel and FSDP average the gradients during the backward pass. "
                "Call step.backward(loss) in place of step.average_gradients()."
            )
        if weight is None:
            weight = within.passes.weight(models, attempt.batch, attempt.rows)
        else:
            weight = _weight(weight)
        weight = 0 if attempt.rows == 0 else weight
        within.passes.averaged(models, weight)
        within.leftovers.check(parameters)

        is_first = attempt.share is None
        messages = attempt.exchange_weights(
            f"averaging {len(parameters)} gradients in",
            weight,
            missing=missing,
            has_sums=within.overlap.was_right(parameters, weight or 0),
            overlaps=is_first and within.overlap.is_worth_it(parameters),
        )
        weights, used = [each["weight"] for each in messages], used_by_any(parameters, messages)
        share = attempt.share = shares_of(weights)[self.rank]
        total = sum(each or 0 for each in weights)
        has_sums = total and all(each["has_sums"] for each in messages)
        within.overlap.finish(used if has_sums else None, total)
        within.averager.average([] if has_sums else used, share)
        if all(each["overlaps"] for each in messages):
            within.overlap.expect(models, parameters, total)

    def backward(self, loss: torch.Tensor, weight: Any = None) -> None:
        """Gives the parameters the gradient that one process would get from the whole batch.

        ``loss`` is a mean of ``weight`` items, which is found as for ``average_gradients``. Several
        calls before one update give the mean over all their items, so do not divide the losses.
        Under DDP's ``no_sync()``, or FSDP's ``set_requires_gradient_sync(False)``, a call only
        accumulates.
        """
        if not self._inside:
            raise RuntimeError("Call step.backward() inside `with step:`.")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise TypeError("step.backward() takes a loss, which is a tensor of one number.")
        self._backward.weighted(loss, None if weight is None else _weight(weight))

    def log(self, **values: Any) -> None:
        """Logs numbers, which are shown and given to ``on_log`` once the step is done.

        Each is averaged over the workers that logged it, with the weights of the step's last
        ``average_gradients``.
        """
        self._attempt.values |= {name: _number(each, name) for name, each in values.items()}

    def stop(self) -> None:
        """Makes this step the last, on every rank. Any one of them may call it."""
        self._attempt.stops = True
