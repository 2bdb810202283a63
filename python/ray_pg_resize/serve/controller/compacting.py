"""Moves one pool's bundles off the node that Serve is emptying, or gives that node up."""

from __future__ import annotations

import threading
import time

from ray_pg_resize.bundle import BundleState
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.protos import service_pb2
from ray_pg_resize.serve.controller.pool import Demand, Pool

# Serve may see room before the service does, which reads the cluster every second or two.
_PATIENCE_S = 5
_TRY_AGAIN_AFTER_S = 600


class Compactor:
    """For one pool, on the sizing thread."""

    def __init__(self, pool: Pool, lock: threading.Lock, group: CachedGroup) -> None:
        self._pool, self._lock, self._group = pool, lock, group
        self._refused_since: dict[int, float] = {}
        self._given_up_until: dict[str, float] = {}

    def fixed_nodes(self) -> set[str]:
        """Those that compaction must leave alone. Any thread may ask, under the lock."""
        if self._pool.strategy != "PACK":  # That is a wish which compaction would undo.
            return set(filter(None, map(self._pool.node_of, self._pool.shapes)))
        now = time.monotonic()
        return {node_id for node_id, until in self._given_up_until.items() if now < until}

    def run(self) -> None:
        pool = self._pool
        with self._lock:
            demand = pool.demand or Demand()
            node_id = demand.compacting if pool.strategy == "PACK" else None
            moves = {old.index: new for new in pool.shapes if (old := pool.replaced_by(new))}
            there = [index for index in self._next_to_leave(node_id) if index not in moves]
            in_vain = [
                new
                for old, new in moves.items()
                if self._group.was_asked_for(new) and pool.node_of(old) != node_id
                if (each := pool.bundle(new)) and each.state == BundleState.PENDING
            ]
        if in_vain:
            self._group.change(service_pb2.RemoveBundlesRequest(indexes=in_vain))
        self._note_refusals(node_id, [index for index in there if not self._move(index, demand)])

    def _next_to_leave(self, node_id: str | None) -> list[int]:
        pool = self._pool
        if node_id is None:
            return []
        # Serve has found room for the replicas alone, so the spares go after them.
        held = [index for index in pool.held if pool.node_of(index) == node_id]
        return [
            index
            for index in held or pool.shapes
            if index in pool.shapes and (each := pool.bundle(index))
            if each.node_id == node_id and each.state == BundleState.READY
        ]

    def _move(self, index: int, demand: Demand) -> bool:
        move = service_pb2.MoveBundlesRequest(
            indexes=[index], to_node_ids=demand.filling, drain_timeout_s=demand.notice_s
        )
        try:
            return bool(demand.filling and self._group.change(move))
        except ValueError:  # It is being preempted, or those nodes have no room that suits it.
            return False

    def _note_refusals(self, node_id: str | None, refused: list[int]) -> None:
        now = time.monotonic()
        self._refused_since = {index: self._refused_since.get(index, now) for index in refused}
        with self._lock:
            until = {node: at for node, at in self._given_up_until.items() if now < at}
            for index, since in self._refused_since.items():
                if node_id and index in self._pool.held and now - since > _PATIENCE_S:
                    until[node_id] = now + _TRY_AGAIN_AFTER_S
            self._given_up_until = until
