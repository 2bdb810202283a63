"""One actor in each ready bundle."""

import asyncio
import itertools
import math

from ray_pg_resize.actor_group import mapping, seat
from tests.support import *

NODES = TWO_NODES
pytestmark = pytest.mark.usefixtures("clean")
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Plain:
    def __init__(self, *before, note=None):
        self.note = note
        for each in before:
            each()

    def pid(self):
        return os.getpid()

    def call(self, function, *args):
        return function(*args)

    def on_drain(self, deadline):
        if self.note:
            self.note.write_text(repr(deadline))


class Async(Plain):
    async def call(self, function, *args):
        return await asyncio.to_thread(function, *args)


def calling(function):
    return lambda actor, item: actor.call.remote(function, item)


def exactly(workers, count):
    until_equal(lambda: len(workers.members()), count, 60)
    return workers.members()


def pids(members):
    return [pid_of(each.actor) for each in members]


def test_members_follow_the_bundles_and_survivors_keep_their_order(tmp_path):
    pg, gate = ready_group([CPU] * 2, strategy="SPREAD"), Gate(tmp_path)
    with rpg.ActorGroup(pg, Plain, lambda: own_index() < 2 or gate()) as workers:
        first = workers.members(at_least=2, timeout_s=60)
        before = pids(first)
        assert sorted(each.bundle.index for each in first) == [0, 1]
        assert [each.node_id for each in first] == [run_in(each.actor, own_node) for each in first]

        pg.add_bundles([CPU])
        until(gate.arrivals)
        assert (workers.members(), workers.members().starting) == (first, 1)
        with pytest.raises(TimeoutError, match="2 members and 1 more starting"):
            workers.members(after=first.epoch, timeout_s=0)
        gate.open()
        grown = workers.members(after=first.epoch, timeout_s=60)
        assert pids(grown)[:2] == before and len(first) == 2
        assert [(each.rank, each.local_rank) for each in grown] == [(0, 0), (1, 0), (2, 1)]

        everyone = pids(grown)
        pg.remove_bundles([first[0].bundle])
        shrunk = workers.members(after=grown.epoch, timeout_s=60)
        assert (pids(shrunk), [each.rank for each in shrunk]) == (everyone[1:], [0, 1])
    until(lambda: all(map(has_exited, everyone)))
    until(lambda: len(pg.bundles(idle=True)) == 2)
    with pytest.raises(RuntimeError, match="closed"):
        workers.members()


def test_an_idle_actor_that_dies_is_replaced_and_never_restarted_by_ray():
    with rpg.ActorGroup(ready_group([CPU] * 2), Worker.options(max_restarts=-1)) as workers:
        first = exactly(workers, 2)
        victim, survivor = pids(first)
        os.kill(victim, signal.SIGKILL)
        later = workers.members(after=first.epoch + 1, at_least=2, timeout_s=60)
        assert pids(later)[0] == survivor and later[1].bundle.index == first[0].bundle.index
        assert actor_state(first[0].actor) == "DEAD"


def test_the_pause_before_a_replacement_doubles(monkeypatch):
    slept, sleep = [], asyncio.sleep
    monkeypatch.setattr(seat, "_FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(seat, "_LONGEST_PAUSE_S", 3600)
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: slept.append(seconds) or sleep(seconds))
    with rpg.ActorGroup(ready_group([CPU]), Plain) as workers:
        members = exactly(workers, 1)
        for _ in range(3):
            ray.kill(members[0].actor)
            members = workers.members(after=members.epoch, at_least=1, timeout_s=60)
    assert [each for each in slept if 0.01 < each < 0.1] == [0.02, 0.04]  # Pings are further apart.


def test_a_constructor_that_keeps_failing_raises_its_own_error(tmp_path):
    class NoLicenceError(Exception):
        pass

    def fail():
        (tmp_path / str(os.getpid())).touch()
        raise NoLicenceError("no licence")

    with rpg.ActorGroup(ready_group([CPU]), Plain, fail) as workers:
        for read in (lambda: workers.members(at_least=1), lambda: workers.map(calling(abs), [1])):
            with pytest.raises(NoLicenceError, match=r"^no licence$") as raised:
                read()
    assert "in fail" in str(raised.value.__cause__)
    assert len(list(tmp_path.iterdir())) == seat.MOST_FAILED_STARTS


def test_a_constructor_that_fails_once_is_tried_again(tmp_path):
    def fail_once():
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise OSError

    with rpg.ActorGroup(ready_group([CPU]), Plain, fail_once) as workers:
        assert len(workers.members(at_least=1, timeout_s=60)) == 1


