"""Takes bundles back from replicas that have stopped, once nothing of them is left there."""

from __future__ import annotations

import logging
import threading
import time

from ray_pg_resize.client import _view, session
from ray_pg_resize.compat import process, serve
from ray_pg_resize.serve.controller.pool import Pool

logger = logging.getLogger("ray.serve")

# Listing the actors costs the GCS as much as the cluster has of them.
_LIST_EVERY_S = 1
# A task that a process outside the bundle owns can be ended only by removing the carrier.
_PATIENCE_S = 30


class Vacater:
    """For one pool, on the sizing thread."""

    def __init__(self, pool: Pool, lock: threading.Lock) -> None:
        self._pool, self._lock = pool, lock
        self._since: dict[int, float] = {}
        self._listed_at = 0.0

    def run(self) -> None:
        with self._lock:
            stopping = {i: holding for i, holding in self._pool.held.items() if holding.stopping}
        for holding in stopping.values():
            alive = {each for each in holding.replicas if serve.replica_actor_id(each)}
            with self._lock:
                holding.replicas = alive
        empty = [index for index, holding in stopping.items() if not holding.replicas]
        occupied = self._end_children([index for index in empty if stopping[index].captures])
        now = time.monotonic()
        self._since = {index: self._since.get(index, now) for index in occupied}
        with self._lock:
            for index in empty:
                if index not in occupied:
                    self._pool.release(index)
                elif now - self._since[index] > _PATIENCE_S:
                    logger.warning(
                        "Bundle %d of %s is given up, to end the work that its replica left there.",
                        index,
                        self._pool.name,
                    )
                    self._pool.release(index, usable=False)

    def _end_children(self, indexes: list[int]) -> set[int]:
        """Returns the bundles that may still have some. Ray ends tasks whose owner is dead."""
        group = self._pool.group
        if not indexes or group is None:
            return set()
        carriers = {
            group.carrier(index, _view.Need({}))[0].id.hex(): index
            for index in indexes
            if group.view.is_live(index)
        }
        occupied = process.native_groups_in_use() & carriers.keys()
        if len(occupied) < len(carriers) or time.monotonic() > self._listed_at + _LIST_EVERY_S:
            self._listed_at = time.monotonic()
            occupied |= session.current().gcs.kill_actors_in(carriers)
        return {carriers[carrier] for carrier in occupied}
