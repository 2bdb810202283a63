"""Has Ray's own readings of the cluster, and its errors, speak for the job.

Tune, Data's shuffles, ``ray.util.multiprocessing`` and verl size themselves by these.
"""

from __future__ import annotations

from typing import Any

from ray_pg_resize.compat.libraries import share


def cap_resources(module: Any, job: share.Job) -> None:
    state = module.state
    totals, free = state.cluster_resources, state.available_resources_per_node
    at_most = state.get_max_resources_from_cluster_config

    def within_the_limit(amounts: Any) -> Any:
        room = job.room() if amounts else None
        return amounts if room is None else share.capped(amounts, room.sharing.limit.resources)

    def available_resources_per_node() -> Any:
        """With what the job may preempt, and without what it may not have."""
        nodes = free()
        if (room := job.room()) is None:
            return nodes
        for node in room.nodes:
            amounts = nodes.get(node.node_id, {})
            amounts.update({k: n for k, n in node.available.items() if n > amounts.get(k, 0)})
        for name, most in room.most.items():
            left = max(most - room.held.get(name, 0), 0)
            for amounts in (each for each in nodes.values() if name in each):
                amounts[name] = min(amounts[name], left)
                left -= amounts[name]
        return {node: {k: n for k, n in each.items() if n} for node, each in nodes.items()}

    state.cluster_resources = lambda: within_the_limit(totals())
    state.get_max_resources_from_cluster_config = lambda: within_the_limit(at_most())
    state.available_resources_per_node = available_resources_per_node


def tell_preemptions(module: Any, job: share.Job) -> None:
    """Tune and Train use no retry for an error that says so."""
    natively = module.RayActorError.preempted.fget

    def preempted(error: Any) -> bool:
        if not natively(error) and error.actor_id and job.has_preempted(error.actor_id):
            error._preempted = True
        return bool(natively(error))

    module.RayActorError.preempted = property(preempted)