@pytest.mark.parametrize(
    ("cls", "at_once"),
    [(Plain, False), (ray.remote(Plain).options(max_concurrency=2), True), (Async, True)],
    ids=["one call at a time", "threaded", "async"],
)
def test_a_drain_tells_the_actor_lets_its_calls_finish_and_ends_early(tmp_path, cls, at_once):
    pg, gate, note = ready_group([CPU]), Gate(tmp_path), tmp_path / "note"
    with rpg.ActorGroup(pg, cls, note=note) as workers:
        (member,) = exactly(workers, 1)
        ref = member.actor.call.remote(gate, "finished")
        until(gate.arrivals)
        pg.remove_bundles([0], drain_timeout_s=3600)
        exactly(workers, 0)
        until_equal(note.exists, at_once)
        assert ray.wait([ref], timeout=1.5)[0] == []
        (bundle,) = pg.bundles()
        gate.open()
        assert ray.get(ref, timeout=30) == "finished"
        until_equal(pg.bundles, [])
        assert float(note.read_text()) == bundle.deadline


def test_a_drain_lets_the_calls_finish_that_wait_in_a_named_concurrency_group(tmp_path):
    pg, gate, note = ready_group([CPU]), Gate(tmp_path), tmp_path / "note"
    with rpg.ActorGroup(pg, ray.remote(concurrency_groups={"io": 1})(Plain), note=note) as workers:
        (member,) = exactly(workers, 1)
        in_io = member.actor.call.options(concurrency_group="io")
        refs = [in_io.remote(gate, number) for number in range(3)]
        until(gate.arrivals)
        pg.remove_bundles([0], drain_timeout_s=3600)
        until(note.exists)
        assert ray.wait(refs, timeout=1.5)[0] == []
        gate.open()
        assert ray.get(refs, timeout=30) == [0, 1, 2]
        until_equal(pg.bundles, [])


def test_a_drain_ends_early_whether_on_drain_is_missing_or_fails(caplog, tmp_path):
    for cls, kwargs in (Worker, {}), (Plain, {"note": tmp_path / "no" / "folder"}):
        pg = ready_group([CPU])
        with rpg.ActorGroup(pg, cls, **kwargs) as workers:
            exactly(workers, 1)
            pg.remove_bundles([0], drain_timeout_s=math.inf)
            until_equal(pg.bundles, [])
    assert "on_drain failed in bundle 0" in caplog.text


def test_actors_follow_a_preemption_there_and_back_with_a_rival_queued():
    batch = ready_group([{"CPU": 4}] * 2, preemptible=True, notice_s=3600)
    rival = call.options(num_cpus=4).remote(int)
    with rpg.ActorGroup(batch, Worker) as workers:
        before = pids(exactly(workers, 2))
        urgent = ready_group([{"CPU": 4}], priority=1)
        (survivor,) = pids(exactly(workers, 1))
        assert survivor in before
        urgent.transfer_bundles([0], to=batch)
        assert pids(exactly(workers, 2))[0] == survivor
    assert ray.wait([rival], timeout=0)[0] == []
    ray.cancel(rival)


def test_map_uses_actors_that_join_and_hands_on_the_items_of_lost_ones(tmp_path):
    pg, gate = ready_group([CPU]), Gate(tmp_path)

    def work(item):
        if own_index() == 0:
            gate()
        return item, own_index()

    with rpg.ActorGroup(pg, Plain) as workers:
        exactly(workers, 1)
        results = workers.map(calling(work), range(6))
        quickest = workers.map_unordered(calling(work), itertools.count())
        until(gate.arrivals)
        pg.add_bundles([CPU])
        assert list(itertools.islice(quickest, 3)) == [(1, 1), (2, 1), (3, 1)]
        pg.remove_bundles([0])
        assert list(results) == [(item, 1) for item in range(6)]


def test_map_raises_an_items_error_in_its_turn_and_keeps_the_actor():
    def work(item):
        if item == 2:
            raise ray.exceptions.ActorDiedError  # As from a call that the method made.
        return item

    with rpg.ActorGroup(ready_group([CPU]), Plain) as workers:
        first, results = exactly(workers, 1), workers.map(calling(work), range(4))
        assert [next(results), next(results)] == [0, 1]
        with pytest.raises(ray.exceptions.RayTaskError):
            next(results)
        assert workers.members() == first and list(workers.map(calling(abs), [])) == []
        with pytest.raises(TypeError, match="must return one ObjectRef"):
            workers.map(lambda actor, item: item, [1])


