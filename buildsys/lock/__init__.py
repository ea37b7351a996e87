"""The lock file: its format, what it pins, and how a build is held against it."""
