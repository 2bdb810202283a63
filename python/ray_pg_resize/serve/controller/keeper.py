"""Keeps one pool's group as its deployments want it. It runs on the sizing thread."""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable

from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.client.sizing import Difference, Shape, Sizer
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.serve.controller import fallbacks
from ray_pg_resize.serve.controller.compacting import Compactor
from ray_pg_resize.serve.controller.pool import Demand, Pool
from ray_pg_resize.serve.controller.vacating import Vacater

logger = logging.getLogger("ray.serve")

_ASK_AGAIN_S = 5


class Keeper:
    def __init__(
        self,
        pool: Pool,
        lock: threading.Lock,
        group: CachedGroup,
        sharing: records_pb2.Sharing | None,
    ) -> None:
        self._pool, self._lock, self._group = pool, lock, group
        self._sizer = Sizer(group)
        self.vacater = Vacater(pool, lock)
        self.compactor = Compactor(pool, lock, group)
        #: As the service has it. None if it has never been told any.
        self._sharing = sharing
        #: Not zero if it should not be preemptible, but has more than its queue's guarantee.
        self._borrows_until = 0.0

    def run(self) -> bool:
        """One round. Returns whether another should follow at once."""
        shapes = self._sizer.shapes()
        with self._lock:
            self._pool.update(shapes)
        # First, so that new bundles ask with the right priority.
        self._share()
        self._resize(self._pool.rebalance)
        self._share()
        self.compactor.run()
        return self._fall_back()

    def _resize(self, decide: Callable[[], Difference]) -> None:
        def difference(shapes: dict[int, Shape]) -> Difference:
            with self._lock:
                self._pool.update(shapes)
                wanted = decide()
                return Difference(Counter(), wanted[1]) if self._borrows_until else wanted

        if self._sizer.reconcile(difference):
            shapes = self._sizer.shapes()
            with self._lock:
                self._pool.update(shapes)

    def _share(self) -> None:
        with self._lock:
            self._pool.renew_offers()
            demand, offered = self._pool.demand, sorted(self._pool.offered)
        if demand is None:  # Its replicas are of old versions, and Serve would replace none.
            if (last := self._sharing) is None:
                return
            demand = Demand(priority=last.priority, notice_s=last.notice_s)
        sharing = records_pb2.Sharing(
            priority=demand.priority,
            preemptible=demand.movable,
            notice_s=demand.notice_s,
            offered=records_pb2.Offered(indexes=offered),
            queue=self._pool.queue,
        )
        borrows = not sharing.preemptible and time.monotonic() < self._borrows_until
        try:
            sharing.preemptible |= borrows
            self._configure(sharing)
        except ValueError as error:
            if not self._borrows_until:
                logger.warning(
                    "%s stays preemptible, and does not grow: %s", self._pool.name, error
                )
            self._borrows_until = time.monotonic() + _ASK_AGAIN_S
            sharing.preemptible = True
            self._configure(sharing)
        else:
            self._borrows_until *= borrows

    def _configure(self, sharing: records_pb2.Sharing) -> None:
        if sharing != self._sharing:
            self._sharing = records_pb2.Sharing()  # Unknown, if the call gets no answer.
            self._group.change(service_pb2.ConfigureRequest(sharing=sharing))
            self._sharing = sharing

    def _fall_back(self) -> bool:
        pool, changed = self._pool, False
        for kind in list((pool.demand or Demand()).needs):
            with self._lock:
                waiting = [
                    (index, shape)
                    for index, shape in pool.free.items()
                    if kind[1:] and shape in kind and pool.node_of(index) is None
                ]
                # A successor would rather have its predecessor's room than a fallback.
                unplaced = dict(waiting[len(pool.returning(kind)) :])
            if unplaced and (better := fallbacks.better_shapes(self._group, kind, unplaced)):
                self._resize(functools.partial(self._swap, better))
                changed = True
        return changed

    def _swap(self, better: dict[int, Shape]) -> Difference:
        still = [i for i in better if i in self._pool.free and self._pool.node_of(i) is None]
        for index in still:
            self._pool.let_go(index)
        return Difference(Counter(better[index] for index in still), still)
