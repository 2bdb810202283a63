"""One epoch's process group, whose collectives can be given up."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ray_pg_resize.compat import process
from ray_pg_resize.torch import gloo, nccl
from ray_pg_resize.torch.link import Link
from ray_pg_resize.torch.messages import Join
from ray_pg_resize.torch.store import RayStore
from ray_pg_resize.torch.tensors import BUCKET_BYTES, as_bytes, buckets, in_lists

_LOOK_EVERY = timedelta(seconds=0.05)
#: A longer message takes a second round.
_MESSAGE_BYTES = 256
#: On the host, to pack a larger tensor into a bucket costs more than to reduce it where it is.
_WORTH_A_COLLECTIVE_BYTES = 512 << 10


class Interrupted(BaseException):
    """A collective failed. It is no Exception, so that users' handlers let it through."""

    def __init__(self, why: str, waited_s: float = 0) -> None:
        self.why, self.waited_s = why, waited_s

    def bare(self) -> Interrupted:
        """Without its traceback, which holds a step's tensors and the process group."""
        return Interrupted(self.why, self.waited_s)


@contextlib.contextmanager
def _interruptible() -> Iterator[float]:
    began = time.monotonic()
    try:
        yield began
    except (RuntimeError, OSError) as error:
        raise Interrupted(str(error), time.monotonic() - began) from None


