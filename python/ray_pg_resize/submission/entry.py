"""Sends each ``.remote()`` for a resizable group the way that suits it."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import ray

from ray_pg_resize import errors
from ray_pg_resize.client import _view, session, wishes
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.client.wishes import Wish
from ray_pg_resize.compat import process, submission
from ray_pg_resize.compat.submission import Options
from ray_pg_resize.submission import binding, brokered, members, routing, waiting_actors
from ray_pg_resize.submission.claims import Claim
from ray_pg_resize.submission.context import BindAtSubmission

_silenced: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _dropping_its_result(function: Callable[..., Any]) -> Callable[..., None]:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> None:
        function(*args, **kwargs)

    return run


def _check_any_member(snapshot: members.Members, need: _view.Need, what: str) -> None:
    group, too_large = routing.join(snapshot.group_id), False
    for index in snapshot.indexes:
        if index >= group.view.next_index:
            group.refresh()
        outcome, _ = group.view.bind(index, need)
        if outcome in (_view.BOUND, _view.BOUND_UNPLACED):
            return group.release(index, need)
        if outcome == _view.GROUP_REMOVED:
            raise binding.refusal(group, outcome, index, need, what)
        too_large |= outcome == _view.TOO_LARGE
    if too_large:
        raise ValueError(
            f"Cannot schedule {what}: it needs {need.amounts}, which cannot fit into any bundle "
            "that is left of the snapshot."
        )
    raise errors.InvalidBundleIndexError(
        f"Cannot schedule {what}: no bundle of the snapshot still takes work. Take a new one."
    )


def _resolve(
    target: Any, options: Options, group_id: str, index: Any, need: _view.Need
) -> tuple[Any, CachedGroup, int, Wish]:
    """The function or class to submit, its group, its index there, and what it wishes for."""
    index, among = routing.checked_index(index), None
    if snapshot := members.find(group_id):
        if index >= len(snapshot.indexes):
            raise errors.InvalidBundleIndexError(
                f"Invalid bundle index {index}: the snapshot has {len(snapshot.indexes)} bundles, "
                "numbered from 0."
            )
        if index == -1:
            _check_any_member(snapshot, need, submission.name_of(target))
        target, group_id, among = snapshot.marking(target), snapshot.group_id, snapshot.all
        index = -1 if index == -1 else snapshot.indexes[index]
    if index == -1:
        return target, routing.join(group_id), -1, Wish(need, routing.selectors_of(options), among)
    return target, routing.join(group_id), index, Wish(need, (), frozenset([index]))


def _may_wait(target: Any, options: Options) -> bool:
    asks_to_be_bound = isinstance(options.get("scheduling_strategy"), BindAtSubmission)
    return not asks_to_be_bound and submission.takes_the_hooks(target)


def _awaits_arrival(group: CachedGroup, index: int, wish: Wish, target: Any) -> bool:
    if not binding.must_await_arrival(group, index, wish.need):
        return False
    if not wishes.has_a_home(group.view, wish):
        raise binding.refusal(group, _view.TOO_LARGE, index, wish.need, submission.name_of(target))
    return True


def _is_unplaced(group: CachedGroup, index: int, wish: Wish) -> bool:
    """Its carrier may yet be withdrawn or get another id, which would end the tasks sent to it."""
    return not group.view.node(index) and wishes.has_a_home(group.view, wish)


def _answering_to(group: CachedGroup, index: int) -> int | None:
    """In a FIXED group, the newest bundle with that index, if any."""
    if index == -1 or not group.is_fixed:
        return None
    if not group.view.answering_to([index]):
        group.refresh()
    return max(group.view.answering_to([index]), default=None)


def _bind_to_the_named(claim: Claim, index: int, wish: Wish, may_wait: bool) -> int | None:
    """None if the actor must wait for that bundle instead."""
    group = claim.group
    while True:
        newest = _answering_to(group, index)
        now = index if newest is None else newest
        if _awaits_arrival(group, now, wish, claim.cls) and may_wait:
            return None
        # A replacement is dropped if the bundle that it was for is spared.
        if now != index and not group.view.node(now) and may_wait:
            return None
        try:
            claim.bind(now)
        except errors.InvalidBundleIndexError:
            if _answering_to(group, index) == newest:
                raise
        else:
            return now


def _must_match(group: CachedGroup, wish: Wish, what: str) -> list[int]:
    """The bundles that will do, for choosy work that is bound at the call."""
    labels = session.current().labels_of
    if not wishes.eligible(group.view, wish, labels):
        group.refresh()
        brokered.check(group, wish, what)
    if found := wishes.eligible(group.view, wish, labels):
        return found
    raise ValueError(
        f"Cannot schedule {what}: no ready bundle that is large enough matches its "
        f"label_selector {dict(wish.selectors[0]) if wish.selectors else {}}, and work of its kind "
        "is bound at the call. Add such a bundle first."
    )


def submit_task(
    function: Any, args: Any, kwargs: Any, options: Options, group_id: str, index: Any
) -> Any:
    options.pop("object_store_memory", None)  # No carrier has any.
    given, need = function, routing.need_of(options)
    function, group, index, wish = _resolve(given, options, group_id, index, need)
    waits = (
        index == -1
        or _answering_to(group, index) is not None
        or _awaits_arrival(group, index, wish, given)
        or (_is_unplaced(group, index, wish) and not options.get("label_selector"))
    )
    if waits and _may_wait(given, options):
        return brokered.sent_to(group).submit(wish, function, args, kwargs, options)
    if options.get("num_returns") == 0:
        # It is submitted with a result, so that it can be waited for and cancelled.
        if function not in _silenced:
            _silenced[function] = submission.with_body(function, "silent", _dropping_its_result)
        function = _silenced[function]
    if index == -1 and process.in_worker():
        binding.leave_own_share(group)
    if index == -1 and wish.is_choosy:
        index = group.view.best_among(need, _must_match(group, wish, submission.name_of(given)))
        options = routing.without_selectors(options)
    index = _answering_to(group, index) or index
    index = binding.bind(group, index, need, lambda: submission.name_of(function))
    return routing.submit_bound(function, args, kwargs, options, group, index, need)


def create_actor(
    cls: Any, args: Any, kwargs: Any, options: Options, group_id: str, index: Any
) -> Any:
    if options.get("get_if_exists") and options.get("name"):
        with contextlib.suppress(ValueError):
            return ray.get_actor(options["name"], namespace=options.get("namespace"))
    options.pop("object_store_memory", None)  # No carrier has any.
    need = _view.Need(submission.actor_resources(options)[0])
    cls, group, index, wish = _resolve(cls, options, group_id, index, need)
    may_wait = _may_wait(cls, options) and waiting_actors.can_wait(options)
    if index != -1:
        claim = Claim(group, cls, options)
        if (named := _bind_to_the_named(claim, index, wish, may_wait)) is not None:
            return claim.create_bound(named, args, kwargs)
    claim = Claim(group, cls, routing.without_selectors(options))
    if not may_wait:
        among = _must_match(group, wish, claim.name) if wish.is_choosy else []
        return claim.create_bound(claim.any_bundle(among), args, kwargs)
    if (free := claim.bind_if_free(wish)) is not None:
        return claim.create_bound(free, args, kwargs)
    brokered.check(group, wish, claim.name)
    brokered.sent_to(group)
    return waiting_actors.current().add(claim, wish._replace(is_actor=True), args, kwargs)
