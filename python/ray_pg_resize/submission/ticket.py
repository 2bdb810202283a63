"""A queued task asks its submitter before it starts. Both ends of that are here.

So a task can be offered to several bundles and still run once, and the submitter knows exactly
which tasks have not started. The worker rings a bell, and the submitter answers with a flag.
"""

from __future__ import annotations

import functools
import queue
from collections.abc import Callable
from typing import Any

from ray_pg_resize.compat import signals

_GO, _STOP = b"go", b"stop"
_STATUSES = {each: signals.status_of(each) for each in (_GO, _STOP)}

# A worker can be given its own task, and Ray would let it wait for a flag that it has dropped.
_open_flags: set[bytes] = set()


class Ticket:
    """The task's first argument. Unpickling it asks, so no other is loaded in vain."""

    __slots__ = ("_bells", "_flag", "_knock")

    def __init__(self, bells: signals.Bells, on_knock: Callable[[Any], None]) -> None:
        self._bells, self._knock, self._flag = bells, bells.make(), signals.Flag(bells.owner)
        _open_flags.add(self._flag.ref.binary())
        signals.on_signal(self._knock.ref, on_knock)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ask, (self._knock.ref.binary(), self._flag.ref.binary(), self._bells.owner)

    def answer(self, *, go: bool) -> None:
        """The first answer stands."""
        self._flag.set(_STATUSES[_GO if go else _STOP])

    def when_answered(self, callback: Callable[[Any], None]) -> None:
        signals.on_signal(self._flag.ref, callback)

    def close(self, *, knocked: bool = False) -> None:
        """When Ray has ended the task, or else ``when_answered``."""
        _open_flags.discard(self._flag.ref.binary())
        self._bells.end(self._knock, rung=knocked)


def _ask(knock_id: bytes, flag_id: bytes, owner: bytes) -> None:
    flag, answer = signals.borrow(flag_id, owner), None
    if flag_id in _open_flags or not signals.is_here(owner):
        ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        signals.ring(knock_id, owner)
        with signals.while_unpickling():
            signals.on_signal(flag, ready.put)
            ready.get()
        answer = signals.bytes_in(flag)
    # A ticket is long forgotten when Ray runs the task again to rebuild its result.
    if answer == _STOP or (answer is None and signals.attempt_number() == 0):
        raise KeyboardInterrupt  # Which Ray takes for a cancellation.


def taking_a_ticket(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs in a worker as it loads the function."""

    @functools.wraps(function)
    def run(_ticket: None, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return run


def scout() -> None:
    """Its end shows that a bundle had room."""
