"""Carries out what one group's ledger decides."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable

from ray_pg_resize import errors
from ray_pg_resize.broker.autoscaling import Autoscaling
from ray_pg_resize.broker.background import die, spawn
from ray_pg_resize.broker.lanes import Lease, Place
from ray_pg_resize.broker.ledger import Ledger
from ray_pg_resize.broker.raylets import RayletError, Raylets
from ray_pg_resize.client import _view, session
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.client.wishes import Wish
from ray_pg_resize.compat import leases
from ray_pg_resize.protocol import CUT_OFF
from ray_pg_resize.protos import broker_pb2, service_pb2

_QUICK_CALL_S = 5.0


class Call:
    """An owner's request, from its arrival until the lease is back. An owner may repeat it."""

    __slots__ = ("cancelled", "desk", "lease", "reply", "request", "terms", "verdict")

    def __init__(self, request: leases.Request, terms: broker_pb2.Terms) -> None:
        self.request, self.terms, self.cancelled = request, terms, False
        self.reply: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self.desk: Desk | None = None
        self.lease: Lease | None = None
        self.verdict: asyncio.Task[bytes] | None = None

    @property
    def granted_by(self) -> Desk | None:
        return self.desk if self.lease and self.lease.granted else None


class Desk:
    def __init__(self, group: CachedGroup, raylets: Raylets, inherited: list[Place] | None) -> None:
        """``inherited`` is None unless an earlier broker served the group."""
        self.group, self._raylets = group, raylets
        self.had_predecessor = inherited is not None
        self._loop = asyncio.get_running_loop()
        self.autoscaling: dict[str, Autoscaling] = {}
        labels = session.current().labels_of
        self.ledger = Ledger(
            group.view, self, labels, self._may_come, inherited or (), time.monotonic()
        )
        self._timer: asyncio.TimerHandle | None = None
        self._wake_at = math.inf
        self._looking: set[str] = set()
        group.brokered = self
        group.listeners.append(lambda _: self._loop.call_soon_threadsafe(self._on_news))

    # For the group's reports, from any thread.

    def holds(self) -> Iterable[int]:
        return self.ledger.holds()

    def count_waiting(self) -> tuple[int, int]:
        blocked = self.ledger.blocked()
        actors = sum(count for wish, count in blocked.items() if wish.is_actor)
        return blocked.total() - actors, actors

    def flush(self) -> None:
        """Each report has all that there is."""

    def _may_come(self, need: _view.Need) -> bool:
        return any(each.may_come(need) for each in list(self.autoscaling.values()))

    # For the server.

    def advance(self) -> None:
        try:
            wake_at = self.ledger.advance(now := time.monotonic())
        except Exception as error:
            die(error)
        if wake_at < self._wake_at:
            if self._timer:
                self._timer.cancel()
            self._wake_at, self._timer = (
                wake_at,
                self._loop.call_later(wake_at - now + 0.001, self._tick),
            )
        self.group.report_soon()
        for each in self.autoscaling.values():
            each.notice()

    def _on_news(self) -> None:
        self.ledger.expect_room()
        self.advance()

    def _tick(self) -> None:
        self._wake_at = math.inf
        self.advance()

    def request(self, call: Call) -> None:
        request, ledger, now = call.request, self.ledger, time.monotonic()
        # Each waiting actor is a queue of its own.
        key = request.id if call.terms.is_actor else request.key
        if (source := ledger.source(key)) is None:
            wish = Wish.of(_view.Need(request.resources), call.terms)
            source = ledger.open_source(key, wish, pulls_arguments=request.pulls_arguments)
        call.desk, call.lease = self, ledger.request(source, request.backlog, call, now)
        self.advance()
        if call.lease.place is None and request.is_nested:
            ledger.expect_lending(request.owner_node, now)
            self.advance()

    def cancel(self, lease: Lease) -> None:
        self.ledger.cancel(lease, time.monotonic())
        self.advance()

    async def give_back(self, call: Call, request: bytes) -> None:
        """The next request goes out with it, as if that had been waiting at the raylet."""
        lease = call.lease
        assert lease is not None and lease.place is not None
        self._loop.call_later(self.ledger.keep_for(lease, time.monotonic()), self._end, lease)
        await self._raylets[lease.place.node_id].insist(leases.RETURN, request)

    def _end(self, lease: Lease) -> None:
        assert lease.place is not None
        self.ledger.end(lease, time.monotonic())
        for each in self.autoscaling.values():
            each.last_used[lease.place.index] = time.monotonic()
        self.advance()

    async def report(self) -> None:
        """The service has a current report when this returns, if it answers."""
        request = service_pb2.GetGroupRequest(group_id=self.group.id, since=self.group.view.version)
        with contextlib.suppress(errors.ResizeError):
            await asyncio.to_thread(self.group.call, request, 1.0)

    async def why_failed(self, call: Call) -> bytes:
        """The answer to an owner whose worker has died."""
        call.verdict = call.verdict or asyncio.create_task(self._find_out_why(call))
        return await asyncio.shield(call.verdict)

    async def _find_out_why(self, call: Call) -> bytes:
        assert call.lease is not None and call.lease.place is not None
        group, (index, node_id, _) = self.group, call.lease.place
        raylet, answer = self._raylets[node_id], None
        question = leases.why_failed(call.request.id)
        with contextlib.suppress(RayletError):
            answer = await raylet.call(leases.WHY_FAILED, question, _QUICK_CALL_S)
        if answer is None:
            await raylet.wait_for_its_death()
        if answer is not None and group.view.is_live(index):
            await self.report()  # The failure can arrive before the event that explains it.
        where = f"Bundle {index} of {group.title}"
        if answer is None:
            return leases.node_died(f"{where} lost its node, {node_id}, {CUT_OFF}.")
        # When the whole group goes, the error is the one that a native group gives.
        if group.view.is_live(index) or group.view.removed or leases.has_a_cause(answer):
            return answer
        how = group.how_gone.get(index, "removed")
        if group.view.was_ousted(index) and not call.terms.never_retried:
            return leases.cut_off_for_free(f"{where} was {how} {CUT_OFF}. This uses no retry.")
        return leases.cut_off(f"{where} was {how} {CUT_OFF}.")

    # The ledger's effects.

    def ask(self, lease: Lease) -> None:
        spawn(self._ask(lease))

    async def _ask(self, lease: Lease) -> None:
        assert lease.place is not None
        call: Call = lease.call
        (index, node_id, carrier), answer = lease.place, leases.ASK_AGAIN
        raylet = self._raylets[node_id]
        try:
            serialized = await raylet.call(leases.REQUEST, call.request.for_carrier(carrier))
        except RayletError:
            await raylet.drop(call.request.id)
            await asyncio.sleep(0.1)  # The view may have yet to show that the node is dead.
        else:
            reply = leases.Reply(serialized)
            if reply.is_in(carrier) and self.ledger.grant(lease, time.monotonic()):
                call.reply.set_result(reply.tagged(self.group.id, index))
                return self.advance()
            if reply.is_grant:
                await raylet.insist(leases.RETURN, leases.giving_back(call.request.id))
            elif reply.is_about_the_task:
                answer = serialized
        self._end(lease)
        call.reply.set_result(answer)

    def withdraw(self, lease: Lease) -> None:
        spawn(self._withdraw(lease))

    async def _withdraw(self, lease: Lease) -> None:
        """Before Ray 2.60, a raylet forgets a cancellation that overtakes its request."""
        assert lease.place is not None
        call: Call = lease.call
        while not call.reply.done():
            raylet = self._raylets[lease.place.node_id]
            await raylet.insist(leases.CANCEL, leases.cancellation(call.request.id))
            await asyncio.wait([call.reply], timeout=0.1)

    def turn_away(self, lease: Lease) -> None:
        lease.call.reply.set_result(leases.ASK_AGAIN)

    def refuse(self, lease: Lease) -> None:
        wish = lease.source.lane.wish
        among = "" if wish.among is None else " of those that it was sent to"
        why = (
            f"It had not started when the last bundle{among} that could hold {wish.need.amounts} "
            f"was removed from {self.group.title}."
        )
        # Ray's own error is for work that could go only where it was removed from.
        removed = self.group.view.removed or len(wish.among or ()) == 1
        lease.call.reply.set_result(leases.GROUP_REMOVED if removed else leases.unschedulable(why))

    def evict(self, lease: Lease) -> None:
        spawn(self._evict(lease))

    async def _evict(self, lease: Lease) -> None:
        assert lease.place is not None
        request = leases.giving_back(lease.call.request.id, "Its bundle went to another group.")
        await self._raylets[lease.place.node_id].insist(leases.RETURN, request)
        self._end(lease)

    def look(self, node_id: str) -> None:
        if node_id not in self._looking:
            self._looking.add(node_id)
            spawn(self._look(node_id))

    async def _look(self, node_id: str) -> None:
        raylet, asked_at = self._raylets[node_id], time.monotonic()
        try:
            load = await raylet.call(leases.LOAD, b"", _QUICK_CALL_S)
            self.ledger.read(node_id, leases.readings(load), asked_at)
        except RayletError:
            if raylet.dead.is_set():
                self.ledger.read(node_id, {}, asked_at)
        self._looking.remove(node_id)
        self.advance()

    def verify(self) -> None:
        spawn(self._verify())

    async def _verify(self) -> None:
        while True:
            began_at = time.monotonic()
            try:
                if not self.group.view.removed:
                    await asyncio.to_thread(self.group.refresh)
                break
            except errors.GroupRemovedError:
                break
            except errors.ResizeError:
                await asyncio.sleep(0.5)
        self.ledger.verified(began_at, time.monotonic())
        self.advance()
