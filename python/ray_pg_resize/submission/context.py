"""Which resizable group and bundle this code runs in, and which a submission is for."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, TypeVar

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_pg_resize import errors
from ray_pg_resize.compat import process, submission
from ray_pg_resize.compat.submission import Options
from ray_pg_resize.protocol import ids
from ray_pg_resize.submission import members

T = TypeVar("T")

# Whether this worker has loaded work for a resizable group, and any for a transferred carrier.
_sent_work = _sent_inherited_work = False
_last_found = "", 0


class BindAtSubmission(PlacementGroupSchedulingStrategy):
    """Any bundle of the group, chosen at the call, without the broker.

    The work then stays with that bundle, as if it had named it.

    Examples:
        >>> task = ray.remote(lambda: 1).options(scheduling_strategy=rpg.BindAtSubmission(pg))
        >>> ray.get(task.remote())
        1
    """

    def __init__(
        self,
        placement_group: PlacementGroup,
        placement_group_capture_child_tasks: bool | None = None,
    ) -> None:
        super().__init__(placement_group, -1, placement_group_capture_child_tasks)


def note_work_sent() -> None:
    global _sent_work
    _sent_work = True


def distrust_ids(value: T) -> T:
    """Runs in a worker as it loads a function or class for a transferred carrier."""
    global _sent_inherited_work
    _sent_inherited_work = True
    return value


@functools.lru_cache(maxsize=1)
def _bundle_of(carrier: str, _work: object) -> tuple[str, int]:
    """A carrier changes hands only when all its work has ended, so the answer holds for that."""
    from ray_pg_resize.client import session  # Most workers never need these.
    from ray_pg_resize.protos import service_pb2

    global _last_found
    here = session.current()
    for group_id, index in (_last_found, (ids.group_of(carrier), ids.number_of(carrier))):
        if (group := here.groups.get(group_id)) and group.surely_has(index, carrier):
            return group_id, index
    answer = here.client.call(service_pb2.FindBundleRequest(carrier_id=carrier))
    _last_found = found = answer.group_id, answer.index
    return found


def current_bundle() -> tuple[str, int] | None:
    """The group and index of the bundle that this code runs in. A Serve replica has none."""
    carrier = process.native_group_id()
    if ids.kind_of(carrier) != ids.CARRIER:
        tag = process.own_tag() if ids.kind_of(carrier) == ids.ANCHOR else None
        # A job's task goes from bundle to bundle.
        return None if tag is None or ids.is_work_group(carrier) else (carrier, tag[1])
    found = ids.group_of(carrier), ids.number_of(carrier)
    if _sent_inherited_work:
        found = _bundle_of(carrier, process.current_work())
    elif not ids.is_managed(carrier) and (not _sent_work or process.is_restarted_actor()):
        # Serve starts replicas without a word, also in a carrier that it has taken over. And Ray
        # restarts an actor in whichever bundle has its carrier's id by then.
        with contextlib.suppress(errors.ServiceUnavailableError):
            found = _bundle_of(carrier, process.current_work())
    return None if ids.is_managed(found[0]) else found


def group_id_of(group: object) -> str | None:
    """Also for a plain handle, which Ray's look-up gave out before the package was active."""
    if not isinstance(group, PlacementGroup):
        return None
    group_id: str = group.id.hex()
    return group_id if ids.kind_of(group_id) == ids.ANCHOR else None


def required_group_id(group: Any) -> str:
    if (group_id := group_id_of(group)) is None:
        raise TypeError(f"group must come from rpg.placement_group(), but is {group!r}.")
    return group_id


def current_group_id() -> str | None:
    """Of the snapshot or resizable group that this code was sent to."""
    if (bundle := current_bundle()) is None:
        return None
    snapshot = members.current()
    return snapshot.id if snapshot else bundle[0]


def ours(group: object) -> str | None:
    """The id of a resizable group or of a snapshot."""
    if isinstance(group, PlacementGroup) and members.find(group.id.hex()):
        return str(group.id.hex())
    return group_id_of(group)


def _group_options(options: Options) -> tuple[Any, Any, bool]:
    """The group that a submission names, its index, and whether it goes to its parent's instead."""
    strategy = options.get("scheduling_strategy")
    if strategy is None:
        group = options.get("placement_group", "default")
        index = options.get("placement_group_bundle_index", -1)
        capture = options.get("placement_group_capture_child_tasks")
    elif isinstance(strategy, PlacementGroupSchedulingStrategy):
        group, index = strategy.placement_group, strategy.placement_group_bundle_index
        capture = strategy.placement_group_capture_child_tasks
    else:
        return None, -1, False
    if not isinstance(group, str):
        return group, index, False
    if not process.in_worker():
        return None, index, False
    return None, index, submission.captures_by_default() if capture is None else capture


def target_of(options: Options) -> tuple[str, Any] | None:
    """The group or snapshot, and the index, that a submission is for, by Ray's own rules."""
    group, index, captured = _group_options(options)
    group_id = current_group_id() if captured else ours(group)
    return None if group_id is None or ids.is_work_group(group_id) else (group_id, index)


def group_named_by(options: Options) -> PlacementGroup | None:
    """The group of any kind that a submission is for."""
    group, _, captured = _group_options(options)
    group = ray.util.get_current_placement_group() if captured else group
    return None if group is None or group.is_empty else group
