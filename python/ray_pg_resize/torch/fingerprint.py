"""Tells whether ranks have the same state, and if not, where it differs.

A checksum says that they agree bit for bit. Ranks on unlike hardware, or with unlike numbers of
threads, round differently, so a sketch then says whether that is all. It adds the values up in a
few sums, with random signs, which keeps the distance between two tensors about as it is.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ray_pg_resize.torch.tensors import checksum, in_memory_order, is_sharded

#: A normalization layer's. Any forward pass after the step's averaging parts them again.
STATISTICS = "running_mean", "running_var", "num_batches_tracked"
_PIECE_SIZE = 1 << 19
#: With few, a real difference would now and then cancel out in all of them.
_SUMS = 32


class Mark(NamedTuple):
    checksum: int
    sketch: Sequence[float] = ()
    #: How far off the sketch can be through rounding. Negative if nothing is rounded.
    tolerance: float = -1
    #: It is a parameter that an optimizer trains.
    trained: bool = False


Fingerprint = dict[str, Mark]


class Disagreement(RuntimeError):
    """The workers' states have drifted apart."""


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors and plain values in a ``state_dict``, by their dotted paths. Shards are
    each rank's own, and are left out."""
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, np.ndarray | np.generic):
        plain = value.dtype.kind in "biufc"
        yield from leaves(torch.from_numpy(np.array(value)) if plain else value.tolist(), path)
    elif isinstance(value, torch.Tensor):
        is_plain = not (value.is_quantized or value.is_meta or is_sharded(value))
        if value.layout == torch.strided and is_plain:
            yield path, value
    elif isinstance(value, int | float | str | bytes | None):
        yield path, value
    elif isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, Sequence):
        if all(isinstance(each, int | str) for each in value):
            yield path, repr(list(value))
        else:
            items = enumerate(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = ((each.name, getattr(value, each.name)) for each in dataclasses.fields(value))
    for number, (key, each) in enumerate(items):
        name = key if isinstance(key, int | str) else number  # Another's text may hold an address.
        yield from leaves(each, f"{path}.{name}" if path else str(name))


def _checksum(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return int(checksum(value))
    return zlib.crc32(ascii(value).encode())


def digest(named: Iterable[tuple[str, Any]]) -> int:
    return sum(zlib.crc32(ascii((name, _checksum(value))).encode()) for name, value in named)


def fingerprint(named: Iterable[tuple[str, Any]], trained: Container[str]) -> Fingerprint:
    @functools.cache
    def signs(device: torch.device) -> torch.Tensor:
        chance = torch.Generator().manual_seed(0)
        bits = torch.randint(2, [_PIECE_SIZE], generator=chance, device="cpu")
        return (2 * bits - 1).to(device, torch.float64)

    def measure(tensor: torch.Tensor) -> tuple[list[float], float]:
        sums = torch.zeros(_SUMS + 1, dtype=torch.float64, device=tensor.device)
        for piece in in_memory_order(tensor).split(_PIECE_SIZE):
            signed = sums.new_zeros(len(piece) + -len(piece) % _SUMS)
            signed[: len(piece)].copy_(piece).mul_(signs(tensor.device)[: len(piece)])
            sums += torch.cat([signed.view(-1, _SUMS).sum(0), (signed @ signed)[None]])
        *sketch, squares = sums.tolist()
        return sketch, math.sqrt(squares) * _rounding(tensor.dtype)

    def mark(name: str, value: Any) -> Mark:
        measures: tuple[Sequence[float], float] = (), -1
        if name.endswith(STATISTICS):
            measures = (), 0
        elif isinstance(value, float):
            measures = [value], abs(value) * _rounding(torch.float32)
        elif isinstance(value, torch.Tensor) and value.is_complex():
            measures = measure(torch.view_as_real(value.resolve_conj()))
        elif isinstance(value, torch.Tensor) and value.is_floating_point():
            measures = measure(value)
        return Mark(_checksum(value), *measures, name in trained)

    return {name: mark(name, value) for name, value in named}


def _rounding(dtype: torch.dtype) -> float:
    """The last third of the digits. A type of 16 bits can spare only its last bit."""
    step = torch.finfo(dtype).eps
    return float(step ** (2 / 3) if dtype.itemsize > 2 else step)


def first_difference(one: Fingerprint, other: Fingerprint, *, only_trained: bool) -> str | None:
    """The name of something that differs by more than rounding."""
    for name, mark in (one | other).items():
        if mark.trained or not only_trained:
            if name not in one or name not in other:
                return name
            ours, theirs = one[name], other[name]
            comparable = len(ours.sketch) == len(theirs.sketch)
            off = math.dist(ours.sketch, theirs.sketch) if comparable else math.inf
            if ours.checksum != theirs.checksum and not off <= mark.tolerance:
                return name
    return None


def are_identical(one: Fingerprint, other: Fingerprint) -> bool:
    return all(name in other and other[name].checksum == one[name].checksum for name in one)
