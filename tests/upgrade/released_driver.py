"""A program written against the released commit. It runs on that release, through an upgrade."""

import math
import os
import sys

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import ray_pg_resize as rpg


@ray.remote(num_cpus=1)
class Worker:
    def pid(self):
        return os.getpid()


@ray.remote
def own_index():
    return rpg.get_current_bundle().index


def inside(target, group, index=-1, **options):
    strategy = PlacementGroupSchedulingStrategy(group, index)
    return target.options(scheduling_strategy=strategy, **options)


def pause(saying):
    print("said:", saying, flush=True)
    sys.stdin.readline()


ray.init(address=sys.argv[1], namespace="tests", log_to_driver=False)
pg = rpg.placement_group([{"CPU": 1}] * 3, name="mixed")
waiting = rpg.placement_group([{"disk": 1}], name="waiting")
assert pg.wait(30)
# This release stores the selector in each record.
among = {"ray.io/node-id": f"in({','.join(f'{n:056}' for n in range(1000))})"}
wordy = rpg.placement_group([], name="wordy")
wordy.resize(100, {"CPU": 1}, label_selector=among)
actors = [inside(Worker, pg, index, name=f"in-{index}").remote() for index in (0, 1)]
pids = ray.get([actor.pid.remote() for actor in actors])
pg.remove_bundles([1], drain_timeout_s=math.inf)
(pending,) = pg.add_bundles([{"CPU": 1, "disk": 1}], bundle_label_selector=[{"zone": "a"}])
queued = inside(own_index, pg, pending).remote()
with rpg.ElasticExecutor(pg) as pool:
    assert pool.submit(abs, -1).result() == 1
ready, watch = pg.ready(bundles=[pending]), pg.watch()
pause(rpg.__version__)

assert ray.get([actor.pid.remote() for actor in actors]) == pids
(new,) = pg.resize(3, {"CPU": 1}).added
assert ray.get(inside(own_index, pg, new).remote(), timeout=60) == new
assert ray.get(inside(own_index, pg).remote(), timeout=60) in (2, new)
assert ray.get(inside(Worker, pg).remote().pid.remote(), timeout=60)
with rpg.ElasticExecutor(pg) as pool:
    assert pool.submit(abs, -2).result(60) == 2
assert wordy.resize(101, {"CPU": 1}, label_selector=among) == ([100], [])
pause(new)

assert ray.get(queued, timeout=60) == pending
assert ray.get(ready, timeout=60) == pg
assert waiting.wait(30)
assert next(event for event in watch if event.state == "REMOVED").index == 1
assert ray.get(actors[0].pid.remote()) == pids[0]
print("said: done")
