"""The commands for whoever is on call: the history, and emptying nodes."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import click

import ray_pg_resize as rpg
from ray_pg_resize.cli import connection, parsing, render
from ray_pg_resize.cli.options import agrees, confirm, on_cluster, waits
from ray_pg_resize.cli.parsing import Parsed
from ray_pg_resize.text import bundles_named, group_named, printable

_OUTLOOKS = {
    "MOVES": "will move",
    "DRAINS": "will go at the end of a drain that has begun",
    "NO_ROOM": "will stay until there is room elsewhere",
    "NOT_READY": "will move once ready",
    "STRICT_PACK": "cannot be moved, because the group is STRICT_PACK",
    "SELECTOR": "cannot be moved, because the label selector allows no other node",
}
_BOUND = "STRICT_PACK", "SELECTOR"
_MOST_NAMED = 10


def _history_of(name: str, namespace: str | None, **filters: Any) -> list[rpg.HistoryEntry]:
    if namespace is not None:
        with contextlib.suppress(click.ClickException):  # A removed group has only its name.
            groups = connection.find_groups(name, namespace)
            found = [entry for each in groups for entry in rpg.history(each.group.id, **filters)]
            return sorted(found, key=lambda entry: entry.time)
    if rpg.history(name):
        return rpg.history(name, **filters)
    # A deployment that has been deleted is known only by the names of its groups.
    start, ids = f"serve/{quote(name)}/", set()
    try:
        ids = {each.group.id for each in connection.find_groups(name, None)}
    except click.ClickException:
        if not any((entry.group_name or "").startswith(start) for entry in rpg.history()):
            raise click.ClickException(f"The history has nothing of a group {name!r}.") from None
    return [
        entry
        for entry in rpg.history(**filters)
        if entry.group_id in ids or (entry.group_name or "").startswith(start)
    ]


def _entry_data(entry: rpg.HistoryEntry) -> dict[str, Any]:
    return {
        **dataclasses.asdict(entry),
        "reason": entry.reason and entry.reason.value,
        "settings": entry.settings and render.settings_data(entry.settings),
    }


@click.command()
@click.argument("name", metavar="[GROUP]", required=False)
@click.option(
    "--since", type=Parsed(parsing.moment), help="An age such as 30m, or a date and time."
)
@click.option("--actor", metavar="ID", help="Only what ended this actor.")
@click.option("--queue", help="Only what happened to this queue and its groups.")
@on_cluster
def history(
    namespace: str | None,
    name: str | None,
    since: float | None,
    actor: str | None,
    queue: str | None,
    format: str,
) -> None:
    """Say what happened to bundles and their actors, when, and for whom."""
    connection.summaries(None)  # It says so if the service has been stopped.
    if name is not None:
        entries = _history_of(name, namespace, since=since, actor_id=actor, queue=queue)
    elif namespace is None:
        entries = rpg.history(since=since, actor_id=actor, queue=queue)
    else:
        raise click.UsageError("--namespace is for finding a GROUP.")
    if format != "table":
        return render.dump(list(map(_entry_data, entries)), format)
    click.echo("\n".join(map(str, entries)) or "The history has nothing that matches.")


def _occupant(each: dict[str, Any]) -> str:
    group = group_named(each["name"], each["group_id"], each["priority"])
    return f"{bundles_named(each['bundles'])} of {group}"


def _outlooks(groups: list[dict[str, Any]]) -> Iterator[str]:
    for each in groups:
        yield f"B{_occupant(each)[1:]} {_OUTLOOKS[each['outlook']]}."


def _in_words(report: dict[str, Any]) -> Iterator[str]:
    yield from _outlooks(report["groups"]) if report["groups"] else ["No bundle is on the node."]
    others = {
        "actors": [
            a["name"] or f"{a['class_name']} {a['actor_id'][:12]}" for a in report["actors"]
        ],
        "native groups": [g["name"] or g["group_id"][:12] for g in report["native_groups"]],
    }
    for kind, names in others.items():
        if names:
            more = len(names) - _MOST_NAMED
            listed = ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
            yield f"These {kind} are outside resizable groups, and cannot be moved: {listed}."


def _agreed_drain(groups: list[dict[str, Any]], drain: float | None) -> float | None:
    spared = _BOUND if drain is not None else (*_BOUND, "DRAINS")
    busy = [each for each in groups if each["busy"] and each["outlook"] not in spared]
    if not busy or drain == math.inf:
        return math.inf  # Work may start this very moment, and nobody has agreed to kill it.
    limit = "its group's notice" if drain is None else f"{drain:g} s"
    confirm(
        f"There is work in {', '.join(map(_occupant, busy))}. "
        f"Kill what has not finished in {limit}?",
        "The node was not drained. Use --drain inf, or --yes.",
    )
    return drain


def _await_empty(node_id: str, timeout_s: float) -> None:
    from ray_pg_resize.operating import occupants

    deadline, said = time.monotonic() + timeout_s, set()
    while left := occupants(node_id, None, dry_run=True):
        stuck, late = all(each["outlook"] in _BOUND for each in left), time.monotonic() >= deadline
        if stuck or late:
            why = "The node is not empty." if stuck else f"Not done after {timeout_s:g} s."
            lines = [f"{why} It stays drained.", *_outlooks(left)]
            raise click.ClickException("\n".join(map(printable, lines)))
        slow = [each for each in left if each["outlook"] == "NO_ROOM" or each["busy"]]
        for line in _outlooks(slow):
            if line not in said:
                said.add(line)
                click.echo(printable(line), err=True)
        time.sleep(0.25)
    click.echo("No bundle is left on the node.", err=True)


@click.command("drain-node")
@click.argument("node")
@click.option(
    "--drain",
    type=Parsed(parsing.duration),
    help="Let work finish for up to this long. By default, each group's notice.",
)
@click.option("--dry-run", is_flag=True, help="Only say what would move. Change nothing.")
@agrees
@waits
@on_cluster
def drain_node(
    namespace: str | None,
    node: str,
    drain: float | None,
    dry_run: bool,
    yes: bool,
    format: str,
    wait: bool,
    timeout: float,
) -> None:
    """Keep new bundles off a node, and move every group's off it."""
    from ray_pg_resize.operating import occupants

    if namespace is not None:
        raise click.UsageError("A node is drained for every namespace, so give no --namespace.")
    node_id = connection.find_node(node)
    if not (yes or dry_run):
        drain = _agreed_drain(occupants(node_id, None, dry_run=True), drain)
    report = rpg.drain_node(node_id, drain_timeout_s=drain, dry_run=dry_run)
    if format != "table":
        render.dump(report, format)
    else:
        first = "If the node were drained:" if dry_run else f"Draining node {node_id[:8]}."
        first += " No work will be killed." * (drain == math.inf and not dry_run)
        click.echo("\n".join(map(printable, [first, *_in_words(report)])))
    if wait and not dry_run:
        _await_empty(node_id, timeout)


@click.command("resume-node")
@click.argument("node")
@on_cluster
def resume_node(namespace: str | None, node: str, format: str) -> None:
    """Let a drained node take bundles again."""
    node_id = connection.find_node(node)
    was_drained = rpg.resume_node(node_id)
    if format != "table":
        return render.dump({"node_id": node_id, "was_drained": was_drained}, format)
    click.echo(f"Node {node_id[:8]} {'takes bundles again' if was_drained else 'was not drained'}.")
