"""Has elastic Ray Train count its workers by the job's share, and hear of the job's notices."""

from __future__ import annotations

import time
import weakref
from typing import Any

from ray_pg_resize.compat import process, submission
from ray_pg_resize.compat.libraries import share

# Train takes a deadline of zero for none.
_NO_DEADLINE_MS = 1 << 62


def size_to_the_share(module: Any, job: share.Job) -> None:
    policy = module.ElasticScalingPolicy
    count, decide = policy._count_possible_workers, policy._get_resize_decision
    to_ask_for = policy._get_num_workers_for_resource_request
    review = policy.make_decision_for_running_worker_group
    # A run keeps its placement group until just before it makes the next one.
    sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
    under_review: set[Any] = set()

    def count_possible_workers(self: Any, reserved: Any) -> int:
        if (room := job.room()) is None:
            return int(count(self, reserved))
        if room.notices and self in under_review:
            return sizes[self]  # A resize ends every worker at once, and so would end their notice.
        among = reserved if self.scaling_config.label_selector else None
        each, left = self.scaling_config._resources_per_worker_not_none, share.whole(room, among)
        for name, held in room.in_other_groups.items():
            for_others = max(held - sizes.get(self, 0) * each.get(name, 0), 0)
            left[name] = max(left.get(name, 0) - for_others, 0)
        return int(min(count(self, share.by_node(room, among)), count(self, {"": left})))

    def get_resize_decision(self: Any, num_workers: int) -> Any:
        sizes[self] = num_workers
        return decide(self, num_workers)

    def get_num_workers_for_resource_request(self: Any) -> int:
        if (room := job.room()) is None:
            return int(to_ask_for(self))
        each = self.scaling_config._resources_per_worker_not_none
        fits = [int(room.most[name] / n) for name, n in each.items() if n and name in room.most]
        return int(min([to_ask_for(self), *fits]))

    def make_decision_for_running_worker_group(self: Any, *args: Any, **kwargs: Any) -> Any:
        under_review.add(self)
        try:
            return review(self, *args, **kwargs)
        finally:
            under_review.remove(self)

    policy.make_decision_for_running_worker_group = make_decision_for_running_worker_group
    policy._count_possible_workers = count_possible_workers
    policy._get_resize_decision = get_resize_decision
    policy._get_num_workers_for_resource_request = get_num_workers_for_resource_request


def pass_on_notices(module: Any, job: share.Job) -> None:
    """Only the watcher's actor asks. Train takes a worker's notice for that of its whole node."""
    natively = module._get_draining_nodes
    # By actor: its node and its deadline.
    given: dict[str, tuple[str, int]] = {}
    preempted: dict[str, tuple[str, int]] = {}

    def get_draining_nodes() -> dict[str, int]:
        deadlines, now_ms = dict(natively() or {}), int(1000 * time.time())
        notices = {} if (room := job.room()) is None else {x.actor_id: x for x in room.notices}
        for actor_id in given.keys() - notices.keys():
            # Train waits for the deadline that it has heard, even if the worker has gone sooner.
            node_id, deadline_ms = given.pop(actor_id)
            if job.has_preempted(actor_id):
                preempted[actor_id] = node_id, min(deadline_ms, now_ms)
        workers = process.own_actor()._worker_actors_by_rank.values() if notices else ()
        for actor_id in notices.keys() & set(map(submission.actor_id_of, workers)):
            given[actor_id] = notices[actor_id].node_id, notices[actor_id].deadline_ms
        for node_id, deadline_ms in (preempted | given).values():
            soonest = min(deadlines.get(node_id) or _NO_DEADLINE_MS, deadline_ms)
            deadlines[node_id] = soonest if soonest < _NO_DEADLINE_MS else 0
        return deadlines

    module._get_draining_nodes = get_draining_nodes
