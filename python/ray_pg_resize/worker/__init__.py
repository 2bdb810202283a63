"""What runs in users' processes: drivers, tasks and actors."""
