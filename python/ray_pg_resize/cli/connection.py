"""Finds the cluster, and a group or a node in it."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
from typing import TYPE_CHECKING

import click

from ray_pg_resize import jobs
from ray_pg_resize.cli.quiet import starting_ray
from ray_pg_resize.protocol import JOB_VARIABLE

if TYPE_CHECKING:
    from ray_pg_resize.protos import service_pb2

_SHORTEST_ID = 6
#: Of the groups that the command creates.
DEFAULT_NAMESPACE = "default"


def connect(address: str | None, namespace: str | None) -> None:
    """Joins as a job, and never starts a cluster."""
    address = (address or "").strip() or "auto"
    over_client = address.startswith("ray://")
    if ("://" in address and not over_client) or address == "local":
        raise click.ClickException(
            f"The address must be a GCS's, such as 10.0.0.1:6379, or a Ray Client server's, "
            f"such as ray://10.0.0.1:10001, not {address!r}."
        )
    os.environ.setdefault("RAY_SCHEDULER_EVENTS", "0")
    os.environ.pop(JOB_VARIABLE, None)  # It is no job that anyone should see.
    import ray

    try:
        from ray_pg_resize.compat import process
    except ImportError as unsupported:
        raise click.ClickException(str(unsupported)) from None

    logging.getLogger("ray").setLevel(logging.CRITICAL)
    try:
        gcs = address if over_client else process.find_gcs_address(address)
        if gcs is None:
            raise click.ClickException("No Ray cluster is running here. Name one with --address.")
        # Ray itself would keep trying for minutes.
        host, _, port = gcs.removeprefix("ray://").rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        with starting_ray():
            ray.init(
                address=gcs,
                namespace=namespace or DEFAULT_NAMESPACE,
                logging_level=logging.CRITICAL,
                log_to_driver=False,
            )
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        why = str(error).strip().partition("\n")[0]
        raise click.ClickException(f"Cannot reach a Ray cluster at {address!r}: {why}") from None


def summaries(namespace: str | None) -> list[service_pb2.GroupSummary]:
    from ray_pg_resize.client import groups, launch

    if launch.was_stopped():
        raise click.ClickException(
            "The service has been stopped. Start it with: ray-pg-resize restart-service"
        )
    listed = jobs.folded(groups.summaries())
    found = [each for each in listed if namespace in (None, each.group.settings.ray_namespace)]
    return sorted(found, key=lambda each: (each.group.settings.name, each.group.id))


def _matching(name_or_id: str, namespace: str | None) -> list[service_pb2.GroupSummary]:
    groups = summaries(namespace)
    found = [each for each in groups if name_or_id and each.group.settings.name == name_or_id]
    if not found and len(name_or_id) >= _SHORTEST_ID:
        found = [each for each in groups if each.group.id.startswith(name_or_id.lower())]
    return found


def _serves(name: str) -> list[service_pb2.GroupSummary]:
    with contextlib.suppress(ImportError):  # Serve is not installed.
        from ray_pg_resize.serve import discovery

        if (found := discovery.groups_named(name)) == []:
            raise click.ClickException(
                f"Serve's {name!r} has no resizable group. See: ray-pg-resize serve status"
            )
        return sorted(found or (), key=lambda each: each.group.settings.name)
    return []


def _the_only(
    name: str, found: list[service_pb2.GroupSummary], cure: str
) -> service_pb2.GroupSummary:
    if found[1:]:
        choices = ", ".join(
            f"{g.group.id[:12]} in {g.group.settings.ray_namespace!r}" for g in found
        )
        raise click.ClickException(f"{name!r} could be any of {choices}. Give {cure}, or the id.")
    return found[0]


def find_groups(name: str, namespace: str | None) -> list[service_pb2.GroupSummary]:
    """A group, or else those of a Serve application or of APP/DEPLOYMENT."""
    if found := _matching(name, namespace):
        return [_the_only(name, found, "--namespace")]
    if found := _serves(name):
        return found
    where = "" if namespace is None else f" in namespace {namespace!r}"
    raise click.ClickException(
        f"There is no resizable placement group {name!r}{where}. See: ray-pg-resize list"
    )


def with_members(found: list[service_pb2.GroupSummary]) -> list[service_pb2.GroupSummary]:
    """A job is followed by its own placement groups."""
    from ray_pg_resize.client import groups

    if not any(map(jobs.is_a_jobs_own, found)):
        return found
    return [*found, *jobs.members(found[0], groups.summaries())]


def find_group(name: str, namespace: str | None) -> service_pb2.GroupSummary:
    return _the_only(name, find_groups(name, namespace), "APP/DEPLOYMENT")


def find_node(id_or_address: str) -> str:
    import ray

    typed = id_or_address.strip().lower()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    found = [
        node["NodeID"]
        for node in nodes
        if typed in (node["NodeManagerAddress"], node["NodeManagerHostname"].lower())
        or (len(typed) >= _SHORTEST_ID and node["NodeID"].startswith(typed))
    ]
    if len(found) != 1:
        problem = "Several nodes match" if found else "No live node matches"
        raise click.ClickException(f"{problem} {id_or_address!r}. Give the id that `show` prints.")
    return str(found[0])
