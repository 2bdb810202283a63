"""A frozen service or broker is replaced, and a slow one is not."""

import pytest
import ray

from ray_pg_resize.service import watchdog
from tests.support import *

NODES = TWO_NODES
pytestmark = [pytest.mark.usefixtures("clean"), pytest.mark.slow]


def test_calls_and_tasks_succeed_although_both_are_frozen():
    pg = ready_group([CPU] * 2)
    actor, pid = started(pg, 0)
    ray.get(call.options(**within(pg)).remote(int), timeout=60)
    service, broker = endpoint().pid, broker_link.stored_record().pid
    with paused(service, watched=True), paused(broker, watched=True):
        assert pg.add_bundles([CPU]) == [2]
        assert ray.get(call.options(**within(pg)).remote(int), timeout=60) == 0
        until(lambda: has_exited(service) and has_exited(broker))
    assert pg.wait(30) and pid_of(actor) == pid


def test_a_loop_that_is_stuck_is_ended_and_one_that_is_busy_or_starved_is_not():
    long_s = 1.25 * watchdog._MOST_IDLE_LOOKS * watchdog._LOOK_EVERY_S

    def watched(work):
        script = f"""
import asyncio, threading, time
from ray_pg_resize.service import watchdog

async def main():
    watchdog.start("test")
    print(flush=True)
    end = time.monotonic() + {long_s}
    while time.monotonic() < end:
        {work}

asyncio.run(main())
"""
        each = subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE)
        each.stdout.readline()
        return each

    works = "threading.Event().wait(200)", "pass", "await asyncio.sleep(0.01)"
    stuck, busy, starved = map(watched, works)
    while starved.poll() is None:
        starved.send_signal(signal.SIGSTOP)
        time.sleep(3)
        starved.send_signal(signal.SIGCONT)
        time.sleep(0.2)
    assert [each.wait(60) for each in (stuck, busy, starved)] == [-signal.SIGKILL, 0, 0]
