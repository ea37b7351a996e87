"""From scheduled groups to the Execute plan."""
