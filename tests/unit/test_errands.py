import threading

from ray_pg_resize.errands import Errands


def test_a_time_out_is_kept_however_short_it_is():
    timed_out = threading.Semaphore(0)

    class Timed(Errands):
        armed = False

        def between(self):
            if self.armed:
                self.armed = False
                return 1e-6
            timed_out.release()

    errands = Timed("test")
    try:
        for _ in range(2000):
            errands.post(setattr, errands, "armed", True)
            assert timed_out.acquire(timeout=30)
    finally:
        errands.stop()
