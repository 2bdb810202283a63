"""Runs code just after a module is imported, without importing it."""

from __future__ import annotations

import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]


class _Finder:
    def __init__(self) -> None:
        self.hooks: dict[str, Hook] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.hooks:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                if hook := self.hooks.pop(name, None):
                    hook(module)

            spec.loader.exec_module = execute_and_tell
        return spec


_finder = _Finder()


def when_imported(name: str, hook: Hook) -> None:
    """At once, if it has been."""
    if name in sys.modules:
        return hook(importlib.import_module(name))  # That waits for another thread's import.
    _finder.hooks[name] = hook
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
