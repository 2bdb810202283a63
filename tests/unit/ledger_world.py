"""A simulated Ray around the broker's ledger: owners, raylets, rivals, resizes and kills.

Messages between two parties keep their order, as they do on one connection.
"""

import math
from dataclasses import dataclass, field

from ray_pg_resize.broker.lanes import Place
from ray_pg_resize.broker.ledger import Ledger
from ray_pg_resize.client import _view
from ray_pg_resize.client.wishes import Wish
from ray_pg_resize.compat.leases import Reading
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import records_pb2
from tests.unit.clock import Clock

State = records_pb2.BundleRecord
GROUP = ids.make_group_id("0" * 12, "01000000", False)
HOP_S, LEASE_LASTS_S = 0.001, 0.5


@dataclass(eq=False)
class Task:
    seconds: float
    #: It lends its CPUs meanwhile, and ends only when these have.
    children: list = field(default_factory=list)
    starts: list = field(default_factory=list)
    outcome: str = ""
    on_end: object = None


@dataclass(eq=False)
class Bundle:
    """Its raylet serves its queue in order, as far as things fit."""

    index: int
    cpus: int
    state: int = State.READY
    #: By lease id: the CPUs, and what to call once they are had.
    queue: dict = field(default_factory=dict)
    held: dict = field(default_factory=dict)
    lent: int = 0
    drained_at_version: int = 0

    @property
    def free(self):
        return self.cpus - sum(self.held.values()) + self.lent

    @property
    def place(self):
        return Place(self.index, "ab"[self.index % 2], ids.carrier_id(GROUP, self.index))


class Owner:
    """One of Ray's queues of tasks: it has a few requests out, and reuses a lease for a while."""

    def __init__(self, world, wish, node=None):
        self.world, self.wish, self.node = world, wish, node
        self.key, self.cpus = str(next(world.order)).encode(), wish.need.amounts["CPU"]
        self.tasks, self.requests, self.running, self.returns = [], {}, {}, set()
        self.ticket = world.now if wish.is_actor else math.inf
        world.owners.append(self)

    def submit(self, *tasks):
        self.tasks += tasks
        self.request()

    def request(self):
        while len(self.requests) < min(len(self.tasks), 2):
            lease_id = next(self.world.order)
            self.requests[lease_id] = len(self.tasks)
            self.world.to_broker("request", self, lease_id, len(self.tasks), self.ticket)

    def answered(self, lease_id, answer):
        del self.requests[lease_id]
        if answer == "refused":
            for task in self.tasks:
                self.world.finish(task, answer)
            self.tasks = []
        elif answer != "again":
            self.use(lease_id, answer, self.world.now + LEASE_LASTS_S)
        self.request()

    def use(self, lease_id, bundle, expires):
        if not self.tasks or self.world.now > expires or lease_id not in bundle.held:
            self.returns.add(lease_id)
            return self.world.to_broker("give_back", self, lease_id)
        task = self.tasks.pop(0)
        task.starts.append((bundle.index, self.world.now))
        self.running[lease_id] = task, bundle
        self.world.at(task.seconds, self.ran, lease_id, expires)
        for each in () if self.tasks else self.requests:
            self.world.to_broker("cancel", each)

    def ran(self, lease_id, expires):
        task, bundle = self.running[lease_id]
        if lease_id in bundle.held and (
            child := next((c for c in task.children if not c.outcome), None)
        ):
            bundle.lent += self.cpus

            def resume():
                bundle.lent -= self.cpus
                self.ran(lease_id, expires)

            child.on_end = resume
            Owner(self.world, self.wish, bundle.place.node_id).submit(child)
            return self.world.serve(bundle)
        del self.running[lease_id]
        if lease_id in bundle.held:
            self.world.finish(task, "done")
        else:
            self.tasks.append(task)
        self.use(lease_id, bundle, expires)
        self.request()


