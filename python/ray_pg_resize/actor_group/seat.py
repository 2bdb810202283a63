"""Keeps an actor in one bundle, for as long as that can take one."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any

import ray
from ray.exceptions import (
    ActorUnavailableError,
    PendingCallsLimitExceeded,
    RayError,
    RayTaskError,
)

from ray_pg_resize.actor_group.failures import cause_of
from ray_pg_resize.actor_group.places import Places
from ray_pg_resize.actor_group.roster import Roster
from ray_pg_resize.bundle import Bundle, BundleState
from ray_pg_resize.errors import InvalidBundleIndexError, ServiceUnavailableError

logger = logging.getLogger("ray_pg_resize")

MOST_FAILED_STARTS = 3
# Before each replacement. An actor that outlives the longest starts the series again.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 30.0


class DoesNotFitError(ValueError):
    """Ray or the bundle refuses what the actor asks for."""


def takes_an_actor(bundle: Bundle) -> bool:
    return bundle.state == BundleState.READY and not bundle.node_draining


async def first_of(*awaited: Coroutine[Any, Any, Any]) -> None:
    """Raises what the first to end raises. The others are cancelled, and have ended too."""
    tasks = [asyncio.ensure_future(each) for each in awaited]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


class Seat:
    """It lives on its actor group's event loop."""

    def __init__(
        self,
        bundle: Bundle,
        create: Callable[[Bundle], Any],
        roster: Roster,
        places: Places,
        ping_every_s: Callable[[], float],
        concurrency_groups: list[str],
    ) -> None:
        self._concurrency_groups = concurrency_groups
        self._create, self._roster, self._ping_every_s = create, roster, ping_every_s
        self._places, self._changed = places, asyncio.Event()
        self._failed_starts = 0
        self.update(bundle)

    def update(self, bundle: Bundle) -> None:
        self._bundle = bundle
        if takes_an_actor(bundle):
            self._places.want(bundle.index, self._notice)
        else:
            self._places.give_up(bundle.index)
        self._notice()

    def _notice(self) -> None:
        self._roster.expect(self._bundle.index, self._is_usable())
        self._changed.set()

    def _is_usable(self) -> bool:
        return self._bundle.index in self._places

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def keep(self) -> None:
        """Returns once the bundle is removed."""
        while self._bundle.state != BundleState.REMOVED:
            if self._is_usable():
                await self._keep_on(self._bundle.node_id)
            await self._until(
                lambda: self._is_usable() or self._bundle.state == BundleState.REMOVED
            )

    async def _keep_on(self, node_id: str | None) -> None:
        def is_over() -> bool:
            return not self._is_usable() or self._bundle.node_id != node_id

        self._failed_starts, pause_s = 0, _FIRST_PAUSE_S
        while not is_over():
            began = time.monotonic()
            await self._run_one(is_over)
            if time.monotonic() > began + _LONGEST_PAUSE_S:
                pause_s = _FIRST_PAUSE_S
            await first_of(asyncio.sleep(pause_s), self._until(is_over))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _run_one(self, is_over: Callable[[], bool]) -> None:
        bundle = self._bundle
        try:
            actor = self._create(bundle)
        except (InvalidBundleIndexError, ServiceUnavailableError):
            return  # An event is on its way, or the service will be back.
        except ValueError as error:
            raise DoesNotFitError(str(error)) from None
        try:
            await first_of(self._watch_over(actor, bundle), self._until(is_over))
            was_member = self._roster.leave(bundle.index, actor)
            if was_member and is_over() and self._bundle.node_id == bundle.node_id:
                await first_of(
                    self._retire(actor), self._until(lambda: self._bundle.node_id != bundle.node_id)
                )
        finally:
            self._roster.leave(bundle.index, actor)
            ray.kill(actor)

    async def _ping(self, actor: Any) -> RayError | None:
        """Returns why the actor is dead, or None once it has answered."""
        while True:
            try:
                await actor.__ray_ready__.options(enable_task_events=False).remote()
                return None
            except (ActorUnavailableError, PendingCallsLimitExceeded):
                await asyncio.sleep(_FIRST_PAUSE_S)
            except RayError as error:
                return error

    async def _until_dead(self, actor: Any) -> None:
        while await self._ping(actor) is None:
            await asyncio.sleep(self._ping_every_s())

    async def _watch_over(self, actor: Any, bundle: Bundle) -> None:
        if (error := await self._ping(actor)) is not None:
            self._failed_starts += 1
            if self._failed_starts == MOST_FAILED_STARTS:
                raise cause_of(error)
            return
        self._failed_starts = 0
        self._roster.join(actor, bundle)
        await self._until_dead(actor)

    async def _retire(self, actor: Any) -> None:
        if hasattr(actor, "on_drain"):
            try:
                await (await self._submit(actor.on_drain, self._bundle.deadline or math.inf))
            except RayTaskError as error:
                logger.warning("on_drain failed in bundle %d: %s", self._bundle.index, error)
            except RayError:
                pass  # It died first.
        with contextlib.suppress(RayError):
            for name in self._concurrency_groups:  # Ray would fail the calls that wait there.
                await (await self._submit(actor.__ray_ready__.options(concurrency_group=name)))
            # Ray lets the calls in flight finish. This one fails in any case, and may do so sooner.
            await (await self._submit(actor.__ray_terminate__))
        await self._until_dead(actor)

    async def _submit(self, method: Any, *args: Any) -> Any:
        while True:
            try:
                return method.remote(*args)
            except PendingCallsLimitExceeded:
                await asyncio.sleep(_FIRST_PAUSE_S)
