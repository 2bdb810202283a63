"""Changes one of Ray's functions in place, so that names imported earlier follow."""

import types
from collections.abc import Callable
from typing import Any

from ray_pg_resize.compat import ray_names


def _forward(*args: Any, _redirected_to: Any = None, **kwargs: Any) -> Any:
    return _redirected_to(*args, **kwargs)


def _forward_from_closure(cell: object = None) -> Callable[..., Any]:
    def forward(*args: Any, _redirected_to: Any = None, **kwargs: Any) -> Any:
        return _redirected_to(*args, **kwargs) if _redirected_to else cell

    return forward


class Redirect:
    """``original`` keeps the function's own behaviour."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self.original: Any = types.FunctionType(
            function.__code__,
            function.__globals__,
            function.__name__,
            function.__defaults__,
            function.__closure__,
        )
        self.original.__kwdefaults__ = function.__kwdefaults__
        # A function's new code must have as many free variables as its old code.
        forwarders = (_forward, _forward_from_closure())
        with ray_names():
            if len(function.__code__.co_freevars) >= len(forwarders):
                raise AttributeError(f"{function.__name__} in the form that it used to have")
        self._code = forwarders[len(function.__code__.co_freevars)].__code__

    def to(self, replacement: Callable[..., Any]) -> None:
        self._function.__kwdefaults__ = {"_redirected_to": replacement}
        self._function.__code__ = self._code

    def undo(self) -> None:
        self._function.__code__ = self.original.__code__
        self._function.__kwdefaults__ = self.original.__kwdefaults__
