"""The steps that add convolutions, pools and the norms of images."""

from __future__ import annotations

import math
from typing import Any

from fuzz.graphs import Shape
from fuzz.grower import Grower, Unfit, static

CHANNELS = (1, 3, 3, 4, 6, 8, 16, 16, 24, 32, 32, 64)


def _image(g: Grower, x: str) -> tuple[int | str, int, Shape]:
    if not 3 <= len(g.shapes[x]) <= 5 or any(g.span(extent)[0] < 1 for extent in g.shapes[x][2:]):
        raise Unfit
    return g.shapes[x][0], static(g.shapes[x][1]), g.shapes[x][2:]


def _windows(g: Grower, image: Shape, kind: str) -> tuple[dict[str, Any], Shape]:
    """An operator's attributes, and its output's spatial extents."""
    lines, extents = list[tuple[int, ...]](), list[int | str]()
    for extent in image:
        if not lines or g.chance(0.25):
            taps = g.pick(1, 2, 3, 3, 3, 3, 4, 5, 7) if len(image) < 3 else g.pick(1, 2, 3)
            stride, dilation = g.pick(1, 1, 1, 2, 2, 3), 1 if kind == "pool" else g.pick(1, 1, 1, 1, 2, 3)
            span = (taps - 1) * dilation + 1
            before, after = g.pick((span // 2, span // 2), (span // 2, (span - 1) // 2), (0, 0), (0, span // 2))
        lines.append((taps, stride, dilation, before, after))
        if kind == "transposed":
            low, high = ((each - 1) * stride + span - before - after for each in g.span(extent))
        else:
            low, high = ((each + before + after - span) // stride + 1 for each in g.span(extent))
        if low < 1:
            raise Unfit
        name = f"{extent}_{kind}{stride}_{span}_{before + after}"
        extents.append(g.derived(name, low, high) if isinstance(extent, str) else high)
    kernel, strides, dilations, befores, afters = zip(*lines, strict=True)
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": befores + afters}
    return attributes, tuple(extents)


def convolve(g: Grower, x: str) -> str:
    batch, channels, image = _image(g, x)
    is_transposed = g.chance(0.25)
    attributes, extents = _windows(g, image, "transposed" if is_transposed else "conv")
    groups = g.pick(*(n for n in (2, 3, 4, 8, 16, channels) if channels % n == 0)) if g.chance(0.35) else 1
    filters = g.pick(*CHANNELS) if groups == 1 else groups * g.pick(1, 2, 8, channels // groups)
    kernel = attributes["kernel_shape"]
    leading = (channels, filters // groups) if is_transposed else (filters, channels // groups)
    depth = channels // groups * math.prod(kernel)
    weights = g.input(*leading, *kernel) if g.chance(0.07) else g.matrix(*leading, *kernel, depth=depth)
    operands = (x, weights, *([g.normal(filters)] if g.chance(0.6) else []))
    operator = "ConvTranspose" if is_transposed else "Conv"
    y = g.add(operator, *operands, shape=(batch, filters, *extents), depth=depth, group=groups, **attributes)
    y = image_norm(g, y) if g.chance(0.25) else y
    return g.map("Relu", y) if g.chance(0.4) else y


def pool(g: Grower, x: str) -> str:
    batch, channels, image = _image(g, x)
    if g.chance(0.15):
        return g.add("GlobalAveragePool", x, shape=(batch, channels, *(1 for _ in image)))
    attributes, extents = _windows(g, image, "pool")
    operator, own = g.pick(("MaxPool", {}), ("AveragePool", {"count_include_pad": g.pick(0, 1)}))
    return g.add(operator, x, shape=(batch, channels, *extents), **attributes, **own)


def image_norm(g: Grower, x: str) -> str:
    channels = _image(g, x)[1]
    operands = (x, g.normal(channels, mean=1), g.normal(channels))
    if g.chance(0.25):
        return g.map("InstanceNormalization", *operands)
    return g.map("BatchNormalization", *operands, g.normal(channels), g.constant(g.numbers.uniform(0.5, 2, channels)))
