"""Finds, creates, keeps and removes the controller's groups, on a thread of its own, so that the
controller's loop makes no call to the service.

Nothing is stored for it: a restarted controller finds its groups by their manager, and its
replicas' bundles in the GCS.
"""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RaySystemError

from ray_pg_resize.client import arguments, groups, session
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.client.sizing import SizingThread
from ray_pg_resize.compat import process, serve
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.serve.controller.keeper import Keeper
from ray_pg_resize.serve.controller.pool import Holding, Pool

logger = logging.getLogger("ray.serve")

_REST_AFTER_ERROR_S = 0.5


def manager_name(controller_id: str) -> str:
    return f"Ray Serve controller {controller_id[:12]}"


def _bundle_with(carrier: str) -> tuple[str, int]:
    if ids.kind_of(carrier) != ids.CARRIER:
        return "", 0
    found = session.current().client.call(service_pb2.FindBundleRequest(carrier_id=carrier))
    return found.group_id, found.index


class ControllerGroups:
    def __init__(self, controller_id: str) -> None:
        self.lock = threading.Lock()
        self.pools: dict[str, Pool] = {}
        #: Replicas from before a restart, whose bundles are not known yet, and whether they stop.
        self.recovering: dict[Any, bool] = {}
        #: Until then, a bundle that looks free may have a replica in it.
        self.recovered = False
        #: The pools' demands have been stated since, so they count the replicas that were found.
        self.informed = False
        self._controller_id = controller_id
        self._manager = manager_name(self._controller_id)
        self._keepers: dict[str, Keeper] = {}  # By the pool's name.
        self.thread = SizingThread(self._run_round)

    def fixed_nodes(self) -> set[str]:
        """Those that compaction must leave alone."""
        with self.lock:
            return set().union(*(each.compactor.fixed_nodes() for each in self._keepers.values()))

    def _run_round(self) -> float:
        if not self.recovered:
            self._attempt(self._recover, "find its placement groups")
        with self.lock:
            pools = list(self.pools.values()) if self.informed else []
        for pool in pools:
            self._attempt(functools.partial(self._reconcile, pool), f"resize {pool.name}")
        return 0

    def _attempt(self, work: Callable[[], None], what: str) -> None:
        try:
            work()
        except Exception as error:
            expected = isinstance(error, RaySystemError | ValueError)
            logger.warning(
                "ray-pg-resize could not %s, and will try again: %s",
                what,
                error,
                exc_info=not expected,
            )
            time.sleep(_REST_AFTER_ERROR_S)

    def _recover(self) -> None:
        here, found, placements = session.current(), {}, {}
        for summary in groups.summaries():
            if summary.group.settings.manager == self._manager:
                found[summary.group.id] = here.group(summary.group.id), summary.group
                found[summary.group.id][0].join()
        with self.lock:
            replicas = list(self.recovering) if found else []
        for replica_id in replicas:
            if actor_id := serve.replica_actor_id(replica_id):
                placements[replica_id] = _bundle_with(here.gcs.placement_of_actor(actor_id))
        with self.lock:
            pools = {id: self._adopt(*each) for id, each in found.items()}
            for replica_id, (group_id, index) in placements.items():
                if group_id in pools:
                    holding = pools[group_id].hold_again(
                        index, Holding(serve.deployment_of(replica_id))
                    )
                    holding.replicas.add(replica_id)
                    holding.stopping |= self.recovering[replica_id]
            for group_id, pool in pools.items():
                # A replica that died meanwhile may have left children in any of the others.
                for index in filter(pool.node_of, found[group_id][0].view.indexes(True)):
                    pool.hold_again(index, Holding(stopping=True))
            self.recovering.clear()
            self.recovered = True

    def _adopt(self, group: CachedGroup, record: records_pb2.GroupRecord) -> Pool:
        own = record.settings
        strategy = records_pb2.Strategy.Name(own.strategy)
        pool = self.pools.setdefault(
            own.name, Pool(own.name, strategy, own.most_per_node, record.sharing.queue or None)
        )
        pool.group, pool.offered = group, set(record.sharing.offered.indexes)
        sharing = record.sharing if record.HasField("sharing") else None
        self._keepers[pool.name] = Keeper(pool, self.lock, group, sharing)
        return pool

    def _reconcile(self, pool: Pool) -> None:
        if keeper := self._keepers.get(pool.name):
            keeper.vacater.run()
        with self.lock:
            abandoned = pool.demand is None and not pool.held
            if abandoned:
                pool.free.clear()
        if abandoned:
            return self._close(pool)
        if pool.group is None or pool.group.view.removed:
            self._open(pool)
        if self._keepers[pool.name].run():
            self.thread.wake()

    def _open(self, pool: Pool) -> None:
        # A refusal would leave the GCS the record of an anchor, in every round.
        if pool.queue and not groups.queue_exists(pool.queue):
            raise ValueError(f"There is no queue {pool.queue!r}.")
        # An anchor with this name was left by an earlier controller, or an interrupted creation.
        leftover = process.group_id_by_name(pool.name, None)
        if leftover and ids.kind_of(leftover) == ids.ANCHOR and ids.is_managed(leftover):
            process.remove_native_group(ray.PlacementGroupID.from_hex(leftover))
        settings = records_pb2.GroupSettings(
            name=pool.name,
            strategy=arguments.strategy_number(pool.strategy),
            manager=self._manager,
            manager_actor_id=self._controller_id,
            most_per_node=pool.most_per_node,
        )
        sharing = records_pb2.Sharing(queue=pool.queue) if pool.queue else None
        group = session.current().group(groups.create(settings, [], detached=True, sharing=sharing))
        with self.lock:
            self._keepers[pool.name] = Keeper(pool, self.lock, group, None)
            pool.group = group
            for index_keyed in (pool.held, pool.free, pool.shapes, pool.leaving, pool.offered):
                index_keyed.clear()

    def _close(self, pool: Pool) -> None:
        if pool.group is not None:
            groups.remove(pool.group.id, self._manager)
        with self.lock:
            self._keepers.pop(pool.name, None)
            pool.group = None
            if pool.demand is None:
                del self.pools[pool.name]
