"""The build cache, and the pool of compiler jobs that runs through it."""
