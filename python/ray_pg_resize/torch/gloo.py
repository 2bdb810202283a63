"""What Gloo lacks: a way to give up its collectives, and to gather a DTensor on a GPU."""

from __future__ import annotations

import contextlib
import functools
import re
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import distributed_c10d

_UNUSED_TAG = 0x7FFFFFFF


def hang_up() -> None:
    """Closes the connections of every group, from any thread, whoever still holds the group. Then
    its collectives fail, here and in the peers that wait for this rank.

    A receive that times out does that. One from a peer that has gone fails sooner, and does not.
    """
    for group, (name, _) in dict(distributed_c10d._world.pg_map).items():  # noqa: SLF001
        if "gloo" in name:
            device = torch.device("cuda" if name == "cuda:gloo" else "cpu")
            backend = group._get_backend(device)  # noqa: SLF001
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):
                    work = backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)  # type: ignore[attr-defined]
                    work.wait(timedelta(milliseconds=1))


@functools.cache
def gather_on_gpus() -> torch.library.Library:
    """The all-gather behind ``full_tensor()`` crashes the process there. The plain one works."""

    def all_gather(own: torch.Tensor, count: int, group: Any) -> torch.Tensor:
        if isinstance(group, str):
            group = distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]  # noqa: SLF001
        parts = own.new_empty(count, *own.shape)
        distributed_c10d.all_gather(list(parts), own.contiguous(), group)
        return parts.flatten(0, 1) if own.dim() else parts

    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor", all_gather, "CUDA")
    return library  # The kernel lasts as long as this does.


def has_raised(error: BaseException) -> bool:
    """Its errors are plain ones, and those of a backward pass have no frame that shows it."""
    return isinstance(error, RuntimeError) and bool(re.search("/gloo/|pair closure", str(error)))
