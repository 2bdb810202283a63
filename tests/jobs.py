"""A job with settings of its own, whose driver runs the functions that a test sends it."""

import json
import pickle
import tempfile
import traceback
import types
from multiprocessing import connection

from ray_pg_resize.client import arguments, groups
from tests.support import *

_DRIVER = """
import sys, ray
ray.init(address=sys.argv[1], namespace="tests", log_to_driver=False)
from tests.jobs import obey
obey(sys.argv[2])
"""


def obey(path):
    kept = types.SimpleNamespace()
    with connection.Client(path) as test:
        test.send(process.job_id())
        while message := test.recv_bytes():
            try:
                function, args = pickle.loads(message)
                test.send((True, function(kept, *args)))
            except BaseException:
                test.send((False, traceback.format_exc()))


class Job:
    """Each function is first given a namespace, in which it may keep things for the next."""

    def __init__(self, address, env=None, **settings):
        with tempfile.TemporaryDirectory() as folder, connection.Listener(f"{folder}/s") as door:
            self.driver = subprocess.Popen(
                [sys.executable, "-c", _DRIVER, address, door.address],
                cwd=ROOT,
                env=os.environ | {protocol.JOB_VARIABLE: json.dumps(settings)} | (env or {}),
            )
            self._driver = door.accept()
        self.id = self._driver.recv()
        self.group_id = ids.work_group_of(self.id)

    def start(self, function, *args):
        self._driver.send_bytes(ray.cloudpickle.dumps((function, args)))

    def result(self, timeout_s=90):
        assert self._driver.poll(timeout_s), self.group.explain()
        succeeded, value = self._driver.recv()
        assert succeeded, value
        return value

    def __call__(self, function, *args):
        self.start(function, *args)
        return self.result()

    @property
    def group(self):
        return rpg.ResizablePlacementGroup.from_hex(self.group_id)

    def held(self, resource="CPU"):
        request = service_pb2.GetJobRequest(group_id=self.group_id)
        return session.current().client.call(request).held.get(resource, 0)

    def set(self, **settings):
        groups.configure(self.group_id, arguments.sharing(**settings))

    def end(self):
        with contextlib.suppress(OSError):
            self._driver.send_bytes(b"")
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.driver.wait(10)
        self.driver.kill()
        self.driver.wait()
