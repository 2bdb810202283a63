"""What --wait does."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

from ray_pg_resize.text import printable, ranges

if TYPE_CHECKING:
    from ray_pg_resize import ResizablePlacementGroup, Resized


def await_bundles(pg: ResizablePlacementGroup, change: Resized, timeout_s: float) -> None:
    """Until the added bundles are ready and the removed ones gone. It draws on standard error."""
    deadline, total = time.monotonic() + timeout_s, len(change.added) + len(change.removed)
    console = Console(stderr=True)
    label = "ready" if change.added else "removed"
    columns = SpinnerColumn(), BarColumn(30), MofNCompleteColumn(), label, TimeElapsedColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal or not total) as bar:
        task = bar.add_task(label, total=total)
        while True:
            states = {bundle.index: bundle.state for bundle in pg.bundles()}
            if gone := [index for index in change.added if index not in states]:
                raise click.ClickException(f"Bundle {ranges(gone)} was removed meanwhile.")
            unplaced = [index for index in change.added if states[index] != "READY"]
            draining = [index for index in change.removed if index in states]
            bar.update(task, completed=total - len(unplaced) - len(draining))
            if not unplaced and not draining:
                return
            if time.monotonic() >= deadline:
                why = pg.explain() if unplaced else f"Bundle {ranges(draining)} still has work."
                lines = [f"Not done after {timeout_s:g} s. The change stands.", *why.splitlines()]
                raise click.ClickException("\n".join(map(printable, lines)))
            time.sleep(0.1)
