"""Has the service choose an actor's bundle, because only it sees every process's actors."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from ray.util.placement_group import PlacementGroup

from ray_pg_resize import errors
from ray_pg_resize.client import _view, session, wishes
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.compat import submission
from ray_pg_resize.protos import service_pb2
from ray_pg_resize.submission import binding, routing

logger = logging.getLogger("ray_pg_resize")

# Of the bundles that look free here, the service is asked to choose among so many.
_MOST_CANDIDATES = 32


class Claim:
    """For one actor. A claim that succeeds is followed by ``place`` or ``create_bound``."""

    def __init__(self, group: CachedGroup, cls: Any, options: submission.Options) -> None:
        self.group, self.cls, self.options = group, cls, options
        self.name = submission.name_of(cls)
        self.to_start, self._held = map(_view.Need, submission.actor_resources(options))
        self._restarts = bool(options.get("max_restarts"))
        self._id, self._claimed_at = "", 0

    def _ask(self, among: Sequence[int], **how: Any) -> service_pb2.ClaimBundleReply:
        self._id = self._id or uuid.uuid4().hex
        request = service_pb2.ClaimBundleRequest(
            group_id=self.group.id,
            request_id=self._id,
            to_start=self.to_start.amounts,
            resources=self._held.amounts,
            among=among,
            may_restart=self._restarts,
            **how,
        )
        answer: service_pb2.ClaimBundleReply = self.group.call(request)
        self._claimed_at = request.report.sequence
        return answer

    def bind_if_free(self, wish: wishes.Wish) -> int | None:
        """To a bundle where the actor starts at once, if there is one."""
        view = self.group.view
        if wish.is_choosy:
            allowed = wishes.eligible(view, wish, session.current().labels_of)
            free = [index for index in allowed if view.has_room(index, wish.need)]
        else:
            free = view.free(wish.need, _MOST_CANDIDATES)
        return self.bind_among(free[:_MOST_CANDIDATES]) if free else None

    def bind_among(self, among: Sequence[int], *, seen_free: bool = False) -> int | None:
        """To one of those, unless the service finds none of them free."""
        answer = self._ask(among, only_free=True, seen_free=seen_free)
        if answer.full:
            return None
        try:
            self.bind(answer.index)
        except errors.InvalidBundleIndexError:  # It began to drain just now.
            self.group.note_actor(service_pb2.ActorCreated(claim_id=self._id), self._held)
            self._id = ""
            return None
        return answer.index

    def any_bundle(self, among: Sequence[int] = ()) -> int:
        """The best one, even if it is full. The view then counts the actor there."""
        while True:
            try:
                answer = self._ask(among)
            except ValueError:
                self.group.refresh()
                need = self.to_start
                raise binding.refusal(self.group, _view.TOO_LARGE, -1, need, self.name) from None
            try:
                self.bind(answer.index)
            except errors.InvalidBundleIndexError:
                continue  # It began to drain just now.
            if answer.full:
                logger.warning(
                    "%s was bound to bundle %d of placement group %s, which other actors fill, as "
                    "they do every bundle that is large enough. It starts only when one of them "
                    "ends, and will not move to a bundle added later. Add bundles first, then "
                    "create actors.",
                    self.name,
                    answer.index,
                    self.group.id,
                )
            return answer.index

    def bind_to_a_new_bundle(self, add_a_bundle: Callable[[], int]) -> int:
        """Until it is claimed the bundle is idle, and so the first to be preempted."""
        while True:
            index = add_a_bundle()
            try:
                self.bind(self._ask([index]).index)
            except ValueError:
                self.group.refresh()
                if index in self.group.view.indexes(False):
                    raise
            else:
                return index

    def bind(self, index: int) -> None:
        binding.bind(self.group, index, self.to_start, lambda: self.name)

    def place(self, index: int, create: Callable[[PlacementGroup], str]) -> None:
        """Once it is bound there. ``create`` takes the carrier, and returns the actor's id."""
        created = service_pb2.ActorCreated(
            index=index, resources=self._held.amounts, claim_id=self._id, may_restart=self._restarts
        )
        try:
            created.actor_id = create(self.group.carrier(index, self.to_start)[0])
            self.group.note_own_actor(index, restarts=self._restarts)
        finally:
            self.group.note_actor(created, self._held, self._claimed_at)
            self.group.release(index, self.to_start)

    def create_bound(self, index: int, args: Any, kwargs: Any) -> Any:
        actor = None

        def create(carrier: PlacementGroup) -> str:
            nonlocal actor
            options = dict(self.options)
            routing.aim(options, carrier)
            exported = routing.exports.of(self.cls, inherited=self.group.view.has_foreign_id(index))
            actor = submission.create_actor(exported, args, kwargs, **options)
            return submission.actor_id_of(actor)

        self.place(index, create)
        return actor
