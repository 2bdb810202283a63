"""Settings that were changed on a running deployment. They are stored in the GCS."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from ray_pg_resize import protocol
from ray_pg_resize.compat import process
from ray_pg_resize.serve.settings import Settings

_KEY = b"serve-overrides"

#: An application's name, and its deployment's.
Key = tuple[str, str]


class Overrides:
    def __init__(self, controller_id: str) -> None:
        self._controller_id = controller_id
        # For each setting: its value, and the deployed value that it stands in for.
        self._all: dict[Key, dict[str, list[Any]]] = {}
        stored = json.loads(process.kv_get(_KEY, protocol.NAMESPACE, 30) or "{}")
        if stored.get("controller") == controller_id:
            self._all = {(app, name): own for app, name, own in stored["deployments"]}

    def of(self, key: Key) -> dict[str, Any]:
        return {name: value for name, (value, _) in self._all.get(key, {}).items()}

    def applied(self, key: Key, deployed: Settings) -> Settings:
        return dataclasses.replace(deployed, **self.of(key)) if key in self._all else deployed

    def set(self, key: Key, deployed: Settings, changes: Mapping[str, Any]) -> None:
        new = {name: [value, getattr(deployed, name)] for name, value in changes.items()}
        own = {
            name: pair
            for name, pair in (self._all.get(key, {}) | new).items()
            if pair[0] != pair[1]
        }
        self._store(self._all | {key: own})

    def drop_outdated(self, deployed: Mapping[Key, Settings]) -> None:
        self._store(
            {
                key: {
                    name: pair
                    for name, pair in own.items()
                    if getattr(deployed[key], name) == pair[1]
                }
                for key, own in self._all.items()
                if key in deployed
            }
        )

    def _store(self, changed: dict[Key, dict[str, list[Any]]]) -> None:
        changed = {key: own for key, own in changed.items() if own}
        if changed != self._all:
            rows = [[*key, own] for key, own in changed.items()]
            record = {"controller": self._controller_id, "deployments": rows}
            process.kv_put(_KEY, json.dumps(record).encode(), protocol.NAMESPACE)
            self._all = changed
