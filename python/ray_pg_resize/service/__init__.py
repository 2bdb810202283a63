"""What runs on the head node. It decides nothing: it feeds the core and carries out its effects."""
