"""How Serve's applications stand, as data and in words."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from ray_pg_resize.bundle import BundleState
from ray_pg_resize.client import remote
from ray_pg_resize.compat import process, serve
from ray_pg_resize.errors import ResizeError
from ray_pg_resize.group import ResizablePlacementGroup
from ray_pg_resize.protos import service_pb2
from ray_pg_resize.serve import discovery
from ray_pg_resize.text import printable, state_counts

COLOURS = {
    **dict.fromkeys(("RUNNING", "HEALTHY"), "green"),
    **dict.fromkeys(("DEPLOY_FAILED", "UNHEALTHY"), "red"),
}


def status_of(described: dict[str, Any], key: str = "status") -> str:
    return str(getattr(described[key], "value", described[key]))


def running_replicas(deployment: dict[str, Any]) -> int:
    return sum(status_of(replica, "state") == "RUNNING" for replica in deployment["replicas"])


def _group(summary: service_pb2.GroupSummary) -> dict[str, Any]:
    pg = ResizablePlacementGroup.from_hex(summary.group.id)
    bundles = pg.bundles()
    waits = any(each.state != BundleState.READY for each in bundles)
    return {
        "id": summary.group.id,
        "name": summary.group.settings.name,
        "summary": state_counts(summary),
        "bundles": [
            {
                "index": each.index,
                "state": each.state.value,
                "resources": each.resources,
                "node_ids": list(each.by_node or filter(None, [each.node_id])),
            }
            for each in bundles
        ],
        "waiting": pg.explain().splitlines() if waits else [],
    }


def _deployment(
    described: dict[str, Any], group: dict[str, Any] | None, own: dict[str, Any] | None
) -> dict[str, Any]:
    """``own`` is what the controller's scheduler says of it."""
    own = own or {}
    ready = {each["index"] for each in (group or {}).get("bundles", ()) if each["state"] == "READY"}
    return {
        "name": described["name"],
        "status": status_of(described),
        "message": described["message"],
        "elastic": bool(own or group),
        "settings": own.get("settings"),
        "overridden": own.get("overridden", []),
        "target_replicas": described["target_num_replicas"],
        "replicas": [
            {
                "id": each["replica_id"],
                "state": status_of(each, "state"),
                "node_id": each.get("node_id"),
                "bundle": own.get("bundles", {}).get(each["replica_id"]),
            }
            for each in described["replicas"]
        ],
        "spares": sorted(ready.intersection(own.get("spares", ()))),
        "group": group,
    }


@remote.on_cluster
def survey() -> dict[str, Any]:
    """Plain data. docs/reference/serve.md lists the keys."""
    process.connect()
    running = serve.controller_id() is not None
    trouble = discovery.why_off() if running else "Serve is not running."
    on, notes = not trouble, [trouble] if trouble else []
    applications, groups = serve.applications(), {}
    scheduled = serve.ask_policy("describe") if on else {}
    try:
        groups = {name: _group(summary) for name, summary in discovery.groups().items() if on}
    except ResizeError as error:
        notes.append(f"Bundles are not shown. {error}")
    if running and not applications:
        notes.append("Serve has no applications.")
    return {
        "running": running,
        "integration": on,
        "notes": notes,
        "applications": [
            {
                "name": name,
                "status": status_of(app),
                "route_prefix": app.get("route_prefix"),
                "message": app["message"],
                "deployments": [
                    _deployment(
                        each,
                        groups.get(discovery.group_name(name, each) or ""),
                        scheduled.get((name, each["name"])),
                    )
                    for each in app["deployments"].values()
                ],
            }
            for name, app in applications.items()
        ],
    }


def replica_counts(deployment: dict[str, Any]) -> str:
    """Of a deployment in a survey."""
    states = Counter(replica["state"].lower() for replica in deployment["replicas"])
    counts = ", ".join(f"{count} {state}" for state, count in states.items()) or "none"
    return f"{counts} ({deployment['target_replicas']} wanted)"


def _heading(name: str, status: str) -> Text:
    return Text.assemble((name, "bold"), "  ", (status, COLOURS.get(status, "yellow")))


def _note(text: str, depth: int) -> Text:
    lines = "\n".join(map(printable, text.strip().splitlines()))
    return Text(textwrap.indent(lines, " " * depth))


def _lines(found: dict[str, Any]) -> Iterator[Text]:
    for note in found["notes"]:
        yield _note(note, 0)
    for app in found["applications"]:
        route = f"  {printable(app['route_prefix'])}" if app["route_prefix"] else ""
        yield _heading(printable(app["name"]), app["status"]).append(route)
        if app["message"]:
            yield _note(app["message"], 2)
        for deployment in app["deployments"]:
            yield _heading(f"  {printable(deployment['name'])}", deployment["status"])
            yield _note(f"replicas: {replica_counts(deployment)}", 4)
            if group := deployment["group"]:
                yield _note(f"bundles:  {group['summary']} in {group['name']}", 4)
                yield from (_note(line, 4) for line in group["waiting"])
            if deployment["message"]:
                yield _note(deployment["message"], 4)


def print_app_status() -> None:
    """Prints each application's and deployment's status, message, replicas and bundles."""
    console = Console(highlight=False, soft_wrap=True)
    for line in _lines(survey()):
        console.print(line)
