"""Every process that the tests start imports this first.

Most are workers that live for seconds, so much of the tests' time goes on imports.
"""

import gc
import importlib.util
import sys
import threading
import types

# Full collections take a sixth of importing PyTorch.
gc.set_threshold(*gc.get_threshold()[:2], 200)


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
