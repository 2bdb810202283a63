"""Gives up Gloo's collectives, which has no call for that."""

from __future__ import annotations

import contextlib
import re
from datetime import timedelta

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


def has_raised(error: BaseException) -> bool:
    """Its errors are plain ones, and those of a backward pass have no frame that shows it."""
    return isinstance(error, RuntimeError) and bool(re.search("/gloo/|pair closure", str(error)))
