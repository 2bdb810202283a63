"""Whether this cluster is fit for resizable groups. Each check is one line, with the cure."""

from __future__ import annotations

import concurrent.futures
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

import ray_pg_resize as rpg
from ray_pg_resize import compat, protocol
from ray_pg_resize.cli import upgrading
from ray_pg_resize.client import broker_link, launch, session
from ray_pg_resize.client.connection import NoAnswerError
from ray_pg_resize.compat import transport
from ray_pg_resize.compat.gcs import HEAD_RESOURCE
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import service_pb2

_MOST_NODES_NAMED = 5
_MANY_RECORDS = 8000
_RESTART = "Run: ray-pg-resize restart-service"


class Finding(NamedTuple):
    check: str
    result: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    cure: str = ""


def _summary(error: BaseException) -> str:
    cause = error.cause if isinstance(error, RayTaskError) else error
    lines = (cause.why if isinstance(cause, NoAnswerError) else str(cause)).strip().splitlines()
    return lines[-1] if lines else type(error).__name__


def _on_every_node(function: Callable[[], str], timeout_s: float) -> dict[str, list[str]]:
    """The nodes, by what the function returned there or what went wrong."""
    remote, futures = ray.remote(num_cpus=0, max_retries=0)(function), {}
    for node in ray.nodes():
        if node["Alive"]:
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            name = f"{node['NodeID'][:8]} ({node['NodeManagerAddress']})"
            futures[name] = remote.options(scheduling_strategy=there).remote().future()
    concurrent.futures.wait(futures.values(), timeout_s)
    outcomes = defaultdict(list)
    for name, future in sorted(futures.items()):
        if not future.done():
            outcomes[f"no answer in {timeout_s:g} s"].append(name)
        else:
            error = future.exception()
            outcomes[_summary(error) if error else future.result()].append(name)
    return outcomes


def _in_words(outcomes: dict[str, list[str]]) -> str:
    def listed(nodes: list[str]) -> str:
        more = len(nodes) - _MOST_NODES_NAMED
        return ", ".join(nodes[:_MOST_NODES_NAMED]) + f" and {more} more" * (more > 0)

    return "; ".join(f"{what} on {listed(nodes)}" for what, nodes in outcomes.items()) + "."


def _every(nodes: list[str]) -> str:
    return "the one node" if len(nodes) == 1 else f"all {len(nodes)} nodes"


def _ray_version() -> Finding:
    if compat.is_supported(ray.__version__):
        return Finding("ray", "ok", f"Ray {ray.__version__} is supported.")
    why = f"Ray {ray.__version__} is not supported."
    return Finding("ray", "failed", why, f"Install Ray {compat.SUPPORTED}.")


def _package(timeout_s: float) -> Finding:
    def release() -> str:  # Nested, so that a node without the package can unpickle it.
        import importlib

        importlib.import_module("ray_pg_resize._core")
        return f"release {importlib.import_module('ray_pg_resize').__version__}"

    outcomes, own = _on_every_node(release, timeout_s), f"release {rpg.__version__}"
    good = outcomes.pop(own, [])
    if not outcomes:
        return Finding("package", "ok", f"Release {rpg.__version__} is on {_every(good)}.")
    cure = f"Install {own} on every node."
    return Finding("package", "failed", f"Found {_in_words(outcomes)}", cure)


def _service(endpoint: service_pb2.Endpoint) -> Finding:
    detail = f"It runs release {endpoint.package_version} at {endpoint.address}"
    if endpoint.package_version != rpg.__version__:
        return Finding("service", "failed", f"{detail}, not this release.", _RESTART)
    if endpoint.last_exit:
        cause, _, cure = endpoint.last_exit.partition(". ")
        return Finding("service", "warning", f"{detail}. Before that, {cause}.", f"{cure}.")
    if (actor := launch.find_actor()) is not None and launch.in_a_jobs_environment(actor):
        cure = f"Install the package on the head node. {_RESTART}"
        return Finding("service", "warning", f"{detail}, in a job's runtime environment.", cure)
    if advice := upgrading.advice(upgrading.left_behind()):
        return Finding("service", "warning", f"{detail}.", " ".join(map(str.strip, advice)))
    return Finding("service", "ok", f"{detail}.")


