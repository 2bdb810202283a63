"""Draws groups for people, and describes them for programs. Names are text, never markup."""

from __future__ import annotations

import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click
import yaml
from rich import box
from rich.console import Console, Group, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from ray_pg_resize.bundle import Bundle, counts_of, settings_of
from ray_pg_resize.protocol import DEFAULT_QUEUE
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.text import printable, ranges, sharing_in_words, state_counts, waiting_work

COLOURS = {
    "READY": "green",
    "PENDING": "yellow",
    "RESCHEDULING": "red",
    "DRAINING": "magenta",
    "REMOVED": "dim",
}
_MOST_BLOCKS = 8
_ENDLESS = 1 << 20


def console() -> Console:
    """Lines are wrapped only on a terminal."""
    screen = Console(highlight=False, markup=False, emoji=False)
    if not screen.is_terminal:
        screen.width = _ENDLESS
    return screen


def print_whole(table: Table) -> None:
    """A line for each row, however long, so that names can be copied and searched for."""
    screen = console()
    screen.width = screen.measure(table, options=screen.options.update_width(_ENDLESS)).maximum
    screen.print(table)


def dump(data: Any, format: str, *, streaming: bool = False) -> None:
    if format == "json":
        click.echo(json.dumps(data, indent=None if streaming else 2))
    else:
        click.echo(yaml.safe_dump(data, sort_keys=False, explicit_start=streaming), nl=False)


