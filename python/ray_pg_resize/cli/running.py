"""The command that runs a program as a job with settings of its own."""

from __future__ import annotations

import json
import os
import signal
from typing import Any

import click

from ray_pg_resize.cli.options import limits, ranks
from ray_pg_resize.protocol import JOB_VARIABLE
from ray_pg_resize.text import printable

# As a shell's.
_CANNOT_RUN, _NOT_FOUND = 126, 127


@click.command(context_settings={"allow_interspersed_args": False})
@ranks
@limits
@click.argument("command", nargs=-1, required=True)
def run(command: tuple[str, ...], **options: Any) -> None:
    """Run a Ray program, unchanged, under a limit, a priority and a queue.

    The options are laid over those in RAY_PG_RESIZE_JOB. COMMAND takes this process's place, so it
    gets the signals, and its exit code is this one's. That is 127 if it cannot be found, and 126
    if it cannot be run.
    """
    before = os.environ.pop(JOB_VARIABLE, "").strip() or "{}"
    environment = dict(os.environ)  # Importing Ray changes it.
    from ray_pg_resize.client import arguments, job_settings

    given = {name: value for name, value in options.items() if value is not None}
    try:
        settings = job_settings.read(before) | given
        arguments.sharing(**given)
    except (ValueError, TypeError) as error:
        raise click.ClickException(printable(str(error))) from None
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, {**environment, JOB_VARIABLE: json.dumps(settings)})
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        click.echo(printable(f"Error: Cannot run {command[0]!r}: {why}."), err=True)
        not_found = isinstance(error, FileNotFoundError)
        raise click.exceptions.Exit(_NOT_FOUND if not_found else _CANNOT_RUN) from None