class Broker:
    """The ledger's host. Nothing reaches one that is dead, and nothing that it sent is undone."""

    def __init__(self, world, inherited):
        self.world, self.leases, self.wake_at = world, {}, math.inf
        self.view = _view.View(world.rng.randrange(1, 99))
        self.view.apply(world.table(), False)
        labels = lambda node: {"zone": node}  # noqa: E731
        self.ledger = Ledger(self.view, self, labels, lambda need: False, inherited, world.now)

    def hear(self, method, *args):
        if self.world.broker is self:
            getattr(self, method)(*args)
            if (wake_at := self.ledger.advance(self.world.now)) < self.wake_at:
                self.wake_at = wake_at
                self.world.at(max(wake_at - self.world.now, 1e-6), self.hear, "tick", wake_at)

    def tick(self, wake_at):
        self.wake_at = math.inf if wake_at == self.wake_at else self.wake_at

    def update(self, table):
        self.view.apply(table, False)

    def request(self, owner, lease_id, backlog, ticket):
        ledger, now = self.ledger, self.world.now
        source = ledger.source(owner.key) or ledger.open_source(
            owner.key, owner.wish, pulls_arguments=False
        )
        self.leases[lease_id] = ledger.request(
            source, backlog, (owner, lease_id), min(ticket, now), now
        )
        if owner.node:
            ledger.expect_lending(owner.node, now)

    def cancel(self, lease_id):
        if lease := self.leases.get(lease_id):
            self.ledger.cancel(lease, self.world.now)

    def give_back(self, owner, lease_id):
        if lease := self.leases.pop(lease_id, None):
            self.ledger.end(lease, self.world.now)
        self.world.at(HOP_S, self.world.drop, lease_id)
        self.world.at(HOP_S, owner.returns.discard, lease_id)

    def answer(self, lease, answer):
        owner, lease_id = lease.call
        if isinstance(answer, str):
            del self.leases[lease_id]
        owner_hears = lambda: self.world.broker is self and owner.answered(lease_id, answer)  # noqa: E731
        self.world.at(HOP_S, owner_hears)

    def replied(self, lease, granted):
        if granted and self.ledger.grant(lease, self.world.now):
            return self.answer(lease, self.world.bundles[lease.place.index])
        self.world.drop(lease.call[1])
        self.ledger.end(lease, self.world.now)
        self.answer(lease, "again")

    def ask(self, lease):
        owner, lease_id = lease.call
        assert lease_id not in self.world.asked, "a lease id went to raylets twice"
        self.world.asked.add(lease_id)
        reply = lambda granted: self.world.at(HOP_S, self.hear, "replied", lease, granted)  # noqa: E731
        bundle = self.world.bundles[lease.place.index]
        self.world.at(HOP_S, self.world.enter, bundle, lease_id, owner.cpus, reply)

    def withdraw(self, lease):
        self.world.at(HOP_S, self.world.cancel, lease.call[1])

    def turn_away(self, lease):
        self.answer(lease, "again")

    def refuse(self, lease):
        assert not self.world.could_run(lease.source.lane.wish, lease.since), "refused too soon"
        self.answer(lease, "refused")

    def evict(self, lease):
        raise AssertionError("nothing is transferred here")

    def look(self, node_id):
        def read(asked_at):
            self.world.looks += 1
            self.world.at(HOP_S, self.hear, "read", node_id, self.world.readings(node_id), asked_at)

        self.world.at(HOP_S, read, self.world.now)

    def read(self, *reading):
        self.ledger.read(*reading)

    def verify(self):
        self.world.at(2 * HOP_S, self.hear, "verified", self.world.table(), self.world.now)

    def verified(self, table, began_at):
        self.update(table)
        self.ledger.verified(began_at, self.world.now)


