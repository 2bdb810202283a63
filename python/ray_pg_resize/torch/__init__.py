"""Data-parallel PyTorch training on whichever bundles a group has. It needs the extra ``torch``.

    import ray_pg_resize.torch as rtorch

    weights = rtorch.run(train, pg, min_workers=2)

``driver``, ``coordinator``, ``roster``, ``effects``, ``keeping`` and ``progress`` run in the
caller's process, and the rest in workers.
"""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "ray_pg_resize.torch needs PyTorch. Install this package with its extra 'torch' on every "
        "node.",
        name="torch",
    )

from ray_pg_resize.torch.driver import run
from ray_pg_resize.torch.running import Run
from ray_pg_resize.torch.step import Step

__all__ = ["Run", "Step", "run"]
