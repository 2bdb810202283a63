"""What the broker does for any group: it holds the owners' calls, and speaks to the raylets."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import math
import time
from collections.abc import Iterable
from typing import Any, Protocol

from ray_pg_resize import errors
from ray_pg_resize.broker.background import die, spawn
from ray_pg_resize.broker.lanes import Place
from ray_pg_resize.broker.raylets import RayletError, Raylets
from ray_pg_resize.client.cached_group import CachedGroup
from ray_pg_resize.compat import leases
from ray_pg_resize.protocol import CUT_OFF
from ray_pg_resize.protos import broker_pb2, records_pb2, service_pb2

QUICK_CALL_S = 5.0


class AnyLease(Protocol):
    call: Any
    place: Place | None
    granted: bool
    evicted: bool


class AnyLedger(Protocol):
    """See Ledger."""

    def holds(self) -> set[int]: ...
    def advance(self, now: float) -> float: ...
    def cancel(self, lease: Any, now: float) -> None: ...
    def grant(self, lease: Any, now: float) -> bool: ...
    def keep_for(self, lease: Any, now: float) -> float: ...
    def end(self, lease: Any, now: float) -> None: ...


class Call:
    """An owner's request, from its arrival until the lease is back. An owner may repeat it."""

    __slots__ = ("cancelled", "desk", "lease", "reply", "request", "since", "terms", "verdict")

    def __init__(self, request: leases.Request, terms: broker_pb2.Terms) -> None:
        self.request, self.terms, self.cancelled = request, terms, False
        #: Its place in line, whatever holds it up before a ledger hears of it.
        self.since = min(terms.ticket or math.inf, time.monotonic())
        self.reply: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self.desk: Desk | None = None
        self.lease: AnyLease | None = None
        self.verdict: asyncio.Task[bytes] | None = None

    @property
    def granted_by(self) -> Desk | None:
        return self.desk if self.lease and self.lease.granted else None


class Desk(abc.ABC):
    """It carries out what a ledger decides."""

    ledger: AnyLedger

    def __init__(self, group: CachedGroup, raylets: Raylets, *, had_predecessor: bool) -> None:
        self.group, self._raylets, self.had_predecessor = group, raylets, had_predecessor
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._wake_at = math.inf
        group.brokered = self
        group.listeners.append(lambda news: self._loop.call_soon_threadsafe(self._on_news, news))

    @abc.abstractmethod
    def request(self, call: Call) -> None: ...

    @abc.abstractmethod
    def _on_news(self, update: records_pb2.Update) -> None: ...

    @abc.abstractmethod
    def _forwarded(self, lease: Any) -> tuple[bytes, str]:
        """The request for the raylet, and the carrier that the grant must be in, if any."""

    @abc.abstractmethod
    def _handed_on(self, lease: Any, grant: leases.Reply) -> bytes: ...

    @abc.abstractmethod
    def _lost_its_bundle(self, lease: Any) -> bool: ...

    # For the group's reports, from any thread.

    def holds(self) -> Iterable[int]:
        return self.ledger.holds()

    @abc.abstractmethod
    def count_waiting(self) -> tuple[int, int]: ...

    def flush(self) -> None:  # noqa: B027
        """Each report has all that there is."""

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

    def _tick(self) -> None:
        self._wake_at = math.inf
        self.advance()

    def cancel(self, lease: AnyLease) -> None:
        self.ledger.cancel(lease, time.monotonic())
        self.advance()

    async def give_back(self, call: Call, request: bytes) -> None:
        """The next request goes out with it, as if that had been waiting at the raylet."""
        lease = call.lease
        assert lease is not None and lease.place is not None
        self._loop.call_later(self.ledger.keep_for(lease, time.monotonic()), self._end, lease)
        await self._raylets[lease.place.node_id].insist(leases.RETURN, request)

    def _end(self, lease: AnyLease) -> None:
        self.ledger.end(lease, time.monotonic())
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
            answer = await raylet.call(leases.WHY_FAILED, question, QUICK_CALL_S)
        if answer is None:
            await raylet.wait_for_its_death()
        if answer is not None and not self._lost_its_bundle(call.lease):
            await self.report()  # The failure can arrive before the event that explains it.
        where = f"Bundle {index} of {group.title}"
        if answer is None:
            return leases.node_died(f"{where} lost its node, {node_id}, {CUT_OFF}.")
        # When the whole group goes, the error is the one that a native group gives.
        if (
            not self._lost_its_bundle(call.lease)
            or group.view.removed
            or leases.has_a_cause(answer)
        ):
            return answer
        how = group.how_gone.get(index, "removed")
        if group.view.was_ousted(index) and not call.terms.never_retried:
            return leases.cut_off_for_free(f"{where} was {how} {CUT_OFF}. This uses no retry.")
        return leases.cut_off(f"{where} was {how} {CUT_OFF}.")

    # The ledger's effects.

    def ask(self, lease: AnyLease) -> None:
        spawn(self._ask(lease))

    async def _ask(self, lease: AnyLease) -> None:
        assert lease.place is not None
        call: Call = lease.call
        (request, carrier), answer = self._forwarded(lease), leases.ASK_AGAIN
        raylet = self._raylets[lease.place.node_id]
        try:
            serialized = await raylet.call(leases.REQUEST, request)
        except RayletError:
            await raylet.drop(call.request.id)
            await asyncio.sleep(0.1)  # The view may have yet to show that the node is dead.
        else:
            reply = leases.Reply(serialized)
            if reply.is_in(carrier) and self.ledger.grant(lease, time.monotonic()):
                call.reply.set_result(self._handed_on(lease, reply))
                return self.advance()
            if reply.is_grant:
                await raylet.insist(leases.RETURN, leases.giving_back(call.request.id))
            elif reply.is_about_the_task:
                answer = serialized
        self._end(lease)
        call.reply.set_result(answer)

    def withdraw(self, lease: AnyLease) -> None:
        spawn(self._withdraw(lease))

    async def _withdraw(self, lease: AnyLease) -> None:
        """Before Ray 2.60, a raylet forgets a cancellation that overtakes its request."""
        assert lease.place is not None
        call: Call = lease.call
        while not call.reply.done():
            raylet = self._raylets[lease.place.node_id]
            await raylet.insist(leases.CANCEL, leases.cancellation(call.request.id))
            await asyncio.wait([call.reply], timeout=0.1)

    def turn_away(self, lease: AnyLease) -> None:
        lease.call.reply.set_result(leases.ASK_AGAIN)

    async def _evict(self, lease: AnyLease, lease_id: bytes) -> None:
        assert lease.place is not None
        request = leases.giving_back(lease_id, "Its bundle went to another group.")
        await self._raylets[lease.place.node_id].insist(leases.RETURN, request)
        self._end(lease)
