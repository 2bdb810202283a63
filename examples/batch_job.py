"""An ordinary Ray Data program. It knows nothing of ray-pg-resize: job_beside_serve.py runs it."""

import time

import numpy as np
import ray

BLOCKS, ROWS = 100, 1000


class Model:
    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        time.sleep(0.5)  # A real one would compute here.
        return {"square": batch["id"] ** 2}


if __name__ == "__main__":
    ray.init(address="auto", logging_level="ERROR", log_to_driver=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    rows = ray.data.range(ROWS, override_num_blocks=BLOCKS).map_batches(
        Model, batch_size=ROWS // BLOCKS, num_gpus=1, compute=ray.data.ActorPoolStrategy(size=3)
    )
    squares = sorted(row["square"] for row in rows.iter_rows())
    whole = squares == [number**2 for number in range(ROWS)]
    print(f"The job has {len(squares)} rows, {'each' if whole else 'NOT each'} once.")
