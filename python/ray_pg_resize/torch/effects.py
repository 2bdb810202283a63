"""What the coordinator has the driver do."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from ray_pg_resize.torch.logs import Entry
from ray_pg_resize.torch.messages import Order, Raised


@dataclass(frozen=True)
class Send:
    worker: Hashable
    order: Order


@dataclass(frozen=True)
class Interrupt:
    """They stop after their step. With ``abort`` they also give up waiting for each other."""

    workers: list[Hashable]
    epoch: int
    abort: bool


@dataclass(frozen=True)
class Kill:
    worker: Hashable


@dataclass(frozen=True)
class Say:
    text: str
    #: The group should say why its bundles wait.
    explain: bool = False


@dataclass(frozen=True)
class Finish:
    content: bytes
    #: After which the loop ended.
    step: int
    #: By each worker in the last step, if a ``break`` kept them from exchanging it.
    logged: list[Entry]


@dataclass(frozen=True)
class Fail:
    error: Raised | BaseException


Effect = Send | Interrupt | Kill | Say | Finish | Fail
