"""Three teams' day in two minutes, on twelve logical GPUs: with queues, and with a fixed split."""

from ray_pg_resize.local import local_cluster  # Before Ray. On a real cluster, call ray.init().

# isort: split
import argparse
import math
import time
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import ray_pg_resize as rpg

GPU, GPUS, EACH = {"GPU": 1}, 12, 4
TEAMS = "serving", "training", "batch"
REPLICAS_BY_HOUR = [1, 1, 1, 1, 1, 2, 2, 3, 4, 5, 5, 6, 6, 5, 5, 4, 4, 5, 6, 6, 4, 3, 2, 1]
#: The GPU-hours of work that each team submits, by the hour at which it does.
JOBS = {"training": {8: 70}, "batch": {0: 70, 19: 30}}


@ray.remote(num_cpus=0, num_gpus=1)
class Replica:
    pass


@ray.remote(num_cpus=0, num_gpus=1, max_calls=0)
def crunch(seconds: float, until: float) -> float:
    """Returns the seconds of work that it has saved. Given notice, it saves them early."""
    start = time.time()
    while time.time() < min(start + seconds, until):
        if (bundle := rpg.get_current_bundle()) and bundle.state == "DRAINING":
            break
        time.sleep(0.1)
    return min(max(min(time.time(), until) - start, 0), seconds)


class Queues:
    """Each team is guaranteed a third, and borrows what the others leave. Serving goes first."""

    name = "queues"

    def __init__(self) -> None:
        rpg.set_queues(
            {
                team: {"guarantee": {"GPU": EACH}, "priority": int(team == "serving")}
                for team in TEAMS
            }
        )
        self.groups = {
            team: rpg.placement_group([], queue=team, preemptible=True, notice_s=5)
            for team in TEAMS
        }

    def want(self, team: str, count: int) -> None:
        self.groups[team].resize(count, GPU, drain_timeout_s=math.inf)

    def held(self, team: str) -> int:
        return sum(bool(bundle.node_id) for bundle in self.groups[team].bundles())


class FixedSplit:
    """Each team has a native group of a third, whatever it needs."""

    name = "a fixed split"

    def __init__(self) -> None:
        self.groups = {team: ray.util.placement_group([GPU] * EACH) for team in TEAMS}
        ray.get([group.ready() for group in self.groups.values()])

    def want(self, team: str, count: int) -> None:
        pass

    def held(self, team: str) -> int:
        return EACH


def inside(group: Any) -> dict[str, Any]:
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(group)}


class Serving:
    """Keeps as many replicas as the hour needs."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.replicas: list[tuple[Any, Any]] = []  # Each with a ref that is ready once it runs.
        self.used_h = self.needed_h = 0.0

    def wanted(self, hour: float) -> int:
        return REPLICAS_BY_HOUR[int(hour)]

    def advance(self, hour: float, hours: float, needed: int) -> None:
        refs = [ref for _, ref in self.replicas]
        self.used_h += hours * len(ray.wait(refs, num_returns=len(refs), timeout=0)[0])
        self.needed_h += hours * len(refs)
        while len(self.replicas) > needed:
            ray.kill(self.replicas.pop()[0])
        while len(self.replicas) < needed:
            actor = Replica.options(**inside(self.group)).remote()
            self.replicas.append((actor, actor.__ray_ready__.remote()))

    def waits(self) -> str:
        return f"lacks {1 - self.used_h / self.needed_h:.0%} of its replicas"


class Crunching:
    """Works off a team's jobs in tasks of half an hour, on as many GPUs as it gets."""

    def __init__(self, group: Any, jobs: dict[int, int], hour_s: float, end: float) -> None:
        self.group, self.jobs, self.hour_s, self.end = group, jobs, hour_s, end
        self.tasks: list[Any] = []
        self.used_h = self.waited = 0.0

    def left_h(self, hour: float) -> float:
        return max(sum(size for at, size in self.jobs.items() if at <= hour) - self.used_h, 0)

    def wanted(self, hour: float) -> int:
        done, self.tasks = ray.wait(self.tasks, num_returns=len(self.tasks), timeout=0)
        self.used_h += sum(ray.get(done)) / self.hour_s
        return min(max(round(2 * self.left_h(hour)), len(self.tasks)), GPUS)

    def advance(self, hour: float, hours: float, wanted: int) -> None:
        self.waited += hours * self.left_h(hour)
        while len(self.tasks) < wanted:
            task = crunch.options(**inside(self.group))
            self.tasks.append(task.remote(self.hour_s / 2, self.end))

    def waits(self) -> str:
        return f"waits {self.waited / sum(self.jobs.values()):.1f} h"


@dataclass
class Day:
    summary: str = ""
    #: The hour, the replicas needed, and the GPUs that each team holds.
    samples: list[tuple[float, ...]] = field(default_factory=list)


def live_through(way: Any, length_s: float) -> Day:
    day, start, hour_s = Day(), time.time(), length_s / 24
    teams: dict[str, Any] = {"serving": Serving(way.groups["serving"])}
    for name, jobs in JOBS.items():
        teams[name] = Crunching(way.groups[name], jobs, hour_s, start + length_s)
    last, wanted = 0.0, dict.fromkeys(TEAMS, 0)
    while (hour := (time.time() - start) / hour_s) < 24:
        for name, team in teams.items():
            if (count := team.wanted(hour)) != wanted[name]:
                way.want(name, count)
            wanted[name] = count
            team.advance(hour, hour - last, count)
        day.samples.append((hour, wanted["serving"], *map(way.held, TEAMS)))
        last = hour
        time.sleep(0.1)
    used = sum(team.used_h for team in teams.values()) / (24 * GPUS)
    waits = ", ".join(f"{name} {team.waits()}" for name, team in teams.items())
    day.summary = f"With {way.name}: {used:.0%} of GPU time used; {waits}"
    for group in way.groups.values():
        ray.util.remove_placement_group(group)
    return day


def plot(days: list[Day], length_s: float, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    for axes, day in zip(figure.subplots(len(days), sharex=True), days, strict=True):
        hours, needed, *held = zip(*day.samples, strict=True)
        labels, colours = [f"held by {team}" for team in TEAMS], ["#f2a65a", "#8fc79a", "#7fb3d5"]
        axes.stackplot(hours, *held, labels=labels, colors=colours, step="post")
        axes.step(hours, needed, "k", where="post", linewidth=1, label="replicas needed")
        axes.set(xlim=(0, 24), ylim=(0, GPUS), xticks=range(0, 25, 3), ylabel="GPUs")
        axes.set_yticks(range(0, GPUS + 1, EACH))
        axes.set_title(day.summary, loc="left", fontsize=9)
    axes.set_xlabel(f"Hour of a day that lasts {length_s:g} s")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="how long the day lasts")
    parser.add_argument("--plot", metavar="FILE", help="draw who holds the GPUs; needs matplotlib")
    options = parser.parse_args()
    if not 1 <= options.seconds <= 86400:
        parser.error("--seconds must be 1 to 86400")
    days = []
    with local_cluster({}, *[{"num_gpus": EACH}] * 3, log_to_driver=False):
        for way in (Queues, FixedSplit):
            days.append(live_through(way(), options.seconds))
            print(f"{days[-1].summary}.", flush=True)
    if options.plot:
        plot(days, options.seconds, options.plot)
