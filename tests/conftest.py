import ray_pg_resize.local  # noqa: F401  It must come before Ray.

pytest_plugins = ["tests.fixtures"]
