"""What the driver and its workers tell each other."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any

from ray_pg_resize.torch.fingerprint import Fingerprint
from ray_pg_resize.torch.logs import Entry, Record
from ray_pg_resize.torch.resharding import Held, Reshard, Sharding

#: For the other ranks to finish a collective that one has finished, or to give one up.
GRACE_S = 3.0
#: A checkpoint travels in pieces of this size.
PIECE_BYTES = 4 << 20


@dataclass(frozen=True)
class Settings:
    timeout_s: float
    #: None if there is nowhere to write checkpoints.
    save_every: int | None
    #: None to go by the bundles.
    backend: str | None
    #: The driver wants what every step logs, and not only enough to show progress.
    logs_each_step: bool = False
    mirror_every: int = 10
    #: The URL of the checkpoints' folder, and what sets this run's apart in it.
    folder: str | None = None
    run_id: str = ""

    def saves_at(self, step: int) -> bool:
        return self.save_every is not None and step > 0 and step % self.save_every == 0


@dataclass(frozen=True)
class Sharers:
    """How many workers at most can share a step's batch."""

    usually: int = sys.maxsize
    in_the_last_batch: int = sys.maxsize
    batches: int = 1

    def at(self, step: int) -> int:
        return self.usually if (step + 1) % self.batches else self.in_the_last_batch


@dataclass(frozen=True)
class Returned:
    #: The function's result, packed. Only rank 0 sends it.
    content: bytes | None


@dataclass(frozen=True)
class Raised:
    #: A ``RayTaskError``, packed.
    error: bytes
    summary: str
    #: The loop cannot be run rightly, so another worker would do no better.
    refused: bool = False


@dataclass(frozen=True)
class Unfinished:
    """The function has left the loop in a step that failed, so it cannot do that again."""

    #: It has yet to run what follows the loop, and may if no step is left.
    can_finish: bool


Outcome = Returned | Raised | Unfinished


@dataclass(frozen=True)
class Halt:
    """The worker is between steps, and waits for an order."""

    #: How many steps its state has had. None if it has no state to give.
    step: int | None
    #: After how many the loop ends. It is ``step`` once the function has asked to stop.
    total: int
    #: Why a collective failed, if one did, and how long it had waited for the others.
    error: str | None = None
    waited_s: float = 0
    #: Of its state, unless it has trained alone.
    fingerprint: Fingerprint | None = None
    sharers: Sharers = Sharers()
    #: Its last step's number and what it logged in it, if the ranks have not exchanged that.
    logged: tuple[int, Entry] | None = None
    #: If there is one, the worker does no more steps. It can still save its state.
    outcome: Outcome | None = None
    #: Its state belongs to a process group, and is built anew for the next.
    builds: bool = False
    #: Of a sharded state, what it has in host memory. ``step`` then speaks of its own shard alone.
    shards: Held = field(default_factory=dict)
    #: The step that it had begun last, if it had.
    reached: int = 0


@dataclass(frozen=True)
class Written:
    """Some shards of a checkpoint are in the folder of that name."""

    name: str
    sharding: Sharding
    #: By the shard's index: what ``torch.distributed.checkpoint`` needs for its metadata.
    receipts: dict[int, Any]


@dataclass(frozen=True)
class Piece:
    """Of the checkpoint after ``step`` steps. They come in order, and one checkpoint at a time."""

    step: int
    content: bytes
    first: bool
    last: bool


@dataclass(frozen=True)
class Report:
    #: From 1.
    serial: int
    step: int | None = None
    #: It grows while the worker gets on. None before and after the loop, which take any time.
    beats: int | None = None
    #: Each of the rest is in one report only.
    records: tuple[Record, ...] = ()
    #: It has stopped waiting for the others, and will halt. With a large state that takes a while.
    halting: bool = False
    piece: Piece | None = None
    written: Written | None = None
    #: The offset and size of what it wants to read of the driver's checkpoint.
    wanted: tuple[int, int] | None = None
    halt: Halt | None = None


@dataclass(frozen=True)
class Kept:
    """The driver's checkpoint."""

    size: int
    #: Where it was found. None if this run wrote it, so that it can be trusted.
    found_at: str | None
    #: Each worker then reads its own shard from ``found_at``.
    is_sharded: bool = False


@dataclass(frozen=True)
class Join:
    """Form a process group, and go on."""

    epoch: int
    rank: int
    local_rank: int
    world_size: int
    #: With the spares, which have no share of the batch.
    available: int
    backend: str
    connect_s: float
    #: The rank whose state counts. It first loads the driver's checkpoint if ``loads``.
    source: int
    loads: bool
    #: The ranks that need that state.
    behind: frozenset[int]
    #: One of the workers has yet to do its first step.
    has_newcomer: bool
    #: After how many steps the loop ends.
    total: int
    #: They only pass the state on, and halt again. Some of them may be about to leave.
    hands_over: bool = False
    reshard: Reshard | None = None
    #: The shards to go on from, if the state is sharded, and the rank that mirrors each rank's.
    sharding: Sharding | None = None
    mirrors: tuple[int, ...] = ()
    #: The loop has ended with the same workers, so they keep their group and what they built.
    keeps_group: bool = False
    #: The driver fills these in. The store is in rank 0's actor.
    store: Any = None
    kept: Kept | None = None


@dataclass(frozen=True)
class Save:
    """Send a checkpoint, or write these shards of one, and stay halted."""

    sharding: Sharding | None = None
    indexes: tuple[int, ...] = ()
    #: Each attempt has a folder of its own.
    attempt: int = 0


@dataclass(frozen=True)
class Content:
    """What the worker wanted to read."""

    content: bytes


@dataclass(frozen=True)
class Leave:
    """Unwind the function, which has no result."""


Order = Join | Save | Content | Leave
