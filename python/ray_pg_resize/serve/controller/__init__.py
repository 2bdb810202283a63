"""What runs in Serve's controller."""
