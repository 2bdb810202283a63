"""The loop around the core, in this process, with a store of its own in the real GCS."""

import asyncio
import uuid

from ray_pg_resize.compat.async_gcs import AsyncGcs, GcsError
from ray_pg_resize.protos import core_pb2
from ray_pg_resize.service import journal, records, waiters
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
        stored = [
            records.Record.take(0, {0: value}).take_contents()[0] for value in values.values()
        ]
        return [sum(len(entry.receipts) for entry in entries) for entries in stored]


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
        nonsense, _ = records.encode("w", [{"changes": [{"group": {"id": "x"}}]}])
        await rig.kv.put(journal.key_of(0), nonsense, overwrite=False)
        with pytest.raises(records.UnreadableStoreError, match="malformed"):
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


@pytest.mark.parametrize("during", ["a request", "a timer"])
def test_an_exception_from_the_core_stops_the_service(run, during):
    async def test(rig):
        host = await rig.with_group()
        core = host._core

        class Broken:
            next_wake_ms = core.next_wake_ms

            def request(self, *_):
                raise IndexError("a bug")

            def tell(self, now_ms, news):
                if during == "a timer" and isinstance(news, core_pb2.Tick):
                    raise IndexError("a bug")
                return core.tell(now_ms, news)

        host._core = Broken()
        asked = (
            [asyncio.create_task(host.request(rig.no_change()))] if during == "a request" else []
        )
        assert isinstance(await rig.fatal.get(), IndexError)
        assert not any(each.done() for each in asked)

    run(test)


def test_a_call_that_can_never_succeed_is_not_repeated(run):
    async def test(rig):
        with pytest.raises(GcsError, match="RESOURCE_EXHAUSTED"):
            await rig.kv.put(b"large", bytes(257 << 20), overwrite=True)

    run(test)


def test_a_process_is_dead_if_it_exited_or_its_node_or_its_record_is_gone(run):
    actor = Worker.remote()
    exited, node = run_in(actor, process.worker_id), own_node()
    pid = pid_of(actor)
    ray.kill(actor)
    until(lambda: has_exited(pid))
    own = {"worker_id": process.worker_id(), "node_id": node}
    forgotten, unlisted = ({"worker_id": digit * 56, "node_id": node} for digit in "12")
    check = core_pb2.CheckProcesses(
        disconnected=[own, forgotten],
        connected=[own, unlisted, {"worker_id": exited, "node_id": node}],
    )
    check.connected.add(worker_id="3" * 56, node_id="4" * 56)

    async def test(rig):
        while await rig.gcs.is_alive(exited):
            await asyncio.sleep(0.03)
        told = []
        await RayEffects(rig.gcs, told.append).carry_out(check)
        assert [each.worker_id for each in told] == ["1" * 56, exited, "3" * 56]

    run(test)


def test_deaths_come_unasked_after_word_that_some_may_have_been_missed(run):
    actor = Worker.remote()
    worker_id = run_in(actor, process.worker_id)

    async def test(rig):
        deaths = rig.gcs.deaths()
        assert await anext(deaths) == core_pb2.DeathsMissed()
        ray.kill(actor)
        awaited = {worker_id, actor._actor_id.hex()}
        while awaited:
            news = await anext(deaths)
            died = isinstance(news, core_pb2.ProcessDied)
            awaited -= {news.worker_id} if died else {each.actor_id for each in news.actors}

    run(test)


def test_the_census_finds_a_detached_actor_whose_job_has_ended(run, cluster):
    group = ray.util.placement_group([CPU], name="native")
    code = """
        group = ray.util.get_placement_group("native")
        print(started(group, 0, lifetime="detached")[0]._actor_id.hex())
    """
    actor_id = run_script(code, cluster.address)
    until(lambda: sum(not job["IsDead"] for job in ray._private.state.jobs()) == 1)

    async def test(rig):
        found = {each.actor_id: each.placement_group_id for each in await rig.gcs.live_actors()}
        assert found == {actor_id: group.id.hex()}

    run(test)


def test_the_oldest_of_too_many_waits_is_given_up(run, monkeypatch):
    monkeypatch.setattr(waiters, "MOST_WAITS", 2)

    async def test(rig):
        waiting = waiters.Waiters(await rig.with_group())
        request = service_pb2.WaitReadyRequest(group_id=rig.group_id, counted=True, min_ready=1)
        oldest, *others = (asyncio.create_task(waiting.wait(request)) for _ in range(3))
        with pytest.raises(rpg.ResizeError, match="was given up"):
            await oldest
        assert not any(each.done() for each in others)

    run(test)
