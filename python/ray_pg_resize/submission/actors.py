"""Creates an any-bundle actor: at once if a bundle is free, and else when one is."""

from __future__ import annotations

import contextlib
from typing import Any

import ray

from ray_pg_resize import errors
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.compat import handles, placeholders, signals
from ray_pg_resize.submission import binding, dispatcher, lane, routing, snapshots
from ray_pg_resize.submission.claims import Claim
from ray_pg_resize.submission.promises import Promise
from ray_pg_resize.submission.waiting_handle import KILLED, Awaited

# Of the bundles that look free here, the service is asked to choose among so many.
_MOST_CANDIDATES = 32


class _WaitingActor(dispatcher.Job):
    def __init__(
        self,
        queue: dispatcher.Queue,
        wish: lane.Wish,
        claim: Claim,
        arguments: snapshots.Arguments,
    ) -> None:
        super().__init__(queue, wish)
        self._claim, self._arguments, self._killed, self._over = claim, arguments, False, False
        self._thread, self._caller = queue.dispatcher, queue.dispatcher.caller
        #: Its value is the real handle.
        self.birth = Promise(self._thread, self.kill)
        #: Rung by a process that cannot do without the real handle.
        self.hurry = self._thread.bells.make()
        signals.on_signal(self.hurry.ref, self._thread.later(self._bind_now))

    def kill(self, *_: bool) -> None:
        self._killed = True
        self._thread.post(self._die_waiting, KILLED)

    def give_up(self) -> None:
        if self.queue.group.view.removed:
            return self._die("Its placement group was removed.")
        self._die(binding.none_left(self._claim.name, self.wish.need))

    def _die_waiting(self, why: str) -> None:
        if self.queue.drop(self):
            self._die(why)

    def _die(self, why: str) -> None:
        self._caller.post(self._claim.give_back)
        self._end(placeholders.actor_died(self._claim.name, why))

    def _end(self, content: placeholders.Content) -> None:
        self._over, self._arguments = True, ((), {})
        self.birth.settle(content)
        self._thread.filler.post(self._thread.bells.end, self.hurry)

    def send(self, offer: lane.Offer) -> None:
        self._caller.post(self._try, offer)

    def withdraw(self, offer: lane.Offer) -> None:
        """Its claim finds that out."""

    def _try(self, offer: lane.Offer) -> None:
        claimed = None
        with contextlib.suppress(errors.ResizeError):  # It passes, or the view will say so.
            if offer in self.offers:
                claimed = self._claim.free_bundle([offer.index], seen_free=offer.seen_free)
        if claimed is not None and not self._killed and self.queue.knock(offer):
            self._create(lambda *arguments: self._claim.create(offer.index, *arguments))
        elif claimed is not None:
            self._claim.give_back()
        self._thread.post(lambda: self.queue.end(offer, had_room=False))

    def _bind_now(self) -> None:
        if not self._over:
            self._caller.post(self._bind_anywhere)

    def _bind_anywhere(self) -> None:
        group, claim, selectors = self.queue.group, self._claim, self.wish.selectors
        among = self.queue.matching(claim.to_start, selectors) if selectors else []
        if self.wish.only is not None:
            if group.view.is_arriving(self.wish.only):
                group.listeners.append(self._bind_on_arrival)
                return self._bind_on_arrival([])
            among = [self.wish.only]
        # Otherwise it can only wait for a bundle that is to come.
        can = (
            among
            if selectors or self.wish.only is not None
            else group.view.could_hold(claim.to_start)
        )
        if can and self.queue.drop(self):
            self._thread.wake(None)
            self._create(lambda *arguments: claim.create_bound(claim.any_bundle(among), *arguments))

    def _bind_on_arrival(self, _lost: list[int]) -> None:
        group = self.queue.group
        if self._over or self.wish.only is None or not group.view.is_arriving(self.wish.only):
            with contextlib.suppress(ValueError):  # Another thread was first.
                group.listeners.remove(self._bind_on_arrival)
                self._thread.post(self._bind_now)

    def _create(self, create: Any) -> None:
        try:
            actor = create(*snapshots.to_submit(self._arguments))
        except Exception as error:
            return self._die(f"It could not be created: {error!r}")
        if self._killed:
            ray.kill(actor)
        self._end(placeholders.value(actor))
        self._thread.filler.post(id, actor)  # It must live until the ref holds it.


def _if_free(group: CachedGroup, claim: Claim, selectors: lane.Selectors) -> int | None:
    view, need = group.view, claim.to_start
    if selectors:
        matching = dispatcher.queue_of(group).matching(need, selectors)
        free = [index for index in matching if view.has_room(index, need)]
    else:
        free = view.free(need, _MOST_CANDIDATES)
    index = claim.free_bundle(free[:_MOST_CANDIDATES]) if free else None
    if index is not None:
        try:
            claim.bind(index)
        except errors.InvalidBundleIndexError:  # It began to drain just now.
            claim.give_back()
            return None
    return index


def create_or_queue(
    group: CachedGroup, claim: Claim, selectors: lane.Selectors, args: Any, kwargs: Any
) -> Any:
    if (index := _if_free(group, claim, selectors)) is not None:
        return claim.create_bound(index, args, kwargs)
    return queue_up(group, claim, selectors, args, kwargs)


def queue_up(
    group: CachedGroup,
    claim: Claim,
    selectors: lane.Selectors,
    args: Any,
    kwargs: Any,
    index: int | None = None,
) -> Any:
    queue = dispatcher.queue_of(group)
    wish = lane.Wish(claim.to_start, selectors, is_actor=True, only=index)
    queue.check(wish, claim.name)
    handles.check_creation(claim.cls, args, kwargs)
    routing.exports.of(claim.cls)
    actor = _WaitingActor(queue, wish, claim, snapshots.take(args, kwargs, claim.name))
    outline = handles.outline_of(claim.cls, claim.options)
    handle = handles.StandIn(Awaited(actor.birth.ref, actor.hurry.ref, outline))
    queue.add(actor, snapshots.refs_in(args, kwargs))
    return handle
