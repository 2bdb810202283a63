"""A cluster under Ray's real autoscaler v2, whose provider starts raylets on this machine."""

import contextlib
from pathlib import Path

import ray
import yaml

from tests.heads import Machines

HEAD_ID = "f" * 51 + "00000"
COMMANDS = ["initialization", "setup", "head_setup", "worker_setup"]
COMMANDS += ["head_start_ray", "worker_start_ray"]


@contextlib.contextmanager
def autoscaling_cluster(folder, node_types, idle_timeout_s=3):
    """``node_types`` maps a name to its resources and max_workers."""
    machines = Machines(folder)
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
            "gcs_address": machines.address,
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
    machines.variables |= {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
    }
    with machines:
        machines.start_head("--num-cpus=0", f"--autoscaling-config={path}")
        machines.connect()
        yield


def worker_nodes():
    return [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != HEAD_ID]
