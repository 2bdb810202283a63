"""Takes a DTensor apart into its form and this rank's rows, and puts it together again."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Form(NamedTuple):
    """Of a whole tensor, which is cut along ``dim`` as ``torch.chunk`` cuts it."""

    shape: torch.Size
    dtype: torch.dtype
    dim: int

    def rows(self, index: int, parts: int) -> range:
        length = self.shape[self.dim]
        each = -(-length // parts)
        return range(length)[index * each : (index + 1) * each]

    def empty_shard(self, index: int, parts: int) -> torch.Tensor:
        """Every shard here has ``dim`` first, so that any run of its rows is contiguous."""
        rest = [size for dim, size in enumerate(self.shape) if dim != self.dim]
        return torch.empty([len(self.rows(index, parts)), *rest], dtype=self.dtype, device="cpu")

    def placeholder(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def take_apart(tensor: Any) -> tuple[Form, torch.Tensor]:
    """The shard is a view."""
    from torch.distributed.tensor import Shard

    placements = tensor.placements
    if len(placements) != 1 or type(placements[0]) is not Shard:
        raise ValueError(
            f"A tensor of shape {list(tensor.shape)} in the state is placed as {placements}. Only "
            "one that is sharded over all the workers, as by fully_shard(model), can be re-sharded."
        )
    form = Form(tensor.shape, tensor.dtype, placements[0].dim)
    return form, tensor.detach().to_local().movedim(form.dim, 0)


def filled(tree: dict[str, Any], shards: Sequence[torch.Tensor], mesh: Any) -> dict[str, Any]:
    """A copy of it, with a DTensor of that shard wherever it had one of its placeholders."""
    from torch.distributed.tensor import DTensor, Shard

    made = {}
    for (placeholder, dim), shard in zip(tree["shards"], shards, strict=True):
        own = shard.movedim(0, dim).to(
            mesh.device_type, copy=True, memory_format=torch.contiguous_format
        )
        form = {"shape": placeholder.shape, "stride": placeholder.stride()}
        made[id(placeholder)] = DTensor.from_local(own, mesh, [Shard(dim)], **form)
    return copy.deepcopy(tree, made)
