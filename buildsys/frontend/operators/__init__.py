"""ONNX's operators, by family. Importing a module registers its operators."""

from buildsys.frontend.operators import (
    casts,
    convolution,
    elementwise,
    gathers,
    generators,
    linear,
    movement,
    normalization,
    pooling,
    reductions,
)

__all__ = [
    "casts",
    "convolution",
    "elementwise",
    "gathers",
    "generators",
    "linear",
    "movement",
    "normalization",
    "pooling",
    "reductions",
]
