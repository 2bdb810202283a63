"""verl's and vLLM's own placement code, on logical GPUs. `make test-libraries` runs it."""

import types

from tests.support import *

NODES = [{"num_cpus": 4, "num_gpus": 4}]
GPU = {"CPU": 1, "GPU": 1}

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


def test_verl_preempts_for_its_pool_and_comes_back_after_a_preemption(jobs):
    lower = yielding([GPU] * 4, priority=-1, notice_s=0)
    job = jobs(preemptible=True, notice_s=0)

    def make_pool(kept):
        from verl.single_controller.ray.base import ResourcePoolManager

        manager = ResourcePoolManager({"all": [2]}, {0: "all"}, max_colocate_count=1)
        manager.create_resource_pool()  # It raises unless that many GPUs are available.
        kept.pool = manager.get_resource_pool(0)

    def ranks(kept):
        from verl.single_controller.base import Worker
        from verl.single_controller.ray.base import RayClassWithInitArgs, RayWorkerGroup

        @ray.remote
        class Ranked(Worker):
            def where(self):
                return self.rank, ray.get_runtime_context().get_accelerator_ids()["GPU"][0]

        ray.get([each.ready() for each in kept.pool.pgs or ()])
        workers = RayWorkerGroup(kept.pool, RayClassWithInitArgs(Ranked))
        found = dict(ray.get([each.where.remote() for each in workers.workers]))
        for each in workers.workers:
            ray.kill(each)
        return sorted(found), len(set(found.values()))

    job(make_pool)
    assert job(ranks) == ([0, 1], 2)
    assert len(lower.bundles(state="READY")) == 2
    ray.util.remove_placement_group(ready_group([GPU] * 3, priority=1))
    assert "PREEMPTED" in [each.event for each in rpg.history(job.id)]
    assert job(ranks) == ([0, 1], 2)


def devices_that_vllm_picks(_kept, group):
    from vllm.platforms import current_platform
    from vllm.v1.executor import ray_utils

    current_platform.ray_device_key = "GPU"  # It has found no real one.
    config = types.SimpleNamespace(placement_group=group, world_size=2, tensor_parallel_size=2)
    ray_utils.initialize_ray_cluster(config)
    picked = ray_utils.get_bundles_sorted_by_node(config.placement_group)[:2]
    workers = [started(config.placement_group, index, num_gpus=1)[0] for index, *_ in picked]
    return [run_in(each, own_index) for each in workers]


def test_vllm_uses_the_ready_bundles_of_a_resizable_group(clean):
    rpg.install()
    group = ray.util.placement_group([GPU] * 3)
    busy, _ = started(group, 0)
    group.remove_bundles([0], drain_timeout_s=600)
    group.add_bundles([GPU], bundle_label_selector=[{"zone": "none"}])
    assert list(states(group).values()) == ["DRAINING", "READY", "READY", "PENDING"]
    assert devices_that_vllm_picks(None, group) == [1, 2]
    assert pid_of(busy)


def test_vllm_in_a_job_uses_what_a_preemption_has_left(jobs):
    job = jobs(preemptible=True, notice_s=0)

    def three_bundles(kept):
        kept.group = ray.util.placement_group([GPU] * 3)
        assert kept.group.wait(30)

    job(three_bundles)
    ready_group([GPU] * 2, priority=1)
    picked = job(lambda kept: devices_that_vllm_picks(kept, kept.group))
    assert len(set(picked)) == 2