class Peers:
    """It is the default process group, so that users' own collectives work too."""

    def __init__(self, join: Join, link: Link, device: torch.device, timeout_s: float) -> None:
        self.join, self._link, self._device, self._timeout_s = join, link, device, timeout_s
        self._store: RayStore | None = None
        self._nccl: nccl.Watch | None = None
        self._left, self._hanging_up = threading.Event(), threading.Lock()

    def _should_abort(self) -> bool:
        return self._link.should_abort(self.join.epoch)

    def connect(self) -> None:
        join, timeout = self.join, timedelta(seconds=self.join.connect_s)
        # Gloo would go by the host's name, which often stands for loopback.
        if interface := process.network_interface():
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        nccl.configure(self._timeout_s)
        if dist.is_initialized():  # The function has made one of its own.
            dist.destroy_process_group()
        store = self._store = RayStore(join, self._should_abort)
        backend = "cpu:gloo,cuda:nccl" if join.backend == "nccl" else join.backend
        with _interruptible():
            try:
                place = {"rank": join.rank, "world_size": join.world_size}
                dist.init_process_group(backend, None, timeout, store=store, **place)  # type: ignore[arg-type]
            except RuntimeError:
                # The attempt has used up a name that all ranks must agree on. Only ending a
                # default group starts the names again.
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
                dist.destroy_process_group()
                raise
        store.timeout_s, timeout = self._timeout_s, timedelta(seconds=self._timeout_s)
        dist.group.WORLD.set_timeout(timeout)  # type: ignore[union-attr]
        threading.Thread(target=self._watch, name="rpg-gloo", daemon=True).start()
        if join.backend == "nccl":  # It connects at its first collective.
            self._nccl = nccl.Watch(self._device, self._should_abort)
            self._do(dist.all_reduce, torch.zeros(1, device=self._device))
            self.settle()
        elif self._device.type == "cuda":
            gloo.gather_on_gpus()

    def _watch(self) -> None:
        """The function's thread may be in a collective of its own, or of DDP or FSDP."""
        while not self._left.wait(_LOOK_EVERY.total_seconds()):
            if self._should_abort():
                return self._hang_up()

    def _hang_up(self) -> None:
        with self._hanging_up:
            if not self._left.is_set():
                self._left.set()
                gloo.hang_up()

    def leave(self) -> None:
        """Ends the default process group. Only that frees the ranks that wait for this one in a
        collective of their own."""
        self._hang_up()
        if not dist.is_initialized():
            return
        held = [self._store, dist.group.WORLD]
        watch, self._nccl, self._store = self._nccl, None, None
        watch.close() if watch else dist.destroy_process_group()

        def release() -> None:
            """Gloo's destructor waits for its threads."""
            held.pop()

        threading.Thread(target=release, name="rpg-old-peers", daemon=True).start()

    def is_to_blame_for(self, error: BaseException) -> bool:
        """NCCL's failures leave garbage, from which any error can come."""
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        in_a_collective = frame.f_globals.get("__name__") == dist.distributed_c10d.__name__
        return isinstance(error, Exception) and (
            isinstance(error, dist.DistError)
            or (isinstance(error, RuntimeError) and in_a_collective)
            or gloo.has_raised(error)
            or (self._nccl is not None and self._nccl.has_failed())
        )

    @property
    def wire(self) -> torch.device:
        """Where a tensor is sent from most quickly."""
        return self._device if self._nccl else torch.device("cpu")

    def settle(self) -> None:
        """Returns only if every collective so far has succeeded, users' own included."""
        if self._nccl is not None:
            with _interruptible():
                self._nccl.settle()

    def _do(self, collective: Callable[..., dist.Work], tensor: torch.Tensor, *args: Any) -> None:
        with _interruptible():
            work = collective(tensor, *args, async_op=True)
        self.finish(work, on_gpu=tensor.is_cuda)

    def finish(self, work: dist.Work, *, on_gpu: bool) -> None:
        with _interruptible() as began:
            while not ((self._nccl and on_gpu) or work.is_completed()):
                with contextlib.suppress(RuntimeError):
                    work.wait(_LOOK_EVERY)
                is_late = self._should_abort() or time.monotonic() > began + self._timeout_s
                if is_late and not work.is_completed():
                    raise RuntimeError("Another worker did not take part in a collective.")
            work.wait()
        self._link.beat()

    def announce(self, key: str, content: bytes) -> None:
        """Through Ray, so that the others can trust it."""
        assert self._store is not None
        with _interruptible():
            self._store.set(key, content)

    def hear(self, key: str) -> bytes:
        assert self._store is not None
        with _interruptible():
            content = self._store.get(key)
        return content

    def exchange(self, message: Any) -> list[Any]:
        """Each rank's message, as JSON carries it."""
        if self.join.world_size == 1:
            return [message]
        text, size = json.dumps(message).encode(), _MESSAGE_BYTES
        while True:
            # In place of a message that is too long comes its length.
            own = (text if len(text) <= size else b"%d" % len(text)).ljust(size)
            room = bytearray(size * self.join.world_size)
            pieces = torch.frombuffer(room, dtype=torch.uint8).view(-1, size).unbind()
            self._do(_all_gather, torch.frombuffer(bytearray(own), dtype=torch.uint8), pieces)
            messages = [json.loads(room[at : at + size]) for at in range(0, len(room), size)]
            if not (lengths := [each for each in messages if isinstance(each, int)]):
                return messages
            size = max(lengths)

    def broadcast(self, flats: Iterable[torch.Tensor]) -> None:
        """From the source. A rank that needs none of it gives tensors on the meta device."""
        is_source = self.join.rank == self.join.source
        for bucket in buckets(flats):
            sizes = [len(each) for each in bucket]
            if is_source:
                flat = torch.cat(bucket) if len(bucket) > 1 else bucket[0]
            else:
                flat = torch.empty(sum(sizes), dtype=bucket[0].dtype, device="cpu")
            self._do(dist.broadcast, flat, self.join.source)
            if not (is_source or bucket[0].is_meta):
                torch._foreach_copy_(bucket, flat.split(sizes))

    def shuffle(
        self, sends: Mapping[int, list[torch.Tensor]], receives: Mapping[int, list[torch.Tensor]]
    ) -> None:
        """Between any ranks, a bucket at a time. Both ends list tensors of the same sizes."""
        most_peers = max(self.exchange([max(len(sends), len(receives), 1)]))[0]

        def rounds(ends: Mapping[int, list[torch.Tensor]]) -> list[Any]:
            flats = (
                [as_bytes(each.reshape(-1)) for each in ends.get(rank, ()) if each.numel()]
                for rank in range(self.join.world_size)
            )
            lists = (in_lists(each, BUCKET_BYTES // most_peers) for each in flats)
            return list(itertools.zip_longest(*lists, fillvalue=[]))

        outgoing, incoming = rounds(sends), rounds(receives)
        count = max(self.exchange([len(outgoing)]))[0]
        nothing: list[list[torch.Tensor]] = [[]] * self.join.world_size
        for number in range(count):
            self._swap(*(x[number] if number < len(x) else nothing for x in (outgoing, incoming)))

    def _swap(self, outgoing: list[list[torch.Tensor]], incoming: list[list[torch.Tensor]]) -> None:
        def room_for(by_rank: list[list[torch.Tensor]]) -> Any:
            pieces = [each for some in by_rank for each in some]
            sizes = [len(each) for each in pieces]
            flat = torch.empty(sum(sizes), dtype=torch.uint8, device=self.wire)
            pairs = list(zip(pieces, flat.split(sizes) if sizes else (), strict=True))
            return flat, [sum(map(len, some)) for some in by_rank], pairs

        (sent, sent_sizes, packing), (got, got_sizes, unpacking) = map(
            room_for, (outgoing, incoming)
        )
        for piece, packed in packing:
            packed.copy_(piece)
        self._do(dist.all_to_all_single, got, sent, got_sizes, sent_sizes)
        self.settle()
        for piece, packed in unpacking:
            piece.copy_(packed)

    def start_adding_up(self, flat: torch.Tensor, group: Any) -> dist.Work:
        with _interruptible():
            work: dist.Work = dist.all_reduce(flat, group=group, async_op=True)
        return work

    def another_group(self) -> Any:
        """Its collectives need not be in order with the default group's."""
        with _interruptible():
            return dist.new_group(timeout=timedelta(seconds=self._timeout_s))

    def add_up(self, flats: Iterable[torch.Tensor], share: float) -> None:
        """Each becomes the sum over the ranks of itself times that rank's share. A share of zero
        adds nothing, even if the tensor holds a NaN."""

        def scaled(flat: torch.Tensor) -> torch.Tensor:
            return flat.mul_(share) if share else flat.zero_()

        packed, works = [], []
        with _interruptible():
            for each in flats:
                if each.is_cpu and each.nbytes >= _WORTH_A_COLLECTIVE_BYTES:
                    works.append(dist.all_reduce(scaled(each), async_op=True))
                else:
                    packed.append(each)
        for work in works:
            self.finish(work, on_gpu=False)
        for bucket in buckets(packed):
            self._do(
                dist.all_reduce, flat := scaled(torch.cat(bucket) if bucket[1:] else bucket[0])
            )
            if len(bucket) > 1:
                torch._foreach_copy_(bucket, flat.split([len(x) for x in bucket]))
        self.settle()


def _all_gather(own: torch.Tensor, pieces: Any, async_op: bool) -> dist.Work:
    return dist.group.WORLD.allgather([pieces], [own])  # type: ignore[union-attr]
