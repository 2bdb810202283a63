"""The loop around the core, in this process, with a store of its own in the real GCS."""

import asyncio
import uuid

from ray_pg_resize.compat.async_gcs import AsyncGcs
from ray_pg_resize.protos import core_pb2
from ray_pg_resize.service import journal
from ray_pg_resize.service.host import Host
from ray_pg_resize.service.kv import KeyValues
from ray_pg_resize.service.ray_effects import RayEffects
from tests.support import *

NODES = ONE_NODE


class Rig:
    def __init__(self, group_id):
        self.group_id, self.gcs, self.fatal = group_id, AsyncGcs(), asyncio.Queue()
        self.kv = KeyValues(self.gcs, uuid.uuid4().hex)

    async def start(self):
        host = Host(self.gcs, journal.Journal(self.kv, uuid.uuid4().hex), self.fatal.put_nowait)
        await host.start()
        return host

    async def with_group(self):
        host, settings = await self.start(), {"job_id": self.group_id[-8:]}
        await host.request(
            service_pb2.CreateGroupRequest(group_id=self.group_id, settings=settings)
        )
        return host

    def no_change(self):
        """It is stored all the same."""
        return service_pb2.AddBundlesRequest(group_id=self.group_id, request_id=uuid.uuid4().hex)

    async def receipts(self):
        values = await self.kv.get(await self.kv.keys(b"journal/"))
        records = [journal.decode(0, value)[0] for value in values.values()]
        return [sum(len(entry.receipts) for entry in entries) for entries in records]


@pytest.fixture
def run(clean):
    """Runs a coroutine function on a rig whose group's anchor exists."""
    group_id = ids.make_group_id(os.urandom(6).hex(), ray.get_runtime_context().get_job_id(), False)
    assert create_native(group_id, {gcs.HEAD_RESOURCE: 0.0001}).wait(30)

    async def main(test):
        rig = Rig(group_id)
        await asyncio.wait_for(test(rig), 60)
        assert rig.fatal.empty()

    yield lambda test: asyncio.run(main(test))
    remove_native(group_id)


def test_nothing_is_answered_while_the_gcs_is_away_and_what_piled_up_shares_a_write(run, cluster):
    async def test(rig):
        host = await rig.with_group()
        with paused(process_of(cluster.cluster.head_node, "gcs_server").pid):
            replies = [asyncio.create_task(host.request(rig.no_change())) for _ in range(5)]
            assert not (await asyncio.wait(replies, timeout=0.5))[0]
        assert [reply.refusal for reply in await asyncio.gather(*replies)] == [0] * 5
        counts = await rig.receipts()
        assert sum(counts) == 5 and max(counts) >= 4

    run(test)


def test_a_host_that_has_been_replaced_stops_and_answers_nothing(run):
    async def test(rig):
        old = await rig.with_group()
        await rig.start()
        reply = asyncio.create_task(old.request(rig.no_change()))
        assert isinstance(await rig.fatal.get(), journal.ReplacedError)
        assert not reply.done() and sum(await rig.receipts()) == 0

    run(test)


def test_a_store_that_the_core_refuses_is_not_sealed(run):
    async def test(rig):
        nonsense = journal.encode("w", [{"changes": [{"group": {"id": "x"}}]}])
        await rig.kv.put(journal.key_of(0), nonsense, overwrite=False)
        with pytest.raises(journal.UnreadableStoreError, match="malformed"):
            await rig.start()
        assert await rig.kv.keys(b"") == [journal.key_of(0)]

    run(test)


def test_the_core_is_told_when_a_caller_goes_away(run):
    async def test(rig):
        host, told = await rig.with_group(), []
        tell, host.tell = host.tell, lambda news: (told.append(news), tell(news))
        wait = service_pb2.WaitReadyRequest(group_id=rig.group_id, counted=True, min_ready=1)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(host.request(wait), 0.1)
        assert [e.group_id for e in told if isinstance(e, core_pb2.Abandon)] == [rig.group_id]

    run(test)


def test_background_work_that_raises_stops_the_service(run):
    async def test(rig):
        async def broken():
            raise KeyError("a bug")

        (await rig.start()).spawn(broken())
        assert isinstance(await rig.fatal.get(), KeyError)

    run(test)


def test_a_call_that_the_gcs_refuses_is_reported_to_the_core_as_failed(run):
    async def test(rig):
        told, taken = [], ray.util.placement_group([CPU], name="taken")
        spec = {"name": "taken", "job_id": taken.id.hex()[-8:], "parts": [{"resources": CPU}]}
        create = core_pb2.CreateNative(op=7, id=fresh_id(), spec=spec)
        await RayEffects(rig.gcs, told.append).carry_out(create)
        assert told == [core_pb2.Failed(op=7)] and taken.wait(30)

    run(test)
