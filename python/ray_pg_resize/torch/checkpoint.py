"""Reads a ``checkpoint.pt`` that may come from anywhere, and runs none of its code.

PyTorch's ``weights_only`` will not do, since a state may hold the program's own classes, and
cloudpickle writes those of a script with their code. Here a name in the file stands for plain data,
for the running program's class or function of that name, or else for an inert placeholder. A file
is refused if a placeholder ends up in the state.
"""

from __future__ import annotations

import _compat_pickle
import argparse
import collections
import contextlib
import datetime
import decimal
import enum
import fractions
import gc
import inspect
import io
import os
import pathlib
import pickle
import random
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import torch
from fsspec.implementations.local import LocalFileSystem
from torch import _weights_only_unpickler

from ray_pg_resize.torch.backup import Copy
from ray_pg_resize.torch.state import State, Tree

_PLAIN: tuple[Any, ...] = (
    *(bool, bytes, dict, float, frozenset, int, list, range, slice, str, tuple),
    *(collections.defaultdict, collections.deque, argparse.Namespace, types.SimpleNamespace),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
    *(decimal.Decimal, fractions.Fraction, pathlib.PosixPath, pathlib.PurePosixPath),
    *(random.Random, torch.Generator),
    *(np.dtype, np.float64(0).__reduce__()[0]),
)
# As other releases of NumPy and Python spell them.
_SPELLINGS = {"numpy.core.": "numpy._core.", "pathlib._local.": "pathlib."}
_CLOUDPICKLE = "ray.cloudpickle.cloudpickle."
# A state's pickle can name their functions, which would unpickle or import anything.
_NEVER = "torch.storage", "ray.cloudpickle"


class _Inert:
    """It takes whatever a pickle does to it, and does nothing."""

    name = ""
    args: tuple[Any, ...] = ()

    def __new__(cls, *args: Any, **_: Any) -> _Inert:
        made = super().__new__(cls)
        made.args = args
        return made

    def __call__(self, *_: Any) -> _Inert:
        return self

    __setstate__ = __setitem__ = append = extend = __call__


def _usual(name: str) -> str:
    for spelling, usual in _SPELLINGS.items():
        if name.startswith(spelling):
            return usual + name.removeprefix(spelling)
    return name


def _name_of(value: Any) -> str:
    return _usual(f"{value.__module__}.{value.__name__}")


def _by_name(values: Iterable[Any]) -> dict[str, Any]:
    return {_name_of(each): each for each in values}


def _uncalled(kind: type[Any]) -> type:
    """Stands for a class whose objects a file may hold, but whose constructor it may not run."""
    if isinstance(kind, enum.EnumMeta):
        return kind

    def make(_: type, *args: Any) -> Any:
        return kind.__new__(kind, *args)

    return type("Inert", (_Inert,), {"name": _name_of(kind), "__new__": make})


def _all_classes() -> Iterator[type]:
    seen, unseen = set(), [object]
    while unseen:
        if id(each := unseen.pop()) not in seen:
            seen.add(id(each))
            unseen += type.__subclasses__(each)
            yield each


def _without_code(value: Any) -> str:
    """Nested code has no text that two processes share."""
    if isinstance(value, tuple):
        value = [each for each in value if not isinstance(each, _Inert | types.CodeType)]
    return repr(value)


class _Names:
    def __init__(self, known: dict[str, Any], held: Sequence[Any] = ()) -> None:
        self._functions = [each for each in held if isinstance(each, types.FunctionType)]
        self._unmatched = list(self._functions)
        # A compiled function is pickled under a module that it does not itself name.
        self._held = {each.__name__: each for each in held}
        self._known = known | {
            "builtins.getattr": self._attribute,
            "builtins.method": self._method,
            f"{_CLOUDPICKLE}_builtin_type": lambda name: self.find(_name_of(vars(types)[name])),
            f"{_CLOUDPICKLE}_make_function": self._function,
            f"{_CLOUDPICKLE}_make_skeleton_class": self._class,
            f"{_CLOUDPICKLE}_make_skeleton_enum": self._enum,
        }

    def find(self, name: str) -> Any:
        if (name := _usual(name)) in self._known:
            return self._known[name]
        found = self._held.get(name.rpartition(".")[2])
        is_function = found is not None and not isinstance(found, type)
        return found if is_function else type("Inert", (_Inert,), {"name": name})

    def _attribute(self, owner: Any, name: str) -> Any:
        """Of a module, or of the class in which another is nested."""
        if isinstance(owner, enum.EnumMeta):
            return owner[name]
        if isinstance(owner, _Inert):
            return self.find(f"{owner.args[0] if owner.args else owner.name}.{name}")
        outer = owner.name if issubclass(owner, _Inert) else _name_of(owner)
        return self.find(f"{outer.rpartition('.')[0]}.{name}")

    def _method(self, function: Any, owner: Any) -> Any:
        is_own = any(function is each for each in self._functions)
        return types.MethodType(function, owner) if is_own else self.find("a method")

    def _class(self, _: Any, name: str, __: Any, attributes: dict[str, Any], *___: Any) -> Any:
        return self.find(f"{attributes.get('__module__')}.{name}")

    def _enum(self, _: Any, name: str, __: Any, ___: Any, module: str, *____: Any) -> Any:
        return self.find(f"{module}.{name}")

    def _function(self, code: _Inert, *_: Any) -> Any:
        """A lambda has no name, so this goes by what it does, and among equals by their order."""
        texts = list(map(_without_code, code.args))
        for each in self._unmatched:
            own = each.__code__
            parts = own.co_name, own.co_code, own.co_consts, own.co_names
            if all(_without_code(part) in texts for part in parts):
                self._unmatched.remove(each)
                return each
        return self.find("a function")


