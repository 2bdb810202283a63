"""Gives each elastic replica or gang a bundle. It runs in the controller's loop."""

from __future__ import annotations

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import ray

from ray_pg_resize.client import _view
from ray_pg_resize.compat import serve, submission
from ray_pg_resize.compat.serve_scheduler import (
    Controller,
    gang_of,
    replica_of,
    requested_options_of,
)
from ray_pg_resize.protos import service_pb2
from ray_pg_resize.serve.controller.deployments import Deployments
from ray_pg_resize.serve.controller.groups import ControllerGroups
from ray_pg_resize.serve.controller.pool import Demand, Holding, Need, Pool
from ray_pg_resize.serve.plan import Kind, Plan

logger = logging.getLogger("ray.serve")

# By then a replica that still has no bundle is taken to lack room.
_PLACED_WITHIN_S = 3
# Stopping the last that serve interrupts service, so a notice or a node's start is waited out.
_LAST_WAITS_S = 600
_SERVING = {"RUNNING", "UPDATING", "PENDING_MIGRATION"}
_COUNTED = "STARTING", "RECOVERING", "UPDATING", "RUNNING"


class _Waiting(NamedTuple):
    """A replica or a gang that has no bundle yet."""

    deployment: Any
    #: Of the version that it is of.
    plan: Plan
    #: By replica id.
    requests: dict[Any, Any]
    since: float


