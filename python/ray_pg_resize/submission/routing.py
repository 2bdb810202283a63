"""Aims work for a resizable group at the carrier of one bundle."""

from __future__ import annotations

import functools
import logging
import operator
import uuid
from collections.abc import Callable
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_pg_resize import errors
from ray_pg_resize.client import _view, session
from ray_pg_resize.client.cached_group import ActorCreated, CachedGroup
from ray_pg_resize.compat import process, submission
from ray_pg_resize.compat.submission import Options
from ray_pg_resize.protocol import pickles
from ray_pg_resize.protos import service_pb2
from ray_pg_resize.submission import binding, tracker

logger = logging.getLogger("ray_pg_resize")

# This is how the package comes to be active in a worker whose code never imports it.
_exports = submission.Exports(pickles.activating)
process.before_disconnect(_exports.clear)

_SHAPING_OPTIONS = ("num_gpus", "memory", "object_store_memory", "accelerator_type")


@functools.lru_cache(maxsize=256)
def _plain_need(num_cpus: float | None, *others: Any) -> _view.Need:
    options = dict(zip(_SHAPING_OPTIONS, others, strict=True), num_cpus=num_cpus)
    return _view.Need(submission.task_resources(options))


def need_of(options: Options) -> _view.Need:
    if options.get("resources"):
        return _view.Need(submission.task_resources(options))
    return _plain_need(options.get("num_cpus", 1), *map(options.get, _SHAPING_OPTIONS))


def join(group_id: str) -> CachedGroup:
    """From now on, the group's drains wait for this process's word."""
    group = session.current().group(group_id)
    if group.settings.manager:
        raise errors.ResizeError(
            f"The placement group belongs to {group.settings.manager!r}, which alone may "
            "put work in it."
        )
    if not group.joined:
        group.join()
    return group


def _checked_index(index: Any) -> int:
    if type(index) is not int:
        if isinstance(index, bool) or not hasattr(index, "__index__"):
            raise TypeError(f"placement_group_bundle_index must be an int, not {index!r}.")
        index = operator.index(index)
    if not -1 <= index < 1 << 32:
        raise errors.InvalidBundleIndexError(
            f"Invalid bundle index {index}: it must be a bundle's index, or -1 for any bundle."
        )
    return int(index)


def refuse_selector(options: Options) -> None:
    """For any-bundle work, which could be bound to a node that its selector rules out."""
    if options.get("label_selector"):
        raise ValueError(
            "label_selector cannot be used for any bundle of a resizable group. Give the bundles "
            "that selector with bundle_label_selector, or name a bundle's index."
        )


def _aim(options: Options, carrier: PlacementGroup) -> None:
    strategy = options.get("scheduling_strategy")
    if strategy is None:
        # Ray reads the deprecated options, and warns of them if they were given.
        if options.get("placement_group", "default") != "default":
            options.update(placement_group=carrier, placement_group_bundle_index=0)
            return
        capture = options.get("placement_group_capture_child_tasks")
    else:
        capture = strategy.placement_group_capture_child_tasks
    options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(carrier, 0, capture)


def submit_task(
    function: Any, args: Any, kwargs: Any, options: Options, group_id: str, index: Any
) -> Any:
    group, need = join(group_id), need_of(options)
    if index == -1:
        refuse_selector(options)
        if process.in_worker():
            binding.leave_own_share(group)
    index = binding.bind(group, _checked_index(index), need, lambda: submission.name_of(function))
    return submit_bound(function, args, kwargs, options, group, index, need)


def submit_bound(
    function: Any,
    args: Any,
    kwargs: Any,
    options: Options,
    group: CachedGroup,
    index: int,
    need: _view.Need,
    on_end: Callable[[], None] | None = None,
) -> Any:
    """Submits a task that the view already counts in its bundle."""
    # A task with no result could be neither waited for nor cancelled.
    silent = options.get("num_returns") == 0
    if silent:
        options["num_returns"] = 1
    try:
        carrier, generation = group.carrier(index, need)
        _aim(options, carrier)
        submitted = submission.submit_task(_exports.of(function), args, kwargs, **options)
    except BaseException:
        group.release(index, need)
        raise
    tracker.current().track(group, index, generation, need, submitted, on_end)
    group.report_soon()
    return None if silent else submitted


def _claim(
    group: CachedGroup, claim_id: str, to_start: _view.Need, held: _view.Need, what: str
) -> tuple[int, int]:
    """Has the service choose, because only it sees every process's actors.

    Returns the index, and the sequence of the report that went with the claim.
    """
    while True:
        request = service_pb2.ClaimBundleRequest(
            group_id=group.id,
            request_id=claim_id,
            to_start=to_start.amounts,
            resources=held.amounts,
        )
        try:
            answer = group.call(request)
        except ValueError:
            group.refresh()
            raise binding.refusal(group, _view.TOO_LARGE, -1, to_start, what) from None
        try:
            index = binding.bind(group, answer.index, to_start, lambda: what)
        except errors.InvalidBundleIndexError:
            continue  # It began to drain just now.
        if answer.full:
            logger.warning(
                "%s was bound to bundle %d of placement group %s, which other actors fill, as they "
                "do every bundle that is large enough. It starts only when one of them ends, and "
                "will not move to a bundle added later. Add bundles first, then create actors.",
                what,
                index,
                group.id,
            )
        return index, request.report.sequence


def create_actor(
    cls: Any, args: Any, kwargs: Any, options: Options, group_id: str, index: Any
) -> Any:
    if options.get("get_if_exists") and options.get("name"):
        try:
            return ray.get_actor(options["name"], namespace=options.get("namespace"))
        except ValueError:
            pass
    group, what = join(group_id), submission.name_of(cls)
    to_start, held = map(_view.Need, submission.actor_resources(options))
    created, claimed_at = ActorCreated(resources=held.amounts), 0
    if (index := _checked_index(index)) == -1:
        refuse_selector(options)
        created.claim_id = uuid.uuid4().hex
        index, claimed_at = _claim(group, created.claim_id, to_start, held, what)
    else:
        binding.bind(group, index, to_start, lambda: what)
    created.index = index
    try:
        _aim(options, group.carrier(index, to_start)[0])
        actor = submission.create_actor(_exports.of(cls), args, kwargs, **options)
        created.actor_id = submission.actor_id_of(actor)
        return actor
    finally:
        group.note_actor(created, held, claimed_at)
        group.release(index, to_start)
