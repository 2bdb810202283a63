"""python -m benchmarks [SECTION...]: runs them, and rewrites their figures in the manual."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json

from benchmarks import report
from benchmarks.harness import Result

SECTIONS = {
    "adding": "resizing",
    "history": "resizing",
    "actors": "resizing",
    "creating": "resizing",
    "contests": "contests",
    "sharing": "sharing",
    "rates": "tasks",
    "backlogs": "tasks",
    "queues": "tasks",
    "executor": "tasks",
    "habits": "leases",
    "throughput": "leases",
    "whole_jobs": "whole_jobs",
    "service": "footprint",
    "crowding": "footprint",
    "subscribers": "scale",
    "selectors": "scale",
    "long_queue": "scale",
    "requests": "serving",
    "spike": "serving",
    "headroom": "serving",
    "pauses": "training",
    "steady": "steps",
    "memory": "steps",
    "built_rates": "built",
    "sharded_memory": "built",
    "sharded_pauses": "built",
    "core": "core",
}
SAMPLES = report.ROOT / "build" / "benchmarks.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of: {', '.join(SECTIONS)}")
    chosen = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(chosen) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}: choose from {', '.join(SECTIONS)}")
    print(report.hardware(), flush=True)
    SAMPLES.parent.mkdir(exist_ok=True)
    saved = json.loads(SAMPLES.read_text()) if SAMPLES.exists() else {}
    for section in chosen:
        saved[section] = []
        for result in getattr(
            importlib.import_module(f"benchmarks.{SECTIONS[section]}"), section
        )():
            print(report.row(result), flush=True)
            saved[section].append(dataclasses.asdict(result))
        SAMPLES.write_text(json.dumps(saved))
    if saved.keys() >= SECTIONS.keys():
        report.publish([Result(**each) for section in SECTIONS for each in saved[section]])


if __name__ == "__main__":
    main()
