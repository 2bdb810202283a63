"""Every process that the tests start imports this first.

Most are workers that live for seconds, so much of the tests' time goes on imports.
"""

import gc
import importlib.util
import sys
import threading
import traceback
import types

# At the usual rate, collections take up to a quarter of that.
gc.set_threshold(20_000, 10, 200)


def import_when_used(name):
    """Unlike importlib's LazyLoader, this is not set off by another `import` of the name."""
    if (spec := importlib.util.find_spec(name)) is None:
        return
    stand_in, lock = types.ModuleType(name), threading.RLock()

    def load(attribute):
        if attribute.startswith("__") and attribute not in ("__path__", "__version__", "__all__"):
            raise AttributeError(attribute)
        with lock:
            if sys.modules.get(name) is stand_in:
                del sys.modules[name]
        return getattr(importlib.import_module(name), attribute)

    stand_in.__getattr__, stand_in.__spec__, sys.modules[name] = load, spec, stand_in


# It takes a fifth of importing Ray, whose workers seldom use it.
import_when_used("requests")


class ServeWithoutPandas:
    """Serve imports it if it is there, which takes a quarter of a replica's start. It is there
    only for Ray Data, so Serve is shown what it would find under `ray[serve]`."""

    def find_spec(self, name, *_):
        if name == "pandas":
            importers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
            if "ray.serve._private.utils" in importers:
                raise ModuleNotFoundError(name=name)


sys.meta_path.insert(0, ServeWithoutPandas())
