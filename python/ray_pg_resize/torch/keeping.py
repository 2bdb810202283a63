"""The driver's copy of the state: in a checkpoint if it has a folder, and else in memory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock
import torch

from ray_pg_resize.torch.messages import Copy


class InMemory:
    def __init__(self) -> None:
        #: Of the copy, if there is one.
        self.step: int | None = None
        self._content = b""

    def put(self, copy: Copy) -> None:
        self.step, self._content = copy.step, copy.content

    def get(self) -> Copy:
        assert self.step is not None
        return Copy(self.step, self._content)


class OnDisk:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "checkpoint.pt"
        self.step = self._read_step() if self._path.exists() else None

    def _read_step(self) -> int:
        try:
            saved = torch.load(self._path, "cpu", mmap=True, weights_only=False)
            if saved.keys() != {"step", "state", "trainable"}:
                raise ValueError("it was not written by ray_pg_resize.torch")
            return int(saved["step"])
        except Exception as error:
            raise ValueError(
                f"Cannot resume from {str(self._path)!r}. Move it away to start afresh. The "
                f"reason: {error}"
            ) from error

    def put(self, copy: Copy) -> None:
        partial = self._path.with_suffix(".partial")
        with partial.open("wb") as file:
            file.write(copy.content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path)
        self.step = copy.step

    def get(self) -> Copy:
        assert self.step is not None
        return Copy(self.step, self._path.read_bytes())


Keeper = InMemory | OnDisk


@contextlib.contextmanager
def keeper_for(checkpoint_dir: str | os.PathLike[str] | None) -> Iterator[Keeper]:
    if checkpoint_dir is None:
        yield InMemory()
        return
    if not isinstance(checkpoint_dir, str | os.PathLike):
        raise TypeError(f"checkpoint_dir must be a path, not {checkpoint_dir!r}.")
    if not checkpoint_dir or "://" in str(checkpoint_dir):
        raise ValueError(
            f"Invalid checkpoint_dir {checkpoint_dir!r}: it must be a folder on the driver's "
            "machine. Mount remote storage there."
        )
    folder = Path(checkpoint_dir).expanduser().absolute()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"Another run is using the checkpoint_dir {str(folder)!r}.") from None
    with held:
        yield OnDisk(folder)
