from collections import deque
from collections.abc import Callable
from typing import Any

from ray_pg_resize.worker._view import Need
from ray_pg_resize.worker.membership import Membership

class Task:
    def __init__(
        self,
        membership: Membership,
        index: int,
        generation: int,
        need: Need,
        refs: list[Any],
        outstanding: set[Task],
        finished: deque[tuple[bytes, Membership, int, int]],
        on_end: Callable[[], None] | None,
    ) -> None: ...
    @property
    def membership(self) -> Membership: ...
    @property
    def index(self) -> int: ...
    @property
    def generation(self) -> int: ...
    # Empty once it has ended.
    @property
    def refs(self) -> list[Any]: ...
    # Ends it: releases its room, and moves it from `outstanding` to `finished`.
    def __call__(self, _: object) -> None: ...
