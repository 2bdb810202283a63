"""One epoch's process group, whose collectives can be given up."""

from __future__ import annotations

import contextlib
import math
import os
import socket
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ray_pg_resize.compat import process
from ray_pg_resize.torch.messages import Join

_LOOK_EVERY = timedelta(seconds=0.05)
_POLL_GPU_EVERY_S = 0.0002


class Interrupted(BaseException):
    """A collective failed. It is no Exception, so that users' handlers let it through."""

    def __init__(self, why: str, waited_s: float = 0) -> None:
        self.why, self.waited_s = why, waited_s


def is_from_a_collective(error: BaseException) -> bool:
    """Gloo's failures are plain RuntimeErrors, so this goes by where one was raised."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and module.startswith("torch.distributed.")
    )


@contextlib.contextmanager
def _interruptible() -> Iterator[float]:
    began = time.monotonic()
    try:
        yield began
    except (RuntimeError, OSError) as error:
        raise Interrupted(str(error), time.monotonic() - began) from None


def collectives_so_far() -> int:
    """In the default process group, users' own included. PyTorch has no public name for it."""
    group: Any = dist.group.WORLD
    backends = map(group._get_backend, group._device_types)  # noqa: SLF001
    return sum(each._get_sequence_number_for_group() for each in backends)  # noqa: SLF001


def leave() -> None:
    """Ends the default process group, if there is one."""
    if not dist.is_initialized():
        return
    held = [dist.group.WORLD]
    if "nccl" in dist.get_backend():
        held[0].abort()  # type: ignore[union-attr]
    dist.destroy_process_group()
    # Gloo's destructor waits for a collective that was given up.
    threading.Thread(target=held.clear, name="rpg-old-peers", daemon=True).start()


class Peers:
    """It is the default process group, so that users' own collectives work too."""

    def __init__(self, join: Join, timeout_s: float, should_abort: Callable[[], bool]) -> None:
        self.join, self._timeout_s, self._should_abort = join, timeout_s, should_abort
        # Gloo would go by the host's name, which often stands for loopback.
        if interface := process.network_interface():
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        # By default NCCL ends the survivors' processes, and connects with no time-out.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
        os.environ.setdefault("TORCH_NCCL_USE_COMM_NONBLOCKING", "1")
        os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(math.ceil(timeout_s)))
        leave()
        with _interruptible():
            self._connect()

    def _connect(self) -> None:
        join, timeout = self.join, timedelta(seconds=self.join.connect_s)
        # If the driver has closed the store, this fails at once, where its client would try again.
        socket.create_connection(join.store, join.connect_s).close()
        store = dist.TCPStore(*join.store, timeout=timeout)
        backend = "cpu:gloo,cuda:nccl" if join.backend == "nccl" else join.backend
        try:
            dist.init_process_group(
                backend, store=store, rank=join.rank, world_size=join.world_size, timeout=timeout
            )
        except RuntimeError:
            # The attempt has used up a name that all ranks must agree on. Only ending a default
            # group starts the names again.
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            dist.destroy_process_group()
            raise
        timeout = timedelta(seconds=self._timeout_s)
        store.set_timeout(timeout)
        dist.group.WORLD.set_timeout(timeout)  # type: ignore[union-attr]
        if join.backend == "nccl":  # It connects at its first collective.
            self._do(dist.all_reduce, torch.zeros(1, device="cuda"))

    def _do(self, collective: Callable[..., dist.Work], tensor: torch.Tensor, *args: int) -> None:
        with _interruptible() as began:
            work = collective(tensor, *args, async_op=True)
            while not work.is_completed():
                if tensor.is_cuda:
                    time.sleep(_POLL_GPU_EVERY_S)  # A wait that timed out would end the group.
                else:
                    with contextlib.suppress(RuntimeError):
                        work.wait(_LOOK_EVERY)
                if work.is_completed():
                    break
                if self._should_abort() or time.monotonic() > began + self._timeout_s:
                    if tensor.is_cuda:  # Or the stuck kernel would hold up all that follows.
                        dist.group.WORLD.abort()  # type: ignore[union-attr]
                    raise RuntimeError("Another worker did not take part in a collective.")
            work.wait()

    def broadcast(self, content: bytes | None) -> memoryview:
        """The source gives the content, and every rank gets it."""
        size = torch.tensor([len(content or b"")], device="cpu")
        self._do(dist.broadcast, size, self.join.source)
        buffer = bytearray(content or int(size))
        self._do(dist.broadcast, torch.frombuffer(buffer, dtype=torch.uint8), self.join.source)
        return memoryview(buffer)

    def anyone(self, flag: bool) -> bool:
        flags = torch.tensor([int(flag)], device="cpu")
        self._do(dist.all_reduce, flags)
        return bool(flags)

    def average_gradients(self, parameters: Iterable[torch.nn.Parameter], flag: bool) -> bool:
        """Returns whether any rank gave the flag, which travels with the gradients."""
        by_kind = defaultdict(list)
        for each in parameters:
            if each.requires_grad:
                by_kind[each.device, each.grad_dtype or each.dtype].append(each)
        if not by_kind:
            raise ValueError("Cannot average gradients: no parameter requires one.")
        with torch.no_grad():
            for (device, dtype), alike in by_kind.items():
                flag = self._average(alike, flag, device, dtype)
        return flag

    def _average(
        self,
        parameters: list[torch.nn.Parameter],
        flag: bool,
        device: torch.device,
        dtype: torch.dtype,
    ) -> bool:
        """A missing gradient counts as zero, and stays missing if it is so on every rank."""
        gradients = [each.grad for each in parameters]
        if any(each is not None and each.layout != torch.strided for each in gradients):
            raise TypeError("Cannot average sparse gradients. Make the layer with sparse=False.")
        marks = [*(each is not None for each in gradients), flag]
        pieces = [
            torch.zeros_like(parameter, dtype=dtype) if gradient is None else gradient
            for parameter, gradient in zip(parameters, gradients, strict=True)
        ]
        flat = torch.cat(
            [
                *(each.reshape(-1) for each in pieces),
                torch.tensor(marks, dtype=dtype, device=device),
            ]
        )
        early = dtype == torch.float16  # Its sum could overflow.
        if early:
            flat /= self.join.world_size
        self._do(dist.all_reduce, flat)
        if not early:
            flat /= self.join.world_size
        *means, summed = flat.split([*(each.numel() for each in pieces), len(marks)])
        *used, anyone = summed.tolist()
        for parameter, piece, mean, is_used in zip(parameters, pieces, means, used, strict=True):
            if is_used:
                parameter.grad = piece.copy_(mean.view_as(piece))
        return bool(anyone)