def _network(service: str, timeout_s: float) -> Finding:
    session.current().client.call(service_pb2.StartBrokerRequest())
    broker = broker_link.stored_record()
    addresses = [service, *([transport.join_address(broker.host, broker.port)] if broker else [])]

    def reach() -> str:
        import importlib.util
        import socket

        for address in addresses:
            host, _, port = address.rpartition(":")
            try:
                socket.create_connection((host.strip("[]"), int(port)), timeout_s / 3).close()
            except OSError as error:
                return f"{address} is not reached ({error})"
        if importlib.util.find_spec("ray_pg_resize"):  # A proxy may accept, and pass nothing on.
            importlib.import_module("ray_pg_resize").list_placement_groups()
        return "reached"

    outcomes = _on_every_node(reach, timeout_s)
    good = outcomes.pop("reached", [])
    if not outcomes:
        detail = f"The service and the broker are reached from {_every(good)}."
        return Finding("network", "ok", detail)
    cure = (
        f"Let every node reach {' and '.join(addresses)}. {protocol.PORT_VARIABLE} and "
        f"{protocol.BROKER_PORT_VARIABLE} on the head fix the ports."
    )
    return Finding("network", "failed", _in_words(outcomes), cure)


def _autoscaler() -> Finding:
    version = session.current().autoscaler().version
    if version == 1:
        cure = "Start the head with RAY_enable_autoscaler_v2=1."
        return Finding("autoscaler", "warning", "Version 1 runs, which is untested.", cure)
    detail = "Version 2 runs." if version else "None runs, so bundles wait for the nodes there are."
    return Finding("autoscaler", "ok", detail)


def _records() -> Finding:
    count = session.current().gcs.count_groups()
    detail = f"The GCS remembers {count:,} placement groups, removed ones included."
    if count < _MANY_RECORDS:
        return Finding("records", "ok", detail)
    cure = (
        "Past 10,000, `ray list placement-groups` fails unless the head was started with a larger "
        "RAY_MAX_LIMIT_FROM_DATA_SOURCE."
    )
    return Finding("records", "warning", detail, cure)


def _is_reserved(group_id: str) -> bool:
    return f"bundle_group_{group_id}" in ray.cluster_resources()


def _add_and_remove(pg: Any, timeout_s: float) -> None:
    """With a crumb of the head's marker, so that it works on a full cluster and takes nobody's."""
    deadline = time.monotonic() + timeout_s
    (index,) = pg.add_bundles([{HEAD_RESOURCE: 0.0001}])
    if not pg.wait(timeout_s):
        raise TimeoutError(f"It was not placed in {timeout_s:g} s. {pg.explain()}")
    there = PlacementGroupSchedulingStrategy(pg, index)
    task = ray.remote(num_cpus=0)(lambda: None).options(scheduling_strategy=there).remote()
    ray.get(task, timeout=timeout_s)
    pg.remove_bundles([index])
    while _is_reserved(ids.carrier_id(pg.id.hex(), index)):
        if time.monotonic() > deadline + timeout_s:
            raise TimeoutError("Ray still reserves the removed bundle.")
        time.sleep(0.05)


def _resize(timeout_s: float) -> Finding:
    # Preemptible, so that it needs no guarantee.
    pg = rpg.placement_group([], queue=protocol.DEFAULT_QUEUE, preemptible=bool(rpg.queues()))
    try:
        _add_and_remove(pg, timeout_s)
    finally:
        ray.util.remove_placement_group(pg)
    return Finding("resize", "ok", "A bundle was added, ran a task, and was removed.")


def _attempt(check: str, run: Callable[[], Finding], cure: str) -> Finding:
    try:
        return run()
    except (RayError, TimeoutError, ValueError, compat.UnsupportedRayError) as error:
        return Finding(check, "failed", _summary(error), cure)


def findings(timeout_s: float) -> Iterator[Finding]:
    yield _ray_version()
    yield _package(timeout_s)
    endpoints: list[service_pb2.Endpoint] = []

    def service() -> Finding:
        client = session.current().client
        client.patience_s = timeout_s
        client.call(service_pb2.ListGroupsRequest())
        assert client.connection is not None
        endpoints.append(client.connection.endpoint)
        return _service(endpoints[0])

    yield _attempt("service", service, _RESTART)
    if not endpoints:
        yield Finding("network", "skipped", "It needs the service.")
    else:
        yield _attempt("network", lambda: _network(endpoints[0].address, timeout_s), _RESTART)
    yield _attempt("autoscaler", _autoscaler, "Look at: ray status")
    yield _attempt("records", _records, "Look at: ray status")
    if not endpoints:
        yield Finding("resize", "skipped", "It needs the service.")
    else:
        yield _attempt("resize", lambda: _resize(timeout_s), "Read the log of the service's actor.")