def test_a_broken_connection_costs_no_actor_and_no_item(tmp_path):
    gate = Gate(tmp_path)
    with rpg.ActorGroup(ready_group([CPU]), Async) as workers:
        (pid,) = pids(first := exactly(workers, 1))
        results = workers.map(calling(gate), "ab")
        until(gate.arrivals)
        assert break_connections_to(pid)
        gate.open()
        assert (list(results), workers.members().epoch) == (["a", "b"], first.epoch)


def test_map_gives_up_an_item_that_kills_every_actor(monkeypatch):
    monkeypatch.setattr(mapping, "MOST_CRASHES", 2)
    with (
        rpg.ActorGroup(ready_group([CPU] * 2), Plain) as workers,
        pytest.raises(ray.exceptions.ActorDiedError),
    ):
        list(workers.map(calling(os._exit), [1]))


def test_a_plain_class_gets_its_whole_bundle_and_too_small_a_bundle_stays_empty(caplog):
    pg = ready_group([{"CPU": 2, "memory": 1000}, {"CPU": 0.5}])

    def held():
        return ray.get_runtime_context().get_assigned_resources()["CPU"]

    with rpg.ActorGroup(pg, Plain) as workers:
        assert sorted(run_in(each.actor, held) for each in exactly(workers, 2)) == [0.5, 2]
    with rpg.ActorGroup(pg, Worker) as workers:
        members = exactly(workers, 1)
        assert (members[0].bundle.index, members.starting) == (0, 0)
    assert "Bundle 1 gets no actor" in caplog.text
    with (
        pytest.raises(ValueError, match="CPU"),
        rpg.ActorGroup(pg, Worker.options(num_cpus=3)) as workers,
    ):
        workers.members(at_least=1, timeout_s=30)


def test_it_outlasts_the_service_and_ends_with_its_group():
    pg = ready_group([CPU])
    with rpg.ActorGroup(pg, Worker) as workers:
        before = pids(exactly(workers, 1))
        kill_service()
        pg.add_bundles([CPU])
        assert pids(exactly(workers, 2))[:1] == before
        ray.util.remove_placement_group(pg)
        with pytest.raises(rpg.GroupRemovedError):
            workers.members(at_least=3, timeout_s=30)
    with pytest.raises(rpg.GroupRemovedError):
        rpg.ActorGroup(pg, Worker)


def test_bad_arguments_are_refused():
    pg = ready_group([CPU])
    for error, text, group, cls in [
        (TypeError, "group must come from", ray.util.placement_group([CPU]), Worker),
        (TypeError, "cls must be a class", pg, call),
        (ValueError, "cannot have a name", pg, Worker.options(name="one")),
        (ValueError, "cannot have a lifetime", pg, Worker.options(lifetime="detached")),
        (ValueError, "cannot have a scheduling_strategy", pg, Worker.options(**within(pg))),
    ]:
        with pytest.raises(error, match=text):
            rpg.ActorGroup(group, cls)
    with pytest.raises(TypeError, match="argument"), rpg.ActorGroup(pg, Worker, 1) as workers:
        workers.members(at_least=1, timeout_s=30)
    assert pg.bundles(idle=True)


@pytest.mark.slow
def test_a_program_that_forgets_to_close_it_still_ends(cluster):
    code = """
        workers = rpg.ActorGroup(ready_group([CPU]), Worker)
        workers.members(at_least=1)
        ray.shutdown()
        print(ray.is_initialized(), "torch" in sys.modules)
    """
    assert run_script(code, cluster.address) == "False False"


@pytest.mark.slow
def test_an_actor_leaves_a_draining_node_and_another_starts_where_the_bundle_goes(
    cluster, tmp_path
):
    node, note = cluster.add_node(num_cpus=1, resources={"rare": 1}), tmp_path / "note"
    with rpg.ActorGroup(ready_group([{"rare": 1}]), Plain, note=note) as workers:
        (pid,) = pids(exactly(workers, 1))
        drain_node(node.node_id, 4_000_000_000_000)
        until(lambda: has_exited(pid))
        assert (float(note.read_text()), workers.members().starting) == (4e9, 0)
        cluster.kill_node(node)
        other = cluster.add_node(num_cpus=1, resources={"rare": 1})
        assert [each.node_id for each in exactly(workers, 1)] == [other.node_id]
    cluster.kill_node(other)
