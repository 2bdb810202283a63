"""The ``ray-pg-resize`` command."""
