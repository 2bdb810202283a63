"""What is behind the handle of an actor that had to wait for room, in each process that has it.

A process keeps its own calls in order until the actor exists, and from then on passes them to the
real handle. Whatever else needs the real handle has the actor bound to a bundle at once.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import ActorDiedError, TaskCancelledError

from ray_pg_resize.compat import handles, placeholders, signals, tasks, values
from ray_pg_resize.submission import dispatcher, promises, snapshots

KILLED = "It was killed while it waited for room."

# One for each actor, so that a process's calls have one order.
_known: weakref.WeakValueDictionary[bytes, Awaited] = weakref.WeakValueDictionary()
_known_lock = threading.Lock()


class _Call:
    def __init__(self, name: str, options: Any, arguments: snapshots.Arguments, returns: Any):
        self._name, self._options, self._arguments = name, options, arguments
        self._thread, self._returns = dispatcher.current(), returns
        self._real: Any = None
        count = promises.count_for(returns)
        self.promises = [promises.Promise(self._thread, self.cancel) for _ in range(count)]

    def cancel(self, force: bool = False, recursive: bool = True) -> None:
        if force:
            raise ValueError("force=True is not supported for actor tasks.")
        self._thread.post(self._cancel, recursive)

    def _cancel(self, recursive: bool) -> None:
        if self._real is not None:
            tasks.cancel(self._real, recursive=recursive)
        elif self.promises:
            self.settle(placeholders.cancelled(f"{self._name} was cancelled before it started."))

    def settle(self, content: placeholders.Content) -> None:
        kept, self.promises = self.promises, []
        for promise in kept:
            promise.settle(content)

    def submit(self, actor: Any) -> None:
        if not self.promises:
            return
        (args, kwargs), self._arguments = snapshots.to_submit(self._arguments), ((), {})
        try:
            submitted = getattr(actor, self._name).options(**self._options).remote(*args, **kwargs)
        except Exception as error:
            return self.settle(placeholders.raised(self._name, error))
        if submitted is None:
            return self.settle(placeholders.value(None))
        reals = promises.refs_of(submitted)
        self._real = reals[0]
        tasks.on_ready(reals[0], self._thread.later(self._finish, reals))

    def _finish(self, reals: list[Any]) -> None:
        kept, self.promises, self._real = self.promises, [], None
        for promise, real in zip(kept, reals, strict=True):
            promise.keep_with(real, has_refs_inside=self._returns == "dynamic")


class _Method:
    def __init__(self, actor: Awaited, name: str, options: dict[str, Any]) -> None:
        self._actor, self._name, self._options = actor, name, options

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"An actor's method cannot be called directly. Use {self._name}.remote().")

    def options(self, **options: Any) -> _Method:
        return _Method(self._actor, self._name, options)

    def remote(self, *args: Any, **kwargs: Any) -> Any:
        return self._actor.call(self._name, self._options, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        method = getattr(self._actor.insist(), self._name)
        return getattr(method.options(**self._options) if self._options else method, name)


class Awaited:
    """``birth`` resolves to the real handle, and cancelling ``hurry`` has the actor bound."""

    def __init__(self, birth: Any, hurry: Any, outline: handles.Outline, real: Any = None) -> None:
        self.birth, self._hurry, self.outline, self._real = birth, hurry, outline, real
        self._lock, self._looked = threading.RLock(), threading.Event()
        self._calls: list[_Call] = []
        self._killed = self._watching = False
        self._shared = not hasattr(birth, "cancel")
        _known[birth.binary()] = self

    def __del__(self) -> None:
        # As Ray ends an actor that nobody can call. Once the handle is shared, only Ray knows that.
        if not self._shared and (cancel := self.birth.cancel):
            cancel()

    def __reduce__(self) -> tuple[Any, ...]:
        self._shared = True
        return _arrive, (self.birth, self._hurry, self.outline, self._real)

    def outcome(self) -> Any:
        return values.fetch(self.birth) if tasks.has_ended(self.birth) else None

    def method(self, name: str) -> Any:
        return _Method(self, name, {}) if self._real is None else getattr(self._real, name)

    def insist(self) -> Any:
        if self._real is None:
            tasks.cancel(self._hurry)
            with signals.while_unpickling():
                found = values.fetch(self.birth)
            if not isinstance(found, ActorHandle):
                raise found if isinstance(found, ActorDiedError) else ActorDiedError()
            with self._lock:
                self._watch()
            with signals.while_unpickling():
                self._looked.wait()
        return self._real

    def call(self, name: str, options: dict[str, Any], args: Any, kwargs: Any) -> Any:
        method = self.outline.methods[name]
        returns = options.get("num_returns", method.num_returns)
        if returns == "streaming":
            self.insist()
        if self._real is None:
            method.check_call(args, kwargs)
            arguments = snapshots.take(args, kwargs, name)
            with self._lock:
                if self._real is None:
                    self._calls.append(call := _Call(name, options, arguments, returns))
                    self._watch()
                    return promises.as_returned(call.promises, returns)
        return getattr(self._real, name).options(**options).remote(*args, **kwargs)

    def kill(self, no_restart: bool) -> None:
        with self._lock:
            found = self.outcome()
            if isinstance(found, ActorHandle):
                ray.kill(found, no_restart=no_restart)
            elif found is None and (no_restart or not self.outline.restarts):
                self._killed = True
                self._watch()
                ray.cancel(self.birth)

    def _watch(self) -> None:
        if not self._watching:
            self._watching = True
            tasks.on_ready(self.birth, dispatcher.current().later(self._look))

    def _look(self) -> None:
        """The actor exists, or never will."""
        found = values.fetch(self.birth)
        with self._lock:
            calls, self._calls, self._watching = self._calls, [], False
            if isinstance(found, ActorHandle):
                if self._killed:
                    ray.kill(found)
                for call in calls:
                    call.submit(found)
                self._real = found
            else:
                for call in calls:
                    call.settle(self._death(found))
        self._looked.set()

    def _death(self, error: BaseException) -> placeholders.Content:
        if isinstance(error, ActorDiedError):
            return placeholders.small_result(self.birth)
        why = KILLED if isinstance(error, TaskCancelledError) else str(error)
        return placeholders.actor_died(self.outline.class_name, why)


def _arrive(birth: Any, *rest: Any) -> Awaited:
    with _known_lock:
        return _known.get(birth.binary()) or Awaited(birth, *rest)
