from typing import Any, TypeVar

from ray_pg_resize.submission import context, hooks

T = TypeVar("T")


def _handle(group_id: Any) -> Any:
    from ray_pg_resize.group import ResizablePlacementGroup  # Most workers never need it.

    return ResizablePlacementGroup(group_id)


def arrive(value: T) -> T:
    """Runs in a worker as it loads a function or class for a resizable group."""
    hooks.activate(_handle)
    context.note_work_sent()
    return value
