"""The thread that makes every call for the scheduler, so that the controller's loop makes none.

It acts on the difference between the pools and the service's tables. Nothing is stored for it: a
restarted controller finds its groups by their manager, and its replicas' bundles in the GCS.
"""

from __future__ import annotations

import logging
import threading
import time
import uuid
from typing import Any

import ray
from ray.exceptions import RaySystemError

from ray_pg_resize import api, errors
from ray_pg_resize.compat import process, serve
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.serve.pool import Holding, Pool, Shape, shape_of
from ray_pg_resize.worker import _view, arguments, launch, session

logger = logging.getLogger("ray.serve")

# Between the controller's wake-ups, for what only the views show, such as a draining node.
_ROUND_EVERY_S = 0.5


def manager_name(controller_id: str) -> str:
    return f"Ray Serve controller {controller_id[:12]}"


class Keeper:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pools: dict[str, Pool] = {}
        #: Replicas from before a restart, whose bundles are not known yet, and whether they stop.
        self.recovering: dict[Any, bool] = {}
        #: Until then, a bundle that looks free may have a replica in it.
        self.recovered = False
        self._controller_id = ray.get_runtime_context().get_actor_id() or ""
        self._manager = manager_name(self._controller_id)
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rpg-keeper", daemon=True)

    def wake(self) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._woken.set()

    def _run(self) -> None:
        while True:
            self._woken.wait(_ROUND_EVERY_S)
            self._woken.clear()
            if not self.recovered:
                self._attempt(self._recover, "find its placement groups")
            with self.lock:
                pools = list(self.pools.values()) if self.recovered else []
            for pool in pools:
                self._attempt(lambda pool=pool: self._tend(pool), f"resize {pool.name}")

    def _attempt(self, work: Any, what: str) -> None:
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
            time.sleep(_ROUND_EVERY_S)

    def _recover(self) -> None:
        here, found, placements = session.current(), {}, {}
        if launch.has_ever_run():
            for summary in here.client.call(service_pb2.ListGroupsRequest()).groups:
                group = summary.group
                if group.settings.manager == self._manager and group.state != group.REMOVED:
                    found[group.id] = here.membership(group.id)
        with self.lock:
            replicas = list(self.recovering) if found else []
        for replica_id in replicas:
            if actor_id := serve.replica_actor_id(replica_id):
                placements[replica_id] = here.gcs.placement_of_actor(actor_id)
        with self.lock:
            for membership in found.values():
                name, strategy = membership.settings.name, membership.settings.strategy
                pool = self.pools.setdefault(name, Pool(name, records_pb2.Strategy.Name(strategy)))
                pool.membership, pool.stale = membership, True
            for replica_id, carrier in placements.items():
                if _view.kind_of(carrier) == _view.CARRIER and _view.group_of(carrier) in found:
                    pool = self.pools[found[_view.group_of(carrier)].settings.name]
                    # Which kind it is can no longer be told, so its bundle is not used again.
                    stopping = self.recovering[replica_id]
                    pool.held[replica_id] = Holding(_view.number_of(carrier), stopping, True)
            self.recovering.clear()
            self.recovered = True

    def _tend(self, pool: Pool) -> None:
        with self.lock:
            stopping = [replica for replica, holding in pool.held.items() if holding.stopping]
        stopped = [replica for replica in stopping if serve.replica_actor_id(replica) is None]
        with self.lock:
            for replica_id in stopped:
                pool.release(replica_id)
            abandoned = not pool.wanted and not pool.held
            if abandoned:
                pool.free.clear()
                pool.stale = True
        if abandoned:
            return self._close(pool)
        try:
            if pool.membership is None or pool.membership.view.removed:
                self._open(pool)
            if pool.stale:
                self._read(pool)
            self._resize(pool)
        except errors.ResizeError:
            pool.stale = True
            raise

    def _open(self, pool: Pool) -> None:
        # An anchor with this name was left by an earlier controller, or an interrupted creation.
        leftover = process.group_id_by_name(pool.name, None)
        if leftover and _view.kind_of(leftover) == _view.ANCHOR and _view.is_managed(leftover):
            process.remove_native_group(ray.PlacementGroupID.from_hex(leftover))
        settings = records_pb2.GroupSettings(
            name=pool.name,
            strategy=arguments.strategy_number(pool.strategy),
            manager=self._manager,
            manager_actor_id=self._controller_id,
        )
        membership = session.current().membership(api.create_group(settings, [], detached=True))
        with self.lock:
            pool.membership = membership
            for index_keyed in (pool.held, pool.free, pool.shapes, pool.leaving):
                index_keyed.clear()

    def _close(self, pool: Pool) -> None:
        if pool.membership is not None:
            api.remove_group(pool.membership.group_id, self._manager)
        with self.lock:
            pool.membership = None
            if not pool.wanted:
                del self.pools[pool.name]

    def _call(self, pool: Pool, request: Any) -> service_pb2.Answer:
        assert pool.membership is not None
        request.group_id = pool.membership.group_id
        if hasattr(request, "manager"):
            request.manager, request.request_id = self._manager, uuid.uuid4().hex
        return session.current().call(request)

    def _read(self, pool: Pool) -> None:
        records = self._call(pool, service_pb2.GetGroupRequest()).update.bundles
        with self.lock:
            pool.shapes = {record.index: shape_of(record.spec) for record in records}
            taken = pool.leaving | {holding.index for holding in pool.held.values()}
            pool.free = {i: shape for i, shape in pool.shapes.items() if i not in taken}
            pool.stale = False

    def _resize(self, pool: Pool) -> None:
        with self.lock:
            missing: list[Shape] = pool.rebalance()
            leaving = sorted(pool.leaving)
        if leaving:
            self._call(pool, service_pb2.RemoveBundlesRequest(indexes=leaving))
            with self.lock:
                pool.leaving.difference_update(leaving)
                for index in leaving:
                    pool.shapes.pop(index, None)
        for shape in missing:
            # One at a time, so that each is placed as soon as it fits.
            spec = records_pb2.BundleSpec.FromString(shape)
            (index,) = self._call(pool, service_pb2.AddBundlesRequest(bundles=[spec])).added
            with self.lock:
                pool.shapes[index] = pool.free[index] = shape
