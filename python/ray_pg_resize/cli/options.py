"""The options that several commands have, and what they do."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

import ray_pg_resize as rpg
from ray_pg_resize.cli import connection, parsing, render
from ray_pg_resize.cli.parsing import Parsed
from ray_pg_resize.cli.progress import await_bundles
from ray_pg_resize.text import bundles_named, printable

if TYPE_CHECKING:
    from ray_pg_resize.protos import service_pb2

Command = Callable[..., None]


def formats_and(*more: str) -> Callable[[Command], Command]:
    choice = click.Choice(["table", "json", "yaml", *more], case_sensitive=False)
    return click.option("--format", type=choice, default="table", help="How to print the result.")


formats = formats_and()

# The service's advice is for Python.
_AS_TYPED = {
    "resize(4, {'CPU': 1})": "`resize GROUP 4 CPU=1`",
    "such as {'CPU': 1}": "such as CPU=1",
    "with wait() or ready(), or create it empty": "which `show` and `explain` follow",
    "drain_timeout_s=math.inf": "--drain inf",
    "use resize()": "use `resize`",
    "set_queues()": "`queues apply`",
}


def _as_typed(message: str) -> str:
    for python, typed in _AS_TYPED.items():
        message = message.replace(python, typed)
    return printable(message)


def needs_serve(command: Command) -> Command:
    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            command(**options)
        except ImportError as error:
            raise click.ClickException(str(error)) from None

    return run


def on_cluster(command: Command, formats: Callable[[Command], Command] = formats) -> Command:
    """Adds the options that Ray's own commands have, connects, and makes errors one line."""

    @click.option(
        "--address",
        envvar="RAY_ADDRESS",
        help="The GCS, or ray://HOST:PORT. By default RAY_ADDRESS, or the local cluster.",
    )
    @click.option("--namespace", help="Look, or create, only in this namespace.")
    @formats
    @functools.wraps(command)
    def run(address: str | None, namespace: str | None, **options: Any) -> None:
        connection.connect(address, namespace)
        from ray.exceptions import RayError

        from ray_pg_resize.compat import UnsupportedRayError
        from ray_pg_resize.compat.process import RayClientError

        warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
        try:
            if "group" in options:
                command(connection.find_group(options.pop("group"), namespace), **options)
            elif "groups" in options:
                command(connection.find_groups(options.pop("groups"), namespace), **options)
            else:
                command(namespace, **options)
        except (RayError, ValueError, TypeError, UnsupportedRayError, RayClientError) as error:
            raise click.ClickException(_as_typed(str(error))) from None

    return run


def waits(command: Command) -> Command:
    wait = click.option("--wait", is_flag=True, help="Show progress until the change is complete.")
    timeout = click.option(
        "--timeout", type=Parsed(parsing.duration), help="Wait, and fail if that takes longer."
    )

    @functools.wraps(command)
    def run(wait: bool, timeout: float | None, **options: Any) -> None:
        patience_s = math.inf if timeout is None else timeout
        command(wait=wait or timeout is not None, timeout=patience_s, **options)

    return wait(timeout(run))


agrees = click.option("--yes", "-y", is_flag=True, help="Kill work without asking.")
stops = click.option(
    "--timeout", type=Parsed(parsing.duration), default="inf", help="Stop after this long."
)


def shrinks(command: Command) -> Command:
    drain = click.option(
        "--drain",
        type=Parsed(parsing.duration),
        help="Let work finish for up to this long, such as 90s or inf.",
    )
    return drain(agrees(command))


selects = click.option(
    "--selector", type=Parsed(parsing.selector), help="Node labels, such as 'zone=in(a,b)'."
)


def ranks(command: Command) -> Command:
    """The options for the settings that a group and a job both have, each None unless given."""
    for option in (
        click.option(
            "--notice",
            "--notice-s",
            "notice_s",
            type=Parsed(parsing.duration),
            help="How long a preempted or moved bundle may drain.",
        ),
        click.option(
            "--preemptible/--no-preemptible",
            default=None,
            help="Whether it gives way to higher priorities.",
        ),
        click.option("--priority", type=int, help="Higher ones get room first."),
        click.option("--queue", help="The queue that it is in."),
    ):
        command = option(command)
    return command


def shares(command: Command) -> Command:
    floor = click.option(
        "--min-bundles", type=int, help="How many READY bundles preemption leaves it."
    )
    return ranks(floor(command))


limits = click.option(
    "--limit",
    type=Parsed(parsing.limit),
    help="The most that a job may hold, such as CPU=64,GPU=8, or none.",
)


def handle(summary: service_pb2.GroupSummary) -> rpg.ResizablePlacementGroup:
    return rpg.ResizablePlacementGroup.from_hex(summary.group.id)


def work_in(pg: rpg.ResizablePlacementGroup, named: Iterable[int]) -> str:
    """For ``agreed_drain``."""
    busy = sorted({each.index for each in pg.bundles(idle=False)}.intersection(named))
    return f"There is work in {bundles_named(busy)}." if busy else ""


def confirm(question: str, otherwise: str) -> None:
    try:
        click.confirm(printable(question), abort=True, err=True)
    except click.Abort:
        raise click.ClickException(otherwise) from None


def agreed_drain(at_risk: str, drain: float | None, yes: bool) -> float:
    """Asks before work is killed. ``at_risk`` says which, and is empty if all is idle."""
    if yes or drain == math.inf:
        return drain or 0
    if not at_risk:
        return math.inf  # Work may start this very moment, and nobody has agreed to kill it.
    when = f"what has not finished in {drain:g} s" if drain else "it"
    confirm(f"{at_risk} Kill {when}?", "Nothing was removed. Use --drain inf, or --yes.")
    return drain or 0


def conclude(
    pg: rpg.ResizablePlacementGroup, change: rpg.Resized, format: str, wait: bool, timeout: float
) -> None:
    if format != "table":
        render.dump(change._asdict(), format)
    elif change.added or change.removed:
        for verb, indexes in (("Adding", change.added), ("Removing", change.removed)):
            if indexes:
                click.echo(f"{verb} {bundles_named(indexes)}.")
    else:
        click.echo("Nothing to change.")
    if wait:
        await_bundles(pg, change, timeout)
