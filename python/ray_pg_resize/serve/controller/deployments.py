"""The elastic deployments as Serve now has them, and what each wants of its group."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

from ray_pg_resize.compat import serve
from ray_pg_resize.compat.serve_scheduler import Controller
from ray_pg_resize.serve.controller.overrides import Overrides
from ray_pg_resize.serve.controller.pool import Demand, Need
from ray_pg_resize.serve.plan import Plan, plan_for
from ray_pg_resize.serve.settings import Settings

logger = logging.getLogger("ray.serve")

# How long a moved replica serves on while its successor starts. A large model takes minutes.
_LONGEST_START_S = 900


class Deployments:
    def __init__(self, controller: Controller, controller_id: str) -> None:
        self._controller = controller
        self.overrides = Overrides(controller_id)
        self.plans: dict[Any, Plan] = {}
        #: Why no replica can start, for those that Serve restored from its checkpoint unjudged.
        self.errors: dict[Any, str] = {}
        self._infos: dict[Any, Any] = {}
        self._deleting: set[Any] = set()

    def refresh(self) -> None:
        targets = self._controller.deployments()
        deleting = {id for id, (_, going) in targets.items() if going}
        newly_deleting, self._deleting = deleting - self._deleting, deleting
        infos = {id: info for id, (info, _) in targets.items()}
        changed = [id for id in {*infos, *self._infos} if infos.get(id) is not self._infos.get(id)]
        for id in changed:
            self.plans.pop(id, None)
            self.errors.pop(id, None)
            if id in infos:
                self._read(id, infos[id])
        if changed or newly_deleting:
            self.overrides.drop_outdated(
                {
                    serve.app_and_name_of(id): plan.settings
                    for id, plan in self.plans.items()
                    if id not in self._deleting
                }
            )
        self._infos = infos

    def _read(self, id: Any, info: Any) -> None:
        replica = serve.replica_options_of(info)  # If this fails, none may be taken for elastic.
        try:
            if plan := plan_for(*serve.app_and_name_of(id), replica):
                self.plans[id] = plan
        except Exception as error:  # It fails this deployment alone.
            logger.error("%s has invalid ray-pg-resize settings: %s", id, error)
            self.errors[id] = f"Invalid ray-pg-resize settings: {error}"

    def settings(self, id: Any) -> Settings:
        return self.overrides.applied(serve.app_and_name_of(id), self.plans[id].settings)

    def demands(self, bundles: Mapping[Any, int]) -> dict[str, Demand]:
        """By group. ``bundles`` counts those that each deployment holds or waits for."""
        demands: dict[str, Demand] = {}
        for id, plan in self.plans.items():
            if id in self._deleting:
                continue
            own, replica, size = self.settings(id), plan.replica, plan.replicas_per_bundle
            demand = demands.setdefault(
                plan.group_name, Demand(priority=own.priority, movable=True)
            )
            demand.priority = max(demand.priority, own.priority)
            # Serve would not replace a replica of one that has failed.
            failed = self._controller.has_failed(id)
            demand.movable &= own.preemptible and not failed
            demand.notice_s = max(demand.notice_s, _LONGEST_START_S + replica.graceful_s)
            if own.preemptible:
                least = 1 if replica.min_replicas is None else replica.min_replicas
                demand.floors[id] = math.ceil(
                    serve.at_capacity(least, replica.target_capacity) / size
                )
            need = demand.needs.setdefault(plan.kind, Need())
            if failed:
                continue
            expected = self._controller.shortfall(id) // size
            spares = serve.at_capacity(own.headroom, replica.target_capacity)
            if replica.max_replicas is not None:
                most = serve.at_capacity(replica.max_replicas, replica.target_capacity) // size
                spares = min(spares, max(most - bundles.get(id, 0) - expected, 0))
            need.expected += expected
            need.spares += spares
        return demands

    def describe(self, id: Any) -> dict[str, Any]:
        own = dataclasses.asdict(self.settings(id))
        return {
            "settings": {name: value for name, value in own.items() if value or name != "queue"},
            "overridden": sorted(self.overrides.of(serve.app_and_name_of(id))),
        }
