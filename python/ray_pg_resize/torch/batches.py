"""Cuts a data set into global batches that depend only on the seed, and loads a worker's share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from ray_pg_resize.client import arguments
from ray_pg_resize.torch.generators import Generators
from ray_pg_resize.torch.messages import Sharers


class _Shares:
    """What the ``DataLoader`` takes for the data set. An item is a whole share, collated."""

    def __init__(self, dataset: Any, seed: int, collate: Any, set_up: Any) -> None:
        self._dataset, self._seed, self._collate, self._set_up = dataset, seed, collate, set_up
        self._is_random = False
        self._generators: Generators | None = None

    def set_up(self, worker_id: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._set_up is not None:
            self._set_up(worker_id)

    def __getitem__(self, share: tuple[int, list[int]]) -> Any:
        """Loading takes no number from the function's generators."""
        epoch, indexes = share
        generators = self._generators = self._generators or Generators(torch.device("cpu"))
        before = generators.save()
        try:
            if not self._is_random:
                samples = self._fetch(indexes)
                self._is_random = generators.have_moved_since(before)
            if self._is_random:  # A sample must not depend on who loads it, or beside which others.
                samples = []
                for index in indexes:
                    generators.seed(self._seed, epoch, index)
                    samples += self._fetch([index])
            generators.seed(self._seed, epoch, indexes[0], "collate")
            return self._collate(samples)
        finally:
            generators.load(before, 0)

    def _fetch(self, indexes: list[int]) -> Any:
        if many := getattr(self._dataset, "__getitems__", None):
            return many(indexes)
        return [self._dataset[each] for each in indexes]


def _as_it_is(share: Any) -> Any:
    return share


class Batches:
    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        min_share: int,
        options: dict[str, Any],
    ) -> None:
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset) or not indexed:
            raise TypeError(
                "dataset must have a length and take indexes, so that any worker can load any "
                f"batch, but a {type(dataset).__name__} does not."
            )
        for name in options.keys() & {"sampler", "batch_sampler", "generator", "in_order"}:
            raise TypeError(f"run.batches() takes no {name}, because the seed decides the order.")
        self._size, self._length = arguments.at_least(1, batch_size, "batch_size"), len(dataset)
        self._shuffle = arguments.flag(shuffle, "shuffle")
        self._seed = arguments.integer(seed, "seed")
        if (least := arguments.at_least(1, min_share, "min_share")) > self._size:
            raise ValueError(f"Invalid min_share {least}: it is more than batch_size {self._size}.")
        full, rest = divmod(self._length, self._size)
        rest = 0 if arguments.flag(drop_last, "drop_last") else rest
        #: In one epoch.
        self.count = full + bool(rest)
        if not self.count:
            raise ValueError(
                f"The dataset has {self._length} samples, which is not enough for one batch."
            )
        last = max((rest or self._size) // least, 1)
        self.sharers = Sharers(self._size // least, last, self.count)
        collate, set_up = options.pop("collate_fn", None), options.pop("worker_init_fn", None)
        self._shares = _Shares(dataset, self._seed, collate or default_collate, set_up)
        self._options = options
        self._loader(iter(()))  # It checks the options.

    def _loader(self, shares: Iterator[tuple[int, list[int]]]) -> DataLoader[Any]:
        return DataLoader(
            self._shares,  # type: ignore[arg-type]
            batch_size=None,
            sampler=shares,
            collate_fn=_as_it_is,
            worker_init_fn=self._shares.set_up,
            generator=torch.Generator().manual_seed(self._seed),  # Or it would use the global one.
            **self._options,
        )

    def _span(self, number: int, rank: int, world_size: int) -> range:
        """The positions of that share in its epoch's order."""
        start = number % self.count * self._size
        rows = min(self._size, self._length - start)
        return range(*(start + rows * each // world_size for each in (rank, rank + 1)))

    def _order(self, epoch: int) -> torch.Tensor:
        if not self._shuffle:
            return torch.arange(self._length, device="cpu")
        chance = torch.Generator().manual_seed(self._seed + epoch)
        return torch.randperm(self._length, generator=chance, device="cpu")

    def load(
        self, first: int, goes_on: Callable[[int], bool], rank: int, world_size: int
    ) -> Iterator[tuple[Any, int]]:
        """From that step on, each share and its size. A rank beyond those that can share a batch
        gets the first one's rows, and a size of zero."""

        def span_of(number: int) -> range:
            sharers = min(self.sharers.at(number), world_size)
            return self._span(number, rank if rank < sharers else 0, sharers)

        def shares() -> Iterator[tuple[int, list[int]]]:
            number = first
            while goes_on(number):
                if number == first or number % self.count == 0:
                    order = self._order(number // self.count)
                span = span_of(number)
                yield number // self.count, order[span.start : span.stop].tolist()
                number += 1

        for number, share in enumerate(self._loader(shares()), first):
            yield share, len(span_of(number)) if rank < self.sharers.at(number) else 0
