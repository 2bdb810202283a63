"""Writes the table and draws the plot of docs/performance.md."""

from __future__ import annotations

import os
import platform
import re
import statistics
from pathlib import Path

import psutil
import ray

from benchmarks.harness import Result

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"


def hardware() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    model = re.search(r"model name\s*: (.*)", info)
    return (
        f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}, Ray {ray.__version__}."
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _quartiles(samples: list[float]) -> list[float]:
    return statistics.quantiles(samples, n=4, method="inclusive") if samples[1:] else samples * 3


def _cell(samples: list[float], unit: str) -> str:
    if not samples:
        return ""
    low, median, high = map(_number, _quartiles(samples))
    return f"{median} {unit}" + (f" ({low} to {high})" if samples[1:] else "")


def row(result: Result) -> str:
    target = ""
    if bound := result.at_most or result.at_least:
        target = (
            f"{'≤' if result.at_most else '≥'} {bound:.3g}{'' if result.met else ', **missed**'}"
        )
    ratio = f"{result.figure:.{2 if result.figure >= 0.01 else 3}f}" if result.baseline else ""
    cells = _cell(result.ours, result.unit), _cell(result.baseline, result.unit), ratio, target
    return f"| {result.name} | {' | '.join(cells)} |"


def _plot(results: list[Result]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 0.33 * len(results) + 1.2), layout="constrained")
    axes = figure.subplots()
    for position, result in enumerate(results):
        # As a cost, so that left is better for rates too.
        power = -1 if result.at_least else 1
        low, median, high = (
            (q / statistics.median(result.baseline)) ** power for q in _quartiles(result.ours)
        )
        colour = "tab:blue" if result.met else "tab:red"
        axes.plot([low, high], [position] * 2, color=colour, alpha=0.4, linewidth=5)
        axes.plot(median, position, "o", color=colour)
        axes.plot((result.at_most or result.at_least or 1) ** power, position, "k|", markersize=12)
    axes.set_yticks(range(len(results)), [result.name for result in results])
    axes.set_xscale("log")
    ticks = [0.002, 0.01, 0.05, 0.2, 0.5, 1, 2, 5]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.invert_yaxis()
    axes.set_xlabel(
        "Cost relative to the baseline; left is better.\nDot: median. Bar: quartiles. Tick: target."
    )
    figure.savefig(PAGE.with_suffix(".png"), dpi=100)


def publish(results: list[Result]) -> None:
    lines = [
        hardware(),
        "",
        "| Work | Ours | Baseline | Ratio | Target |",
        "|---|---|---|---|---|",
        *map(row, results),
    ]
    start, end = "<!-- make bench: start -->\n", "\n<!-- make bench: end -->"
    before, _, rest = PAGE.read_text().partition(start)
    PAGE.write_text(before + start + "\n".join(lines) + end + rest.partition(end)[2])
    _plot([each for each in results if each.baseline and (each.at_most or each.at_least)])
