"""The refs that a call has handed out, and how they get their values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ray_pg_resize.compat import placeholders, signals
from ray_pg_resize.compat.late_refs import Forward, late_ref
from ray_pg_resize.submission.dispatcher import Dispatcher


class Promise:
    """``cancel`` takes ``force`` and ``recursive``, from any thread. It may come after the end."""

    __slots__ = ("_bell", "_dispatcher", "ref")

    def __init__(self, dispatcher: Dispatcher, cancel: Callable[..., None]) -> None:
        self._dispatcher = dispatcher
        self._bell, object_id = dispatcher.placeholders.make()
        self.ref: Any = late_ref(object_id, dispatcher.bells.owner)
        self.ref.cancel = cancel
        # By another process, or by Ray when it cancels the task that made this call.
        signals.on_signal(self._bell.ref, dispatcher.later(cancel))

    def keep_with(self, real: Any, *, has_refs_inside: bool = False) -> None:
        """That ref is ready."""
        self._dispatcher.filler.post(self._copy, real, has_refs_inside)

    def settle(self, content: placeholders.Content) -> None:
        self._dispatcher.filler.post(self._fill, content)

    def _copy(self, real: Any, has_refs_inside: bool) -> None:
        content = placeholders.small_result(real)
        if content is None:
            self.ref.real, content = real, placeholders.value(Forward(real))
        elif has_refs_inside:
            placeholders.holding(content, [real])
        self._fill(content)

    def _fill(self, content: placeholders.Content) -> None:
        ref, self.ref = self.ref, None
        ref.cancel = None
        self._dispatcher.placeholders.fill(self._bell, ref.binary(), content)


def as_returned(promises: list[Promise], num_returns: Any) -> Any:
    """What ``.remote()`` gives. There is one promise even for a call with no result."""
    refs = [promise.ref for promise in promises]
    return None if num_returns == 0 else refs if len(refs) > 1 else refs[0]


def count_for(num_returns: Any) -> int:
    return max(num_returns, 1) if isinstance(num_returns, int) else 1


def refs_of(submitted: Any) -> list[Any]:
    return submitted if isinstance(submitted, list) else [submitted]
