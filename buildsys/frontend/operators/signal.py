"""Fourier transforms, as GEMMs with a matrix of twiddle factors."""

from __future__ import annotations

import math

from buildsys.frontend.builder import Builder, number, replaced
from buildsys.frontend.call import Call, normal_axis, operator
from buildsys.frontend.operators.generators import only_integer
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Scalar, Value, apply, cast, holds, load, select
from buildsys.ir.symbolic import Index, Shape, divide, minimum


def _transform(
    graph: Builder, x: Value, axis: int, length: Index, inverse: bool, one_sided: bool, dtype: DType
) -> Value:
    """The last axis of `x` holds the real and, if it has two elements, the imaginary part."""
    expect(x.shape[-1] in (1, 2) and axis < len(x.shape) - 1, "the last axis must hold a real or a complex number")
    to_real, half = inverse and one_sided, length // 2 + 1
    count, depth = half if one_sided and not inverse else length, minimum(x.shape[axis], half if to_real else length)

    def root(at: Shape) -> Scalar:
        """Built in float64, so that the zeros of the sine and cosine are as good as exact."""
        angle = number(at[0], DType.FLOAT64) / number(length, DType.FLOAT64) * (2 * math.pi * (1 if inverse else -1))
        return cast(select(holds(-at[1]), apply("cos", angle), apply("sin", angle)), dtype.arithmetic)

    roots = graph.map((length, 2), root)

    def twiddle(at: Shape) -> Scalar:
        source, source_part, target, target_part = at
        factor = load(roots, (divide(source * target, length)[1], (source_part + target_part) % 2))
        factor = select(holds(source_part - target_part - 1), -factor, factor)
        if to_real:  # each bin stands for its mirror image too
            factor = select(holds(source - 1, length - 1 - 2 * source), factor * 2, factor)
        return factor / number(length, dtype) if inverse else factor

    matrix = graph.map((depth, x.shape[-1], count, 1 if to_real else 2), twiddle)

    def operands(at: Shape, inner: Shape) -> tuple[Scalar, Scalar]:
        return load(x, (*replaced(at[:-1], axis, inner[0]), inner[1])), load(matrix, (*inner, at[axis], at[-1]))

    return graph.contract((*replaced(x.shape[:-1], axis, count), matrix.shape[-1]), matrix.shape[:2], operands, dtype)


@operator("DFT")
def fourier_transform(graph: Builder, call: Call) -> Value:
    x, given, inverse, one_sided = call[0], call.optional(1), call.get("inverse"), call.get("onesided")
    axis = normal_axis((call.fixed_integers(graph, "axis", 2) or [-2])[0], len(x.shape))
    length = 2 * (x.shape[axis] - 1) if inverse and one_sided else x.shape[axis]
    length = length if given is None else only_integer(graph, given, "dft_length")
    return _transform(graph, x, axis, length, inverse, one_sided, x.dtype)


@operator("STFT")
def short_time_fourier_transform(graph: Builder, call: Call) -> Value:
    x, step, window, given = call[0], only_integer(graph, call[1], "frame_step"), call.optional(2), call.optional(3)
    x = graph.reshape(x, (*x.shape, 1)) if len(x.shape) == 2 else x
    length = only_integer(graph, given, "frame_length") if given else window.size if window else x.shape[1]
    graph.agree(window.size if window else length, length, "the window's length and frame_length")
    graph.require(step - 1, "frame_step must be positive")

    def framed(at: Shape) -> Scalar:
        sample = load(x, (at[0], at[1] * step + at[2], at[3]))
        return sample if window is None else sample * load(window, at[2:3])

    frames = graph.map((x.shape[0], divide(x.shape[1] - length, step)[0] + 1, length, x.shape[2]), framed)
    return _transform(graph, frames, 2, length, False, call.get("onesided"), x.dtype)
