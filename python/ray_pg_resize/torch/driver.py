"""Runs a function on a group's workers, and carries out what the coordinator decides."""

from __future__ import annotations

import dataclasses
import itertools
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import ray
import torch.distributed as dist
from ray.exceptions import ActorUnavailableError, RayTaskError

from ray_pg_resize.actor_group import ActorGroup, Member
from ray_pg_resize.actor_group.failures import LOSSES, cause_of
from ray_pg_resize.client import arguments
from ray_pg_resize.errors import ServiceUnavailableError
from ray_pg_resize.group import ResizablePlacementGroup
from ray_pg_resize.torch import coordinator
from ray_pg_resize.torch.keeping import Keeper, keeper_for
from ray_pg_resize.torch.loop import Run
from ray_pg_resize.torch.messages import Join, Leave, Left, Order, Report, Returned, Settings
from ray_pg_resize.torch.state import from_bytes
from ray_pg_resize.torch.worker import Trainer

T = TypeVar("T")

_LOOK_EVERY_S = 0.1
_SHOW_EVERY_S = 5.0
_LONGEST_TIMEOUT_S = 7 * 24 * 3600


def _positive(value: Any, what: str) -> int:
    if (result := arguments.integer(value, what)) < 1:
        raise ValueError(f"Invalid {what} {result}: it must be 1 or more.")
    return result


