"""The whole cluster at a glance: who holds each node's devices, and who waits."""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ray_pg_resize.cli import render
from ray_pg_resize.protos import records_pb2, service_pb2
from ray_pg_resize.text import printable, ranges, sharing_in_words, state_counts

_COLOURS = ("cyan", "green", "yellow", "magenta", "blue", "red")
_MOST_BLOCKS = 32
_DEVICES = ("GPU", "TPU", "neuron_cores", "NPU", "HPU", "CPU")
_KEY = "A letter is one device, in lower case while it drains.  # other work  . free"


class Marks:
    """Each group keeps its letter and colour from one picture to the next."""

    def __init__(self) -> None:
        self._given: dict[str, tuple[str, str]] = {}
        self._next = zip(itertools.cycle(string.ascii_uppercase), itertools.cycle(_COLOURS))

    def of(self, group_id: str) -> tuple[str, str]:
        if group_id not in self._given:
            self._given[group_id] = next(self._next)
        return self._given[group_id]


def _live(answer: service_pb2.SurveyReply) -> dict[str, service_pb2.GroupSummary]:
    live = [each for each in answer.groups if each.group.state != records_pb2.GroupRecord.REMOVED]
    live.sort(key=lambda each: (-each.group.sharing.priority, each.group.settings.name))
    return {each.group.id: each for each in live}


def data(answer: service_pb2.SurveyReply, queues: Mapping[str, Any]) -> dict[str, Any]:
    groups = _live(answer)
    return {
        "nodes": [
            {
                "id": node.id,
                "draining": node.draining,
                "cordoned": node.cordoned,
                "total": dict(node.total),
                "free": dict(node.free),
                "held": {
                    each.group_id: {
                        "resources": dict(each.resources),
                        "draining": dict(each.draining),
                    }
                    for each in node.shares
                },
            }
            for node in answer.nodes
        ],
        "groups": list(map(render.group_data, groups.values())),
        "queues": render.queues_data(queues),
        "queue": [
            {
                "group_id": each.group_id,
                "priority": groups[each.group_id].group.sharing.priority,
                "bundles": list(each.indexes),
                "resources": dict(each.resources),
                "waited_s": each.waited_s,
                "displaced": each.displaced,
                "room_is_being_made": each.preempts,
            }
            for each in answer.queue
        ],
    }


def _device(node: service_pb2.NodeUse) -> str | None:
    return next((name for name in _DEVICES if node.total.get(name)), None)


def _devices(node: service_pb2.NodeUse, device: str, marks: Marks) -> Text:
    """A block for each, or for several if there are many. It shows who has its middle."""
    total, spans = node.total[device], []
    for share in node.shares:
        letter, colour = marks.of(share.group_id)
        draining = share.draining.get(device, 0)
        spans.append((share.resources.get(device, 0) - draining, letter, f"black on {colour}"))
        spans.append((draining, letter.lower(), colour))
    other = total - node.free.get(device, 0) - sum(span[0] for span in spans)
    spans += [(max(other, 0), "#", ""), (math.inf, ".", "dim")]
    ends = list(itertools.accumulate(span[0] for span in spans))
    blocks, text = min(math.ceil(total), _MOST_BLOCKS), Text()
    for block in range(blocks):
        middle = (block + 0.5) * total / blocks
        _, letter, style = next(s for s, end in zip(spans, ends, strict=True) if end >= middle)
        text.append(letter, style)
    return text


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _shortened(table: Table, count: int) -> RenderableType:
    more = count - table.row_count
    return Group(table, Text(f"and {more} more")) if more else table


def _title(summary: service_pb2.GroupSummary, marks: Marks) -> Text:
    letter, colour = marks.of(summary.group.id)
    name = printable(summary.group.settings.name) or summary.group.id[:12]
    return Text.assemble((letter, f"black on {colour}"), " ", name)


def _waiting(
    answer: service_pb2.SurveyReply,
    groups: Mapping[str, service_pb2.GroupSummary],
    marks: Marks,
    most: int | None,
) -> RenderableType:
    if not answer.queue:
        return Text("Nothing is waiting.")
    table = _table("WAITING", "PRIORITY", "BUNDLES", "NEED", "WAITED", "")
    for each in answer.queue[:most]:
        summary = groups[each.group_id]
        cells = (
            str(summary.group.sharing.priority),
            ranges(each.indexes),
            render.shape(dict(sorted(each.resources.items()))),
            f"{each.waited_s:.0f} s",
            "room is being made" if each.preempts else "displaced" * each.displaced,
        )
        table.add_row(_title(summary, marks), *map(Text, cells))
    return _shortened(table, len(answer.queue))


def picture(
    answer: service_pb2.SurveyReply,
    queues: Mapping[str, Any],
    marks: Marks,
    most: int | None = None,
) -> RenderableType:
    """With at most that many nodes, groups, queues and waiting batches each."""
    groups, legend = _live(answer), _table("GROUP", "BUNDLES", "SHARING")
    for summary in list(groups.values())[:most]:
        notes = state_counts(summary), sharing_in_words(summary.group.sharing)
        legend.add_row(_title(summary, marks), *map(Text, notes))
    rows = [(node, name) for name in _DEVICES for node in answer.nodes if _device(node) == name]
    nodes = _table("NODE", "DEVICES", "FREE")
    for node, device in rows[:most]:
        free = f"{node.free.get(device, 0):g} of {node.total[device]:g} {device}"
        title = node.id[:8] + (" (drain-node)" if node.cordoned else " (draining)" * node.draining)
        nodes.add_row(Text(title), _devices(node, device, marks), Text(free))
    listed = render.queue_listing(dict(list(queues.items())[:most]))
    return Group(
        _shortened(nodes, len(rows)),
        Text(f"{_KEY}\n", "dim"),
        _shortened(legend, len(groups)) if groups else Text("No resizable groups."),
        Text(),
        Group(listed, Text()) if queues else Group(),
        _waiting(answer, groups, marks, most),
    )
