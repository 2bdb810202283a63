"""Prints how Serve's applications stand."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from ray_pg_resize.bundle import BundleState, counts_of
from ray_pg_resize.compat import process, serve
from ray_pg_resize.errors import ResizeError
from ray_pg_resize.group import ResizablePlacementGroup
from ray_pg_resize.protos import service_pb2
from ray_pg_resize.serve import discovery
from ray_pg_resize.text import printable, state_counts

_COLOURS = {
    **dict.fromkeys(("RUNNING", "HEALTHY"), "green"),
    **dict.fromkeys(("DEPLOY_FAILED", "UNHEALTHY"), "red"),
}


def status_of(described: dict[str, Any], key: str = "status") -> str:
    return str(getattr(described[key], "value", described[key]))


def running_replicas(deployment: dict[str, Any]) -> int:
    return sum(status_of(replica, "state") == "RUNNING" for replica in deployment["replicas"])


def _heading(name: str, status: str) -> Text:
    return Text.assemble((name, "bold"), "  ", (status, _COLOURS.get(status, "yellow")))


def _note(text: str, depth: int) -> Text:
    lines = "\n".join(map(printable, text.strip().splitlines()))
    return Text(textwrap.indent(lines, " " * depth))


def _deployment_lines(
    app: str, deployment: dict[str, Any], groups: dict[str, service_pb2.GroupSummary]
) -> Iterator[Text]:
    yield _heading(f"  {printable(deployment['name'])}", status_of(deployment))
    states = Counter(status_of(replica, "state").lower() for replica in deployment["replicas"])
    counts = ", ".join(f"{count} {state}" for state, count in states.items()) or "none"
    yield _note(f"replicas: {counts} ({deployment['target_num_replicas']} wanted)", 4)
    if summary := groups.get(discovery.group_name(app, deployment) or ""):
        yield _note(f"bundles:  {state_counts(summary)} in {summary.group.settings.name}", 4)
        bundles = counts_of(summary.bundles_by_state)
        if bundles[BundleState.PENDING] or bundles[BundleState.RESCHEDULING]:
            yield _note(ResizablePlacementGroup.from_hex(summary.group.id).explain(), 4)
    if deployment["message"]:
        yield _note(deployment["message"], 4)


def _lines() -> Iterator[Text]:
    if serve.controller_id() is None:
        yield Text("Serve is not running.")
        return
    if discovery.lacks_integration():
        yield Text(discovery.NOT_ENABLED, "yellow")
    applications, groups = serve.applications(), {}
    if not applications:
        yield Text("Serve has no applications.")
    try:
        groups = discovery.groups()
    except ResizeError as error:
        yield _note(f"Bundles are not shown. {error}", 0)
    for name, app in applications.items():
        route = f"  {printable(app['route_prefix'])}" if app.get("route_prefix") else ""
        yield _heading(printable(name), status_of(app)).append(route)
        if app["message"]:
            yield _note(app["message"], 2)
        for deployment in app["deployments"].values():
            try:
                yield from _deployment_lines(name, deployment, groups)
            except ResizeError as error:
                yield _note(str(error), 4)


def print_app_status() -> None:
    """Prints each application's and deployment's status, message, replicas and bundles."""
    process.connect()
    console = Console(highlight=False, soft_wrap=True)
    for line in _lines():
        console.print(line)
