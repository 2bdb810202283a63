"""What the loop gives a step, and what then happens in it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ray_pg_resize.torch.averaging import Averager
from ray_pg_resize.torch.guards import Leftovers, Outsiders, Refused
from ray_pg_resize.torch.logs import Entry
from ray_pg_resize.torch.overlap import Overlap
from ray_pg_resize.torch.peers import Interrupted, Peers
from ray_pg_resize.torch.state import State
from ray_pg_resize.torch.weights import Passes
from ray_pg_resize.torch.wrappers import Wrappers


@dataclass
class Epoch:
    """What the steps of one process group share."""

    peers: Peers
    state: State
    wrappers: Wrappers
    averager: Averager
    overlap: Overlap
    passes: Passes
    outsiders: Outsiders
    leftovers: Leftovers


@dataclass
class Attempt:
    number: int
    within: Epoch
    after_block: Callable[[], None]
    #: This worker's share, its size and the epoch, if the loop loads the batches. A worker for
    #: which the batch has no rows runs another's, so as to take part in the collectives.
    batch: Any = None
    rows: int | None = None
    epoch: int | None = None
    #: The ranks are to meet at the end of the step. All know of it once gradients are averaged.
    meets: bool = False
    failure: Interrupted | None = None
    #: The function raised an exception inside the block.
    raised: bool = False
    #: This rank wants the loop to end.
    stops: bool = False
    #: This rank's, when gradients were last averaged. None until then.
    share: float | None = None
    values: dict[str, float] = field(default_factory=dict)

    @property
    def peers(self) -> Peers:
        return self.within.peers

    def logged(self) -> Entry:
        rows = 1 if self.rows is None else self.rows
        return rows if self.share is None else self.share, self.values

    def exchange(self, purpose: str, **message: Any) -> list[dict[str, Any]]:
        messages = self.peers.exchange({"for": f"{purpose} step {self.number}", **message})
        for rank, each in enumerate(messages):
            if each["for"] != messages[0]["for"]:
                raise Refused(
                    f"Rank 0 is {messages[0]['for']}, while rank {rank} is {each['for']}. Every "
                    "rank must call step.average_gradients() or step.backward() alike. One with "
                    "nothing to add can give weight=0."
                )
        return messages

    def exchange_weights(self, purpose: str, weight: float | None, **more: Any) -> list[Any]:
        """Whether to meet travels with them."""
        messages = self.exchange(purpose, weight=weight, meets=self.meets or self.stops, **more)
        self.meets = any(each["meets"] for each in messages)
        return messages
