"""What the cluster autoscaler can do for a request. Ray does not publish its node types."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ray_pg_resize.compat.gcs import Gcs


class Autoscaler(NamedTuple):
    #: Of the one that can add nodes, or zero if there is none.
    version: int
    #: The types of the nodes that it is adding.
    adding: list[str]
    #: The requests for which it has said that it can add no node. Version 1 never says.
    refused: list[dict[str, float]]

    @classmethod
    def read(cls, gcs: Gcs) -> Autoscaler:
        status = gcs.autoscaler_status()
        # Version 2 knows each node by the id that its cloud gave it. KubeRay gives one regardless.
        if status.has_reported and status.has_instance_ids:
            return cls(2, status.adding, status.refused)
        return cls(1 if gcs.version_1_node_types() else 0, [], [])

    @property
    def present(self) -> bool:
        return self.version != 0

    def cannot_supply(self, need: Mapping[str, float]) -> bool:
        wanted = {name: amount for name, amount in need.items() if amount}
        # While it adds nodes, a refusal may only mean that it cannot add enough of them.
        return not self.present or (not self.adding and wanted in self.refused)
