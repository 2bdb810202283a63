"""Sends each ``.remote()`` for a resizable group the way that suits it."""

from __future__ import annotations

import contextlib
from typing import Any

import ray

from ray_pg_resize.client import session
from ray_pg_resize.compat import handles, process, submission
from ray_pg_resize.compat.submission import Options
from ray_pg_resize.protocol import features
from ray_pg_resize.submission import actors, binding, dispatcher, remote_task, routing
from ray_pg_resize.submission.claims import Claim
from ray_pg_resize.submission.context import BindAtSubmission


def _asks_to_be_bound(options: Options) -> bool:
    return isinstance(options.get("scheduling_strategy"), BindAtSubmission)


def submit_task(
    function: Any, args: Any, kwargs: Any, options: Options, group_id: str, index: Any
) -> Any:
    group, index = routing.join(group_id), routing.checked_index(index)
    if index == -1:
        if process.in_worker():
            binding.leave_own_share(group)
        if submission.can_take_a_ticket(function, options) and not _asks_to_be_bound(options):
            return remote_task.submit(group, function, args, kwargs, options)
        if selectors := routing.selectors_of(options):
            need, what = routing.need_of(options), submission.name_of(function)
            among = dispatcher.queue_of(group).must_match(need, selectors, what)
            index, options = group.view.best_among(need, among), routing.unaimed(options)
    elif binding.must_await_arrival(
        group, index, lambda: routing.need_of(options)
    ) and submission.can_take_a_ticket(function, options):
        return remote_task.submit(group, function, args, kwargs, options, index)
    return routing.submit_now(group, function, args, kwargs, options, index)


def create_actor(
    cls: Any, args: Any, kwargs: Any, options: Options, group_id: str, index: Any
) -> Any:
    if options.get("get_if_exists") and options.get("name"):
        with contextlib.suppress(ValueError):
            return ray.get_actor(options["name"], namespace=options.get("namespace"))
    group, index = routing.join(group_id), routing.checked_index(index)
    if index != -1:
        claim = Claim(group, cls, options)
        awaits = binding.must_await_arrival(group, index, lambda: claim.to_start)
        if awaits and handles.can_stand_in_for(cls, options):
            return actors.queue_up(
                group, Claim(group, cls, routing.unaimed(options)), (), args, kwargs, index
            )
        claim.bind(index)
        return claim.create_bound(index, args, kwargs)
    claim, selectors = Claim(group, cls, routing.unaimed(options)), routing.selectors_of(options)
    if (
        session.current().client.offers(features.WAITING_WORK)
        and handles.can_stand_in_for(cls, options)
        and not _asks_to_be_bound(options)
    ):
        return actors.create_or_queue(group, claim, selectors, args, kwargs)
    among = []
    if selectors:
        among = dispatcher.queue_of(group).must_match(claim.to_start, selectors, claim.name)
    return claim.create_bound(claim.any_bundle(among), args, kwargs)
