"""Grows and shrinks a group under running actors, on a cluster that it starts and stops."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Any

import click

from ray_pg_resize.cli import render
from ray_pg_resize.cli.quiet import starting_ray
from ray_pg_resize.local import local_cluster


class Worker:
    def pid(self) -> int:
        return os.getpid()


class _Demo:
    def __init__(self) -> None:
        import ray

        import ray_pg_resize as rpg

        self._console = render.console()
        self._worker: Any = ray.remote(num_cpus=1)(Worker)
        nodes = sorted(
            (n["Labels"]["name"], n["NodeID"]) for n in ray.nodes() if "name" in n["Labels"]
        )
        self.nodes = {node_id: f"node {name} (2 CPUs)" for name, node_id in nodes}
        self.pg = rpg.placement_group([{"CPU": 1}] * 2, strategy="SPREAD", name="workers")
        self.actors: dict[int, Any] = {}
        self._first_pids: dict[int, int] = {}

    def start_actors(self, indexes: list[int]) -> None:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        if not self.pg.wait(60, bundles=indexes):
            raise click.ClickException(self.pg.explain())
        for index in indexes:
            strategy = PlacementGroupSchedulingStrategy(self.pg, index)
            self.actors[index] = self._worker.options(scheduling_strategy=strategy).remote()

    def show(self, step: str) -> None:
        import ray

        bundles, notes = self.pg.bundles(), {}
        for index in (bundle.index for bundle in bundles if bundle.index in self.actors):
            pid = ray.get(self.actors[index].pid.remote())
            same = " (unchanged)" if index in self._first_pids else " (new)"
            if self._first_pids.setdefault(index, pid) != pid:
                raise click.ClickException(f"The actor in bundle {index} was restarted.")
            notes[index] = f"actor pid {pid}{same}"
        self._console.print()
        self._console.print(render.picture(step, bundles, self.nodes, notes))

    def run(self) -> None:
        import ray

        pg = self.pg
        self.start_actors([0, 1])
        self.show('1. pg = rpg.placement_group([{"CPU": 1}] * 2, strategy="SPREAD")')

        self.start_actors(pg.add_bundles([{"CPU": 1}] * 3))
        self.show('2. pg.add_bundles([{"CPU": 1}] * 3)')

        (large,) = pg.add_bundles([{"CPU": 2}])
        self.show('3. pg.add_bundles([{"CPU": 2}])')
        self._console.print(pg.explain())

        pg.remove_bundles(pg.bundles(node_id=pg.bundles()[1].node_id))
        self.start_actors([large])
        self.show("4. pg.remove_bundles(pg.bundles(node_id=node_of_bundle_1))")

        pg.remove_bundles([large], drain_timeout_s=60)
        self.show(f"5. pg.remove_bundles([{large}], drain_timeout_s=60)")

        ray.kill(self.actors.pop(large))
        while pg.bundles(state="DRAINING"):
            time.sleep(0.05)
        self.show("6. Its actor ends, and the drained bundle goes")
        self._console.print("\nThe group grew and shrank, and every other actor kept its process.")


def run_demo() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.echo("Starting a Ray cluster of a head and three nodes on this machine...")
    nodes = [{"num_cpus": 2, "labels": {"name": name}} for name in "ABC"]
    try:
        with contextlib.ExitStack() as stack:
            with starting_ray():
                stack.enter_context(local_cluster({}, *nodes, log_to_driver=False))
            _Demo().run()
    except KeyboardInterrupt:
        click.echo("\nInterrupted. The cluster has been stopped.", err=True)
        raise SystemExit(130) from None
