"""Gives each replica of an elastic deployment a bundle. It runs in the controller's loop."""

from __future__ import annotations

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_pg_resize.client import _view
from ray_pg_resize.client.cached_group import ActorCreated
from ray_pg_resize.client.sizing import Shape, shape_of
from ray_pg_resize.compat import serve, submission
from ray_pg_resize.serve import settings as serve_settings
from ray_pg_resize.serve.controller.groups import ControllerGroups
from ray_pg_resize.serve.controller.pool import Holding, Pool
from ray_pg_resize.serve.settings import Settings

logger = logging.getLogger("ray.serve")


@dataclasses.dataclass
class _Elastic:
    """A deployment that has opted in, as of one version of it."""

    settings: Settings = dataclasses.field(default_factory=Settings)
    pool_name: str = ""
    shape: Shape = b""
    captures: bool = False
    max_replicas: int | None = None
    #: Why none of its replicas can start.
    error: str = ""


def _read(deployment_id: Any, info: Any) -> _Elastic | None:
    options = serve.actor_options_of(info)  # If this fails, no deployment may be taken for elastic.
    try:
        settings = serve_settings.of_actor_options(options)
        if settings is None:
            return None
        replica = serve.replica_options_of(info)
        serve_settings.check(settings, replica)
        return _Elastic(
            settings,
            settings.group_name(*serve.app_and_name_of(deployment_id)),
            shape_of(serve_settings.replica_spec(replica)),
            bool(replica.bundles),
            replica.max_replicas,
        )
    except Exception as error:  # It fails this deployment alone.
        logger.error("%s has invalid ray-pg-resize settings: %s", deployment_id, error)
        return _Elastic(error=f"Invalid ray-pg-resize settings: {error}")


