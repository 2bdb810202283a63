"""The commands for queues, and for what each has used."""

from __future__ import annotations

import csv
import functools
import io
import re
from pathlib import Path
from typing import Any

import click
from rich.table import Table
from rich.text import Text

import ray_pg_resize as rpg
from ray_pg_resize.bundle import queues_data
from ray_pg_resize.cli import connection, parsing, render
from ray_pg_resize.cli.options import formats_and, on_cluster
from ray_pg_resize.cli.parsing import Parsed
from ray_pg_resize.text import printable

_FIGURES = "hours", "guaranteed", "borrowed", "idle"
_NO_TEXT = re.compile(
    r"(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W?\d", re.IGNORECASE
)


def _read(context: click.Context, _: click.Parameter, file: Path | None) -> dict[str, Any] | None:
    if file is None:
        return None
    from ray_pg_resize.cli import queue_file

    try:
        return queue_file.read(file)
    except (ValueError, TypeError, OSError) as error:
        raise click.ClickException(printable(f"{file}: {error} Nothing was changed.")) from None


def _for_the_whole_cluster(namespace: str | None) -> None:
    if namespace is not None:
        raise click.UsageError("Queues are the whole cluster's, so give no --namespace.")
    connection.summaries(None)  # It says so if the service has been stopped.


@click.command()
@click.argument("action", metavar="[apply", type=click.Choice(["apply"]), required=False)
@click.argument(
    "wanted",
    metavar="FILE]",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    required=False,
    callback=_read,
)
@click.option("--dry-run", is_flag=True, help="Only show the shares that FILE would give.")
@on_cluster
def queues(
    namespace: str | None,
    action: str | None,
    wanted: dict[str, Any] | None,
    dry_run: bool,
    format: str,
) -> None:
    """Show each queue's guarantee, share and holdings, or replace them all with a YAML file's."""
    from ray_pg_resize import queueing
    from ray_pg_resize.client import groups

    if wanted is None and (action or dry_run):
        raise click.UsageError("Write it as: queues apply FILE")
    _for_the_whole_cluster(namespace)
    answer = (
        groups.queue_statuses() if wanted is None else queueing.replace(wanted, dry_run=dry_run)
    )
    for name, capacity in sorted(answer.capacity.items()) if wanted else ():
        if (
            promised := sum(each.guarantee[name] for each in answer.queues)
        ) > capacity + 1e-6 or not capacity:
            warning = f"{promised:g} of {name!r} is guaranteed, and {capacity:g} is there to share"
            click.echo(f"Warning: {printable(warning)}.", err=True)
    if format != "table":
        return render.dump(render.queues_data(queues_data(answer)), format)
    if dry_run:
        click.echo("Nothing was changed. With this file:")
    if answer.queues:
        render.print_whole(render.queue_listing(queues_data(answer)))
    else:
        click.echo("No queues are set.")


def _as_text(name: str) -> str:
    """A spreadsheet takes much else for a formula, a number or a date."""
    is_plain = name[:1].isalpha() and not _NO_TEXT.match(name)
    return printable(name if is_plain else f"'{name}")


@click.command()
@click.option("--since", type=Parsed(parsing.moment), help="An age such as 7d, or a date and time.")
@click.option("--by", type=click.Choice(["queue", "group"], case_sensitive=False), default="queue")
@functools.partial(on_cluster, formats=formats_and("csv"))
def usage(namespace: str | None, since: float | None, by: str, format: str) -> None:
    """Show the resource-hours that were held: guaranteed or borrowed, and how many were idle."""
    _for_the_whole_cluster(namespace)
    rows, names = rpg.usage(since, by=by), ["queue", *["group"] * (by == "group"), "resource"]
    if format == "csv":
        text = io.StringIO()
        text.write(",".join([*names, *_FIGURES]) + "\n")
        # In quotes, because some spreadsheets also split at a semicolon.
        csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(
            [*(_as_text(row[name]) for name in names), *(round(row[f], 6) for f in _FIGURES)]
            for row in rows
        )
        click.echo(text.getvalue(), nl=False)
    elif format != "table":
        render.dump(rows, format)
    elif rows:
        table = Table(*(each.upper() for each in (*names, *_FIGURES)), box=None, pad_edge=False)
        for row in rows:
            cells = *(row[name] for name in names), *(f"{row[f]:,.3f}" for f in _FIGURES)
            table.add_row(*(Text(printable(cell)) for cell in cells))
        render.print_whole(table)
    else:
        click.echo("No bundle has held anything in that time.")
