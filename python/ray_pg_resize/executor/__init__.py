"""An executor whose backlog follows a group's size. It runs in the user's process."""

from ray_pg_resize.executor.executor import ElasticExecutor
from ray_pg_resize.executor.future import TaskFuture

__all__ = ["ElasticExecutor", "TaskFuture"]
