"""A cluster under Ray's real autoscaler v2, whose provider starts raylets on this machine."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import ray
import yaml

from tests.support import free_port, until

HEAD_ID = "f" * 51 + "00000"
COMMANDS = ["initialization", "setup", "head_setup", "worker_setup"]
COMMANDS += ["head_start_ray", "worker_start_ray"]
RAY = [sys.executable, "-c", "from ray.scripts.scripts import main; main()"]


@contextlib.contextmanager
def autoscaling_cluster(folder, node_types, idle_timeout_s=3):
    """``node_types`` maps a name to its resources and max_workers."""
    address = f"127.0.0.1:{free_port()}"
    types = {"ray.head.default": ({"CPU": 0}, 0), **node_types}
    config = {
        "cluster_name": "tests",
        "max_workers": sum(most for _, most in types.values()),
        "idle_timeout_minutes": idle_timeout_s / 60,
        "upscaling_speed": 10,
        "head_node_type": "ray.head.default",
        "available_node_types": {
            name: {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": most}
            for name, (resources, most) in types.items()
        },
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": address,
            "head_node_id": HEAD_ID,
            **dict.fromkeys(
                ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True
            ),
            "launch_multiple": True,
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{when}_commands": [] for when in COMMANDS},
    }
    path = Path(folder, "cluster.yaml")
    path.write_text(yaml.safe_dump(config))
    environment = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
        "RAY_AUTH_MODE": "token",
    }
    if not Path.home().joinpath(".ray", "auth_token").exists():
        generate = [*RAY, "get-auth-token", "--generate"]
        subprocess.run(generate, env=os.environ | environment, check=True, capture_output=True)
    log = Path(folder, "head.log")
    options = f"--port={address.partition(':')[2]} --num-cpus=0 --include-dashboard=false"
    with log.open("w") as output:
        head = psutil.Popen(
            [*RAY, "start", "--head", "--block", f"--autoscaling-config={path}", *options.split()],
            env=os.environ | environment | {"PYTHONUNBUFFERED": "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        until(lambda: "Ray runtime started" in log.read_text() or head.poll() is not None, 90)
        assert head.poll() is None, log.read_text()
        ray.init(address=address, log_to_driver=False)
        yield
    finally:
        ray.shutdown()
        family = [*head.children(recursive=True), head] if head.poll() is None else []
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        head.wait()
        # Or `--address auto` would go on finding this cluster.
        Path(os.environ["RAY_TMPDIR"], "ray", "ray_current_cluster").unlink(missing_ok=True)


def worker_nodes():
    return [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != HEAD_ID]
