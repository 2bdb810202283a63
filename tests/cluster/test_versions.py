"""Releases that differ say so at once."""

import re

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from ray_pg_resize import compat
from ray_pg_resize.client.connection import Client, Connection
from tests.support import *

NODES = ONE_NODE
pytestmark = pytest.mark.usefixtures("clean")


def from_a_later_release(name, *, gains=None):
    """That message's class, where the message ``gains`` has one more field."""
    pool = descriptor_pool.DescriptorPool()
    for module in (records_pb2, service_pb2):
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        if module is service_pb2:
            file.message_type.add(name="LendRequest")
        for message in file.message_type:
            if message.name == gains:
                message.field.add(name="novelty", number=99, type="TYPE_INT32")
        pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"ray_pg_resize.v1.{name}"))


def novel_requests(group_id):
    add = {"group_id": group_id, "request_id": "novel"}
    part = {"resources": CPU}
    return [
        from_a_later_release("LendRequest")(),
        from_a_later_release("AddBundlesRequest", gains="AddBundlesRequest")(
            **add, bundles=[{"parts": [part]}], novelty=1
        ),
        from_a_later_release("AddBundlesRequest", gains="Part")(
            **add, bundles=[{"parts": [{**part, "novelty": 1}]}]
        ),
    ]


def test_the_service_refuses_a_method_or_a_field_that_it_lacks():
    pg = ready_group([])
    for request in novel_requests(pg.id.hex()):
        with pytest.raises(rpg.ServiceUnavailableError, match=r"too old.*restart-service"):
            session.current().client.call(request, 3600)
    assert pg.bundles() == []


def test_a_service_that_would_ignore_them_is_not_sent_them():
    pg = ready_group([])
    connection = Connection(service_pb2.Endpoint(address=endpoint().address, protocol=1))
    with connection.channel:
        names = "LendRequest", "AddBundlesRequest.novelty", "Part.novelty"
        for request, name in zip(novel_requests(pg.id.hex()), names, strict=True):
            with pytest.raises(rpg.ServiceUnavailableError, match=rf"\({name}\).*restart-service"):
                connection.call(request, 30)
        assert connection.call(service_pb2.ListGroupsRequest(), 30).groups


def test_a_process_that_was_told_to_restart_the_service_notices_that_it_was():
    pg, client = ready_group([]), Client()
    client._adopt(service_pb2.Endpoint(address=endpoint().address, protocol=1, run_id="old"))
    request = service_pb2.WaitReadyRequest(group_id=pg.id.hex(), wait_id="new")
    with contextlib.closing(client):
        assert client.call(request).ready


def test_an_unsupported_ray_is_refused_unless_the_user_insists(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ray, "__version__", "2.62.0")
        with pytest.raises(ImportError, match=r"supports Ray 2.59 to 2.61, and this is Ray 2.62.0"):
            rpg.list_placement_groups()
        patch.setenv(compat.ANY_RAY_VARIABLE, "1")
        assert rpg.list_placement_groups() == []


def test_check_passes_on_a_full_cluster_and_leaves_nothing(cluster):
    pg = ready_group([{"CPU": 4}])
    rival, before = ray.util.placement_group([CPU]), set(natives())
    done = subprocess.run([*CLI, "check", "--address", cluster.address], capture_output=True)
    checks = ["ray", "package", "service", "network", "autoscaler", "resize"]
    lines = done.stdout.decode().splitlines()
    assert [line.split()[:2] for line in lines] == [["ok", each] for each in checks], done
    assert done.returncode == 0 and "None runs" in lines[4]
    until_equal(lambda: set(natives()), before | {rival.id.hex()})
    assert rpg.list_placement_groups() == [pg]


@pytest.mark.slow
def test_check_fails_on_a_silent_service(cluster):
    ready_group([])
    with paused(endpoint().pid):
        command = [*CLI, "check", "--address", cluster.address, "--timeout", "5"]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search(r"failed +service .*no answer in 5 s.*restart-service\nskipped", done.stdout)
