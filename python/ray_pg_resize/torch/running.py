"""What users' function is given."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ray_pg_resize.client import arguments
from ray_pg_resize.torch.batches import Batches
from ray_pg_resize.torch.building import Builder
from ray_pg_resize.torch.loop import Loop
from ray_pg_resize.torch.messages import Join
from ray_pg_resize.torch.meta import Init
from ray_pg_resize.torch.replica import Worker
from ray_pg_resize.torch.state import State
from ray_pg_resize.torch.step import Step


class Run:
    """One worker's part in a run. Call either ``batches`` or ``steps``, once."""

    def __init__(self, worker: Worker, on_loop: Callable[[Loop], None]) -> None:
        #: The first GPU that Ray gave the worker, which is also the current one, or the CPU.
        self.device = worker.device
        self._worker, self._on_loop = worker, on_loop
        self._loop: Loop | None = None

    def _joined(self) -> Join:
        if self._loop is None or self._loop.replica.joined is None:
            raise RuntimeError("A worker has no rank until the first step of its loop.")
        return self._loop.replica.joined

    @property
    def rank(self) -> int:
        """As of the latest step. After the loop, rank 0's result is the run's."""
        return self._joined().rank

    @property
    def world_size(self) -> int:
        """The number of workers in the latest step."""
        return self._joined().world_size

    @property
    def state(self) -> Any:
        """As ``step.state``. After the loop, even a worker that ran no step has the final one."""
        if self._loop is None or self._loop.replica.joined is None:
            raise RuntimeError("A worker has no state until the first step of its loop.")
        return self._loop.replica.state.given

    def batches(
        self,
        dataset: Any,
        batch_size: int,
        *,
        state: Any = None,
        build: Callable[[], Any] | None = None,
        init: Init | None = None,
        epochs: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        min_share: int = 1,
        **loader_options: Any,
    ) -> Iterator[Step]:
        """A step for each global batch of ``batch_size`` samples, with this worker's share of it in
        ``step.batch``. Each sample is used once an epoch, whatever happens to the workers.

        Only so many workers take part in a step that each has ``min_share`` samples. ``state``,
        ``build`` and ``init`` are as for ``steps``, and ``loader_options`` go to PyTorch's
        ``DataLoader``.
        """
        batches = Batches(
            dataset,
            batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            min_share=min_share,
            options=loader_options,
        )
        total = arguments.at_least(0, epochs, "epochs") * batches.count
        return self._begin(total, self._source(state, build, init), batches)

    def steps(
        self,
        count: int,
        state: Any = None,
        *,
        build: Callable[[], Any] | None = None,
        init: Init | None = None,
    ) -> Iterator[Step]:
        """The steps up to ``count``, from wherever the other workers are.

        They bring no data. Choose each batch by ``step.number``, and share it by ``step.rank`` and
        ``step.world_size``.

        ``state`` lists all that the steps change. Each part has ``state_dict`` and
        ``load_state_dict``, or is a random number generator, and is the same on every worker.

        For DistributedDataParallel or FSDP, give ``build`` instead. It returns those parts, and is
        called again whenever the workers change, with the default process group ready. If it builds
        a model on the meta device, ``init(model)`` sets the values for step 0.
        """
        total = arguments.at_least(0, count, "count")
        return self._begin(total, self._source(state, build, init), None)

    def _source(self, state: Any, build: Any, init: Any) -> State | Builder:
        if (state is None) == (build is None):
            raise TypeError("Give either state or build.")
        if build is None and init is not None:
            raise TypeError("init is for a model that build makes. Give it with build.")
        for name, each in ("build", build), ("init", init):
            if each is not None and (not callable(each) or isinstance(each, torch.nn.Module)):
                raise TypeError(f"{name} must be a function, but is a {type(each).__name__}.")
        return State(state, self.device) if build is None else Builder(build, init, self.device)

    def _begin(
        self, total: int, source: State | Builder, batches: Batches | None
    ) -> Iterator[Step]:
        if self._loop is not None:
            raise RuntimeError(
                "run.steps() or run.batches() can be called only once, because a worker that joins "
                "starts the function from its top. Work out the phase from step.number."
            )
        self._loop = Loop(self._worker, source, total, batches)
        self._on_loop(self._loop)
        return self._loop
