"""Every process that the tests start imports this first.

Most are workers that live for seconds, and full collections take a sixth of importing PyTorch.
"""

import gc

gc.set_threshold(*gc.get_threshold()[:2], 200)
