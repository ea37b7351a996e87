"""Random operators. Each element is a hash of the seed, its position and its loops' steps, so runs repeat."""

from __future__ import annotations

import math
import struct
import zlib

from buildsys.frontend.builder import Builder
from buildsys.frontend.call import Call, operator
from buildsys.frontend.element_types import plain_type
from buildsys.frontend.operators.reductions import softmax
from buildsys.frontend.operators.scans import scan
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import flatten
from buildsys.ir.scalar import Scalar, Value, apply, cast, integer, literal, load
from buildsys.ir.symbolic import Shape


def _mix(bits: Scalar) -> Scalar:
    """MurmurHash3's finaliser."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = apply("xor", bits, apply("shift_right", bits, shift)) * factor
    return bits


def _uniform(graph: Builder, call: Call, shape: Shape, dtype: DType, stream: int = 0) -> Value:
    """Strictly between 0 and 1. Without a seed, the node's name and place in the graph stand in for one."""
    seed = call.get("seed")
    key = zlib.crc32(graph.fresh_name(graph.origin.name).encode() if seed is None else struct.pack("<d", seed), stream)

    def body(at: Shape) -> Scalar:
        bits = literal(key, DType.UINT32)
        for place in (*graph.iterations, flatten(at, shape)):
            bits = _mix(apply("xor", _mix(cast(integer(place), DType.UINT32) + 0x9E3779B9), bits))
        return (cast(apply("shift_right", bits, 9), dtype.arithmetic) + 0.5) * 2**-23

    return graph.map(shape, body)


def _shape_and_type(call: Call) -> tuple[Shape, DType]:
    like = call.optional(0)
    dtype = like.dtype if like and call.get("dtype") is None else plain_type(call.need("dtype"))
    expect(dtype.is_float, "dtype must be a float type")
    return like.shape if like else tuple(call.need("shape")), dtype


@operator("RandomUniform", "RandomUniformLike")
def random_uniform(graph: Builder, call: Call) -> Value:
    (shape, dtype), low, high = _shape_and_type(call), call.get("low"), call.get("high")
    return graph.elementwise(lambda u: u * (high - low) + low, _uniform(graph, call, shape, dtype), dtype=dtype)


@operator("RandomNormal", "RandomNormalLike")
def random_normal(graph: Builder, call: Call) -> Value:
    (shape, dtype), mean, scale = _shape_and_type(call), float(call.get("mean")), float(call.get("scale"))

    def box_muller(u: Scalar, v: Scalar) -> Scalar:
        return apply("sqrt", apply("log", u) * -2) * apply("cos", v * (2 * math.pi)) * scale + mean

    return graph.elementwise(box_muller, *(_uniform(graph, call, shape, dtype, n) for n in (0, 1)), dtype=dtype)


@operator("Bernoulli")
def bernoulli(graph: Builder, call: Call) -> Value:
    x = call[0]
    dtype = x.dtype if call.get("dtype") is None else plain_type(call.get("dtype"))
    draws = _uniform(graph, call, x.shape, x.dtype)
    return graph.elementwise(lambda u, p: cast(apply("less", u, p), dtype.arithmetic), draws, x, dtype=dtype)


@operator("Multinomial")
def multinomial(graph: Builder, call: Call) -> Value:
    x, dtype = call[0], plain_type(call.get("dtype"))
    expect(len(x.shape) == 2, "the input must be a matrix")
    limits = scan(graph, softmax(graph, x, [1]), 1, "add")
    draws = _uniform(graph, call, (x.shape[0], call.get("sample_size")), x.dtype)

    def passed(at: Shape, inner: Shape) -> Scalar:
        drawn = load(draws, at) * load(limits, (at[0], x.shape[1] - 1))
        return cast(apply("less", load(limits, (at[0], *inner)), drawn), dtype)

    return graph.reduce("add", draws.shape, [x.shape[1] - 1], passed)
