"""The copy of the state in host memory, to which a failed step goes back."""

from __future__ import annotations

import dataclasses
import inspect
import io
import pickle
import types
from typing import Any

import numpy as np
import ray.cloudpickle
import torch

from ray_pg_resize.torch.dtensors import Form, take_apart
from ray_pg_resize.torch.state import State, Tree
from ray_pg_resize.torch.tensors import checksum, is_sharded

#: In steps: how old the copy of a costly tensor may be.
COSTLY_EVERY = 50

_PLAIN = frozenset({str, int, float, bool, type(None), tuple, list, dict})


def is_costly(tensor: torch.Tensor) -> bool:
    """To bring all such tensors to the host can take as long as a step does."""
    return not tensor.is_cpu and tensor.nbytes >= 1 << 16


def _is_code(value: Any) -> bool:
    is_bound = not isinstance(getattr(value, "__self__", None), types.ModuleType | None)
    return isinstance(value, type | np.ufunc) or (inspect.isroutine(value) and not is_bound)


class _Pickler(ray.cloudpickle.Pickler):  # type: ignore[misc, unused-ignore]
    """It sets tensors and code aside, and writes only their places."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self.code: list[Any] = []
        self.sharded: list[tuple[Form, torch.Tensor]] = []
        self._places: dict[object, int] = {}

    def persistent_id(self, value: Any) -> int | str | None:
        if type(value) in _PLAIN:  # Most values are, and this runs for each before every step.
            return None
        if is_sharded(value):
            self.sharded.append(take_apart(value))
            return str(len(self.sharded) - 1)
        if type(value) is torch.Tensor and value.layout == torch.strided:
            if value.is_quantized or value.is_meta:
                return None
            # A tied weight comes twice, as two tensors.
            key = value.data_ptr(), value.shape, value.stride(), value.dtype, value.device
            if key not in self._places:
                self._places[key] = len(self.tensors)
                self.tensors.append(value.detach())
            return self._places[key]
        if callable(value) and _is_code(value):
            self.code.append(value)
            return -len(self.code)
        return None


@dataclasses.dataclass
class Copy:
    """The state after ``step`` steps, with its tensors apart from the rest."""

    step: int
    skeleton: bytes
    tensors: list[torch.Tensor]
    #: The classes and functions that it refers to.
    code: list[Any]
    random: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: The places of the tensors that a part must be given on the device.
    on_device: list[int] = dataclasses.field(default_factory=list)
    #: Of its DTensors, and this rank's shard of each, unless those are kept elsewhere.
    forms: list[Form] = dataclasses.field(default_factory=list)
    shards: list[torch.Tensor] = dataclasses.field(default_factory=list)

    @staticmethod
    def of(value: Any, step: int = 0) -> Copy:
        """Its tensors are still the value's own."""
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(value)
        copy = Copy(step, file.getvalue(), pickler.tensors, pickler.code)
        copy.forms = [form for form, _ in pickler.sharded]
        copy.shards = [shard for _, shard in pickler.sharded]
        return copy

    def without_shards(self) -> Copy:
        """What all the ranks have in common."""
        return dataclasses.replace(self, shards=[])

    def with_tensors(self, tensors: list[torch.Tensor]) -> Copy:
        return dataclasses.replace(self, tensors=tensors)

    def tree(self) -> Tree:
        """A placeholder stands for each DTensor, and "shards" lists those."""
        placeholders = [each.placeholder() for each in self.forms]
        tree: Tree = _Unpickler(self, placeholders).load()
        if placeholders:
            tree["shards"] = [(x, y.dim) for x, y in zip(placeholders, self.forms, strict=True)]
        on_device = [self.tensors[each] for each in self.on_device]
        return {"step": self.step, **tree, "random": self.random, "on_device": on_device}


class _Unpickler(pickle.Unpickler):
    def __init__(self, copy: Copy, placeholders: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(copy.skeleton))
        self._copy, self._placeholders = copy, placeholders

    def persistent_load(self, place: int | str) -> Any:
        if isinstance(place, str):
            return self._placeholders[int(place)]
        return self._copy.tensors[place] if place >= 0 else self._copy.code[-place - 1]


def view_of(state: State, step: int) -> Copy:
    """Its tensors are the live ones."""
    view = Copy.of(state.tree(), step)
    view.random = state.random()
    if away := [place for place, each in enumerate(view.tensors) if not each.is_cpu]:
        placed = state.placed_by_pytorch()
        view.on_device = [each for each in away if view.tensors[each].data_ptr() not in placed]
    return view


def to_host(view: Copy, spare: Copy | None = None) -> Copy:
    """It takes the spare's tensors, and writes over those that fit."""
    rooms, copies = spare.tensors if spare else [], []
    rooms.reverse()
    for each in view.tensors:
        room = rooms.pop() if rooms else None  # One that does not fit is freed here.
        if room is not None and _form(room) == _form(each):
            copies.append(room.copy_(each))
        else:
            copies.append(each.to("cpu", copy=True))
    in_rows = torch.contiguous_format
    shards = [each.to("cpu", copy=True, memory_format=in_rows) for each in view.shards]
    return dataclasses.replace(view, tensors=copies, shards=shards)


def _form(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype


class Backup:
    """Renewed before each step.

    For most steps, costly tensors are only checksummed. If a failed step has changed one, the
    state goes back to the last step before which all were copied. Shards are only checksummed too,
    and if one has changed there is no copy here: the mirror has the last.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._whole: Copy | None = None
        # A later one, whose costly tensors and shards are the live ones, and their checksums.
        self._partial: tuple[Copy, list[tuple[torch.Tensor, torch.Tensor]]] | None = None

    def renew(self, step: int, *, whole: bool = False) -> None:
        view, self._partial = view_of(self._state, step), None
        live = [*filter(is_costly, view.tensors), *view.shards]
        # All ranks take the time for it in the same step.
        is_due = not live or self._whole is None or step % COSTLY_EVERY == 0
        if whole or (is_due and not view.shards):
            return self._replace_whole(view)
        if view.shards:
            self._whole = None
        tensors = [x if is_costly(x) else x.to("cpu", copy=True) for x in view.tensors]
        self._partial = view.with_tensors(tensors), [(each, checksum(each)) for each in live]

    def _replace_whole(self, view: Copy) -> None:
        spare, self._whole = self._whole, None  # An error must not leave half of each.
        self._whole = to_host(view, spare)

    def last_good(self) -> Copy | None:
        """Call it before anything but a step can change the state."""
        partial, self._partial = self._partial, None
        if partial:
            view, sums = partial
            if all(checksum(tensor) == before for tensor, before in sums):
                self._replace_whole(view)
        return self._whole

    def take(self) -> Copy:
        """The last good one, for the caller to keep or change."""
        copy, self._whole = self.last_good(), None
        assert copy is not None
        return copy

    def drop(self) -> None:
        self._whole = self._partial = None
