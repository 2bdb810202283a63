"""Nodes that are started as on real machines, each by a command of its own."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import ray

from tests.support import free_port, until

RAY_MAIN = ["-c", "from ray.scripts.scripts import main; main()"]
# `ray start --address` refuses to run where Ray is kept on loopback.
WORKER_MAIN = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
node = Node(RayParams(**json.loads(sys.argv[1])), head=False)
print("Ray runtime started")
signal.pause()
"""
#: A driver that gives it to ``ray.init`` as ``_temp_dir`` connects through a worker.
WORKER_FOLDER = os.path.join(os.environ["RAY_TMPDIR"], "w")


class Machine:
    """One command's processes."""

    def __init__(self, command, log, ready_text, variables):
        self.log = log
        with log.open("w") as output:
            self.process = psutil.Popen(
                command,
                env=os.environ | {"PYTHONUNBUFFERED": "1", **variables},
                cwd=log.parent,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self._ready_text = ready_text

    def wait_until_up(self):
        until(
            lambda: self._ready_text in self.log.read_text() or self.process.poll() is not None, 90
        )
        assert self.process.poll() is None, self.log.read_text()

    def kill(self):
        """All at once, so that no process sees another die."""
        alive = self.process.poll() is None
        family = [self.process, *self.process.children(recursive=True)] if alive else []
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for each in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(each)
        self.process.wait()


class Machines(contextlib.ExitStack):
    def __init__(self, folder, head_ip="127.0.0.1"):
        super().__init__()
        self.folder, self.port = Path(folder), free_port()
        self.address = f"{head_ip}:{self.port}"
        self.variables = {"RAY_AUTH_MODE": "token"}
        self._count = 0
        if not Path.home().joinpath(".ray", "auth_token").exists():
            generate = [sys.executable, *RAY_MAIN, "get-auth-token", "--generate"]
            variables = os.environ | self.variables
            subprocess.run(generate, env=variables, check=True, capture_output=True)
        self._last_started = Path(os.environ["RAY_TMPDIR"], "ray", "ray_current_cluster")
        # Or `--address auto` would go on finding this cluster.
        self.callback(self._last_started.unlink, missing_ok=True)

    def run(self, command, ready_text, **variables):
        self._count += 1
        log = self.folder / f"machine-{self._count}.log"
        machine = Machine(command, log, ready_text, self.variables | variables)
        self.callback(machine.kill)
        machine.wait_until_up()
        return machine

    def start_head(self, *options, python=sys.executable, under=(), **variables):
        self._last_started.unlink(missing_ok=True)  # As on a new machine.
        fixed = "start", "--head", "--block", f"--port={self.port}", "--include-dashboard=false"
        command = [*under, python, *RAY_MAIN, *fixed, *options]
        return self.run(command, "Ray runtime started", **variables)

    def start_worker(self, *, python=sys.executable, under=(), **node):
        described = json.dumps({"gcs_address": self.address, "temp_dir": WORKER_FOLDER, **node})
        return self.run([*under, python, "-c", WORKER_MAIN, described], "Ray runtime started")

    def start_redis(self, ip="127.0.0.1", under=()):
        """Heads that start from now on keep their state there."""
        port = free_port()
        options = f"--bind {ip} --port {port} --protected-mode no --appendonly no".split()
        self.run([*under, "redis-server", *options, "--save", ""], "Ready to accept connections")
        self.variables["RAY_REDIS_ADDRESS"] = f"{ip}:{port}"

    def connect(self, **options):
        self.callback(ray.shutdown)
        ray.init(address=self.address, namespace="tests", log_to_driver=False, **options)
