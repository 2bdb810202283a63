"""Warns, once, of a bundle that this process added and that no node can ever hold."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from ray.exceptions import RayError

from ray_pg_resize.client import explain
from ray_pg_resize.client.autoscaler import Autoscaler
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.client.connection import Client
from ray_pg_resize.protos import service_pb2

logger = logging.getLogger("ray_pg_resize")

_AFTER_S = 2.0


class InfeasibleWarnings:
    def __init__(
        self,
        client: Client,
        groups: Mapping[str, CachedGroup],
        autoscaler: Callable[[], Autoscaler],
    ) -> None:
        self._client, self._groups, self._autoscaler = client, groups, autoscaler
        self._added: deque[tuple[float, str, Sequence[int]]] = deque()
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def note_added(self, group_id: str, indexes: Sequence[int]) -> None:
        if not indexes:
            return
        with self._lock:
            self._added.append((time.monotonic() + _AFTER_S, group_id, indexes))
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="rpg-infeasible", daemon=True
                )
                self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if thread := self._thread:
            thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(_AFTER_S / 4):
            self._check()
            with self._lock:
                if not self._added:
                    self._thread = None
                    return

    def _may_be_waiting(self, group_id: str, index: int) -> bool:
        group = self._groups.get(group_id)
        if group is None:
            return True
        bundle = group.bundle(index)
        return bundle is not None and bundle.node_id is None

    def _check(self) -> None:
        due: dict[str, set[int]] = {}
        while self._added and self._added[0][0] <= time.monotonic():
            _, group_id, indexes = self._added.popleft()
            if waiting := [index for index in indexes if self._may_be_waiting(group_id, index)]:
                due.setdefault(group_id, set()).update(waiting)
        for group_id, added in due.items():
            try:
                request = service_pb2.ExplainRequest(group_id=group_id)
                answer = self._client.call(request, 1, start=False)
                found = [each for each in answer.explanations if not added.isdisjoint(each.indexes)]
                found = [each for each in found if explain.lacks_a_node(each)]
                if not found:
                    continue
                autoscaler = self._autoscaler()
            except (RayError, ValueError):
                continue  # The group has gone, or the cluster is in trouble. This is only a hint.
            for reason in found:
                if explain.can_never_fit(reason, autoscaler):
                    words = explain.in_words(reason, autoscaler)
                    logger.warning("Placement group %s: %s", group_id, words)
                else:
                    # The autoscaler has yet to give its verdict.
                    self.note_added(group_id, sorted(added.intersection(reason.indexes)))
