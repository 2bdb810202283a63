"""Any-bundle actors that found no room. Each is a real actor that Ray has yet to place.

The GCS leases an actor's worker, so the broker cannot. This process takes a lease of the actor's
size instead, puts the actor in that bundle, and gives the lease back.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import grpc
from ray.exceptions import RayError

from ray_pg_resize import errors, protocol
from ray_pg_resize.client import broker_link, session, wishes
from ray_pg_resize.client.wishes import Wish
from ray_pg_resize.compat import creation, leases, process, signals, submission, tasks
from ray_pg_resize.errands import Errands
from ray_pg_resize.submission import routing
from ray_pg_resize.submission.claims import Claim

logger = logging.getLogger("ray_pg_resize")

_ROUND_EVERY_S = 0.25
_UNPLACED, _DEAD = "DEPENDENCIES_UNREADY", "DEAD"


def can_wait(options: submission.Options) -> bool:
    """A GCS that restarts reads an actor back as it was registered, and so could not restart it."""
    connection = session.current().client.connection
    return not (options.get("max_restarts") and connection and connection.endpoint.gcs_persists)


@dataclass(eq=False)
class _Actor:
    id: str
    claim: Claim
    wish: Wish
    gate: signals.Gate
    #: Its creation task, as it was registered but for the gate.
    task: Any
    add_a_bundle: Callable[[], int] | None
    unready: int = 0
    #: Of its latest request for room.
    lease_id: bytes = b""
    #: Its place in line, and whether it has had to decline room since it took that.
    ticket: float = 0
    declined: bool = False
    #: What its constructor was given, and may have kept without Ray's telling this process.
    kept: dict[bytes, Any] = field(default_factory=dict)


class WaitingActors(Errands):
    def __init__(self) -> None:
        self._session = session.current()
        self._waiting: dict[_Actor, None] = {}
        self._borrowers: list[_Actor] = []
        self._next_round: list[tuple[Any, ...]] = []
        self._round_at = 0.0
        super().__init__("rpg-waiting-actors")

    def add(
        self,
        claim: Claim,
        wish: Wish,
        args: Any,
        kwargs: Any,
        add_a_bundle: Callable[[], int] | None = None,
    ) -> Any:
        """Returns the actor's handle. With ``add_a_bundle`` it waits here only for its arguments,
        and then in the bundle whose index that returns."""
        group, options = claim.group, dict(claim.options)
        self._session.broker.labels(wish.terms(), group.id)  # It starts the broker.
        if options.get("name") is None:
            options.update(name=f"waiting-{uuid.uuid4().hex}", namespace=protocol.NAMESPACE)
        options["scheduling_strategy"] = broker_link.strategy_for(
            group.id, wish.need.amounts, routing.capture_of(options), 0
        )
        gate = signals.Gate(process.own_address())
        cls = submission.with_keyword(routing.exports.of(claim.cls, inherited=True), creation.GATE)
        try:
            given = {**(kwargs or {}), creation.GATE: gate.ref}
            handle = submission.create_actor(cls, args, given, **options)
            task = self._session.gcs.creation_task_of(options["name"], options.get("namespace"))
        except BaseException:
            gate.open()
            raise
        if task is None or not creation.take_out_the_gate(task, gate.ref):
            gate.open()  # Another has the name.
            return handle
        actor = _Actor(submission.actor_id_of(handle), claim, wish, gate, task, add_a_bundle)
        arguments = creation.arguments_by_reference(task)
        actor.unready, self._waiting[actor] = len(arguments), None
        for each in arguments:
            tasks.on_ready(each, self.later(self._argument_is_ready, actor))
        if not arguments:
            self._ask(actor)
        self.post(id, None)  # The rounds begin.
        return handle

    def _argument_is_ready(self, actor: _Actor) -> None:
        actor.unready -= 1
        if not actor.unready:
            self._ask(actor)

    def _ask(self, actor: _Actor) -> None:
        if actor in self._waiting and actor.add_a_bundle:
            self._put_in_a_new_bundle(actor, actor.add_a_bundle)
        elif actor in self._waiting:
            terms = actor.wish.terms()
            terms.ticket = actor.ticket = actor.ticket or self._session.broker.take_ticket()
            actor.lease_id, request = leases.own_request(
                actor.claim.group.id, actor.wish.need.amounts, wishes.label_for(terms)
            )
            self._send(leases.REQUEST, request, functools.partial(self._answered, actor))

    def _put_in_a_new_bundle(self, actor: _Actor, add_a_bundle: Callable[[], int]) -> None:
        try:
            index = actor.claim.bind_to_a_new_bundle(add_a_bundle)
        except errors.ServiceUnavailableError:
            self._next_round.append((actor,))
        except (errors.ResizeError, ValueError) as error:
            self._give_up(actor, str(error))
        else:
            actor.claim.place(index, functools.partial(self._create, actor))

    def _send(self, method: str, request: bytes, then: Any = id) -> None:
        """Until it is answered, as Ray's own calls are, so that a new broker hears of it."""

        def settle(call: Any) -> None:
            if call is not None and not call.cancelled() and call.exception() is None:
                then(call.result())
            else:
                self._next_round.append((method, request, then))

        try:
            call = self._session.broker.start_as_owner(method, request)
            call.add_done_callback(self.later(settle, call))
        except ValueError:  # Another thread has closed the channel.
            self.post(settle, None)

    def _answered(self, actor: _Actor, serialized: bytes) -> None:
        reply = leases.Reply(serialized)
        if reply.is_grant:
            lease_id, index = actor.lease_id, None
            try:
                with contextlib.suppress(errors.ResizeError):  # It passes, or the broker refuses.
                    if actor in self._waiting:
                        index = actor.claim.bind_among([reply.tagged_index], seen_free=True)
                if index is not None:
                    actor.claim.place(index, functools.partial(self._create, actor))
            finally:
                self._send(leases.RETURN, leases.giving_back(lease_id))
                self._decline(actor)
        elif reply.why_final:
            self._give_up(actor, reply.why_final)
        else:
            self._ask(actor)

    def _decline(self, actor: _Actor) -> None:
        """Another actor is about to have the room, or it is only lent. So the actor keeps its
        place, but only once: the lender may be waiting for a task that is behind it."""
        actor.declined = not actor.declined
        if actor.declined:
            self._ask(actor)
        elif actor in self._waiting:
            actor.ticket = 0
            self._next_round.append((actor,))

    def _create(self, actor: _Actor, carrier: Any) -> str:
        gcs, task = self._session.gcs, type(actor.task)()
        task.CopyFrom(actor.task)
        creation.aim(task, carrier.id.hex())
        actor.kept = creation.refs_within(task)
        call = gcs.start_creating_actor(task)
        # Ray's own request must come second.
        while gcs.actor_stage(actor.id) == _UNPLACED:
            if call.done() and call.exception() is not None:
                call = gcs.start_creating_actor(task)
            time.sleep(0.001)
        self._release(actor)
        call.add_done_callback(self.later(self._created, actor, call))
        return actor.id

    def _created(self, actor: _Actor, call: Any) -> None:
        if call.cancelled() or call.exception() is not None:
            persists = (link := self._session.client.connection) and link.endpoint.gcs_persists
            if persists and self._session.gcs.actor_stage(actor.id) != "ALIVE":
                self._kill(actor, "The GCS restarted while it was being placed.")
        elif actor.kept and creation.still_borrows(call.result()):
            self._borrowers.append(actor)

    def _give_up(self, actor: _Actor, why: str) -> None:
        if actor in self._waiting:
            self._kill(actor, why)
            self._release(actor)

    def _kill(self, actor: _Actor, why: str) -> None:
        """Ray's error can say only that it was killed."""
        logger.warning("The actor %s (%s) is ended. %s", actor.claim.name, actor.id[:12], why)
        self._session.gcs.kill_actor(actor.id)

    def _release(self, actor: _Actor) -> None:
        del self._waiting[actor]
        actor.gate.open()

    def between(self) -> float | None:
        if time.monotonic() >= self._round_at and not self._session.client.closed:
            self._round_at = time.monotonic() + _ROUND_EVERY_S
            with contextlib.suppress(RayError, grpc.RpcError):
                self._try_again()
                self._forget_the_dead()
        return _ROUND_EVERY_S if self._waiting or self._borrowers or self._next_round else None

    def _try_again(self) -> None:
        if any(len(each) > 1 for each in self._next_round):
            self._session.broker.reconnect()
        due, self._next_round = self._next_round, []
        for each in due:
            self._send(*each) if len(each) > 1 else self._ask(*each)

    def _forget_the_dead(self) -> None:
        gcs, waiting = self._session.gcs, list(self._waiting)
        unplaced = gcs.actors_awaiting_arguments() if waiting else set()
        for actor in waiting:
            if actor.id not in unplaced and gcs.actor_stage(actor.id) == _DEAD:
                self._release(actor)
                self._send(leases.CANCEL, leases.cancellation(actor.lease_id))
        if self._borrowers and gcs.actor_stage((oldest := self._borrowers.pop(0)).id) != _DEAD:
            self._borrowers.append(oldest)

    def bind_the_detached(self) -> None:
        """Ray would end them with this process, so each now waits in one bundle instead."""
        for actor in [
            each for each in self._waiting if each.claim.options.get("lifetime") == "detached"
        ]:
            labels, claim = self._session.labels_of, actor.claim
            among = (
                wishes.eligible(claim.group.view, actor.wish, labels)
                if actor.wish.is_choosy
                else []
            )
            if not actor.unready and actor.add_a_bundle:
                self._ask(actor)
            elif not actor.unready and (among or not actor.wish.is_choosy):
                with contextlib.suppress(RayError, ValueError):
                    claim.place(claim.any_bundle(among), functools.partial(self._create, actor))


_lock = threading.Lock()
_current: WaitingActors | None = None


def current() -> WaitingActors:
    """This session's, which starts when it is first needed."""
    global _current
    with _lock:
        if _current is None:
            _current = WaitingActors()
            session.current().before_closing.append(_close)
        return _current


def _close() -> None:
    global _current
    if _current is not None:
        _current.post(_current.bind_the_detached)
        _current.stop()
    _current = None
