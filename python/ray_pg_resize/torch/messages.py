"""What the driver and its workers tell each other."""

from __future__ import annotations

from dataclasses import dataclass

#: For the other ranks to finish a collective that one has finished, or to give one up.
GRACE_S = 3.0


@dataclass(frozen=True)
class Settings:
    timeout_s: float
    #: None if there is nowhere to write checkpoints.
    save_every: int | None
    #: None to go by the bundles.
    backend: str | None


@dataclass(frozen=True)
class Copy:
    """The state after ``step`` steps, as a checkpoint's file has it."""

    step: int
    content: bytes


@dataclass(frozen=True)
class Halt:
    """The worker is between steps, and waits for an order."""

    #: How many steps its state has had. None if it has yet to get the run's state.
    step: int | None
    #: After how many the loop ends. It is ``step`` once the function has asked to stop.
    total: int
    #: Why a collective failed, if one did, and how long it had waited for the others.
    error: str | None = None
    waited_s: float = 0


@dataclass(frozen=True)
class Report:
    #: From 1.
    serial: int
    step: int | None
    #: Each of these is in one report.
    halt: Halt | None
    copy: Copy | None


@dataclass(frozen=True)
class Returned:
    #: The function's result, packed. Only rank 0 sends it.
    content: bytes | None
    step: int | None


@dataclass(frozen=True)
class Left:
    """In place of a result."""

    why: str


@dataclass(frozen=True)
class Join:
    """Form a process group, and go on."""

    epoch: int
    rank: int
    local_rank: int
    world_size: int
    backend: str
    connect_s: float
    #: The rank whose state counts. It first loads the driver's copy if ``loads``.
    source: int
    loads: bool
    #: The ranks that need that state.
    behind: frozenset[int]
    #: The loop is over.
    final: bool
    #: The driver fills these in.
    store: tuple[str, int] = ("", 0)
    copy: Copy | None = None


@dataclass(frozen=True)
class Save:
    """Send a copy, and halt again."""


@dataclass(frozen=True)
class Stop:
    """End the loop here, as another rank has."""


@dataclass(frozen=True)
class Leave:
    """Unwind the function, which has no result."""


Order = Join | Save | Stop | Leave
