"""Moves a copy of the state to the driver, from it, or among the ranks, a piece at a time."""

from __future__ import annotations

import concurrent.futures
import io
import os
from collections.abc import Callable
from typing import Any

import ray.cloudpickle
import torch

from ray_pg_resize.torch import checkpoint
from ray_pg_resize.torch.backup import Copy
from ray_pg_resize.torch.link import Link
from ray_pg_resize.torch.messages import PIECE_BYTES, Kept, Piece
from ray_pg_resize.torch.peers import Peers
from ray_pg_resize.torch.state import State, Tree
from ray_pg_resize.torch.tensors import as_bytes, in_memory_order


class _Upload:
    """A file for ``torch.save``."""

    def __init__(self, link: Link, step: int) -> None:
        self._link, self._step = link, step
        self._unsent, self._first = bytearray(), True

    def write(self, content: Any) -> None:
        rest = memoryview(content)
        while rest:
            room = PIECE_BYTES - len(self._unsent)
            self._unsent += rest[:room]
            if rest := rest[room:]:
                self.send(last=False)

    def flush(self) -> None:
        pass

    def send(self, *, last: bool) -> None:
        self._link.send(Piece(self._step, bytes(self._unsent), self._first, last))
        self._unsent, self._first = bytearray(), False


def upload(link: Link, copy: Copy) -> None:
    file: Any = _Upload(link, copy.step)
    torch.save(copy.tree(), file, pickle_module=ray.cloudpickle)
    file.send(last=True)


class Saver:
    """Saves one checkpoint at a time while the steps go on."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "rpg-checkpoint")
        self._latest = self._thread.submit(lambda: None)

    def start(self, save: Callable[..., None], *args: Any) -> None:
        self._latest = self._thread.submit(save, *args)

    def wait(self, timeout_s: float | None = None) -> bool:
        """False if it is still busy."""
        if not concurrent.futures.wait([self._latest], timeout_s).done:
            return False
        ended, self._latest = self._latest, self._thread.submit(lambda: None)
        ended.result()
        return True


class _Download(io.RawIOBase):
    def __init__(self, link: Link, size: int) -> None:
        self._link, self._size, self._offset = link, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def readinto(self, room: Any) -> int:
        content = self._link.fetch(self._offset, min(len(room), PIECE_BYTES))
        room[: len(content)] = content
        self._offset += len(content)
        return len(content)


def download(link: Link, kept: Kept, state: State, function: Callable[..., Any]) -> Tree:
    if kept.is_sharded:
        raise checkpoint.cannot_resume(
            kept.found_at, ValueError("it is sharded, and the state is not")
        )
    file = io.BufferedReader(_Download(link, kept.size), 1 << 20)
    if kept.found_at is None:
        return dict(torch.load(file, "cpu", weights_only=False))
    try:
        tree = checkpoint.read(file, state, function)
    except Exception as error:
        raise checkpoint.cannot_resume(kept.found_at, error) from error
    # As in PyTorch, a buffer that is not persistent stays as this run's function has made it.
    return tree if state.was_on_meta else tree | {"buffers": {}}


def spread(peers: Peers, own: Copy | None) -> Copy | None:
    """The source gives its copy, and each rank that is behind gets one.

    Only the tensors' bytes go over ``torch.distributed``. What is unpickled goes through Ray.
    """
    join = peers.join
    if not join.behind:
        return None
    if own is not None:
        forms = [torch.empty_like(each, device="meta") for each in own.tensors]
        peers.announce("state", ray.cloudpickle.dumps(own.with_tensors(forms)))
    copy: Copy = own or ray.cloudpickle.loads(peers.hear("state"))
    if join.rank in join.behind:
        copy.tensors = [torch.empty_like(each, device="cpu") for each in copy.tensors]
    peers.broadcast([as_bytes(in_memory_order(each)) for each in copy.tensors if each.numel()])
    return copy if join.rank in join.behind else None
