"""An any-bundle task, from the queue through its attempts to its end."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from dataclasses import dataclass
from typing import Any

import ray

from ray_pg_resize import errors
from ray_pg_resize.compat import submission, tasks
from ray_pg_resize.submission import routing, snapshots, tracker
from ray_pg_resize.submission.dispatcher import Job, Queue
from ray_pg_resize.submission.lane import Offer, Wish
from ray_pg_resize.submission.ticket import Ticket

# A worker that dies before the task starts costs no retry, but it may be the task's own doing.
_MOST_FALSE_STARTS = 3


class Call:
    """A function and its options, which many tasks share."""

    def __init__(self, function: Any, options: submission.Options, wish: Wish) -> None:
        self.function, self.options, self.wish = function, options, wish
        self.name = options.get("name") or submission.name_of(function)
        self.retries = submission.max_retries(options)

    def export(self, *, inherited: bool = False) -> Any:
        return routing.ticket_exports.of(self.function, inherited=inherited)


@dataclass(eq=False, slots=True)
class _Attempt:
    ticket: Ticket
    #: What ``.remote()`` returned, and the first ref of it.
    submitted: Any = None
    ref: Any = None
    knocked: bool = False
    started: bool = False
    withdrawn: bool = False
    #: It is run again if it ends in an error of Ray's.
    lost: bool = False


class QueuedTask(Job):
    """A subclass says where the outcome goes."""

    __slots__ = ("arguments", "call", "context", "false_starts", "resumes", "retries", "running")

    def __init__(self, queue: Queue, call: Call, arguments: snapshots.Arguments) -> None:
        super().__init__(queue, call.wish)
        self.call, self.arguments = call, arguments
        self.retries, self.false_starts = call.retries, 0
        #: Whether it is run again when it is cut off by a preemption or a move.
        self.resumes = call.retries != 0
        self.running: Offer | None = None
        # For tracing, whose current span is in there.
        self.context = contextvars.copy_context() if submission.is_tracing() else None

    def may_start(self) -> bool:
        raise NotImplementedError

    def finish(self, submitted: Any) -> None:
        """With what ``.remote()`` returned for the attempt that counts."""
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        """It could not be submitted."""
        raise NotImplementedError

    def outlives_its_bundle(self) -> bool:
        """Whether it is run again when the user removes the bundle under it."""
        return False

    def queue_again(self) -> None:
        self.queue.add(self, [])

    def to_submit(self) -> tuple[list[Any], dict[str, Any]]:
        return snapshots.to_submit(self.arguments)

    @property
    def kind(self) -> object:
        return self.call.function

    def scout_options(self) -> submission.Options:
        return submission.environment_of(self.call.options)

    def send(self, offer: Offer) -> None:
        dispatcher = self.queue.dispatcher
        attempt = offer.attempt = _Attempt(
            Ticket(dispatcher.bells, functools.partial(self._knocked, offer))
        )
        try:
            if self.context is None:
                self._submit(offer, attempt)
            else:
                self.context.run(self._submit, offer, attempt)
        except BaseException as error:
            attempt.withdrawn = True
            attempt.ticket.answer(go=False)
            attempt.ticket.when_answered(dispatcher.later(attempt.ticket.close))
            if self.queue.drop(self):
                self.fail(error)

    def _submit(self, offer: Offer, attempt: _Attempt) -> None:
        group, (args, kwargs) = self.queue.group, self.to_submit()
        options = {**self.call.options, "max_retries": self.retries}
        carrier, generation = group.carrier(offer.index, self.wish.need)
        routing.aim(options, carrier)
        args.insert(0, attempt.ticket)
        exported = self.call.export(inherited=group.has_inherited(offer.index))
        submitted = submission.submit_task(exported, args, kwargs, **options)
        attempt.submitted = submitted
        attempt.ref = submitted[0] if isinstance(submitted, list) else submitted
        ended = self.queue.dispatcher.later(self._ended, offer)
        dynamic = options.get("num_returns") == "dynamic"
        tracker.current().track(group, offer.index, generation, None, submitted, dynamic, ended)

    def _knocked(self, offer: Offer, _: object) -> None:
        """On Ray's thread, because a worker waits. It must not wait for Ray in turn."""
        with self.queue.lock:
            attempt: _Attempt | None = offer.attempt
            if attempt is None:
                return
            attempt.knocked = True
            if offer in self.offers and self.may_start() and self.queue.knock(offer):
                attempt.started, self.running = True, offer
                attempt.ticket.answer(go=True)
        self.queue.dispatcher.wake(None)

    def withdraw(self, offer: Offer) -> None:
        attempt: _Attempt | None = offer.attempt
        if attempt is not None and not attempt.withdrawn:
            attempt.withdrawn = True
            attempt.ticket.answer(go=False)
            # It would use up one of the few calls that such a worker makes.
            at_once = submission.ends_its_worker(self.call.function)
            self.queue.dispatcher.cancel_until_ended(attempt.ref, at_once=at_once)

    def strand(self, offer: Offer) -> None:
        # The tracker ends a task whose bundle is gone. Ray would wait for one that lost its node.
        attempt: _Attempt | None = offer.attempt
        if attempt is not None and self.retries and self.queue.group.view.is_live(offer.index):
            attempt.lost = True
            self.queue.dispatcher.cancel_until_ended(attempt.ref, at_once=True)

    def _ended(self, offer: Offer) -> None:
        dispatcher = self.queue.dispatcher
        with self.queue.lock:
            attempt: _Attempt = offer.attempt
            offer.attempt = None
        dispatcher.ended(attempt.ref)
        if not attempt.started:
            attempt.ticket.answer(go=False)
        attempt.ticket.close(knocked=attempt.knocked)
        if attempt.withdrawn:
            return
        cut_off = self._was_ousted(offer)  # Before the bundle can go for being idle.
        self.queue.end(offer, had_room=attempt.started)
        fault = tasks.fault_of(attempt.ref)
        moved = self.queue.group.view.node(offer.index) != offer.place[1]
        if fault == tasks.Fault.TASK and moved and tasks.was_interrupted(attempt.ref):
            fault = tasks.Fault.PLACE
        if not attempt.started:
            self.false_starts += fault == tasks.Fault.WORKER
            final = fault == tasks.Fault.TASK or self.false_starts > _MOST_FALSE_STARTS
            if final and self.queue.drop(self):
                self.finish(attempt.submitted)
            return
        self.running = None
        if fault is not None and cut_off:
            self._resume(attempt)  # Even its own error may come of what was ended around it.
        elif fault in (None, tasks.Fault.TASK) or not self.resumes:
            self.finish(attempt.submitted)
        elif attempt.lost:
            self._retry(attempt)
        else:
            dispatcher.caller.post(self._look_into, offer, attempt)

    def _was_ousted(self, offer: Offer) -> bool:
        view = self.queue.group.view
        gone = view.was_ousted(offer.index) and not view.is_live(offer.index)
        return gone and not view.removed and self.wish.only is None

    def _look_into(self, offer: Offer, attempt: _Attempt) -> None:
        """Finds out whether Ray's error was the loss of the bundle."""
        group, node = self.queue.group, offer.place[1]
        if group.view.node(offer.index) == node:
            # The failure can arrive before the event that explains it.
            with contextlib.suppress(errors.ResizeError):
                group.refresh(patience_s=1)
        if self._was_ousted(offer):
            return self.queue.dispatcher.post(self._resume, attempt)
        lost = group.view.node(offer.index) != node and (
            group.view.is_live(offer.index)
            or self.outlives_its_bundle()
            # A draining bundle goes with its node.
            or any(each["NodeID"] == node and not each["Alive"] for each in ray.nodes())
        )
        if lost:
            self.queue.dispatcher.post(self._retry, attempt)
        else:
            self.queue.dispatcher.post(self.finish, attempt.submitted)

    def _resume(self, attempt: _Attempt) -> None:
        if not self.resumes:
            return self.finish(attempt.submitted)
        self.queue_again()

    def _retry(self, attempt: _Attempt) -> None:
        if not self.retries:
            return self.finish(attempt.submitted)
        self.retries -= self.retries > 0
        self.queue_again()
