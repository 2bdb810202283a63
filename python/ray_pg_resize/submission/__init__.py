"""Sending tasks and actors to bundles: hooks, routing and tracking. It runs in users' processes."""
