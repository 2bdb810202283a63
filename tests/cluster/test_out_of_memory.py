"""Ray's memory monitor kills the service, and users are told so."""

from ray_pg_resize.local import local_cluster
from tests.support import *

pytestmark = pytest.mark.slow
GIB = 1 << 30


def test_the_cause_is_in_errors_and_in_check():
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_used_memory

    # The limit is a little above what the cluster needs, so that this process can pass it at will.
    threshold = (get_used_memory() + 1.5 * GIB) / get_system_memory()
    config = {"memory_usage_threshold": threshold, "memory_monitor_refresh_ms": 100}
    with local_cluster({"num_cpus": 1, "_system_config": config}, log_to_driver=False) as local:
        pg, first = ready_group([CPU]), endpoint()
        ballast = b"x" * (2 * GIB)
        until(lambda: has_exited(first.pid))
        with (
            impatient(3),
            pytest.raises(rpg.ServiceUnavailableError, match="head node was running out of memory"),
        ):
            for _ in range(1000):  # It may come up for a moment.
                pg.bundles()
        del ballast
        assert pg.add_bundles([{"CPU": 0.5}]) == [1]
        done = subprocess.run([*CLI, "check", "--address", local.address], capture_output=True)
        (line,) = (each for each in done.stdout.decode().splitlines() if "service  " in each)
        assert line.startswith("warning") and "running out of memory" in line
