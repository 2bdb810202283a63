"""The C++ core alone, with no Ray. src/cpp/bench has the code that is timed."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Iterator

from benchmarks.harness import Result
from benchmarks.report import ROOT


def core() -> Iterator[Result]:
    binary, source = ROOT / "build" / "core_bench", ROOT / "src" / "cpp"
    files = [
        f for part in ("bench", "core", "model", "view") for f in source.glob(f"{part}/**/*.cc")
    ]
    compiler = os.environ.get("CXX", "c++").split()
    includes = f"-I{source}", f"-I{ROOT / 'build' / 'generated'}"
    subprocess.run([*compiler, "-std=c++17", "-O2", *includes, *files, "-o", binary], check=True)
    runs = [json.loads(subprocess.check_output([binary])) for _ in range(5)]

    for key, name, most in (
        (
            "add_and_remove_us",
            "Core: a resize at 10,000 bundles on 1,000 nodes (against 100 on 10)",
            2,
        ),
        (
            "add_among_queues_us",
            "Core: a resize among 1,000 queues and 10,000 bundles (against no queues)",
            2,
        ),
        ("add_among_waiting_queues_us", "Core: the same while all 1,000 wait for more", None),
        ("bind_and_release_us", "Core: choosing among 1,000 bundles (against 10)", None),
        (
            "add_beside_hopeless_us",
            "Core: a resize beside 1,000 hopeless batches (against none)",
            None,
        ),
        (
            "reading_beside_hopeless_us",
            "Core: reading 1,000 nodes beside 1,000 hopeless batches (against none)",
            None,
        ),
    ):
        small, large, _ = zip(*(run[key].values() for run in runs), strict=True)
        yield Result(name, "µs", list(large), list(small), at_most=most)
    small, large, _ = zip(*(run["least_harm_us"].values() for run in runs), strict=True)
    name = "Core: choosing victims among 10,000 bundles on 1,000 nodes"
    yield Result(name, "ms", [each / 1000 for each in large], at_most=50)
    yield Result(
        f"{name} (against 1,000 on 100)",
        "µs a bundle",
        [each / 10_000 for each in large],
        [each / 1000 for each in small],
    )
    for strategy in runs[0]["plan_us_by_nodes"]:
        large, small = (
            [1000 * run["plan_us_by_nodes"][strategy][str(nodes)] / nodes for run in runs]
            for nodes in (1000, 100)
        )
        yield Result(
            f"Core: planning {strategy} on 1,000 nodes (against 100)", "ns a node", large, small
        )
