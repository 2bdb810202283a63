"""A simulated Ray and service around a job's ledger: nested tasks, preemptions and broker kills.

Messages between two parties keep their order.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from ray_pg_resize.broker.job_ledger import JobLedger
from ray_pg_resize.broker.slots import Cut, Tenancy
from ray_pg_resize.client import _view
from ray_pg_resize.protocol import ids
from ray_pg_resize.protos import records_pb2
from tests.unit.clock import Clock

State = records_pb2.BundleRecord
GROUP, NODE = ids.work_group_of("01000000"), "a"
HOP_S = 0.001


@dataclass(eq=False)
class Task:
    needs: dict
    seconds: float
    #: It submits them, and is blocked until they have ended.
    children: list = field(default_factory=list)
    depth: int = 1
    starts: int = 0
    done: bool = False
    submitted: bool = False
    parent: object = None
    #: Its latest request, the bundle that it was granted in, and whether it is in that carrier.
    lease_id: bytes = b""
    index: int | None = None
    in_carrier: bool = False
    blocked: bool = False

    def family(self):
        return [self, *(each for child in self.children for each in child.family())]


class Broker:
    """The ledger's host. Nothing reaches one that is dead."""

    def __init__(self, world, unread):
        self.world, self.leases, self.wake_at = world, {}, math.inf
        self.view = _view.View(1)
        self.view.apply(world.table(world.bundles), False)
        self.ledger = JobLedger(self.view, self, unread, world.now)
        self.ledger.pools.limit = world.limit

    def hear(self, method, *args):
        if self.world.broker is self:
            method(*args)
            if (wake_at := self.ledger.advance(self.world.now)) < self.wake_at:
                self.wake_at = wake_at
                self.world.at(max(wake_at - self.world.now, 1e-6), self.hear, self.tick, wake_at)

    def tick(self, wake_at):
        self.wake_at = math.inf if wake_at == self.wake_at else self.wake_at

    def update(self, table):
        self.view.apply(table, False)
        self.ledger.review([each.index for each in table.bundles], self.world.now)

    def request(self, task, lease_id):
        if task.lease_id == lease_id and lease_id not in self.leases:
            cut, kind = Cut(tuple(sorted(task.needs.items()))), str(task.depth).encode()
            lease = Tenancy(lease_id, cut, self.world.now, task, kind=kind, depth=task.depth)
            self.leases[lease_id] = lease
            self.ledger.request(lease, 1)

    def lend(self, lease_id, calls):
        self.ledger.lend(lease_id, calls, self.world.now)

    def give_back(self, lease_id):
        if lease := self.leases.pop(lease_id, None):
            self.ledger.end(lease, self.world.now)

    def read_node(self):
        running = {each.lease_id: (each.index, each.needs) for each in self.world.running}
        any_left = self.ledger.inherit(NODE, running, self.world.now)
        self.ledger.pools.unread.clear()
        if any_left:
            self.world.at(0.6, self.hear, self.read_node)

    # The ledger's effects.

    def ask(self, lease):
        self.world.at(self.world.rng.choice([HOP_S, 0.3]), self.hear, self.answered, lease)

    def answered(self, lease):
        if not lease.withdrawn and self.ledger.grant(lease, self.world.now):
            return self.world.start(lease.call, lease.place.index, lease.is_in_carrier)
        self.give_back(lease.id)
        self.turn_away(lease)

    def withdraw(self, lease):
        """The answer that is on its way says so."""

    def turn_away(self, lease):
        self.world.at(HOP_S, self.world.submit, lease.call)

    def evict(self, lease):
        for task in [each for each in self.world.running if each.lease_id == lease.id]:
            self.world.kill(task)
        self.world.at(HOP_S, self.hear, self.ledger.end, lease, self.world.now)

    def add(self, cut, first_choices):
        self.world.at(HOP_S, self.world.add, self, cut, first_choices)

    def remove(self, indexes, *, once_idle):
        self.world.at(HOP_S, self.world.remove, indexes)


