"""The commands. Ray is imported only once a command runs, so that --help is quick."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import click
from rich.live import Live

import ray_pg_resize as rpg
from ray_pg_resize.cli import (
    connection,
    lifetimes,
    operating,
    parsing,
    queues,
    render,
    running,
    serve,
    sharing,
    upgrading,
)
from ray_pg_resize.cli.options import (
    agreed_drain,
    agrees,
    conclude,
    handle,
    on_cluster,
    selects,
    shrinks,
    stops,
    waits,
    work_in,
)
from ray_pg_resize.cli.parsing import Parsed
from ray_pg_resize.cli.progress import await_bundles
from ray_pg_resize.text import printable, ranges, state_counts

if TYPE_CHECKING:
    from ray_pg_resize.protos import service_pb2

_MOST_OF_A_JOB = 10


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ray-pg-resize")
def main() -> None:
    """See and resize Ray placement groups while their work keeps running.

    GROUP is a group's name, the start of its id, a job's id, a Serve application's name, or
    APP/DEPLOYMENT. A BUNDLE is written CPU=2,GPU=1,memory=4GiB or as JSON.
    """


for command in (
    lifetimes.create,
    lifetimes.delete,
    operating.history,
    operating.drain_node,
    operating.resume_node,
    queues.queues,
    queues.usage,
    running.run,
    sharing.set_sharing,
    sharing.move,
    sharing.top,
    serve.serve,
    upgrading.restart_service,
):
    main.add_command(command)


@main.command("list")
@on_cluster
def list_groups(namespace: str | None, format: str) -> None:
    """List the resizable groups and the jobs, with their resources, priorities and owners."""
    summaries = connection.summaries(namespace)
    if format != "table":
        render.dump([render.group_data(each) for each in summaries], format)
    elif summaries:
        render.print_whole(render.listing(summaries))
    else:
        click.echo("No resizable groups.")


@main.command()
@click.argument("groups", metavar="GROUP")
@on_cluster
def show(summaries: list[service_pb2.GroupSummary], format: str) -> None:
    """Draw a group's bundles on their nodes, or those of a Serve application.

    It also counts the tasks and actors that wait for room in any bundle.
    """
    described = []
    for summary in connection.with_members(summaries):
        bundles = handle(summary).bundles()
        if format != "table":
            data = [render.bundle_data(each) for each in bundles]
            described.append({**render.group_data(summary), "bundles": data})
        else:
            nodes = render.node_titles(bundles)
            render.console().print(render.picture(render.heading(summary), bundles, nodes))
    if described:
        render.dump(described if described[1:] else described[0], format)


@main.command()
@click.argument("group")
@click.argument(
    "bundles", metavar="BUNDLE...", type=Parsed(parsing.bundle), nargs=-1, required=True
)
@click.option("--count", "-n", type=click.IntRange(1, 10_000), default=1, help="Of each bundle.")
@selects
@sharing.previews
@agrees
@waits
@on_cluster
def add(
    summary: service_pb2.GroupSummary,
    bundles: tuple[dict[str, float], ...],
    count: int,
    selector: dict[str, str] | None,
    dry_run: bool,
    yes: bool,
    **output: Any,
) -> None:
    """Add bundles, which are placed together or not at all."""
    from ray_pg_resize.client import arguments

    pg, batch = handle(summary), [each for each in bundles for _ in range(count)]
    selectors = [selector or {}] * len(batch)
    request = {"bundles": arguments.bundle_specs(batch, selectors)}
    if dry_run:
        return sharing.preview(summary.group.id, output["format"], add=request)
    sharing.agree_to_harm(summary.group.id, yes, add=request)
    added = pg.add_bundles(batch, bundle_label_selector=selectors)
    conclude(pg, rpg.Resized(added, []), **output)


@main.command()
@click.argument("group")
@click.argument("indexes", metavar="[INDEX]...", type=Parsed(parsing.indexes), nargs=-1)
@click.option("--node", help="Only the bundles on this node, by id or address.")
@click.option("--idle", is_flag=True, help="Only the bundles with no actor or task.")
@shrinks
@waits
@on_cluster
def remove(
    summary: service_pb2.GroupSummary,
    indexes: tuple[list[int], ...],
    node: str | None,
    idle: bool,
    drain: float | None,
    yes: bool,
    **output: Any,
) -> None:
    """Remove the bundles that match all that is given. An INDEX may be a range: 2-5."""
    if not indexes and node is None and not idle:
        raise click.UsageError("Say which bundles: by index, with --node, or with --idle.")
    pg, named = handle(summary), {index for each in indexes for index in each}
    node_id = None if node is None else connection.find_node(node)
    bundles = pg.bundles(node_id=node_id, idle=idle or None)
    chosen = [each for each in bundles if not indexes or each.index in named]
    # The service refuses the whole call if it has never had one of these.
    unknown = sorted(index for index in named if index >= summary.group.next_index)[:1]
    busy = ranges(each.index for each in chosen if not each.idle and not unknown)
    drain = agreed_drain(busy and f"There is work in bundle {busy}.", drain, yes)
    pg.remove_bundles([*chosen, *unknown], drain_timeout_s=drain)
    conclude(pg, rpg.Resized([], [each.index for each in chosen]), **output)


@main.command()
@click.argument("group")
@click.argument("count", type=int)
@click.argument("bundle", type=Parsed(parsing.bundle), required=False)
@selects
@sharing.previews
@shrinks
@waits
@on_cluster
def resize(
    summary: service_pb2.GroupSummary,
    count: int,
    bundle: dict[str, float] | None,
    selector: dict[str, str] | None,
    dry_run: bool,
    drain: float | None,
    yes: bool,
    **output: Any,
) -> None:
    """Reach COUNT bundles of a shape, or of the group's only shape."""
    from ray_pg_resize.client import arguments

    request = arguments.count_of(count, bundle, selector)
    if dry_run:
        return sharing.preview(summary.group.id, output["format"], resize=request)
    sharing.agree_to_harm(summary.group.id, yes, resize=request)
    pg = handle(summary)
    shape = bundle and {name: amount for name, amount in bundle.items() if amount}
    working = [each for each in pg.bundles() if each.state != "DRAINING"]
    busy = sum(not each.idle and shape in (None, each.resources) for each in working)
    at_risk = (
        f"There is work in {busy} bundles, and only {count} will stay." if busy > count >= 0 else ""
    )
    drain = agreed_drain(at_risk, drain, yes)
    conclude(pg, pg.resize(count, bundle, label_selector=selector, drain_timeout_s=drain), **output)


