"""Finds each group's fastest schedule by timing candidates on a device."""
