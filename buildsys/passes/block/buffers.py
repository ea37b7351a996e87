"""Places the on-chip buffers that a template declares. That gives a schedule's footprint, and its offsets."""

from __future__ import annotations

from buildsys.ir.block import Layout


def place_buffers(alignment: int = 1, **sizes: int) -> Layout:
    """One after another in the order given, each of that many bytes rounded up to `alignment`."""
    offsets, end = {}, 0
    for name, size in sizes.items():
        offsets[name] = end
        end += -(-size // alignment) * alignment
    return Layout(offsets, end)
