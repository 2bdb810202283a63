"""Sends the tasks and actors of a job that has settings of its own, and that name no group of ours.

Each gets a bundle of its own in the job's WORK group.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import ray

from ray_pg_resize.client import _view, broker_link, session
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.client.job import Job
from ray_pg_resize.client.wishes import Wish
from ray_pg_resize.compat import process, submission
from ray_pg_resize.compat.submission import Options
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.submission import context, job, routing, strategies, waiting_actors
from ray_pg_resize.submission.claims import Claim

# Work asks for a trace of these to choose its node.
_LABELS = "node:", "accelerator_type:"


def _is_left_alone(amounts: Mapping[str, float], options: Options) -> bool:
    """A native group is another job's, and holds its room already."""
    needs_nothing = all(not n or name.startswith(_LABELS) for name, n in amounts.items())
    return needs_nothing or context.group_named_by(options) is not None


def _check_fits(need: _view.Need, target: Any) -> None:
    """Under a limit that has been lowered since, it waits instead."""

    def beyond(limit: Mapping[str, float]) -> list[str]:
        return [name for name, n in need.amounts.items() if n > limit.get(name, n)]

    if beyond(job.first_limit()) and (
        names := beyond(limit := job.enrolled().room().sharing.limit.resources)
    ):
        raise ValueError(
            f"Cannot schedule {submission.name_of(target)}: it needs {need.amounts[names[0]]:g} "
            f"{names[0]}, and the job's limit is {limit[names[0]]:g}."
        )


@functools.lru_cache(maxsize=256)
def _aim(own: Job, wish: Wish, never_retried: bool) -> Options:
    terms = wish.terms()
    terms.never_retried = never_retried
    return {
        "scheduling_strategy": broker_link.strategy_for(own.group_id, wish.need.amounts, False, -1),
        "label_selector": session.current().broker.labels(terms, own.group_id),
        "fallback_strategy": None,
    }


def submit_task(function: Any, args: Any, kwargs: Any, options: Options) -> Any:
    own = job.enrolled()
    options.pop("object_store_memory", None)  # No carrier has any.
    need = routing.need_of(options)
    if not _is_left_alone(need.amounts, options):
        _check_fits(need, function)
        wish = strategies.wish_for(need, options)
        options |= _aim(own, wish, not submission.max_retries(options))
    return submission.submit_task(routing.exports.of(function), args, kwargs, **options)


def _add_a_bundle_for(group: CachedGroup, wish: Wish) -> int:
    selector, first_choice = strategies.settle(wish)
    resources = {name: amount for name, amount in wish.need.amounts.items() if amount}
    spec = records_pb2.BundleSpec(parts=[{"resources": resources, "label_selector": selector}])
    request = service_pb2.AddBundlesRequest(bundles=[spec], first_choices=[first_choice])
    return group.change(request).added[0]


def _awaits_arguments(args: Any, kwargs: Any) -> bool:
    given = (*(args or ()), *(kwargs or {}).values())
    refs = list({each for each in given if isinstance(each, ray.ObjectRef)})
    return bool(refs and ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)[1])


def create_actor(cls: Any, args: Any, kwargs: Any, options: Options) -> Any:
    detached = options.get("lifetime") == "detached"
    if detached and process.serves_the_cluster(submission.module_of(cls)):
        return submission.create_actor(cls, args, kwargs, **options)
    own = job.enrolled()
    options.pop("object_store_memory", None)
    held = submission.actor_resources(options)[1]
    if _is_left_alone(held, options):
        return submission.create_actor(routing.exports.of(cls), args, kwargs, **options)
    if options.get("get_if_exists") and options.get("name"):
        with contextlib.suppress(ValueError):
            return ray.get_actor(options["name"], namespace=options.get("namespace"))
    # One that holds only memory would need a CPU to start, which its bundle does not have.
    options["num_cpus"] = held.setdefault("CPU", 0)
    _check_fits(need := _view.Need(held), cls)
    wish = strategies.wish_for(need, options, restarts=bool(options.get("max_restarts")))
    options["scheduling_strategy"] = broker_link.strategy_for(own.group_id, held, False, -1)
    claim = Claim(routing.join(own.group_id), cls, routing.without_selectors(options))
    add_a_bundle = functools.partial(_add_a_bundle_for, claim.group, wish)
    # One that waits here ends with this process, as Ray's own does until it has its arguments. But
    # if it took its room first, it could starve the tasks that make them.
    waits = not detached or _awaits_arguments(args, kwargs)
    if waits and submission.takes_the_hooks(cls) and waiting_actors.can_wait(options):
        return waiting_actors.current().add(
            claim, wish._replace(is_actor=True), args, kwargs, add_a_bundle if detached else None
        )
    return claim.create_bound(claim.bind_to_a_new_bundle(add_a_bundle), args, kwargs)
