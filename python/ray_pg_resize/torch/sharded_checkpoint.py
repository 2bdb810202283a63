"""A sharded checkpoint: a folder in the format of ``torch.distributed.checkpoint``.

Each worker writes shards from host memory, with no process group. The driver then writes the
metadata, and only a folder that has that is a checkpoint. Beside it, ``state.pt`` has all that is
not sharded, as ``checkpoint.pt`` would.
"""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import fsspec
import ray.cloudpickle
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import default_planner, filesystem, metadata, planner
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from ray_pg_resize.torch import checkpoint
from ray_pg_resize.torch.backup import Copy
from ray_pg_resize.torch.dtensors import Form
from ray_pg_resize.torch.state import State, Tree

_COMMON = "state.pt"
_IN_THE_METADATA = {
    (each.__module__, each.__name__): each
    for each in (
        *(metadata.Metadata, metadata.MetadataIndex, metadata.StorageMeta),
        *(metadata.TensorStorageMetadata, metadata.ChunkStorageMetadata),
        *(metadata.TensorProperties, metadata._MEM_FORMAT_ENCODING),  # noqa: SLF001
        *(filesystem._StorageInfo, torch.Size, torch.serialization._get_layout),  # noqa: SLF001
    )
}
Path = tuple[Any, ...]


def _paths(value: Any, path: Path) -> Iterator[tuple[Path, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _paths(each, (*path, str(key) if isinstance(value, Mapping) else key))


def _name(path: Path) -> str:
    """As ``dcp.load`` flattens a nested ``state_dict``."""
    return ".".join(map(str, path))


def _chunk(form: Form, index: int, parts: int) -> dcp.ChunkStorageMetadata:
    offsets, sizes, rows = [0] * len(form.shape), list(form.shape), form.rows(index, parts)
    offsets[form.dim], sizes[form.dim] = rows.start, len(rows)
    return dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


@dataclasses.dataclass
class _Tensors:
    """All that a reader or a writer asks of a planner."""

    by_name: dict[str, torch.Tensor]
    beat: Callable[[], None]

    def resolve_data(self, item: dcp.WriteItem) -> torch.Tensor:
        self.beat()
        return self.by_name[item.index.fqn].contiguous()

    def resolve_tensor(self, item: dcp.ReadItem) -> torch.Tensor:
        self.beat()
        spans = zip(item.dest_offsets, item.lengths, strict=True)
        return self.by_name[item.dest_index.fqn][tuple(slice(at, at + n) for at, n in spans)]

    def commit_tensor(self, *_: object) -> None:
        pass


def write(
    url: str, common: Copy, shards: list[torch.Tensor], index: int, parts: int, beat: Any
) -> Any:
    """Returns the receipt for ``commit``. The first shard brings what the ranks have in common."""
    tree, tensors = common.tree(), _Tensors({}, beat)
    named = list(_paths(tree["state"], ("state",)))
    found = {id(each): path for path, each in named}
    paths = [found.get(id(each), ("shards", at)) for at, (each, _) in enumerate(tree["shards"])]
    items, nesting = [], {}

    def add(path: Path, own: torch.Tensor, chunk: dcp.ChunkStorageMetadata, shape: Any) -> None:
        tensors.by_name[name := _name(path)], nesting[name] = own, path
        data = planner.TensorWriteData(chunk, metadata.TensorProperties(own.dtype), shape)
        place = metadata.MetadataIndex(name, chunk.offsets)
        items.append(dcp.WriteItem(place, planner.WriteItemType.SHARD, tensor_data=data))

    for path, form, shard in zip(paths, common.forms, shards, strict=True):
        if len(shard) or not index:
            add(path, shard.movedim(0, form.dim), _chunk(form, index, parts), form.shape)
    for path, each in () if index else named:
        if each.layout == torch.strided and not (each.is_meta or each.is_quantized):
            chunk = dcp.ChunkStorageMetadata(torch.Size([0] * each.dim()), each.shape)
            add(path, each, chunk, each.shape)

    writer = _writer(url)
    writer.set_up_storage_writer(False)
    plan = writer.prepare_local_plan(dcp.SavePlan(items, planner_data=nesting))
    plan = writer.prepare_global_plan([plan] * parts)[index]
    results = writer.write_data(plan, tensors).wait()  # type: ignore[arg-type]
    if not index:
        tree["names"] = list(map(_name, paths))
        with writer.fs.create_stream(f"{url}/{_COMMON}", "wb") as file:
            torch.save(tree, file, pickle_module=ray.cloudpickle)  # type: ignore[arg-type]
            checkpoint.sync(file)
    return plan, results


def _writer(url: str) -> FsspecWriter:
    # For a remote file it would sync all of this machine's disks.
    is_local = checkpoint.is_local(fsspec.url_to_fs(url)[0])
    return FsspecWriter(url, sync_files=is_local, per_thread_copy_ahead=0)


def commit(url: str, receipts: list[Any]) -> None:
    plans, results = map(list, zip(*receipts, strict=True))
    writer = _writer(url)
    for name in {each.storage_data.relative_path for some in results for each in some}:
        if not writer.fs.exists(f"{url}/{name}"):
            raise checkpoint.not_shared(url)
    _, described = default_planner.create_default_global_save_plan(plans, False)
    described.planner_data = plans[0].planner_data
    writer.set_up_storage_writer(True)
    writer.finish(described, results)


class _MetadataUnpickler(pickle.Unpickler):
    """PyTorch's own reader would run whatever the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if (module, name) == ("builtins", "getattr"):  # As Python 3.11.2 pickles an enum's member.
            return lambda _, member: metadata._MEM_FORMAT_ENCODING[member]  # noqa: SLF001
        if (module, name) not in _IN_THE_METADATA:
            raise ValueError(f"its metadata needs '{module}.{name}', which no checkpoint's does")
        return _IN_THE_METADATA[module, name]


def read(
    url: str, state: State, function: Callable[..., Any], index: int, parts: int, beat: Any
) -> tuple[Tree, list[torch.Tensor]]:
    """With placeholders, and that shard for each, however many it was written in."""
    reader, tensors = FsspecReader(url), _Tensors({}, beat)
    file: IO[bytes]
    with reader.fs.create_stream(f"{url}/{_COMMON}", "rb") as file:  # type: ignore[assignment]
        tree = checkpoint.read(file, state, function)
    with reader.fs.create_stream(f"{url}/.metadata", "rb") as file:  # type: ignore[assignment]
        described = _MetadataUnpickler(file).load()
    shards: list[torch.Tensor] = []
    items: list[dcp.ReadItem] = []
    for (placeholder, dim), name in zip(tree["shards"], tree["names"], strict=True):
        form = Form(placeholder.shape, placeholder.dtype, dim)
        shards.append(shard := form.empty_shard(index, parts))
        tensors.by_name[name], chunks = shard.movedim(0, dim), [_chunk(form, index, parts)]
        wanted = create_read_items_for_chunk_list(name, described.state_dict_metadata[name], chunks)
        if sum(each.lengths.numel() for each in wanted) != shard.numel():
            raise ValueError(f"a part of {name} is missing")
        items += wanted if shard.numel() else ()
    reader.set_up_storage_reader(described, False)
    reader.read_data(dcp.LoadPlan(items), tensors).wait()  # type: ignore[arg-type]
    return tree, shards
