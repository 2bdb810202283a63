"""Works on many tensors, or on large ones, in bounded memory."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

#: The most that a collective moves at once, and so the most memory that it needs.
BUCKET_BYTES = 24 << 20
_WORDS = torch.int64, torch.int32, torch.int16, torch.uint8
_COLUMNS = 1021


def is_sharded(value: Any) -> bool:
    """Whether it is a DTensor, whose module takes long to import."""
    return isinstance(value, torch.Tensor) and hasattr(type(value), "to_local")


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of it."""
    own: torch.Tensor = tensor._local_tensor if is_sharded(tensor) else tensor  # noqa: SLF001
    return own


def as_bytes(flat: torch.Tensor) -> torch.Tensor:
    return flat.as_strided(flat.shape, [1]).view(torch.uint8)


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Flat. It is a view, unless the tensor has gaps or overlaps."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.detach().permute(order).reshape(-1)


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Of its bits, in one pass. It is the same on every device."""
    flat = in_memory_order(tensor).resolve_conj().resolve_neg().contiguous()
    raw = as_bytes(flat)
    word = next(each for each in _WORDS if len(raw) % each.itemsize == 0)
    words = (raw.clone() if raw.storage_offset() % word.itemsize else raw).view(word)
    whole = len(words) - len(words) % _COLUMNS
    # A wider sum would first convert all of it.
    sums = words[:whole].view(-1, _COLUMNS).sum(0, dtype=word)
    sums[: len(words) - whole] += words[whole:]
    return (sums * _multipliers(sums.device)).sum()


@functools.cache
def _multipliers(device: torch.device) -> torch.Tensor:
    """Each column has its own, so that the order counts."""
    chance = torch.Generator().manual_seed(0)
    return (torch.randint(1 << 62, [_COLUMNS], generator=chance, device="cpu") | 1).to(device)


def buckets(flats: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Views of all the flat tensors, in lists of one device and type that fit a bucket."""
    by_kind = defaultdict(list)
    for each in flats:
        by_kind[each.device, each.dtype].append(each)
    for (_, dtype), alike in by_kind.items():
        yield from in_lists(alike, BUCKET_BYTES // dtype.itemsize)


def in_lists(flats: Iterable[torch.Tensor], most: int) -> Iterator[list[torch.Tensor]]:
    """Views of them, in order, in lists of up to so many numbers."""
    views: list[torch.Tensor] = []
    filled = 0
    for whole in flats:
        for piece in whole.split(most) if len(whole) > most else [whole]:
            if filled + len(piece) > most:
                yield views
                views, filled = [], 0
            views.append(piece)
            filled += len(piece)
    yield views
