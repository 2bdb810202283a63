"""Measures the package beside native Ray, alternating in one run. See docs/performance.md."""

import ray_pg_resize.local  # noqa: F401  It must come before Ray.