class World(Clock):
    def __init__(self, rng, limit):
        super().__init__()
        self.rng, self.limit = rng, limit
        self.bundles, self.version, self.losses = [], 1, 0
        self.waiting, self.running = {}, {}
        self.broker = None
        self.broker = Broker(self, ())

    def tell(self, method, *args):
        if self.broker is not None:
            self.at(HOP_S, self.broker.hear, getattr(self.broker, method), *args)

    def kill_broker(self, away_s):
        if self.broker is not None:
            self.broker = None
            self.at(away_s, self.restart_broker)

    def restart_broker(self):
        self.broker = Broker(self, [NODE])
        self.at(0.6, self.broker.hear, self.broker.read_node)
        for task in self.waiting:
            self.tell("request", task, task.lease_id)
        for task in (each for each in self.running if each.blocked):
            self.tell("lend", task.lease_id, 1)

    # The service, which places the oldest bundle that the limit allows.

    def table(self, bundles):
        group = {"id": GROUP, "version": self.version, "next_index": len(self.bundles)}
        return records_pb2.Update(group=group | {"state": "CREATED"}, bundles=bundles)

    def live(self, *states):
        return [each for each in self.bundles if each.state in states]

    def held(self):
        return sum(
            (Counter(dict(b.spec.parts[0].resources)) for b in self.live(State.READY)), Counter()
        )

    def publish(self, changed):
        held = self.held()
        for each in self.live(State.PENDING):
            total = held + Counter(dict(each.spec.parts[0].resources))
            if all(total[name] <= most for name, most in self.limit.items()):
                held, each.state, each.node_ids[:] = total, State.READY, [NODE]
                changed = [*changed, each] if each not in changed else changed
        self.version += 1
        for each in changed:
            each.version = self.version
        self.tell("update", self.table(changed))

    def add(self, broker, cut, first_choices):
        spec, first = {"parts": [{"resources": dict(cut.resources)}]}, len(self.bundles)
        indexes = range(first, first + len(first_choices))
        self.bundles += [State(index=each, state=State.PENDING, spec=spec) for each in indexes]
        self.publish(self.bundles[first:])
        added = lambda: broker.ledger.pools.added(cut, first_choices, indexes, self.now)  # noqa: E731
        self.at(HOP_S, broker.hear, added)

    def remove(self, indexes, *, preempted=False):
        for task in [each for each in self.running if each.in_carrier and each.index in indexes]:
            assert preempted, "a bundle was let go under its task"
            self.kill(task)
        gone = [self.bundles[each] for each in indexes if self.bundles[each].state != State.REMOVED]
        for each in gone:
            each.state = State.REMOVED
        self.publish(gone)

    def preempt(self):
        if ready := self.live(State.READY):
            self.losses += 1
            self.remove([self.rng.choice(ready).index], preempted=True)

    # The owners and the workers.

    def submit(self, task):
        task.submitted, task.lease_id = True, str(next(self.order)).encode()
        self.waiting[task] = None
        self.tell("request", task, task.lease_id)

    def start(self, task, index, in_carrier):
        del self.waiting[task]
        if in_carrier and self.bundles[index].state == State.REMOVED:
            self.tell("give_back", task.lease_id)
            return self.submit(task)
        self.running[task] = None
        task.starts, task.index, task.in_carrier = task.starts + 1, index, in_carrier
        self.at(task.seconds, self.go_on, task, task.lease_id)

    def go_on(self, task, lease_id):
        if task.lease_id != lease_id or task not in self.running:
            return
        for child in (each for each in task.children if not each.submitted):
            child.parent = task
            self.submit(child)
        if (blocked := not all(each.done for each in task.children)) != task.blocked:
            task.blocked = blocked
            self.tell("lend", lease_id, 1 if blocked else -1)
        if not blocked:
            task.done = True
            del self.running[task]
            self.tell("give_back", lease_id)
            if task.parent:
                self.at(HOP_S, self.go_on, task.parent, task.parent.lease_id)

    def kill(self, task):
        del self.running[task]
        if task.blocked:
            task.blocked = False
            self.tell("lend", task.lease_id, -1)
        self.tell("give_back", task.lease_id)
        self.submit(task)
