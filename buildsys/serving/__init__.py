"""What `deploy` and `serve` do for Triton and Ray."""