def run(
    function: Callable[[Run], T],
    group: ResizablePlacementGroup,
    *,
    min_workers: int = 1,
    timeout_s: float = 300,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 100,
    backend: str | None = None,
    quiet: bool = False,
) -> T:
    """Calls ``function(run)`` in each of the group's ready bundles, and returns rank 0's result.

    With fewer than ``min_workers`` it pauses. A worker that keeps the others waiting for
    ``timeout_s`` is replaced. With ``checkpoint_dir`` it resumes from there, and saves every
    ``checkpoint_every`` steps. ``backend`` is by default "nccl" if every bundle has a whole GPU,
    and else "gloo". Progress goes to standard error, unless ``quiet``.

    >>> import torch
    >>> import ray_pg_resize.torch as rtorch
    >>> def train(run):
    ...     model = torch.nn.Linear(1, 1, bias=False)
    ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    ...     for step in run.steps(30, state=[model, optimizer]):
    ...         with step:
    ...             optimizer.zero_grad()
    ...             (model(torch.ones(1)) - 3).square().backward()
    ...             step.average_gradients(model)
    ...             optimizer.step()
    ...     return round(model.weight.item(), 3)
    >>> rtorch.run(train, pg, quiet=True)
    3.0
    """
    if not callable(function):
        raise TypeError(f"function must be a plain function of one argument, not {function!r}.")
    if not 0 < arguments.number(timeout_s, "timeout_s") <= _LONGEST_TIMEOUT_S:
        raise ValueError(f"Invalid timeout_s {timeout_s!r}: it must be above 0 and at most a week.")
    if backend not in (None, "gloo", "nccl"):
        raise ValueError(f"Invalid backend {backend!r}: it must be None, 'gloo' or 'nccl'.")
    least, every = (
        _positive(min_workers, "min_workers"),
        _positive(checkpoint_every, "checkpoint_every"),
    )
    settings = Settings(float(timeout_s), None if checkpoint_dir is None else every, backend)
    shows = not arguments.flag(quiet, "quiet")
    with (
        keeper_for(checkpoint_dir) as keeper,
        ActorGroup(group, Trainer, settings) as workers,
    ):
        decider = coordinator.Coordinator(least, settings, keeper.step)
        result: T = _Driver(group, workers, ray.put(function), decider, keeper, shows).drive()
        return result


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
        shows: bool,
    ) -> None:
        self._group, self._workers, self._function = group, workers, function
        self._decider, self._keeper, self._shows = decider, keeper, shows
        #: Those that the coordinator knows. One that it is done with is no member any more.
        self._known: dict[Any, Member] = {}
        # By ref: each one's worker, and what takes its value.
        self._calls: dict[Any, tuple[Any, Callable[[Any, Any], None]]] = {}
        self._results: dict[Any, Returned] = {}
        # The serial of each one's latest report, and those for orders.
        self._heard: dict[Any, int] = {}
        self._serials = itertools.count(1)
        self._epoch = -1
        self._store: dist.TCPStore | None = None
        self._now = 0.0
        self._total = self._world_size = 0
        self._shown = time.monotonic(), 0

    def drive(self) -> Any:
        last = time.monotonic()
        while True:
            more_to_come = self._follow_members()
            for effect in self._decider.decide(self._now, more_to_come):
                if isinstance(effect, coordinator.Finish):
                    return self._finish(self._results[effect.worker])
                self._carry_out(effect)
            self._hear()
            # While this process is held up, as by a slow disk, no worker can be heard to be late.
            now = time.monotonic()
            self._now, last = self._now + min(now - last, 5 * _LOOK_EVERY_S), now

    def _finish(self, returned: Returned) -> Any:
        early = returned.step is not None and returned.step < self._total
        self._say(f"Stopped at step {returned.step} of {self._total}." if early else "Finished.")
        assert returned.content is not None
        return from_bytes(returned.content)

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
        self._calls[_insistently(actor.train, self._function)] = actor, self._take_result
        self._ask(actor)

    def _ask(self, actor: Any, retries: int = 0) -> None:
        method = actor.report.options(enable_task_events=False, max_task_retries=retries)
        self._calls[method.remote(self._heard[actor])] = actor, self._take_report

    def _order(self, actor: Any, order: Order) -> None:
        _insistently(actor.obey, order, next(self._serials))

    def _hear(self) -> None:
        if not self._calls:
            return time.sleep(_LOOK_EVERY_S)
        refs = list(self._calls)
        ray.wait(refs, timeout=_LOOK_EVERY_S)
        for ref in ray.wait(refs, num_returns=len(refs), timeout=0)[0]:
            actor, take = self._calls.pop(ref)
            if actor not in self._known:
                if take == self._take_result:  # It was told to leave, and has.
                    ray.kill(actor)
                continue
            try:
                value = ray.get(ref)
            except RayTaskError as error:
                cause = cause_of(error)
                raise cause from cause.__cause__
            except ActorUnavailableError:
                self._decider.is_reachable(actor, False)
                self._ask(actor, retries=-1)
            except LOSSES as error:
                self._lose(actor, str(error))
            else:
                take(actor, value)

    def _lose(self, actor: Any, why: str) -> None:
        self._workers.replace(self._drop(actor))
        self._decider.lost(actor, why, self._now)

    def _drop(self, actor: Any) -> Member:
        self._results.pop(actor, None)
        del self._heard[actor]
        return self._known.pop(actor)

    def _take_result(self, actor: Any, result: Returned | Left) -> None:
        if isinstance(result, Left):
            return self._lose(actor, result.why)
        self._results[actor] = result
        self._decider.returned(actor, self._now)

    def _take_report(self, actor: Any, report: Report) -> None:
        self._heard[actor] = report.serial
        self._decider.is_reachable(actor, True)
        if report.copy is not None:
            self._keeper.put(report.copy)
            self._decider.kept = report.copy.step
        if report.step is not None:
            self._decider.reached(report.step)
            self._show(report.step)
        if actor in self._results:
            return
        self._ask(actor)
        if report.halt is not None:
            self._total = max(self._total, report.halt.total)
            self._decider.halted(actor, report.halt, self._now)

    def _carry_out(self, effect: coordinator.Effect) -> None:
        match effect:
            case coordinator.Send(actor, Join() as join):
                self._send_join(actor, join)
            case coordinator.Send(actor, order):
                self._order(actor, order)
                if isinstance(order, Leave):
                    self._drop(actor)
            case coordinator.Interrupt(actors, epoch, abort):
                for actor in actors:
                    _insistently(actor.interrupt, epoch, abort)  # type: ignore[attr-defined]
                if abort:
                    self._store = None  # It ends the wait of those that are still connecting.
            case coordinator.Kill(actor):
                self._workers.replace(self._drop(actor))
            case coordinator.Say(text, explain):
                self._say(f"{text} {self._why_no_more()}" if explain and self._shows else text)

    def _send_join(self, actor: Any, join: Join) -> None:
        if join.rank == 0:
            # Left to itself, the store would listen on every interface.
            host = ray.util.get_node_ip_address()
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
            port, self._world_size = listener.getsockname()[1], join.world_size
            self._store = dist.TCPStore(
                host, port, is_master=True, master_listen_fd=listener.detach()
            )
        assert self._store is not None
        copy = self._keeper.get() if join.loads and join.rank == join.source else None
        store = self._store.host, self._store.port
        self._order(actor, dataclasses.replace(join, store=store, copy=copy))

    def _why_no_more(self) -> str:
        if self._workers.members().starting:
            return "More are starting."
        try:
            waiting = self._group.explain(as_data=True)["bundles"]
        except ServiceUnavailableError as error:
            return str(error)
        return " ".join(each["text"] for each in waiting) or "The group needs more bundles."

    def _show(self, step: int) -> None:
        (then, before), now = self._shown, time.monotonic()
        if now >= then + _SHOW_EVERY_S and step > before:
            self._say(f"Step {step} of {self._total}: {coordinator.counted(self._world_size)}.")
            self._shown = now, step

    def _say(self, text: str) -> None:
        if self._shows:
            print(text, file=sys.stderr, flush=True)
