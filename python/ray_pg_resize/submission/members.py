"""The bundles of a snapshot, and how work that was sent through one comes to know of it.

Nothing is stored for a snapshot. A process knows of one from the moment that it unpickles it.
"""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from ray_pg_resize.compat import process, submission
from ray_pg_resize.protocol import ids, pickles

# In an id, in place of an anchor's kind. Ray never hears of such an id.
_KIND, _KIND_AT = "5", 27

Specs = list[dict[str, float]]

_known: weakref.WeakValueDictionary[str, Members] = weakref.WeakValueDictionary()
# So that an id which has outlived its handle still works for a while.
_recent: deque[Members] = deque(maxlen=64)
# The task or actor that last came through a snapshot, and which.
_entered: tuple[bytes, Members | None] = b"", None


class Members:
    """Get one from ``of``."""

    def __init__(self, id: str, group_id: str, indexes: tuple[int, ...], specs: Specs) -> None:
        self.id, self.group_id, self.indexes, self.specs = id, group_id, indexes, specs
        self.all = frozenset(indexes)
        self._copies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return of, (self.group_id, self.indexes, self.specs)

    def marking(self, target: Any) -> Any:
        """A remote function or class like that, whose work knows that it is in the snapshot."""
        if target not in self._copies:
            self._copies[target] = (
                submission.with_body(target, self.id, self._entering)
                if submission.is_remote_function(target)
                else submission.with_note(target, pickles.entering(self))
            )
        return self._copies[target]

    def _entering(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            _enter(self)
            return function(*args, **kwargs)

        return run


def _enter(members: Members) -> None:
    global _entered
    _entered = process.current_work(), members


def enter_as_actor(members: Members) -> None:
    """Runs wherever the class is loaded, which is also in whoever is given an actor's handle."""
    if process.is_loading_own_class():
        _enter(members)


def of(group_id: str, indexes: tuple[int, ...], specs: Specs) -> Members:
    digest = hashlib.sha256(repr((group_id, indexes)).encode()).hexdigest()
    id = digest[:20] + group_id[20:_KIND_AT] + _KIND + group_id[_KIND_AT + 1 :]
    members = _known.setdefault(id, Members(id, group_id, indexes, specs))
    _recent.append(members)
    return members


def find(id: str) -> Members | None:
    """None unless it is a snapshot's id."""
    if id[_KIND_AT : _KIND_AT + 1] != _KIND:
        return None
    members = _known.get(id)
    if members is None and ids.kind_of(f"{id[:_KIND_AT]}3{id[_KIND_AT + 1 :]}") != ids.FOREIGN:
        raise ValueError(
            f"{id} is the id of a snapshot that this process has not been given. Pass it the "
            "snapshot itself."
        )
    return members


def current() -> Members | None:
    """For code that runs in a resizable group: the snapshot that it was sent through, if any."""
    work, members = _entered
    return members if members is not None and work == process.current_work() else None
