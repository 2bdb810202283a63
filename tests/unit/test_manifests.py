"""The manifests in deploy/kubernetes, as far as they can be judged without Kubernetes."""

import os
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from ray._private.ray_constants import DEFAULT_DASHBOARD_AGENT_LISTEN_PORT
from ray.autoscaler._private.constants import AUTOSCALER_METRIC_PORT
from ray.dashboard.consts import DASHBOARD_METRIC_PORT
from ray.scripts.scripts import start

from ray_pg_resize import protocol
from ray_pg_resize.documents import Document
from ray_pg_resize.serve.config_file import findings
from tests.support import ROOT

KUBERNETES = "1.32"
#: `ray start` chooses these at random, or has a default that the policy should not rely on.
NODE_PORTS = {
    "node-manager-port",
    "object-manager-port",
    "runtime-env-agent-port",
    "dashboard-agent-grpc-port",
    "dashboard-agent-listen-port",
    "metrics-export-port",
    "min-worker-port",
    "max-worker-port",
}
HEAD_PORTS = {"port", "dashboard-port", "ray-client-server-port"}
#: Gloo and NCCL listen on any of Linux's ephemeral ports.
EPHEMERAL = set(range(32768, 61000))


def load(path):
    return yaml.load(path.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


CLUSTER, SERVICE, POLICY = (
    load(ROOT / "deploy" / "kubernetes" / f"{name}.yaml")
    for name in ("raycluster", "rayservice", "networkpolicy")
)
SERVE_CONFIG = yaml.safe_load(SERVICE["spec"]["serveConfigV2"])
SPECS = {"raycluster": CLUSTER["spec"], "rayservice": SERVICE["spec"]["rayClusterConfig"]}
HEADS = {f"{name}-head": spec["headGroupSpec"] for name, spec in SPECS.items()}
GROUPS = HEADS | {
    f"{name}-{group['groupName']}": group
    for name, spec in SPECS.items()
    for group in spec["workerGroupSpecs"]
}
each_head = pytest.mark.parametrize("group", HEADS.values(), ids=HEADS)
each_group = pytest.mark.parametrize("group", GROUPS.values(), ids=GROUPS)


def container(group):
    return group["template"]["spec"]["containers"][0]


def container_ports(group):
    return {each["name"]: each["containerPort"] for each in container(group)["ports"]}


def package_ports(group):
    variables = container(group).get("env", ())
    return {each["name"]: int(each["value"]) for each in variables if "RESIZE" in each["name"]}


def ray_ports(group):
    flags = group["rayStartParams"]
    return {flag: int(value) for flag, value in flags.items() if flag.endswith("port")}


def listening(group):
    """Every port that the group's flags and variables pin, with any repeats."""
    ports = ray_ports(group)
    workers = range(ports.pop("min-worker-port"), ports.pop("max-worker-port") + 1)
    return [*ports.values(), *workers, *package_ports(group).values()]


def selects(selector, labels):
    return selector["matchLabels"].items() <= labels.items()


def allowed_from(labels, namespace=None):
    """The ports open to a pod with those labels, which by default is in the cluster's namespace."""

    def admits(peer):
        wanted = peer.get("namespaceSelector", {}).get("matchLabels", {})
        is_there = wanted.get("kubernetes.io/metadata.name") == namespace
        return is_there and selects(peer["podSelector"], labels)

    return {
        port
        for rule in POLICY["spec"]["ingress"]
        if any(map(admits, rule["from"]))
        for each in rule["ports"]
        if each.get("protocol", "TCP") == "TCP"
        for port in range(each["port"], each.get("endPort", each["port"]) + 1)
    }


def validate_for_kubernetes(resource):
    import kubernetes_validate

    kubernetes_validate.validate(resource, KUBERNETES, strict=True)


@each_group
def test_a_pod_template_fits_kubernetes_schema(group):
    validate_for_kubernetes({"apiVersion": "v1", "kind": "Pod", **group["template"]})


def test_the_policy_fits_kubernetes_schema():
    validate_for_kubernetes(POLICY)


@each_group
def test_ray_knows_every_flag_and_no_port_is_left_to_chance(group):
    known = {option for parameter in start.params for option in parameter.opts}
    assert {f"--{flag}" for flag in group["rayStartParams"]} <= known
    is_head = group in HEADS.values()
    assert set(ray_ports(group)) == (NODE_PORTS | HEAD_PORTS if is_head else NODE_PORTS)
    # KubeRay's probes look for the agent there.
    assert ray_ports(group)["dashboard-agent-listen-port"] == DEFAULT_DASHBOARD_AGENT_LISTEN_PORT


@each_group
def test_no_two_listeners_share_a_port(group):
    unpinned = [SERVE_CONFIG["http_options"]["port"], AUTOSCALER_METRIC_PORT, DASHBOARD_METRIC_PORT]
    ports = [*listening(group), *unpinned]
    assert len(ports) == len(set(ports))
    assert set(container_ports(group).values()) <= set(ports)


@each_head
def test_the_head_fixes_the_packages_ports_and_its_service_leads_to_them(group):
    ports = package_ports(group)
    assert set(ports) == {protocol.PORT_VARIABLE, protocol.BROKER_PORT_VARIABLE}
    assert {*ports.values(), ray_ports(group)["port"]} <= set(container_ports(group).values())


@each_group
def test_the_policy_lets_nodes_reach_each_other(group):
    labels = group["template"]["metadata"]["labels"]
    assert selects(POLICY["spec"]["podSelector"], labels)
    for_others = {"metrics-export-port", "ray-client-server-port"}
    for target in GROUPS.values():
        needed = set(listening(target)) - set(map(ray_ports(target).get, for_others))
        assert not (needed | EPHEMERAL) - allowed_from(labels)


@each_head
def test_the_policy_opens_to_outsiders_only_what_each_needs(group):
    ports, http = ray_ports(group), SERVE_CONFIG["http_options"]["port"]
    operator = allowed_from({"app.kubernetes.io/component": "kuberay-operator"}, "ray-system")
    assert operator == {ports["dashboard-port"], http}
    metrics = {ray_ports(each)["metrics-export-port"] for each in GROUPS.values()}
    prometheus = allowed_from({"app.kubernetes.io/name": "prometheus"}, "monitoring")
    assert prometheus == {*metrics, AUTOSCALER_METRIC_PORT, DASHBOARD_METRIC_PORT}
    client = allowed_from({"ray-pg-resize/client": "true"})
    assert client == {ports["dashboard-port"], ports["ray-client-server-port"], http}
    assert not allowed_from({})


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_a_cluster_names_the_images_ray(spec):
    dockerfile = (ROOT / "deploy" / "Dockerfile").read_text()
    assert re.findall(r"^ARG RAY_VERSION=(.*)", dockerfile, re.MULTILINE) == [spec["rayVersion"]]


def test_the_services_application_is_an_elastic_example():
    found = {each.where: each.level for each in findings(Document(SERVE_CONFIG))}
    assert found == {"controller_options": "ok", "model/Model": "ok"}
    module, name = SERVE_CONFIG["applications"][0]["import_path"].split(":")
    assert f"\n{name} = Model.bind(" in (ROOT / "examples" / f"{module}.py").read_text()


def closed(schema):
    """A CRD's schema, changed to refuse the unknown fields that Kubernetes would drop."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(each) for name, each in schema["properties"].items()}
        if not schema.get("x-kubernetes-preserve-unknown-fields"):
            schema.setdefault("additionalProperties", False)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = closed(schema[key])
    return schema


@pytest.mark.parametrize("manifest", [CLUSTER, SERVICE], ids=SPECS)
def test_a_manifest_fits_kuberays_crd(manifest):
    folder, name = os.environ.get("KUBERAY_CRDS"), f"ray.io_{manifest['kind'].lower()}s.yaml"
    if not folder or not (path := Path(folder, name)).exists():
        pytest.skip("KUBERAY_CRDS does not name KubeRay's ray-operator/config/crd/bases.")
    crd = load(path)["spec"]
    assert manifest["kind"] == crd["names"]["kind"]
    versions = {f"{crd['group']}/{each['name']}": each for each in crd["versions"]}
    schema = versions[manifest["apiVersion"]]["schema"]["openAPIV3Schema"]
    # A CRD's dialect, OpenAPI 3.0, is closest to this draft.
    jsonschema.Draft4Validator(closed(schema)).validate(manifest)
