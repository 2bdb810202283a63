# Only the C++ code is built with Bazel. Run it through bazel/run, which needs no network.
workspace(name = "ray_pg_resize")
