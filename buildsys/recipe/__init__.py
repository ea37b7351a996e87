"""A recipe file, read into frozen options."""