@main.command()
@click.argument("group")
@click.argument(
    "indexes", metavar="INDEX...", type=Parsed(parsing.indexes), nargs=-1, required=True
)
@click.option("--to", metavar="GROUP", required=True, help="The group that gets the bundles.")
@shrinks
@waits
@on_cluster
def transfer(
    summary: service_pb2.GroupSummary,
    indexes: tuple[list[int], ...],
    to: str,
    drain: float | None,
    yes: bool,
    format: str,
    wait: bool,
    timeout: float,
) -> None:
    """Transfer bundles to another group, without releasing their room. An INDEX may be a range."""
    pg, named = handle(summary), sorted({index for each in indexes for index in each})
    receiver = handle(connection.find_group(to, click.get_current_context().params["namespace"]))
    drain = agreed_drain(work_in(pg, named), drain, yes)
    added = pg.transfer_bundles(named, to=receiver, drain_timeout_s=drain)
    if format != "table":
        render.dump(rpg.Resized(added, named)._asdict(), format)
    else:
        click.echo(f"Transferring {ranges(named)}, to be {ranges(added)} of {printable(to)}.")
    if wait:
        await_bundles(receiver, rpg.Resized(added, []), timeout)


@main.command()
@click.argument("groups", metavar="GROUP")
@on_cluster
def explain(summaries: list[service_pb2.GroupSummary], format: str) -> None:
    """Say why each waiting bundle waits, who has its room, and what holds each drain."""
    members = connection.with_members(summaries)[len(summaries) :]
    unsettled = [each for each in members if each.wanted or "draining" in state_counts(each)]
    summaries = summaries + unsettled[:_MOST_OF_A_JOB]
    found = [{"id": each.group.id, **handle(each).explain(as_data=True)} for each in summaries]
    if format != "table":
        return render.dump(found if found[1:] else found[0], format)
    for summary, each in zip(summaries, found, strict=True):
        heading = [f"{summary.group.settings.name or summary.group.id[:12]}:"] * bool(found[1:])
        render.console().print("\n".join(map(printable, heading + each["explanation"])))


@main.command()
@click.argument("group")
@stops
@on_cluster
def watch(summary: service_pb2.GroupSummary, timeout: float, format: str) -> None:
    """Keep the picture of `show` live. In a pipe, or as JSON or YAML, print each event."""
    pg, console = handle(summary), render.console()
    try:
        if format == "table" and console.is_terminal:
            return _watch_picture(summary, time.monotonic() + timeout)
        for event in pg.watch(timeout_s=timeout):
            if format != "table":
                render.dump(
                    {"time": time.time(), **render.bundle_data(event)}, format, streaming=True
                )
            else:
                where = f" on {event.node_id[:8]}" if event.node_id else ""
                shape = render.shape(event.resources)
                why = f" ({note})" if (note := render.drain_note(event)) else ""
                click.echo(
                    f"{time.strftime('%H:%M:%S')}  "
                    f"{event.version}: bundle {event.index} {shape} {event.state}{where}{why}"
                )
    except KeyboardInterrupt:
        pass  # It is how a watch usually ends.


def _watch_picture(summary: service_pb2.GroupSummary, deadline: float) -> None:
    import ray

    pg = handle(summary)
    with Live(console=render.console(), auto_refresh=False) as live:
        while True:
            # Being idle is no event, so this reads the whole group a few times a second.
            bundles, heading = pg.bundles(), render.heading(summary)
            removed = not bundles and ray.util.placement_group_table(pg)["state"] == "REMOVED"
            heading += f"{'  was removed' * removed}  {time.strftime('%H:%M:%S')}"
            live.update(render.picture(heading, bundles, render.node_titles(bundles)), refresh=True)
            if removed or time.monotonic() >= deadline:
                return
            time.sleep(0.3)


@main.command()
@click.option(
    "--timeout", type=Parsed(parsing.duration), default="30", help="For each step of a check."
)
@on_cluster
def check(namespace: str | None, timeout: float, format: str) -> None:
    """Say whether this cluster is fit, with the cure if not. It starts the service."""
    if not 0 < timeout <= 3600:
        raise click.UsageError("--timeout must be more than zero, and at most an hour.")
    from ray_pg_resize.cli.check import findings

    found = []
    for each in findings(timeout):
        found.append(each)
        if format == "table":
            line = f"{each.result:<8}{each.check:<12}{each.detail} {each.cure}"
            click.echo(printable(line.rstrip()))
    if format != "table":
        render.dump([each._asdict() for each in found], format)
    if any(each.result == "failed" for each in found):
        raise click.exceptions.Exit(1)


@main.command()
def demo() -> None:
    """Grow and shrink a group under running actors, on a small cluster of its own."""
    from ray_pg_resize.cli.demo import run_demo

    run_demo()
