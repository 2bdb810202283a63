"""Ray placement groups that grow and shrink while their work keeps running.

    import ray_pg_resize as rpg

    pg = rpg.placement_group([{"CPU": 1}])
    pg.wait(30)
    new = pg.add_bundles([{"CPU": 1}])
    pg.remove_bundles(new)

Importing the package changes nothing in Ray. It does not even import Ray until a name is used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ray_pg_resize.protocol import RELEASE

if TYPE_CHECKING:
    from ray_pg_resize.actor_group import ActorGroup, Member, Members
    from ray_pg_resize.api import (
        get_current_bundle,
        get_current_placement_group,
        get_placement_group,
        install,
        list_placement_groups,
        placement_group,
        uninstall,
    )
    from ray_pg_resize.bundle import Bundle, BundleEvent, BundleState, DrainReason, Resized
    from ray_pg_resize.decisions import HistoryEntry
    from ray_pg_resize.errors import (
        GroupRemovedError,
        GroupSchedulingError,
        InvalidBundleIndexError,
        ResizeError,
        ServiceUnavailableError,
    )
    from ray_pg_resize.executor import ElasticExecutor, TaskFuture
    from ray_pg_resize.group import ResizablePlacementGroup
    from ray_pg_resize.operating import drain_node, history, resume_node
    from ray_pg_resize.queueing import queues, set_queues, usage
    from ray_pg_resize.snapshot import GroupSnapshot
    from ray_pg_resize.submission.context import BindAtSubmission

__version__ = RELEASE

__all__ = [
    "ActorGroup",
    "BindAtSubmission",
    "Bundle",
    "BundleEvent",
    "BundleState",
    "DrainReason",
    "ElasticExecutor",
    "GroupRemovedError",
    "GroupSchedulingError",
    "GroupSnapshot",
    "HistoryEntry",
    "InvalidBundleIndexError",
    "Member",
    "Members",
    "ResizablePlacementGroup",
    "ResizeError",
    "Resized",
    "ServiceUnavailableError",
    "TaskFuture",
    "drain_node",
    "get_current_bundle",
    "get_current_placement_group",
    "get_placement_group",
    "history",
    "install",
    "list_placement_groups",
    "placement_group",
    "queues",
    "resume_node",
    "set_queues",
    "uninstall",
    "usage",
]

_HOMES = (
    "bundle",
    "errors",
    "group",
    "submission.context",
    "api",
    "operating",
    "queueing",
    "executor",
    "actor_group",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in __all__:
            for module in _HOMES:
                names = vars(import_module(f"{__name__}.{module}"))
                if name in names:
                    return globals().setdefault(name, names[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
