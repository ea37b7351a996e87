"""Passes over the Tensor level."""