def settings_data(settings: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no infinity."""
    return {name: None if value == math.inf else value for name, value in settings.items()}


def group_data(summary: service_pb2.GroupSummary) -> dict[str, Any]:
    group = summary.group
    return {
        "id": group.id,
        "name": group.settings.name,
        "namespace": group.settings.ray_namespace,
        "strategy": records_pb2.Strategy.Name(group.settings.strategy),
        "state": records_pb2.GroupRecord.State.Name(group.state),
        "manager": group.settings.manager or None,
        "job_id": group.settings.job_id,
        "resources": dict(sorted(summary.held.items())),
        **settings_data(settings_of(group.sharing)),
        "bundles_by_state": {
            state.value: count for state, count in counts_of(summary.bundles_by_state).items()
        },
        "waiting": {"tasks": summary.waiting.tasks, "actors": summary.waiting.actors},
    }


def queues_data(queues: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {name: settings_data(each) for name, each in queues.items()}


def bundle_data(bundle: Bundle) -> dict[str, Any]:
    data = {**dataclasses.asdict(bundle), "state": bundle.state.value}
    data["drain_reason"] = bundle.drain_reason and bundle.drain_reason.value
    rare = ("placed_anew", "drain_reason", "deadline", "by_node")
    return {name: value for name, value in data.items() if value is not None or name not in rare}


def drain_note(bundle: Bundle) -> str:
    return bundle.drain_reason.lower() if bundle.drain_reason in ("PREEMPTED", "MOVED") else ""


def _amount(name: str, amount: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB")):
        if name.endswith("memory") and amount >= 1024**power:
            return f"{amount / 1024**power:.4g}{unit}"
    return f"{amount:.14g}"


def shape(resources: Mapping[str, float]) -> str:
    return printable(",".join(f"{name}={_amount(name, n)}" for name, n in resources.items()))


def listing(summaries: Sequence[service_pb2.GroupSummary]) -> Table:
    headings = "ID", "NAME", "NAMESPACE", "STRATEGY", "BUNDLES", "RESOURCES", "PRIORITY", "OWNER"
    in_queues = any(each.group.sharing.queue for each in summaries)
    table = Table(*headings, *["QUEUE"] * in_queues, box=None, pad_edge=False)
    for summary in summaries:
        data = group_data(summary)
        # A job that names no namespace gets a long random one.
        namespace = (
            data["namespace"] if len(data["namespace"]) < 36 else data["namespace"][:8] + "…"
        )
        cells = (
            data["id"][:12],
            data["name"] or "-",
            namespace,
            data["strategy"],
            state_counts(summary),
            shape(data["resources"]) or "-",
            f"{data['priority']}{', preemptible' * data['preemptible']}",
            data["manager"] or f"job {data['job_id']}",
            *[data.get("queue", DEFAULT_QUEUE)] * in_queues,
        )
        table.add_row(*(Text(printable(cell)) for cell in cells))
    return table


def queue_listing(queues: Mapping[str, Mapping[str, Any]]) -> Table:
    columns = "guarantee", "limit", "share", "held", "borrowed", "waiting"
    table = Table(
        "QUEUE",
        "RESOURCE",
        *map(str.upper, columns),
        "WEIGHT",
        "PRIORITY",
        box=None,
        pad_edge=False,
    )
    for name, queue in queues.items():
        for resource in queue["share"] or ["-"]:
            amounts = (queue[column].get(resource) for column in columns)
            cells = ("-" if n is None else _amount(resource, round(n, 2)) for n in amounts)
            row = name, resource, *cells, f"{queue['weight']:g}", str(queue["priority"])
            table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _rows(bundles: Sequence[Bundle], notes: Mapping[int, str], shape_width: int) -> Table:
    alike: defaultdict[tuple[str, str, str], list[int]] = defaultdict(list)
    for bundle in bundles:
        idle = drain_note(bundle) or ("idle" if bundle.idle and bundle.node_id else "")
        if bundle.by_node:
            idle = f"{idle} on {len(bundle.by_node)} nodes".strip()
        alike[bundle.state.value, shape(bundle.resources), notes.get(bundle.index, idle)].append(
            bundle.index
        )
    rows = Table.grid(padding=(0, 2))
    for width in (_MOST_BLOCKS + 1, 8, 12, shape_width, 0):
        rows.add_column(min_width=width, overflow="fold")
    for (state, resources, note), indexes in alike.items():
        blocks = "■" * min(len(indexes), _MOST_BLOCKS) + "…" * (len(indexes) > _MOST_BLOCKS)
        colour = COLOURS[state]
        cells = (
            (blocks, colour),
            (ranges(indexes), ""),
            (state, colour),
            (resources, ""),
            (note, ""),
        )
        rows.add_row(*(Text(*cell) for cell in cells))
    return rows


def picture(
    heading: str,
    bundles: Sequence[Bundle],
    nodes: Mapping[str, str],
    notes: Mapping[int, str] | None = None,
) -> RenderableType:
    """A box for each node, titled as ``nodes`` says, and one for the bundles that wait."""
    by_node: dict[str | None, list[Bundle]] = {node_id: [] for node_id in nodes}
    for bundle in sorted(bundles, key=lambda each: each.node_id is None):
        shares: dict[Any, dict[str, float]] = bundle.by_node or {bundle.node_id: bundle.resources}
        for node_id, share in shares.items():
            by_node.setdefault(node_id, []).append(dataclasses.replace(bundle, resources=share))
    # The same in every box, so that the columns line up.
    shape_width = min(max((len(shape(each.resources)) for each in bundles), default=0), 30)
    expand = console().is_terminal
    boxes: list[RenderableType] = [Text(printable(heading), "bold")]
    for node_id, own in by_node.items():
        title = nodes.get(node_id, f"node {node_id[:8]}") if node_id else "waiting for room"
        title += " (draining)" * any(bundle.node_draining for bundle in own)
        body = _rows(own, notes or {}, shape_width) if own else Text("no bundles", "dim")
        frame = box.ROUNDED if node_id else box.ASCII
        boxes.append(
            Panel(body, frame, title=Text(printable(title)), title_align="left", expand=expand)
        )
    return Group(*boxes, *([] if by_node else [Text("no bundles", "dim")]))


def heading(summary: service_pb2.GroupSummary) -> str:
    data = group_data(summary)
    waiting = waiting_work(summary.waiting)
    sharing = sharing_in_words(summary.group.sharing) * bool(
        data["priority"] or data["preemptible"] or "queue" in data or "limit" in data
    )
    parts = (
        data["name"],
        data["id"][:12],
        data["strategy"],
        sharing,
        waiting and f"{waiting} waiting",
    )
    return "  ".join(filter(None, parts))


def node_titles(bundles: Iterable[Bundle]) -> dict[str, str]:
    import ray

    used = {node_id for each in bundles for node_id in each.by_node or [each.node_id]}
    return {
        node["NodeID"]: f"node {node['NodeID'][:8]}  {node['NodeManagerAddress']}"
        for node in sorted(ray.nodes(), key=lambda node: node["NodeID"])
        if node["NodeID"] in used
    }