class Scheduler:
    def __init__(self, controller: serve.Controller) -> None:
        self._controller = controller
        self._groups = ControllerGroups()
        self._infos: dict[Any, Any] = {}
        # In the order in which they took their present group and strategy.
        self._elastic: dict[Any, _Elastic] = {}
        self._deleting: set[Any] = set()
        # Requests that wait for a bundle, by replica id, each with the version that it is of.
        self._waiting: dict[Any, tuple[Any, _Elastic]] = {}

    def _refresh(self) -> None:
        deployments = self._controller.deployments()
        for deployment_id in self._infos.keys() - deployments.keys():
            del self._infos[deployment_id]
            self._elastic.pop(deployment_id, None)
        for deployment_id, (info, _) in deployments.items():
            if self._infos.get(deployment_id) is info:
                continue
            old, new = self._elastic.get(deployment_id), _read(deployment_id, info)
            self._infos[deployment_id] = info
            if old is not None and (new is None or new.pool_name != old.pool_name):
                del self._elastic[deployment_id]
            if new is not None:
                self._elastic[deployment_id] = new
        self._deleting = {id for id, (_, deleting) in deployments.items() if deleting}

    def take(self, requests: Iterable[Any]) -> list[Any]:
        self._refresh()
        others = []
        for request in requests:
            if elastic := self._elastic.get(serve.deployment_of(serve.replica_of(request))):
                self._waiting[serve.replica_of(request)] = request, elastic
            else:
                others.append(request)
        return others

    def first_to_stop(self, deployment_id: Any, count: int) -> list[Any]:
        """Those that still wait for a bundle, the newest first."""
        waiting = (
            each for each in reversed(self._waiting) if serve.deployment_of(each) == deployment_id
        )
        return list(waiting)[:count]

    def on_replica_recovering(self, replica_id: Any) -> None:
        with self._groups.lock:
            self._groups.recovering[replica_id] = False

    def on_replica_stopping(self, replica_id: Any) -> None:
        """It only begins to drain now. Its bundle is taken back once it is dead."""
        self._waiting.pop(replica_id, None)
        with self._groups.lock:
            if replica_id in self._groups.recovering:
                self._groups.recovering[replica_id] = True
            for pool in self._groups.pools.values():
                if replica_id in pool.held:
                    pool.held[replica_id].stopping = True

    def run(self) -> list[Any]:
        groups = self._groups
        if groups.recovered and not (self._elastic or groups.pools or self._waiting):
            return []
        with groups.lock:
            conflicts = self._conflicts()
            failed = self._start_replicas(conflicts) if groups.recovered else {}
            if self._state_needs(conflicts) or not groups.recovered:
                groups.thread.wake()
            stranded = self._stranded() if self._controller.draining_nodes() else []
        for replica_id, why in failed.items():
            del self._waiting[replica_id]
            self._controller.record_failure(serve.deployment_of(replica_id), why)
        return [*failed, *stranded]

    def _stranded(self) -> list[Any]:
        """A draining node starts no actor, and Serve cannot tell where an unstarted one waits."""
        there = (each for pool in self._groups.pools.values() for each in pool.on_draining_nodes())
        return list(filter(self._controller.is_launching, there))

    def _conflicts(self) -> dict[Any, str]:
        """In a shared group, the strategy of a deployment that is running in it wins."""

        pools = self._groups.pools.values()
        running = {
            (serve.deployment_of(replica), pool.name) for pool in pools for replica in pool.held
        }
        sharing = [
            entry
            for entry in self._elastic.items()
            if entry[1].settings.group and entry[0] not in self._deleting
        ]
        firsts: dict[str | None, tuple[Any, str]] = {}
        conflicts = {}
        sharing.sort(key=lambda entry: (entry[0], entry[1].pool_name) not in running)
        for deployment_id, elastic in sharing:
            own = elastic.settings
            first, strategy = firsts.setdefault(own.group, (deployment_id, own.strategy))
            if strategy != own.strategy:
                app, name = serve.app_and_name_of(first)
                conflicts[deployment_id] = (
                    f"Conflicting strategies for group {own.group!r}: this deployment asks for "
                    f"{own.strategy}, but {name!r} of application {app!r} uses "
                    f"{strategy}. Deployments that share a group must name the same strategy."
                )
        return conflicts

    def _start_replicas(self, conflicts: dict[Any, str]) -> dict[Any, str]:
        """Returns why, for each replica that cannot start."""
        failed = {}
        # The controller can hear of a drain, and start to migrate, before the views do.
        draining = self._controller.draining_nodes()
        ready: dict[tuple[str, Shape], list[int]] = {}
        for replica_id, (request, elastic) in list(self._waiting.items()):
            pool = self._groups.pools.get(elastic.pool_name)
            if why := elastic.error or conflicts.get(serve.deployment_of(replica_id)):
                failed[replica_id] = why
            elif pool is not None:
                key = pool.name, elastic.shape
                indexes = ready[key] = (
                    ready[key] if key in ready else pool.ready_for(elastic.shape, draining)
                )
                if not indexes:
                    continue
                if self._launch(request, elastic, pool, indexes.pop(0)):
                    del self._waiting[replica_id]
                else:
                    failed[replica_id] = "Its actor could not be created. See the controller's log."
        return failed

    def _launch(self, request: Any, elastic: _Elastic, pool: Pool, index: int) -> bool:
        group = pool.group
        assert group is not None
        held = _view.Need(submission.actor_resources(serve.requested_options_of(request))[1])

        def on_created(actor: Any) -> None:
            # So that the bundle does not read as idle.
            actor_id = submission.actor_id_of(actor)
            created = ActorCreated(actor_id=actor_id, index=index, resources=held.amounts)
            group.note_actor(created, held)

        carrier, _ = group.carrier(index, held)
        strategy = PlacementGroupSchedulingStrategy(carrier, 0, elastic.captures)
        if not self._controller.launch(request, strategy, on_created):
            return False
        del pool.free[index]
        pool.held[serve.replica_of(request)] = Holding(index, captures=elastic.captures)
        return True

    def _state_needs(self, conflicts: dict[Any, str]) -> bool:
        """Tells each pool what is wanted of it. Returns whether there is any resizing to do."""
        pools = self._groups.pools
        replicas = Counter(
            serve.deployment_of(each) for pool in pools.values() for each in pool.held
        )
        needs: dict[str, tuple[Counter[Shape], Counter[Shape]]] = {}

        def needs_of(elastic: _Elastic) -> tuple[Counter[Shape], Counter[Shape]]:
            if elastic.pool_name not in pools:
                pools[elastic.pool_name] = Pool(elastic.pool_name, elastic.settings.strategy)
            return needs.setdefault(elastic.pool_name, (Counter(), Counter()))

        for replica_id, (_, elastic) in self._waiting.items():
            if not elastic.error and serve.deployment_of(replica_id) not in conflicts:
                replicas[serve.deployment_of(replica_id)] += 1
                needs_of(elastic)[0][elastic.shape] += 1
        for deployment_id, elastic in self._elastic.items():
            if elastic.error or deployment_id in conflicts or deployment_id in self._deleting:
                continue
            spares = elastic.settings.headroom
            if elastic.max_replicas is not None:
                spares = min(spares, max(elastic.max_replicas - replicas[deployment_id], 0))
            needs_of(elastic)[1][elastic.shape] += spares

        busy = False
        for name, pool in pools.items():
            need = (name in needs, *needs.get(name, (Counter(), Counter())))
            busy |= need != (pool.wanted, pool.waiting, pool.spares)
            pool.wanted, pool.waiting, pool.spares = need
            busy |= len(pool.free) < pool.spares.total() and not pool.waiting
            busy |= any(holding.stopping for holding in pool.held.values())
        return busy
