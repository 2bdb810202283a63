"""What users' function sees: the run, and its steps."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import ray
import torch

from ray_pg_resize.client import arguments
from ray_pg_resize.torch import peers
from ray_pg_resize.torch.link import Link
from ray_pg_resize.torch.messages import Copy, Halt, Join, Leave, Save, Settings, Stop
from ray_pg_resize.torch.peers import Interrupted, Peers
from ray_pg_resize.torch.state import State, Weights


class Leaving(BaseException):
    """Unwinds the function of a worker that is no longer wanted."""


@dataclass
class _Attempt:
    """What has happened in one attempt at a step."""

    state: State
    #: The state's count of changes, and the count of collectives, when it began.
    changes: int
    collectives: int
    #: Why a collective failed, and how long it had waited.
    failure: tuple[str, float] | None = None
    #: All ranks halt after this step.
    halts: bool = False
    #: This rank wants the loop to end.
    stops: bool = False
    #: The count of collectives once gradients had first been averaged.
    averaged_at: int | None = None
    #: It is to show whether a parameter changes before averaging, or after the block.
    trial: bool = False
    changed_early: bool = False
    changes_at_exit: int | None = None
    #: As of a trial's start, and later of the end of the block.
    weights: Weights | None = None

    def has_changed_since(self, changes: int | None) -> bool:
        if self.state.changes() != changes:
            return True
        return self.weights is not None and self.weights.have_changed()

    def note_exit(self) -> None:
        if self.failure or (self.trial and self.averaged_at is not None):
            self.changes_at_exit, self.weights = self.state.changes(), self.state.weights()

    def could_fail_after_a_change(self) -> bool:
        if self.averaged_at is None:
            return self.has_changed_since(self.changes)
        if peers.collectives_so_far() > self.averaged_at:
            return True
        return self.trial and (self.changed_early or self.has_changed_since(self.changes_at_exit))

    def may_have_changed_weights(self) -> bool:
        return self.averaged_at is not None or self.has_changed_since(self.changes)

    def only_gathered_gradients(self) -> bool:
        unchanged = self.changes, self.collectives
        now = self.state.changes(), peers.collectives_so_far()
        return now == unchanged and self.state.has_gradients()


class Step:
    """One attempt at a step. If a worker is lost, ``with step:`` ends early and it comes again."""

    def __init__(self, number: int, together: Peers, link: Link, attempt: _Attempt) -> None:
        #: From 0.
        self.number = number
        #: These three hold for this attempt.
        self.rank, self.world_size = together.join.rank, together.join.world_size
        self.local_rank = together.join.local_rank
        self._peers, self._link, self._attempt, self._inside = together, link, attempt, False

    def __enter__(self) -> Step:
        self._inside = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._inside = False
        if error is not None and peers.is_from_a_collective(error):
            error = Interrupted(str(error))
        if isinstance(error, Interrupted):
            self._attempt.failure = self._attempt.failure or (error.why, error.waited_s)
        self._attempt.note_exit()
        return isinstance(error, Interrupted)

    def average_gradients(self, *models: torch.nn.Module) -> None:
        """Gives every parameter the plain mean of its gradients over the workers."""
        if not self._inside:
            raise RuntimeError("Call step.average_gradients() inside `with step:`.")
        if not models or not all(isinstance(each, torch.nn.Module) for each in models):
            raise TypeError("step.average_gradients() takes one or more torch.nn.Modules.")
        attempt = self._attempt
        if attempt.failure:
            raise Interrupted(*attempt.failure)
        parameters = dict.fromkeys(each for model in models for each in model.parameters())
        wish = self._link.should_stop(self._peers.join.epoch)
        if attempt.trial and attempt.averaged_at is None:
            attempt.changed_early = attempt.has_changed_since(attempt.changes)
        attempt.halts |= self._peers.average_gradients(parameters, wish)
        if attempt.averaged_at is None:
            attempt.averaged_at = peers.collectives_so_far()

    def stop(self) -> None:
        """Makes this step the last, on every rank. Any one of them may call it."""
        self._attempt.stops = True


def _own_device(settings: Settings) -> torch.device:
    if ray.get_gpu_ids() and torch.cuda.is_available():
        return torch.device("cuda", 0)
    if settings.backend == "nccl" or (ray.get_gpu_ids() and settings.backend is None):
        raise RuntimeError(
            f"NCCL needs a GPU in each bundle, but PyTorch {torch.__version__} finds none in this "
            "one. To train on CPUs all the same, pass backend='gloo'."
        )
    return torch.device("cpu")


class Run:
    """One worker's part in a run."""

    def __init__(self, link: Link, settings: Settings) -> None:
        #: The bundle's first GPU, or the CPU.
        self.device = _own_device(settings)
        self._link, self._settings = link, settings
        self._join: Join | None = None
        self._looped = False
        self._count = 0
        # Whether a failed step may need its weights put back. None until one has been seen whole.
        self._needs_whole: bool | None = None

    def _joined(self) -> Join:
        if self._join is None:
            raise RuntimeError("A worker has no rank until the first step of run.steps().")
        return self._join

    @property
    def rank(self) -> int:
        """As of the latest step. After the loop, rank 0's result is the run's."""
        return self._joined().rank

    @property
    def world_size(self) -> int:
        return self._joined().world_size

    def steps(self, count: int, state: Any) -> Iterator[Step]:
        """The steps up to ``count``, from wherever the other workers are.

        ``state`` lists all that the steps change. Each part has ``state_dict`` and
        ``load_state_dict``, and is the same on every worker.
        """
        if (count := arguments.integer(count, "count")) < 0:
            raise ValueError(f"Invalid count {count}: it must be zero or more.")
        if self._looped:
            raise RuntimeError(
                "run.steps() can be called only once, because a worker that joins starts the "
                "function from its top. Work out the epoch or the phase from step.number."
            )
        loop, self._looped, self._count = self._loop(State(state)), True, count
        return loop

    def _loop(self, state: State) -> Iterator[Step]:
        link, failure = self._link, None
        while True:
            # Only its leaving the process group frees those who wait in a collective of their own.
            if failure:
                peers.leave()
            order = link.halt(Halt(link.step, self._count, *failure or ()), if_slow=peers.leave)
            failure = None
            match order:
                case Save():
                    self._save(state)
                case Stop():
                    return
                case Leave():
                    raise Leaving("Its bundle drains.")
                case Join():
                    try:
                        together = self._regroup(order, state)
                        if order.final:
                            return
                        failure = yield from self._train(together, state)
                    except Interrupted as error:
                        failure = error.why, error.waited_s

    def _save(self, state: State) -> None:
        assert self._link.step is not None
        self._link.keep(Copy(self._link.step, state.pack(self._link.step)))

    def _regroup(self, join: Join, state: State) -> Peers:
        self._join, link = join, self._link
        together = Peers(join, self._settings.timeout_s, lambda: link.should_abort(join.epoch))
        content = None
        if link.step is None:
            state.drop_gradients()
        if join.rank == join.source:
            link.step = state.unpack(join.copy.content) if join.copy else link.step or 0
            content = state.pack(link.step) if join.behind else None
        if join.behind:
            shared = together.broadcast(content)
            if join.rank in join.behind:
                link.step = state.unpack(shared)
        return together

    def _train(
        self, together: Peers, state: State
    ) -> Generator[Step, None, tuple[str, float] | None]:
        """Until all halt, or a step fails."""
        link, every = self._link, self._settings.save_every
        while link.step is not None and link.step < self._count:
            whole = self._needs_whole is not False
            state.mark(whole=whole)
            attempt = _Attempt(state, state.changes(), peers.collectives_so_far())
            if self._needs_whole is None:
                attempt.trial, attempt.weights = True, state.weights()
            try:
                yield Step(link.step, together, link, attempt)
            finally:
                is_spoiled = attempt.failure and not whole and attempt.may_have_changed_weights()
                if attempt.failure:
                    state.roll_back()
            if is_spoiled:
                raise Leaving("A step failed after it may have changed its weights.")
            if attempt.failure:
                return attempt.failure
            if link.step == 0 and attempt.only_gathered_gradients():
                raise RuntimeError(
                    "Step 0 ended with gradients that were neither averaged nor applied. They "
                    "would be lost when the workers change, so accumulate them within one step."
                )
            if not self._needs_whole and (attempt.averaged_at or not whole):
                self._needs_whole = attempt.could_fail_after_a_change()
            link.step += 1
            if attempt.stops:
                self._count = link.step
            if every and link.step % every == 0 and link.step < self._count and self.rank == 0:
                self._save(state)
            if attempt.averaged_at is None:
                wish = attempt.stops or link.should_stop(together.join.epoch)
                attempt.halts = together.anyone(wish)
            if attempt.halts:
                break
        return None
