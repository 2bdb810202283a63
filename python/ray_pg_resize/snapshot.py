"""A fixed view of some of a resizable group's bundles, for code that expects a native group."""

from __future__ import annotations

from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from ray_pg_resize.submission.members import Members


@ray.remote(num_cpus=0)
def _then(snapshot: GroupSnapshot, _ready: object) -> GroupSnapshot:
    return snapshot


class GroupSnapshot(PlacementGroup):
    """Get one from ``pg.snapshot()``. It can be pickled. It holds nothing: the group does."""

    def __init__(self, group: Any, members: Members) -> None:
        super().__init__(ray.PlacementGroupID.from_hex(members.id), list(map(dict, members.specs)))
        #: The resizable group that it is of.
        self.group = group
        self._members = members

    def __repr__(self) -> str:
        return f"GroupSnapshot({self._members.id})"

    @property
    def indexes(self) -> list[int]:
        """Each bundle's index in the group."""
        return list(self._members.indexes)

    def _fill_bundle_cache_if_needed(self) -> None:
        """It was filled for good, even if with nothing."""

    def wait(self, timeout_seconds: float = 30) -> bool:
        """True at once, unless a bundle has lost its node. It raises if one has gone."""
        return bool(self.group.wait(timeout_seconds, bundles=self.indexes))

    def ready(self) -> ray.ObjectRef[Any]:
        ref: ray.ObjectRef[Any] = _then.options(scheduling_strategy="DEFAULT").remote(
            self, self.group.ready(bundles=self.indexes)
        )
        return ref
