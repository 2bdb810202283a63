"""python -m tests.stress: processes resize shared groups while nodes and the service are killed."""

import argparse

from ray_pg_resize.local import local_cluster

# isort: split
import random
import re
import shutil
import statistics

from ray_pg_resize.protocol import ids
from tests.stress.resizer import Resizer, Tenant, churn_native_groups
from tests.support import *

PROCESSES = 8
ROUNDS = 20
KILLING_ROUNDS = range(1, 7)
# A new service grows for over a minute, until its logs and its minute of request ids are full.
MEASURED_ROUNDS = range(13, ROUNDS)
MOST_GROWTH = 8 << 20
NODE = {"resources": {"slot": 24}}
# Nodes without CPUs would keep no idle worker, and starting them would take half the run's time.
HEAD = {"resources": {"stable": 10}, "_system_config": {"num_workers_soft_limit": 12}}


def rss(pid):
    return psutil.Process(pid).memory_info().rss


def check_tables(groups, resizers, witnesses):
    """The tables match what callers were told, and Ray's reservations match the tables."""
    beliefs = ray.get([each.beliefs.remote() for each in resizers], timeout=120)
    for pg in groups:
        first = {0} if pg in witnesses else set()
        told = first.union(*(each[pg][0] for each in beliefs))
        assert {b.index for b in pg.bundles() if b.state != "DRAINING"} == told
        assert pg.bundle_count == len(first) + sum(each[pg][1] for each in beliefs)

    def disagreement():
        by_index = {pg: carriers(pg) for pg in groups}
        ready = {
            by_index[pg].get(b.index): b.node_id for pg in groups for b in pg.bundles() if b.node_id
        }
        held = {
            name[-36:]: node_id
            for node_id, total in ray._private.state.total_resources_per_node().items()
            for name in total
            if name.startswith("bundle_group_") and ids.kind_of(name[-36:]) != ids.ANCHOR
        }
        return ready.items() ^ held.items()

    until_equal(disagreement, set(), 120)
    for pg in groups:
        nodes = [bundle.node_id for bundle in pg.bundles() if bundle.node_id]
        assert pg.strategy != "STRICT_PACK" or len(set(nodes)) <= 1
        assert pg.strategy != "STRICT_SPREAD" or len(set(nodes)) == len(nodes)


def count_renewed_ids():
    made = [each for each in process.native_table() if ids.kind_of(each) == ids.CARRIER]
    return sum(each != ids.carrier_id(ids.group_of(each), ids.number_of(each)) for each in made)


def check_gcs(head):
    """Callers see only silence when it crashes."""
    if process_of(head, "gcs_server").poll() is not None:
        log = Path(head.get_logs_dir_path(), "gcs_server.out").read_text(errors="replace")
        raise AssertionError(f"the GCS has died: {re.findall('Check failed.*', log)}")


def dump_stacks():
    """Of every process, since any may cause a hang, and the logs go with the cluster."""
    py_spy = Path(sys.executable).with_name("py-spy")
    for each in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            print(f"\n{each.pid}: {' '.join(each.cmdline())[:200]}", flush=True)
            if "python" in each.exe():
                subprocess.run([py_spy, "dump", "--native", "-p", str(each.pid)])
            if shutil.which("gdb"):  # For Ray's own threads and servers.
                subprocess.run(["gdb", "-batch", f"-p={each.pid}", "-ex=thread apply all bt 30"])


def results_of(runs, timeout_s):
    ray.wait(runs, timeout=timeout_s)
    return ray.get(runs, timeout=300)


def run(cluster, resizes, seed):
    chance = random.Random(seed)
    nodes, killed = [cluster.add_node(**NODE) for _ in range(3)], []
    groups = [ready_group([{"stable": 1}], strategy=s) for s in ("PACK", "SPREAD", "STRICT_SPREAD")]
    witnesses = {pg: started(pg, 0, num_cpus=0, resources={"stable": 1}) for pg in groups}
    groups.append(ready_group([], strategy="STRICT_PACK"))
    on_head = {"resources": {"stable": 0.01}}
    resizers = [Resizer.options(**on_head).remote(n, seed, groups) for n in range(PROCESSES)]
    ray.get([each.__ray_ready__.remote() for each in resizers], timeout=300)
    tenant = Tenant.options(**on_head).remote()
    gcs_pid = process_of(cluster.cluster.head_node, "gcs_server").pid
    share, memory, took, service_kills = -(-resizes // (PROCESSES * ROUNDS)), [], [], 0

    start = time.monotonic()
    for number in range(ROUNDS):
        runs = [each.run.remote(share) for each in resizers]
        natives_made = churn_native_groups.options(**on_head).remote(share // 2)
        tenant.run.remote(share)
        if number in KILLING_ROUNDS:
            ray.wait(runs, timeout=chance.random() * share / 100)
            if number % 2:
                kill_service()
                service_kills += 1
            else:
                killed.append(nodes.pop(chance.randrange(len(nodes))))
                cluster.kill_node(killed[-1])
                nodes.append(cluster.add_node(**NODE))
        sizes, times = zip(*results_of(runs, 300 + share), strict=True)
        print(f"Round {number + 1} of {ROUNDS}: {time.monotonic() - start:.0f} s", flush=True)
        client_rss = max(sizes)
        took += [seconds for each in times for seconds in each]
        ray.get([natives_made, tenant.stop.remote()], timeout=300)
        if number in MEASURED_ROUNDS:
            memory.append(
                (rss(endpoint().pid), client_rss, rss(gcs_pid), len(process.native_table()))
            )
    seconds = time.monotonic() - start

    check_tables(groups, resizers, witnesses)
    for pg in groups:
        pg.remove_bundles(
            [b for b in pg.bundles() if "slot" in b.resources and b.state != "DRAINING"]
        )
    endings = ray.get([each.finish.remote() for each in resizers], timeout=300)
    transfers = sum(each[2] for each in endings)
    assert transfers > 0
    for unfinished, lost_on, _ in endings:
        assert unfinished == 0, "work hung"
        assert set(lost_on) <= {node.node_id for node in killed}, "a drain lost work"
    assert all(pid_of(actor) == pid for actor, pid in witnesses.values())
    remove_everything()
    until_equal(lambda: free("slot"), 72)

    service, client, gcs_bytes, records = (
        last - first for first, last in zip(memory[0], memory[-1], strict=True)
    )
    print(
        f"{share * PROCESSES * ROUNDS} resizes, {transfers} of them transfers, "
        f"from {PROCESSES} processes in {seconds:.0f} s, "
        f"with the service killed {service_kills} times and {len(killed)} nodes killed.\n"
        f"The median resize took {statistics.median(took):.2f} s, and the slowest "
        f"{max(took):.1f} s. {count_renewed_ids()} carriers replaced one with a spoiled id.\n"
        f"Over the last {share * PROCESSES * (len(memory) - 1)} resizes the service grew by "
        f"{service / 1e6:.1f} MB to {memory[-1][0] / 1e6:.0f} MB, and the largest client by "
        f"{client / 1e6:.1f} MB.\nThe GCS grew by {gcs_bytes / records:.0f} bytes for each of "
        f"{records} native groups created and removed meanwhile."
    )
    assert max(service, client) < MOST_GROWTH, "memory is not flat"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resizes", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    print(f"Seed {options.seed}", flush=True)
    with local_cluster(HEAD, log_to_driver=False) as local:
        try:
            run(local, options.resizes, options.seed)
        except Exception:
            dump_stacks()
            raise
        finally:
            check_gcs(local.cluster.head_node)
    print("All checks passed.")
