"""A throw-away Ray cluster on this machine, for the demo, the examples and experiments.

Import this before Ray: it sets variables that Ray reads as it is imported.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_SCRATCH_VARIABLE = "RPG_SCRATCH_HOME"
_FORK_VARIABLE = "GRPC_ENABLE_FORK_SUPPORT"


def keep_ray_local() -> None:
    """Keeps the clusters that this process and its children start on loopback, and quiet.

    Left alone, Ray binds the machine's outward address, reports usage, and asks the clouds'
    metadata addresses where it runs. It skips the last if its home has a bootstrap file.
    """
    if os.environ.get(_SCRATCH_VARIABLE):
        return  # The parent process has done it.
    # Short, because Ray puts Unix sockets below it.
    scratch = tempfile.mkdtemp(prefix="rpg", dir="/tmp")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}\n")
    # Python finds a user's own packages through the home that is about to change.
    os.environ.setdefault("PYTHONUSERBASE", str(Path.home() / ".local"))
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        {
            _SCRATCH_VARIABLE: scratch,
            "HOME": scratch,
            "RAY_TMPDIR": scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_SCHEDULER_EVENTS": "0",
        }
    )


def _start_grpc_without_fork_handlers() -> None:
    """Only in this process: the cluster's run as they would anywhere else.

    Ray starts a node by fork and exec. The handlers would start threads in between, which now
    and then abort the child when it closes their files (grpc/grpc#43055).
    """
    if _FORK_VARIABLE in os.environ:
        return
    os.environ[_FORK_VARIABLE] = "0"
    try:
        import grpc

        # gRPC reads its settings once, for the first channel. This one never connects.
        grpc.insecure_channel("127.0.0.1:0").close()
    finally:
        del os.environ[_FORK_VARIABLE]


keep_ray_local()
_start_grpc_without_fork_handlers()

# Ray takes about 15 s to notice a dead node. These settings make it about 3.
_QUICK_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 5,
}


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Puts off Ctrl-C, because a node that is half started or stopped would be left running."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: arrived.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])


class LocalCluster:
    """Real raylets whose resources are only numbers, so each may claim any CPUs and GPUs."""

    def __init__(self) -> None:
        from ray_pg_resize.compat import process

        self.cluster: Any = process.local_cluster()

    @property
    def address(self) -> str:
        return str(self.cluster.address)

    def add_node(self, **node: Any) -> Any:
        """Takes ``num_cpus``, ``num_gpus``, ``resources``, ``labels`` and Ray's other options."""
        node = {"num_cpus": 0, "num_gpus": 0, "include_dashboard": False, **node}
        if self.cluster.head_node is None:
            node["_system_config"] = {**_QUICK_HEALTH_CHECKS, **node.get("_system_config", {})}
        with _uninterrupted():
            return self.cluster.add_node(**node)

    def kill_node(self, node: Any) -> None:
        self.cluster.remove_node(node, allow_graceful=False)


@contextlib.contextmanager
def local_cluster(*nodes: Mapping[str, Any], **init: Any) -> Iterator[LocalCluster]:
    """Starts the nodes, the first as the head, and connects this process with ``init``."""
    import ray

    local = LocalCluster()
    try:
        for node in nodes:
            local.add_node(**node)
        ray.init(**{"address": local.address, "logging_level": logging.WARNING, **init})
        yield local
    finally:
        with _uninterrupted():
            ray.shutdown()
            local.cluster.shutdown()