class World(Clock):
    def __init__(self, rng, *cpus, worker_start_s=0.0):
        super().__init__()
        self.rng, self.worker_start_s = rng, worker_start_s
        self.bundles, self.owners, self.asked, self.looks = [], [], set(), 0
        self.version, self.last_report, self.homes, self.broker = 1, (0, set()), [], None
        for each in cpus:
            self.add(each)
        self.broker = Broker(self, ())
        self.at(0, self.report)

    def owner(self, cpus=1, *selectors):
        return Owner(self, Wish(_view.Need({"CPU": cpus}), selectors))

    def to_broker(self, *message):
        if self.broker is not None:
            self.at(HOP_S, self.broker.hear, *message)

    def finish(self, task, outcome):
        task.outcome = outcome
        if task.on_end:
            self.at(HOP_S, task.on_end)

    # The service.

    def table(self):
        records = [
            {
                "index": each.index,
                "state": each.state,
                "version": self.version,
                "node_ids": [each.place.node_id],
                "spec": {"parts": [{"resources": {"CPU": each.cpus}}]},
            }
            for each in self.bundles
        ]
        group = {
            "id": GROUP,
            "version": self.version,
            "next_index": len(records),
            "state": "CREATED",
        }
        return records_pb2.Update(group=group, bundles=records)

    def publish(self):
        self.version += 1
        self.homes.append((self.now, [b for b in self.bundles if b.state != State.REMOVED]))
        if self.broker is not None:
            self.at(0.005, self.broker.hear, "update", self.table())

    def could_run(self, wish, since):
        """Whether at every moment since then, a bundle that it allows was large enough."""
        before = [live for at, live in self.homes if at <= since][-1:]
        after = [live for at, live in self.homes if at > since]
        zones = [dict(each)["zone"] for each in wish.selectors] or "ab"
        return all(
            any(b.cpus >= wish.need.amounts["CPU"] and b.place.node_id in zones for b in live)
            for live in before + after
        )

    def add(self, cpus):
        self.bundles.append(Bundle(len(self.bundles), cpus))
        self.publish()

    def drain(self, bundle):
        bundle.state = State.DRAINING
        self.publish()
        bundle.drained_at_version = self.version

    def remove(self, bundle):
        bundle.state, waiting = State.REMOVED, list(bundle.queue)
        bundle.held.clear()
        self.publish()
        for lease_id in waiting:
            self.cancel(lease_id)

    def report(self):
        """The service ends a drain on the broker's last word, even if that broker is dead."""
        if broker := self.broker:
            self.last_report = broker.view.version, broker.ledger.holds() | set(broker.view.busy())
        version, busy = self.last_report
        for bundle in self.bundles:
            seen = bundle.state == State.DRAINING and bundle.drained_at_version <= version
            if seen and bundle.index not in busy and not any(map(is_rivals, bundle.held)):
                for owner in self.owners:
                    assert bundle not in [b for _, b in owner.running.values()], "drained too soon"
                self.remove(bundle)
        self.at(0.05, self.report)

    # The raylets.

    def enter(self, bundle, lease_id, cpus, reply):
        bundle.queue[lease_id] = cpus, reply
        self.serve(bundle)

    def serve(self, bundle):
        for lease_id, (cpus, _) in list(bundle.queue.items()):
            if (
                bundle.state != State.REMOVED
                and lease_id not in bundle.held
                and cpus <= bundle.free
            ):
                bundle.held[lease_id] = cpus
                self.at(
                    self.rng.choice([0, 0, self.worker_start_s]), self.started, bundle, lease_id
                )

    def started(self, bundle, lease_id):
        if lease_id in bundle.queue and lease_id in bundle.held:
            bundle.queue.pop(lease_id)[1](True)

    def cancel(self, lease_id):
        for bundle in self.bundles:
            if lease_id in bundle.queue:
                bundle.held.pop(lease_id, None)
                bundle.queue.pop(lease_id)[1](False)
                self.serve(bundle)

    def drop(self, lease_id):
        self.cancel(lease_id)
        for bundle in self.bundles:
            if bundle.held.pop(lease_id, None):
                self.serve(bundle)

    def readings(self, node_id):
        return {
            each.place.carrier: Reading(
                {"CPU": max(each.free, 0)}, sum(not is_rivals(id) for id in each.held)
            )
            for each in self.bundles
            if each.place.node_id == node_id and each.state != State.REMOVED
        }

    def rival(self, bundle, seconds):
        """A task that names its bundle."""
        lease_id = f"rival {next(self.order)}"
        self.enter(bundle, lease_id, 1, lambda ran: ran and self.at(seconds, self.drop, lease_id))

    # The broker's end.

    def kill_broker(self, away_s=1.0):
        if self.broker is not None:
            self.broker = None
            self.at(away_s, self.start_broker)

    def start_broker(self):
        live = [each.place for each in self.bundles if each.state != State.REMOVED]
        self.broker = Broker(self, live)
        self.to_broker("tick", 0)
        for owner in self.owners:
            again_in_s = self.rng.uniform(0, 1)
            self.at(
                again_in_s, self.repeat, self.broker, owner, [*owner.returns], [*owner.requests]
            )

    def repeat(self, broker, owner, returns, requests):
        for lease_id in returns:
            broker.hear("give_back", owner, lease_id)
        for lease_id in requests if self.broker is broker else ():
            self.drop(lease_id)
            self.at(
                0.25, lambda id: self.broker is broker and owner.answered(id, "again"), lease_id
            )


def is_rivals(lease_id):
    return isinstance(lease_id, str)
