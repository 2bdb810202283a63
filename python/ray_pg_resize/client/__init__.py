"""Finding and calling the service, and the cached tables. It runs in users' processes."""
