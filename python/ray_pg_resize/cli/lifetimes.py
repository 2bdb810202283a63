"""The commands that create and delete groups."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import click

import ray_pg_resize as rpg
from ray_pg_resize.cli import connection, parsing, render, sharing
from ray_pg_resize.cli.options import (
    agreed_drain,
    agrees,
    handle,
    on_cluster,
    selects,
    shares,
    shrinks,
    waits,
    work_in,
)
from ray_pg_resize.cli.parsing import Parsed
from ray_pg_resize.cli.progress import await_bundles
from ray_pg_resize.protos import records_pb2
from ray_pg_resize.text import printable

if TYPE_CHECKING:
    from ray_pg_resize.protos import service_pb2


@click.command()
@click.argument("name")
@click.argument("bundles", metavar="[BUNDLE]...", type=Parsed(parsing.bundle), nargs=-1)
@click.option("--count", "-n", type=click.IntRange(1, 10_000), default=1, help="Of each bundle.")
@click.option(
    "--strategy",
    type=click.Choice(records_pb2.Strategy.keys(), case_sensitive=False),
    default="PACK",
)
@selects
@shares
@agrees
@waits
@on_cluster
def create(
    namespace: str | None,
    name: str,
    bundles: tuple[dict[str, float], ...],
    count: int,
    strategy: str,
    selector: dict[str, str] | None,
    yes: bool,
    format: str,
    wait: bool,
    timeout: float,
    **settings: Any,
) -> None:
    """Create a detached group, by default in the namespace "default"."""
    import ray

    from ray_pg_resize.client import arguments

    if not name:
        raise click.UsageError("NAME must not be empty.")
    batch = [each for each in bundles for _ in range(count)]
    selectors = [selector or {}] * len(batch)
    specs = arguments.bundle_specs(batch, selectors)
    given = {key: value for key, value in settings.items() if value is not None}
    # Empty at first, because only a group that exists can be asked whom it would preempt.
    pg = rpg.placement_group([], strategy, name, "detached", **given)
    try:
        sharing.agree_to_harm(pg.id.hex(), yes, add={"bundles": specs})
        added = pg.add_bundles(batch, bundle_label_selector=selectors)
    except BaseException:
        ray.util.remove_placement_group(pg)
        raise
    data = render.group_data(connection.find_group(pg.id.hex(), None))
    if format != "table":
        render.dump(data, format)
    else:
        click.echo(
            printable(f"Created {name!r} in namespace {data['namespace']!r}, as {data['id']}.")
        )
    if wait:
        await_bundles(pg, rpg.Resized(added, []), timeout)


@click.command()
@click.argument("group")
@shrinks
@click.option("--timeout", type=Parsed(parsing.duration), default="inf", help="For the drain.")
@on_cluster
def delete(
    summary: service_pb2.GroupSummary, drain: float | None, yes: bool, timeout: float, format: str
) -> None:
    """Remove a group, once its bundles have drained."""
    import ray

    pg = handle(summary)
    indexes = [each.index for each in pg.bundles()]
    if summary.group.settings.manager:
        ray.util.remove_placement_group(pg)  # The service refuses, and says what to do.
    drain = agreed_drain(work_in(pg, indexes), drain, yes)
    # One whose first bundles wait cannot be resized.
    if drain and summary.group.state == summary.group.CREATED:
        pg.remove_bundles(indexes, drain_timeout_s=drain)
        await_bundles(pg, rpg.Resized([], indexes), timeout)
        if drain == math.inf and pg.bundles():
            raise click.ClickException(
                "The group has grown again, and was not deleted. Stop whatever resizes it, or "
                "give --yes and a --drain that ends."
            )
    elif drain == math.inf and (at_risk := work_in(pg, indexes)):
        raise click.ClickException(f"{at_risk} It cannot drain before it is placed. Use --yes.")
    ray.util.remove_placement_group(pg)
    if format != "table":
        return render.dump({"id": summary.group.id, "removed": indexes}, format)
    click.echo(printable(f"Deleted {summary.group.settings.name or summary.group.id}."))
