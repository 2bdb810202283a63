"""The driver's checkpoint: in a folder if it has one, and else in memory."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any

import filelock
import fsspec

from ray_pg_resize.torch import checkpoint
from ray_pg_resize.torch.messages import Kept, Piece, Written

LOCK = ".lock"
#: The name of a sharded checkpoint's folder.
_SHARDED = re.compile(r"step-(\d+)-[0-9a-f]{8}-\d+-\d+")


def name_for(step: int, run_id: str, epoch: int, attempt: int) -> str:
    return f"step-{step:08}-{run_id}-{epoch}-{attempt}"


class Keeper:
    """It holds the file open, so what it reads is what it checked or wrote."""

    def __init__(self, url: str | None) -> None:
        #: Of the folder, and of the checkpoint if there is one.
        self.url = url
        self.step: int | None = None
        self.is_sharded = False
        self._found_at: str | None = None
        self._whole: IO[bytes] = io.BytesIO()
        self._partial: IO[bytes] = io.BytesIO()
        # By the step and name of each checkpoint that is not yet whole.
        self._receipts: defaultdict[tuple[int, str], dict[int, Any]] = defaultdict(dict)
        if url is not None:
            self._storage, self._root = fsspec.url_to_fs(url)
            self._find()

    def _find(self) -> None:
        if self._storage.exists(path := f"{self._root}/checkpoint.pt"):
            self._found_at = f"{self.url}/checkpoint.pt"
            try:
                self._whole = self._storage.open(path, "rb")
                self.step = checkpoint.read_step(self._whole)
            except Exception as error:
                self.close()
                raise checkpoint.cannot_resume(self._found_at, error) from error
        for step, name in self._sharded_ones():
            if step >= (self.step or 0) and self._storage.exists(f"{self._root}/{name}/.metadata"):
                self.step, self._found_at, self.is_sharded = step, f"{self.url}/{name}", True

    def _sharded_ones(self) -> list[tuple[int, str]]:
        self._storage.invalidate_cache()
        paths = self._storage.ls(self._root, False) if self._storage.exists(self._root) else ()
        found = (_SHARDED.fullmatch(each.rstrip("/").rpartition("/")[2]) for each in paths)
        return sorted((int(each[1]), each[0]) for each in found if each)

    def put(self, piece: Piece) -> None:
        if piece.first:
            self._partial.close()
            self._partial = io.BytesIO()
            if self.url is not None:
                self._partial = self._storage.open(f"{self._root}/checkpoint.partial", "wb")
        self._partial.write(piece.content)
        if not piece.last:
            return
        self._whole.close()
        self._whole, self._partial, self._found_at = self._partial, io.BytesIO(), None
        if self.url is not None:
            checkpoint.sync(self._whole)
            self._whole.close()
            self._storage.mv(f"{self._root}/checkpoint.partial", f"{self._root}/checkpoint.pt")
            self._whole = self._storage.open(f"{self._root}/checkpoint.pt", "rb")
            if not checkpoint.is_local(self._storage):  # Others can change it though it is open.
                self._found_at = f"{self.url}/checkpoint.pt"
        self.step = piece.step

    def note(self, written: Written) -> bool:
        """Returns whether that makes a checkpoint whole. Earlier ones are then deleted."""
        from ray_pg_resize.torch import sharded_checkpoint

        receipts = self._receipts[written.sharding.step, written.name]
        receipts.update(written.receipts)
        if len(receipts) < written.sharding.parts:
            return False
        for key in [key for key in self._receipts if key[0] <= written.sharding.step]:
            del self._receipts[key]
        self._storage.invalidate_cache()
        url = f"{self.url}/{written.name}"
        sharded_checkpoint.commit(url, [receipts[index] for index in sorted(receipts)])
        self.step, self._found_at, self.is_sharded = written.sharding.step, url, True
        for step, name in self._sharded_ones():
            if step <= written.sharding.step and name != written.name:
                self._storage.rm(f"{self._root}/{name}", recursive=True)
        return True

    def kept(self) -> Kept:
        return Kept(self._whole.seek(0, os.SEEK_END), self._found_at, self.is_sharded)

    def read(self, offset: int, size: int) -> bytes:
        self._whole.seek(offset)
        return self._whole.read(size)

    def close(self) -> None:
        self._whole.close()
        self._partial.close()


@contextlib.contextmanager
def keeper_for(checkpoint_dir: str | os.PathLike[str] | None) -> Iterator[Keeper]:
    with contextlib.ExitStack() as stack:
        url = None if checkpoint_dir is None else _opened(checkpoint_dir, stack)
        yield stack.enter_context(contextlib.closing(Keeper(url)))


def _opened(checkpoint_dir: str | os.PathLike[str], stack: contextlib.ExitStack) -> str:
    """A local folder is locked. Other storage has no lock that ends with its holder."""
    if not isinstance(checkpoint_dir, str | os.PathLike):
        raise TypeError(f"checkpoint_dir must be a path or a URL, not {checkpoint_dir!r}.")
    try:
        if not checkpoint_dir:
            raise ValueError("It is empty.")
        storage, folder = fsspec.url_to_fs(os.fspath(checkpoint_dir))
    except (ValueError, ImportError) as error:
        raise ValueError(f"Invalid checkpoint_dir {checkpoint_dir!r}. {error}") from error
    storage.makedirs(folder, exist_ok=True)
    if not checkpoint.is_local(storage):
        return os.fspath(checkpoint_dir).rstrip("/")
    try:
        stack.enter_context(filelock.FileLock(f"{folder}/{LOCK}").acquire(blocking=False))
    except filelock.Timeout:
        raise ValueError(f"Another run is using the checkpoint_dir {folder!r}.") from None
    return str(folder)
