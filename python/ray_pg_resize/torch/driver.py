"""Runs a function on a group's workers, and carries out what the coordinator decides."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import ray
import torch
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from ray_pg_resize.actor_group import ActorGroup, Member
from ray_pg_resize.actor_group.failures import LOSSES, cause_of
from ray_pg_resize.client import arguments
from ray_pg_resize.errors import ServiceUnavailableError
from ray_pg_resize.group import ResizablePlacementGroup
from ray_pg_resize.torch import coordinator, effects, logs
from ray_pg_resize.torch.keeping import Keeper, keeper_for
from ray_pg_resize.torch.messages import (
    Content,
    Join,
    Leave,
    Order,
    Piece,
    Raised,
    Report,
    Settings,
)
from ray_pg_resize.torch.progress import OnLog, Progress
from ray_pg_resize.torch.running import Run
from ray_pg_resize.torch.worker import Trainer

T = TypeVar("T")

_LOOK_EVERY_S = 0.1
_LONGEST_TIMEOUT_S = 7 * 24 * 3600


def run(
    function: Callable[[Run], T],
    group: ResizablePlacementGroup,
    *,
    min_workers: int = 1,
    max_workers: int | None = None,
    max_failures: int = 0,
    timeout_s: float = 300,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 100,
    mirror_every: int = 10,
    backend: str | None = None,
    on_log: OnLog | None = None,
    quiet: bool = False,
) -> T:
    """Calls ``function(run)`` in each of the group's ready bundles, and returns rank 0's result.

    Each worker gets its whole bundle, and calls the function from the top whenever it starts.
    Tensors in the result arrive on the CPU.

    Args:
        min_workers: With fewer, the run pauses and says why. The first step also waits up to 30 s
            for workers that are still starting.
        max_workers: The group's other bundles stay free until a worker's bundle drains or goes.
        max_failures: How many times a worker that raises an exception is replaced. Each worker's
            exception counts. A loop that is refused always ends the run.
        timeout_s: A worker that keeps the others waiting this long, or takes this long over a step
            alone, is replaced about 3 s later. Allow for compilation and evaluation in the loop.
        checkpoint_dir: A folder or an fsspec URL, to save in and to resume from.
        checkpoint_every: The number of steps between checkpoints.
        mirror_every: The most steps that a worker's death can cost a sharded state.
        backend: By default "nccl" if every worker's bundle has a whole GPU, and else "gloo". If
            PyTorch finds no GPU in a bundle that has one, the run fails, unless this is "gloo".
        on_log: It is called in the driver with the number and the values of each finished step that
            logged something, once and in order. If it raises, the run ends with that exception.
        quiet: Without this, standard error shows each change of workers, and every 5 s the step and
            the latest logged values.

    Examples:
        >>> import torch
        >>> import ray_pg_resize.torch as rtorch
        >>> def train(run):
        ...     model = torch.nn.Linear(1, 1, bias=False)
        ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
        ...     for step in run.batches(torch.ones(12, 1), 4, state=[model, optimizer], epochs=10):
        ...         with step:
        ...             optimizer.zero_grad()
        ...             (model(step.batch) - 3).square().mean().backward()
        ...             step.average_gradients(model)
        ...             optimizer.step()
        ...     return round(model.weight.item(), 3)
        >>> rtorch.run(train, pg, quiet=True)
        3.0
    """
    if not callable(function):
        raise TypeError(f"function must be a plain function of one argument, not {function!r}.")
    if not (on_log is None or callable(on_log)):
        raise TypeError(f"on_log must be a function of a step's number and values, not {on_log!r}.")
    if not 0 < arguments.number(timeout_s, "timeout_s") <= _LONGEST_TIMEOUT_S:
        raise ValueError(f"Invalid timeout_s {timeout_s!r}: it must be above 0 and at most a week.")
    if backend not in (None, "gloo", "nccl"):
        raise ValueError(f"Invalid backend {backend!r}: it must be None, 'gloo' or 'nccl'.")
    least = arguments.at_least(1, min_workers, "min_workers")
    most = (
        math.inf if max_workers is None else arguments.at_least(least, max_workers, "max_workers")
    )
    failures = arguments.at_least(0, max_failures, "max_failures")
    every = arguments.at_least(1, checkpoint_every, "checkpoint_every")
    mirrored = arguments.at_least(1, mirror_every, "mirror_every")
    saving = None if checkpoint_dir is None else every
    settings = Settings(float(timeout_s), saving, backend, on_log is not None, mirrored)
    progress = Progress(not arguments.flag(quiet, "quiet"), on_log)

    class Workers(ActorGroup):
        _most_actors = most

    with contextlib.ExitStack() as stack:
        keeper = stack.enter_context(keeper_for(checkpoint_dir))
        settings = dataclasses.replace(settings, folder=keeper.url, run_id=os.urandom(4).hex())
        workers = stack.enter_context(Workers(group, Trainer, settings))
        decider = coordinator.Coordinator(least, failures, settings, keeper.step, keeper.is_sharded)
        driver = _Driver(group, workers, ray.put(function), decider, keeper, progress)
        saves = checkpoint_dir is not None
        with _on_first_ctrl_c(driver.interrupt) if saves else contextlib.nullcontext():
            result: T = driver.drive()
        return result


@contextlib.contextmanager
def _on_first_ctrl_c(action: Callable[[], None]) -> Iterator[None]:
    """In place of its KeyboardInterrupt. A program's own handler is left alone."""
    usual = signal.default_int_handler
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not usual:
        yield
        return

    def handler(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        action()

    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def _insistently(method: Any, *args: Any) -> Any:
    """Ray repeats the call while the actor is out of reach, until it is known to be dead."""
    return method.options(max_task_retries=-1).remote(*args)


class _Driver:
    """A worker is known by its actor's handle."""

    def __init__(
        self,
        group: ResizablePlacementGroup,
        workers: ActorGroup,
        function: Any,
        decider: coordinator.Coordinator,
        keeper: Keeper,
        progress: Progress,
    ) -> None:
        self._group, self._workers, self._function = group, workers, function
        self._decider, self._keeper, self._progress = decider, keeper, progress
        #: Those that the coordinator knows. One that it is done with is no member any more.
        self._known: dict[Any, Member] = {}
        # By ref: each one's worker, and whether it asks for a report.
        self._calls: dict[Any, tuple[Any, bool]] = {}
        # The serial of each one's latest report, and those for orders.
        self._heard: dict[Any, int] = {}
        self._serials = itertools.count(1)
        self._epoch = -1
        self._rank_0: Any = None
        self._uploader: Any = None
        self._now = 0.0
        self._interrupted = False

    def interrupt(self) -> None:
        self._interrupted = True

    def drive(self) -> Any:
        last = time.monotonic()
        while True:
            if self._interrupted:
                self._interrupted = False
                self._progress.say("Saving after this step. Press Ctrl-C again to stop at once.")
                self._decider.give_up(KeyboardInterrupt())
            more_to_come = self._follow_members()
            for effect in self._decider.decide(self._now, more_to_come):
                if isinstance(effect, effects.Finish):
                    return self._finish(effect)
                self._carry_out(effect)
            self._hear()
            # While this process is held up, as by a slow disk, no worker can be heard to be late.
            now = time.monotonic()
            self._now, last = self._now + min(now - last, 5 * _LOOK_EVERY_S), now

    def _finish(self, finish: effects.Finish) -> Any:
        if values := logs.means(finish.logged):
            self._progress.log((finish.step - 1, values))
        self._progress.finish(finish.step)
        # Onto the CPU, since this machine may have no GPU.
        return torch.load(io.BytesIO(finish.content), "cpu", weights_only=False)

    def _follow_members(self) -> bool:
        members = self._workers.members()
        if members.epoch != self._epoch:
            self._epoch, present = members.epoch, {each.actor for each in members}
            for actor in self._known.keys() - present:
                self._decider.is_leaving(actor)
            for each in members:
                if each.actor not in self._known:
                    self._start(each)
        return members.starting > 0

    def _start(self, member: Member) -> None:
        actor, bundle = member.actor, member.bundle
        self._known[actor], self._heard[actor] = member, 0
        has_gpu = bundle.resources.get("GPU", 0) >= 1
        self._decider.arrived(actor, bundle.index, member.node_id, has_gpu=has_gpu)
        self._calls[_insistently(actor.train, self._function)] = actor, False
        self._ask(actor)

    def _ask(self, actor: Any, retries: int = 0) -> None:
        method = actor.report.options(enable_task_events=False, max_task_retries=retries)
        self._calls[method.remote(self._heard[actor])] = actor, True

    def _order(self, actor: Any, order: Order) -> None:
        _insistently(actor.obey, order, next(self._serials))

    def _hear(self) -> None:
        if not self._calls:
            return time.sleep(_LOOK_EVERY_S)
        refs = list(self._calls)
        ray.wait(refs, timeout=_LOOK_EVERY_S)
        for ref in ray.wait(refs, num_returns=len(refs), timeout=0)[0]:
            actor, is_report = self._calls.pop(ref)
            if actor not in self._known:
                if not is_report:  # It was told to leave, and has.
                    ray.kill(actor)
                continue
            try:
                value = ray.get(ref)
            except RayTaskError as error:
                cause = cause_of(error)
                raise cause from cause.__cause__
            except ActorUnavailableError:
                self._decider.is_unreachable(actor)
                self._ask(actor, retries=-1)
            except LOSSES as error:
                self._workers.replace(self._drop(actor))
                self._decider.lost(actor, str(error), self._now)
            else:
                if is_report:
                    self._take(actor, value)

    def _drop(self, actor: Any) -> Member:
        del self._heard[actor]
        return self._known.pop(actor)

    def _take(self, actor: Any, report: Report) -> None:
        self._heard[actor] = report.serial
        self._ask(actor)
        self._decider.heard(actor, report.step, report.beats, self._now)
        if report.halting:
            self._decider.is_halting(actor)
        try:
            for record in report.records:
                self._progress.log(record)
        except Exception as error:
            self._decider.give_up(error)
        if report.piece is not None:
            self._keep(actor, report.piece)
        if report.written is not None:
            if self._keeper.note(report.written):
                self._decider.keeps(report.written.sharding.step)
            self._decider.has_written(actor)
        if report.wanted is not None:
            self._order(actor, Content(self._keeper.read(*report.wanted)))
        if report.step is not None:
            self._progress.reach(report.step)
        if report.halt is not None:
            self._progress.total = max(self._progress.total, report.halt.total)
            self._decider.halted(actor, report.halt, self._now)

    def _keep(self, actor: Any, piece: Piece) -> None:
        """A checkpoint that begins takes the place of one that is still coming."""
        if piece.first:
            self._uploader = actor
        if actor == self._uploader:
            self._keeper.put(piece)
            if piece.last:
                self._decider.keeps(piece.step)

    def _carry_out(self, effect: effects.Effect) -> None:
        match effect:
            case effects.Send(actor, Join() as join):
                if join.rank == 0:
                    self._rank_0 = actor
                if not join.hands_over:
                    self._progress.world_size = join.world_size
                loads = join.loads and (join.rank == join.source or self._keeper.is_sharded)
                kept = self._keeper.kept() if loads else None
                self._order(actor, dataclasses.replace(join, store=self._rank_0, kept=kept))
            case effects.Send(actor, order):
                self._order(actor, order)
                if isinstance(order, Leave):
                    self._drop(actor)
                    self._calls[_insistently(actor.until_left)] = actor, False  # type: ignore[attr-defined]
            case effects.Interrupt(actors, epoch, abort):
                for actor in actors:
                    _insistently(actor.interrupt, epoch, abort)  # type: ignore[attr-defined]
            case effects.Kill(actor):
                self._workers.replace(self._drop(actor))
            case effects.Say(text, explain):
                explains = explain and self._progress.shows
                self._progress.say(f"{text} {self._why_no_more()}" if explains else text)
            case effects.Fail(Raised() as raised):
                cause = cause_of(RayError.from_bytes(raised.error))
                raise cause from cause.__cause__
            case effects.Fail(BaseException() as error):
                raise error

    def _why_no_more(self) -> str:
        if self._workers.members().starting:
            return "More are starting."
        try:
            waiting = self._group.explain(as_data=True)["bundles"]
        except ServiceUnavailableError as error:
            return str(error)
        return " ".join(each["text"] for each in waiting) or "The group needs more bundles."