def _build(unpickler: Any) -> None:
    if isinstance(unpickler.stack[-2], type | types.FunctionType):
        raise ValueError("it would change a class or a function")
    pickle._Unpickler.dispatch[pickle.BUILD[0]](unpickler)  # noqa: SLF001


def _check_all_of(tree: Tree) -> None:
    unseen: list[Any] = [tree]
    seen = {}
    while unseen:
        if id(each := unseen.pop()) in seen:
            continue
        seen[id(each)] = each
        if isinstance(each, _Inert) or (isinstance(each, type) and issubclass(each, _Inert)):
            raise ValueError(
                f"it needs {each.name!r}, which is neither plain data nor part of this program's "
                "state. If you trust the file, have the function allow that with "
                "torch.serialization.add_safe_globals()."
            )
        if not (isinstance(each, type | enum.Enum) or inspect.isroutine(each)):
            # The next backup would call such a method.
            if any(str(name).startswith("__reduce") for name in getattr(each, "__dict__", ())):
                raise ValueError("it would change how an object is pickled")
            unseen += each.flat if isinstance(each, np.ndarray) and each.dtype.hasobject else ()
            unseen += gc.get_referents(each)


def _load(file: IO[bytes], device: str, names: _Names) -> Tree:
    class Unpickler(pickle._Unpickler):  # noqa: SLF001
        dispatch = pickle._Unpickler.dispatch | {pickle.BUILD[0]: _build}  # noqa: SLF001

        def find_class(self, module: str, name: str) -> Any:
            # PyTorch's protocol has Python 2's names.
            usual = _compat_pickle.IMPORT_MAPPING.get(module, module), name
            return names.find(".".join(_compat_pickle.NAME_MAPPING.get((module, name), usual)))

    # torch.load would hand an archive of TorchScript to the JIT, which runs it.
    archive = torch._C.PyTorchFileReader(file)  # noqa: SLF001
    module = types.SimpleNamespace(Unpickler=Unpickler)
    tree = torch.serialization._load(archive, device, module)  # noqa: SLF001
    if not (isinstance(tree, dict) and tree.keys() >= {"step", "state", "trainable"}):
        raise ValueError("it was not written by ray_pg_resize.torch")
    if type(tree["step"]) is not int or tree["step"] < 0:
        raise ValueError("its step is not a count")
    return tree


def cannot_resume(path: object, error: Exception) -> ValueError:
    return ValueError(
        f"Cannot resume from {str(path)!r}. Move it away to start afresh. The reason: {error}"
    )


def not_shared(url: str) -> ValueError:
    return ValueError(
        f"The driver and the workers do not see the same files at {url!r}. For a sharded state, "
        "checkpoint_dir must be on storage that all of them reach, or a URL."
    )


def is_local(storage: Any) -> bool:
    return isinstance(storage, LocalFileSystem)


def sync(file: Any) -> None:
    """A remote file has no descriptor, and is stored when it is closed."""
    file.flush()
    with contextlib.suppress(io.UnsupportedOperation):
        os.fsync(file.fileno())


def read_step(file: IO[bytes]) -> int:
    """It reads no tensor."""
    return int(_load(file, "meta", _Names(_by_name([torch.UntypedStorage])))["step"])


def read(file: IO[bytes], state: State, function: Callable[..., Any]) -> Tree:
    """Beside plain data, it may hold what ``state`` holds now, what ``torch.serialization`` has
    been told is safe, PyTorch's layers, and objects of the classes in the modules of the function
    and of the state's parts."""
    # NumPy's class would make an array of pointers out of any bytes.
    code = [x for x in dict.fromkeys(Copy.of(state.tree()).code) if x not in (getattr, np.ndarray)]
    held = [each for each in code if not str(getattr(each, "__module__", "")).startswith(_NEVER)]
    modules = {"__main__", function.__module__, *(type(each).__module__ for each in state.parts)}

    def is_own(module: str) -> bool:
        is_library = module.startswith(("torch.", "functools", "types"))
        return module.startswith("torch.nn.modules.") or (module in modules and not is_library)

    own = [each for each in _all_classes() if is_own(str(vars(each).get("__module__")))]
    known = {
        **{_name_of(each): _uncalled(each) for each in own},
        **_by_name([*(each for each in held if isinstance(each, type)), *_PLAIN]),
        **{str(each): each for each in vars(torch).values() if type(each) is torch.memory_format},
        **_weights_only_unpickler._get_allowed_globals(),  # noqa: SLF001
        **_weights_only_unpickler._get_user_allowed_globals(),  # noqa: SLF001
        "numpy._core.multiarray._reconstruct": lambda *_: np.empty(0),
    }
    tree = _load(file, "cpu", _Names(known, held))
    _check_all_of(tree)
    return tree
