"""The commands and options for sharing a cluster by priority."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING, Any

import click
from rich.live import Live

import ray_pg_resize as rpg
from ray_pg_resize import jobs
from ray_pg_resize.cli import connection, overview, parsing, render, serve
from ray_pg_resize.cli.options import (
    agreed_drain,
    agrees,
    confirm,
    handle,
    limits,
    on_cluster,
    shares,
    stops,
    waits,
    work_in,
)
from ray_pg_resize.cli.parsing import Parsed
from ray_pg_resize.cli.progress import await_bundles
from ray_pg_resize.protos import records_pb2
from ray_pg_resize.text import bundles_named, group_named, printable, ranges, sharing_in_words

if TYPE_CHECKING:
    from ray_pg_resize.protos import service_pb2

previews = click.option(
    "--dry-run", is_flag=True, help="Only say who would be moved or preempted. Change nothing."
)


def _harm(victims: service_pb2.Victims) -> str:
    verb = "move" if victims.reason == records_pb2.MOVED else "preempt"
    group = group_named(victims.name, victims.group_id, victims.priority, victims.queue)
    return f"{verb} {bundles_named(victims.indexes)} of {group}"


def agree_to_harm(group_id: str, yes: bool, **request: Any) -> None:
    """Asks before growth takes room from work that is running."""
    from ray_pg_resize.client import groups

    if yes:
        return
    answer = groups.preview(group_id, **request)
    if busy := [each for each in answer.victims if each.busy]:
        harm = f"This would {' and '.join(map(_harm, busy))}, where there is work."
    elif answer.unexamined and any(each.group.sharing.preemptible for each in groups.summaries()):
        harm = f"The last {answer.unexamined} were too many to look at, and may preempt work."
    else:
        return
    confirm(f"{harm} Go on?", "Nothing was added. Use --yes.")


def preview(group_id: str, format: str, **request: Any) -> None:
    from ray_pg_resize.client import explain, groups

    answer = groups.preview(group_id, **request)
    if format != "table":
        data = {
            "added": list(answer.added),
            "removed": list(answer.removed),
            "victims": list(map(explain.victims_data, answer.victims)),
            "would_wait": answer.would_wait,
            "unexamined": answer.unexamined,
        }
        return render.dump(data, format)
    changes = ("add", answer.added), ("remove", answer.removed)
    lines = [f"Would {verb} {bundles_named(indexes)}." for verb, indexes in changes if indexes]
    lines += [f"Would {_harm(each)}." for each in answer.victims]
    if answer.added and not answer.victims:
        lines.append("Nobody would be moved or preempted.")
    if answer.would_wait:
        lines.append(f"No room can be made for {answer.would_wait} of them, which would wait.")
    if answer.unexamined:
        lines.append(f"The last {answer.unexamined} were too many to look at.")
    click.echo("\n".join(map(printable, lines)) or "Nothing to change.")


@click.command("set")
@click.argument("group")
@shares
@limits
@on_cluster
def set_sharing(summary: service_pb2.GroupSummary, format: str, **settings: Any) -> None:
    """Change how a group or a job shares the cluster, while it runs."""
    from ray_pg_resize.client import arguments, groups

    given = {name: value for name, value in settings.items() if value is not None}
    if not given:
        raise click.UsageError(
            "Give --priority, --preemptible, --min-bundles, --notice, --queue or --limit."
        )
    if settings.pop("limit") is not None and not jobs.is_a_jobs_own(summary):
        raise click.UsageError("Only a job has a --limit.")
    if "min_bundles" in given and jobs.is_a_jobs_own(summary):
        raise click.UsageError("A job has no --min-bundles.")
    if summary.group.settings.manager:
        if any(settings.pop(name) is not None for name in ("min_bundles", "notice_s", "queue")):
            raise click.UsageError("A Serve deployment takes only --priority and --preemptible.")
        from ray_pg_resize.serve.discovery import deployments_in

        users = deployments_in(summary.group.settings.name)
        typed = click.get_current_context().params["group"]
        return serve.change(users[0] if len(users) == 1 else typed, format, **settings)
    groups.configure(summary.group.id, arguments.sharing(**given))
    summary = connection.find_group(summary.group.id, None)
    if format != "table":
        return render.dump(render.group_data(summary), format)
    click.echo(f"It now has {sharing_in_words(summary.group.sharing)}.")


@click.command()
@click.argument("group")
@click.argument("indexes", metavar="[INDEX]...", type=Parsed(parsing.indexes), nargs=-1)
@click.option("--node", help="Only the READY bundles on this node, by id or address.")
@click.option(
    "--drain",
    type=Parsed(parsing.duration),
    help="Let work finish for up to this long. By default, the group's notice.",
)
@agrees
@waits
@on_cluster
def move(
    summary: service_pb2.GroupSummary,
    indexes: tuple[list[int], ...],
    node: str | None,
    drain: float | None,
    yes: bool,
    format: str,
    wait: bool,
    timeout: float,
) -> None:
    """Move bundles off their nodes. Each drains once its replacement is ready."""
    if not indexes and node is None:
        raise click.UsageError("Say which bundles: by index, or with --node.")
    pg, named = handle(summary), {index for each in indexes for index in each}
    if node is not None:
        there = {b.index for b in pg.bundles(node_id=connection.find_node(node), state="READY")}
        named = there & named if indexes else there
    drain = pg.sharing["notice_s"] if drain is None else drain
    drain = agreed_drain(work_in(pg, named), drain, yes)
    old = sorted(named)
    change = rpg.Resized(pg.move_bundles(old, drain_timeout_s=drain), old)
    if format != "table":
        render.dump(change._asdict(), format)
    else:
        moving = f"Moving {bundles_named(old)}, to be {ranges(change.added)}."
        click.echo(moving if old else "Nothing to change.")
    if wait:
        await_bundles(pg, change, timeout)


def _survey() -> service_pb2.SurveyReply:
    from ray_pg_resize.client import groups

    deadline = time.monotonic() + 5
    # A service that has only just started has yet to read the nodes.
    while not (answer := groups.survey()).nodes and time.monotonic() < deadline:
        time.sleep(0.1)
    return jobs.folded_survey(answer)


@click.command()
@stops
@on_cluster
def top(namespace: str | None, timeout: float, format: str) -> None:
    """Draw who holds each node's devices, the queues, and who waits. A terminal stays live."""
    if namespace is not None:
        raise click.UsageError("top shows the whole cluster, so it takes no --namespace.")
    connection.summaries(None)  # It says so if the service has been stopped.
    console, deadline = render.console(), time.monotonic() + timeout
    if format != "table":
        return render.dump(overview.data(_survey(), rpg.queues()), format)
    marks = overview.Marks()
    if not console.is_terminal:
        return console.print(overview.picture(_survey(), rpg.queues(), marks))
    with contextlib.suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) as live:
        while True:
            most = max((console.height - 10) // 3, 1)
            live.update(overview.picture(_survey(), rpg.queues(), marks, most), refresh=True)
            if time.monotonic() >= deadline:
                return
            time.sleep(0.5)