class Scheduler:
    def __init__(self, controller: Controller) -> None:
        controller_id = ray.get_runtime_context().get_actor_id() or ""
        self._controller = controller
        self._deployments = Deployments(controller, controller_id)
        self._groups = ControllerGroups(controller_id)
        self._waiting: dict[object, _Waiting] = {}
        self._failed: dict[Any, str] = {}
        # The pools hear of these together with the need for their successors.
        self._stopping: set[Any] = set()
        self._evictions: dict[Any, dict[Any, float]] = {}

    def schedules(self, deployment_id: Any) -> bool:
        self._deployments.refresh()
        return deployment_id in self._deployments.plans or deployment_id in self._deployments.errors

    def take(self, requests: Iterable[Any]) -> list[Any]:
        self._deployments.refresh()
        others = []
        for request in requests:
            id = serve.deployment_of(replica_of(request))
            if plan := self._deployments.plans.get(id):
                waiting = self._waiting.setdefault(
                    gang_of(request), _Waiting(id, plan, {}, time.monotonic())
                )
                waiting.requests[replica_of(request)] = request
            elif why := self._deployments.errors.get(id):
                self._failed[replica_of(request)] = why
            else:
                others.append(request)
        return others

    def first_to_stop(self, deployment_id: Any, count: int) -> list[Any]:
        """Those that still wait for a bundle, the newest first. Then what keeps SPREAD spread."""
        chosen: list[Any] = []
        for each in reversed(self._waiting.values()):
            if each.deployment == deployment_id and len(chosen) + len(each.requests) <= count:
                chosen += each.requests.keys() - self._stopping
        plan = self._deployments.plans.get(deployment_id)
        if plan and plan.settings.strategy == "SPREAD" and not plan.replica.gang_size:
            with self._groups.lock:
                if pool := self._groups.pools.get(plan.group_name):
                    chosen += self._most_crowded(
                        pool, deployment_id, plan.kind, count - len(chosen)
                    )
        return chosen

    def _most_crowded(self, pool: Pool, deployment_id: Any, kind: Kind, count: int) -> list[Any]:
        states = self._controller.replicas(deployment_id)
        first, by_node = [], defaultdict(list)
        for index, holding in sorted(pool.held.items()):
            for replica_id in holding.replicas:
                if (state := states.get(replica_id)) == "RUNNING" and pool.shapes.get(
                    index
                ) == kind[0]:
                    by_node[pool.node_of(index)].append(replica_id)
                elif state in _COUNTED:  # As in Serve: one that does not serve yet, or a fallback.
                    first.append((state == "RUNNING", -index, replica_id))
        chosen = [replica_id for *_, replica_id in sorted(first, key=lambda each: each[:2])[:count]]
        crowds, spares = pool.crowds(), Counter(map(pool.node_of, pool.free))
        while len(chosen) < count and any(by_node.values()):
            node = max(filter(by_node.get, reversed(by_node)), key=lambda n: (crowds[n], spares[n]))
            crowds[node] -= 1
            chosen.append(by_node[node].pop())
        return chosen

    def may_update(self, deployment_id: Any) -> int:
        """One bundle's worth, if all its room is serving and would suit the new version."""
        plan = self._deployments.plans.get(deployment_id)
        waiting = [each for each in self._waiting.values() if each.deployment == deployment_id]
        waited_s = max((time.monotonic() - each.since for each in waiting), default=0)
        if not plan or waited_s < _PLACED_WITHIN_S:
            return 0
        with self._groups.lock:
            pool = self._groups.pools.get(plan.group_name)
            if pool is None or pool.ready_for(plan.kind, ()):
                return 0
            own = {i: each for i, each in pool.held.items() if each.deployment == deployment_id}
            if any(each.stopping or pool.shapes.get(i) not in plan.kind for i, each in own.items()):
                return 0
            if len(own) == 1 and waited_s < _LAST_WAITS_S:
                return 0
            housed = {replica_id for each in own.values() for replica_id in each.replicas}
        states = self._controller.replicas(deployment_id)
        started = states.keys() - {replica_id for each in waiting for replica_id in each.requests}
        all_serve = all(each in housed and states[each] == "RUNNING" for each in started)
        return plan.replicas_per_bundle if all_serve else 0

    def evictions(self, deployment_id: Any) -> dict[Any, float]:
        return self._evictions.get(deployment_id, {})

    def fixed_nodes(self) -> set[str]:
        return self._groups.fixed_nodes()

    def on_replica_recovering(self, replica_id: Any) -> None:
        with self._groups.lock:
            self._groups.recovering[replica_id] = False

    def on_replica_stopping(self, replica_id: Any) -> None:
        """It only begins to drain now. Its bundle is taken back once it is dead."""
        self._stopping.add(replica_id)

    def run(self) -> list[Any]:
        groups = self._groups
        if (node_id := self._controller.compacting_node()) and node_id in self.fixed_nodes():
            logger.info("Calling off the compaction of %s, where a bundle must stay.", node_id)
            self._controller.call_off_compaction()
        with groups.lock:
            busy = self._note_stops()
            if groups.recovered:
                busy |= self._start_replicas()
            if self._state_demands() or busy or not groups.informed:
                groups.thread.wake()
            groups.informed = groups.recovered
            self._note_evictions()
        failed, self._failed = self._failed, {}
        for replica_id, why in failed.items():
            self._controller.record_failure(serve.deployment_of(replica_id), why)
        return list(failed)

    def _note_stops(self) -> bool:
        """Returns whether any bundle is on its way back."""
        stopping, self._stopping = self._stopping, set()
        for key, each in list(self._waiting.items()) if stopping else ():
            if not stopping.isdisjoint(each.requests):
                del self._waiting[key]
                why = "Another replica of its gang was stopped."
                self._failed |= dict.fromkeys(each.requests.keys() - stopping, why)
        for replica_id in stopping & self._groups.recovering.keys():
            self._groups.recovering[replica_id] = True
        returning = False
        for pool in self._groups.pools.values():
            for holding in pool.held.values():
                holding.stopping |= not stopping.isdisjoint(holding.replicas)
                returning |= holding.stopping
        return returning

    def _note_evictions(self) -> None:
        self._evictions = {}
        any_node_drains = bool(self._controller.draining_nodes())
        for pool in self._groups.pools.values():
            if pool.group and (any_node_drains or pool.group.view.has_draining):
                pool.renew_offers()
                for id, replicas in pool.evictions().items():
                    self._evictions.setdefault(id, {}).update(replicas)

    def _start_replicas(self) -> bool:
        """Returns whether any got a bundle."""
        # The controller can hear of a drain, and start to migrate, before the views do.
        draining = self._controller.draining_nodes() if self._waiting else ()
        ready: dict[tuple[Any, str, Kind], Iterator[int]] = {}
        before, short = len(self._waiting), {each.deployment for each in self._waiting.values()}
        for key, (id, plan, requests, _) in list(self._waiting.items()):
            if (pool := self._groups.pools.get(plan.group_name)) is None:
                continue
            # What one replica has passed over is of no use to the next of its kind.
            if (like := (id, pool.name, plan.kind)) not in ready:
                ready[like] = iter(pool.ready_for(plan.kind, draining))
            holding = Holding(id, set(requests), plan.captures)
            if (index := self._hold_one(pool, ready[like], holding, short)) is None:
                continue
            del self._waiting[key]
            if not all(self._launch(each, pool, index) for each in requests.values()):
                why = "Its actor could not be created. See the controller's log."
                self._failed |= dict.fromkeys(requests, why)
        return len(self._waiting) < before

    def _hold_one(
        self, pool: Pool, ready: Iterator[int], holding: Holding, waiting: set[Any]
    ) -> int | None:
        for index in ready:
            if index not in pool.free or self._is_anothers(
                pool, index, holding.deployment, waiting
            ):
                continue
            if pool.hold(index, holding):
                return index
        return None

    def _is_anothers(self, pool: Pool, index: int, id: Any, waiting: set[Any]) -> bool:
        """In a shared group too, a replica's room is first of all its successor's."""
        other = pool.vacated_by.get(index, id)
        if other == id or (plan := self._deployments.plans.get(other)) is None:
            return False
        suits = plan.group_name == pool.name and pool.free[index] in plan.kind
        expects = self._controller.shortfall(other) and not self._controller.has_failed(other)
        return suits and bool(other in waiting or expects)

    def _launch(self, request: Any, pool: Pool, index: int) -> bool:
        group = pool.group
        assert group is not None
        held = _view.Need(submission.actor_resources(requested_options_of(request))[1])

        def on_created(actor: Any) -> None:
            # So that the service knows of it even if the controller dies.
            actor_id = submission.actor_id_of(actor)
            created = service_pb2.ActorCreated(
                actor_id=actor_id, index=index, resources=held.amounts
            )
            group.note_actor(created, held)

        carrier, _ = group.carrier(index, held)
        try:
            return self._controller.launch(request, carrier, pool.held[index].captures, on_created)
        except Exception:  # Serve must hear of it, or it would wait for the replica for ever.
            logger.exception("ray-pg-resize could not start %s.", replica_of(request))
            return False

    def _state_demands(self) -> bool:
        """Tells each pool what is wanted of it. Returns whether that has changed."""
        pools = self._groups.pools
        held = [each for pool in pools.values() for each in pool.held.values() if not each.stopping]
        demands = self._deployments.demands(
            Counter(each.deployment for each in held)
            + Counter(each.deployment for each in self._waiting.values())
        )
        for _, plan, *_ in self._waiting.values():
            demand = demands.setdefault(plan.group_name, Demand())
            demand.needs.setdefault(plan.kind, Need()).waiting += 1
        for plan in (*self._deployments.plans.values(), *(w.plan for w in self._waiting.values())):
            if plan.group_name in demands and plan.group_name not in pools:
                pools[plan.group_name] = Pool(
                    plan.group_name, plan.settings.strategy, plan.most_per_node, plan.settings.queue
                )

        states: dict[Any, str] = {}
        if compacting := self._controller.compacting_node():
            filling = self._controller.nodes_with_replicas() - {compacting}
            for demand in demands.values():
                demand.compacting, demand.filling = compacting, filling
        watched = {id for demand in demands.values() for id in demand.floors} | set(self._evictions)
        for id in watched:
            states |= self._controller.replicas(id)
        changed = False
        for holding in held:
            own = {states.get(each, "") for each in holding.replicas}
            now = own <= _SERVING, "PENDING_MIGRATION" in own
            changed |= now != (holding.running, holding.migrating)
            holding.running, holding.migrating = now
        for name, pool in pools.items():
            changed |= pool.demand != demands.get(name)
            pool.demand = demands.get(name)
        return changed

    # For other processes.

    def describe(self) -> dict[tuple[str, str], dict[str, Any]]:
        """Each elastic deployment's settings, its replicas' bundles and its spares."""
        described = {}
        with self._groups.lock:
            spares = {name: pool.spares() for name, pool in self._groups.pools.items()}
            bundles: defaultdict[tuple[str, Any], dict[str, int]] = defaultdict(dict)
            for name, pool in self._groups.pools.items():
                for index, holding in pool.held.items():
                    replicas = map(serve.short_id_of, holding.replicas)
                    bundles[name, holding.deployment] |= dict.fromkeys(replicas, index)
        for id, plan in self._deployments.plans.items():
            described[serve.app_and_name_of(id)] = {
                **self._deployments.describe(id),
                "bundles": bundles[plan.group_name, id],
                "spares": spares.get(plan.group_name, {}).get(plan.kind, []),
            }
        return described

    def configure(self, app: str, name: str, changes: dict[str, Any]) -> dict[str, Any]:
        """Returns the deployment's settings, or nothing if it is not elastic."""
        self._deployments.refresh()
        for id, plan in self._deployments.plans.items():
            if serve.app_and_name_of(id) == (app, name):
                self._deployments.overrides.set((app, name), plan.settings, changes)
                return dict(self._deployments.describe(id)["settings"])
        return {}
