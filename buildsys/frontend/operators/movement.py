"""Operators that move elements to places that depend on no data."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

from buildsys.frontend.builder import Builder, broadcast_indices, relu, replaced
from buildsys.frontend.call import Call, Operand, normal_axis, operator
from buildsys.frontend.operators.elementwise import clamp
from buildsys.frontend.operators.generators import only_element
from buildsys.frontend.refusal import Refusal, expect
from buildsys.frontend.sizes import indicator
from buildsys.frontend.vanishing import may_vanish
from buildsys.ir import symbolic
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import flatten, unflatten
from buildsys.ir.scalar import (
    Scalar,
    Value,
    apply,
    as_index,
    cast,
    holds,
    inside,
    integer,
    literal,
    load,
    require,
    select,
)
from buildsys.ir.symbolic import LARGEST_DIMENSION, Index, Shape, maximum, minimum, nonnegative, product

_WIDEST_CONCATENATION = 32


@operator("Identity", low_bit=True)
def identity(graph: Builder, call: Call) -> Operand:
    return call.operands[0]


@operator("Dropout")
def dropout(graph: Builder, call: Call) -> list[Value]:
    call.accept("ratio", "seed")
    training, ratio = call.optional(2), call.optional(1)
    if training is not None and graph.array(training, "training_mode").any():
        expect(ratio is not None and not graph.array(ratio, "ratio").any(), "training mode is not supported")
    mask_type = DType.BOOL if call.opset >= 10 else call[0].dtype
    return [call[0], graph.map(call[0].shape, lambda at: literal(1, mask_type), mask_type)]


def _resolved(x: Value, shape: list[Scalar], zero_copies: bool) -> list[Scalar]:
    """A shape from data, with the run putting extents in the place of 0 and -1."""
    for axis, old in enumerate(x.shape[: len(shape)] if zero_copies else ()):
        shape[axis] = select(apply("equal", shape[axis], 0), integer(old), shape[axis])
    rest = integer(x.size) / reduce(Scalar.__mul__, (apply("abs", extent) for extent in shape))
    return [select(apply("equal", extent, -1), rest, extent) for extent in shape]


@operator("Reshape", low_bit=True)
def reshape(graph: Builder, call: Call) -> Value:
    x, asked, zero_copies = call[0], graph.scalars(call[1], "the shape"), not call.get("allowzero")
    if any(as_index(extent) is None for extent in asked):
        asked, zero_copies = _resolved(x, asked, zero_copies), False
    shape = [graph.measure(extent) for extent in asked]
    expect(shape.count(-1) <= 1, "the shape holds -1 more than once")
    for axis, extent in enumerate(shape):
        if zero_copies and extent == 0:
            expect(axis < len(x.shape), f"the shape copies axis {axis}, which the input lacks")
            shape[axis] = x.shape[axis]
        elif zero_copies and extent != -1 and axis < len(x.shape) and symbolic.divide(x.shape[axis], extent)[1] != 0:
            graph.require(extent - minimum(x.shape[axis], 1), f"the extent {extent} must not be zero")
    if -1 in shape:
        others = product(extent for extent in shape if extent != -1)
        expect(others != 0, "-1 stands beside an extent of zero")
        shape[shape.index(-1)] = symbolic.divide(x.size, others)[0]
    graph.agree(x.size, product(shape), f"the sizes of {list(x.shape)} and {shape}")
    return graph.reshape(x, shape)


@operator("Flatten", low_bit=True)
def flatten_operator(graph: Builder, call: Call) -> Value:
    shape, axis = call[0].shape, call.get("axis")
    expect(-len(shape) <= axis <= len(shape), f"axis {axis} is out of range for rank {len(shape)}")
    return graph.reshape(call[0], [product(shape[:axis]), product(shape[axis:])])


@operator("Squeeze", low_bit=True)
def squeeze(graph: Builder, call: Call) -> Value:
    x = call[0]
    axes = call.axes(graph, 1, len(x.shape))
    if axes is None or (not axes and call.opset < 13):
        unsure = [axis for axis, extent in enumerate(x.shape) if may_vanish(extent)]
        if unsure and graph.dimensions.takes_other_rank(graph.origin.name):
            graph.agree(x.shape[unsure[-1]], 1, "the extent that the model needs squeezed away and 1")
        y = graph.reshape(x, [extent for extent in x.shape if extent != 1])
        graph.vanishing |= {y: frozenset(n for n, extent in enumerate(y.shape) if may_vanish(extent))} if unsure else {}
        return y
    for axis in axes:
        graph.agree(x.shape[axis], 1, "a squeezed extent and 1")
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    return graph.view(
        x,
        [x.shape[axis] for axis in kept],
        lambda at: [at[kept.index(a)] if a in kept else 0 for a in range(len(x.shape))],
    )


@operator("Unsqueeze", low_bit=True)
def unsqueeze(graph: Builder, call: Call) -> Value:
    x, added = call[0], call.fixed_integers(graph, "axes", 1) or []
    rank = len(x.shape) + len(added)
    kept = sorted(set(range(rank)) - {normal_axis(axis, rank) for axis in added})
    expect(len(kept) == len(x.shape), "an axis is listed twice")
    shape = [x.shape[kept.index(axis)] if axis in kept else 1 for axis in range(rank)]
    return graph.view(x, shape, lambda at: [at[axis] for axis in kept])


@operator("Transpose", low_bit=True)
def transpose(graph: Builder, call: Call) -> Value:
    axes = list(range(len(call[0].shape)))
    order = call.get("perm", axes[::-1])
    expect(sorted(order) == axes, f"perm {order} is not a permutation of {len(axes)} axes")
    return graph.transpose(call[0], order)


@operator("Expand", low_bit=True)
def expand(graph: Builder, call: Call) -> Value:
    x, asked, fits = call[0], graph.scalars(call[1], "the shape"), literal(True, DType.BOOL)
    for axis in range(-min(len(asked), len(x.shape)), 0):
        if as_index(asked[axis]) is None and x.shape[axis] != 1:  # data may say 1, or the extent that it already has
            tests = (apply("equal", asked[axis], integer(extent)) for extent in (1, x.shape[axis]))
            fits, asked[axis] = apply("and", fits, apply("or", *tests)), integer(1)
    shape = graph.broadcast(x.shape, tuple(map(graph.measure, asked)))
    result = graph.map(shape, lambda at: require(load(x, broadcast_indices(x.shape, at)), fits), x.dtype)
    return graph.typed(result, graph.type(x))


@operator("Tile", low_bit=True)
def tile(graph: Builder, call: Call) -> Value:
    x, repeats = call[0], graph.integers(call[1], "repeats")
    expect(len(repeats) == len(x.shape), "repeats must have one entry an axis")
    shape = [extent * count for extent, count in zip(x.shape, repeats, strict=True)]
    return graph.view(x, shape, lambda at: [symbolic.divide(i, n)[1] for i, n in zip(at, x.shape, strict=True)])


def concatenate(graph: Builder, parts: Sequence[Value], axis: int) -> Value:
    while len(parts) > _WIDEST_CONCATENATION:
        starts = range(0, len(parts), _WIDEST_CONCATENATION)
        parts = [concatenate(graph, parts[start : start + _WIDEST_CONCATENATION], axis) for start in starts]
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    others = replaced(parts[0].shape, axis, 1)
    for part in parts:
        others = graph.agree_shapes(others, replaced(part.shape, axis, 1), "the extents beside the joined axis")
    offsets: list[Index] = [0, *accumulate(part.shape[axis] for part in parts)]

    def body(at: Shape) -> Scalar:
        loads = [load(part, replaced(at, axis, at[axis] - start)) for part, start in zip(parts, offsets, strict=False)]
        result = loads.pop()
        while loads:
            result = select(holds(offsets[len(loads)] - 1 - at[axis]), loads.pop(), result)
        return result

    return graph.typed(graph.map(replaced(others, axis, offsets[-1]), body, parts[0].dtype), graph.type(parts[0]))


def stack(graph: Builder, parts: Sequence[Value], axis: int) -> Value:
    return concatenate(graph, [graph.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def section(graph: Builder, x: Value, axis: int, start: Index, length: Index) -> Value:
    return graph.view(x, replaced(x.shape, axis, length), lambda at: replaced(at, axis, at[axis] + start))


def take(graph: Builder, x: Value, axis: int, position: Index) -> Value:
    return graph.view(x, replaced(x.shape, axis), lambda at: (*at[:axis], position, *at[axis:]))


def split(graph: Builder, x: Value, axis: int, lengths: Sequence[Index]) -> list[Value]:
    graph.agree(symbolic.total(lengths), x.shape[axis], "the sum of the parts and the split extent")
    return [section(graph, x, axis, start, n) for start, n in zip([0, *accumulate(lengths)], lengths, strict=False)]


@operator("Concat", low_bit=True)
def concat(graph: Builder, call: Call) -> Value:
    return concatenate(graph, call.values, call.axis(len(call[0].shape)))


@operator("Split", low_bit=True)
def split_operator(graph: Builder, call: Call) -> list[Value]:
    x, count = call[0], len(call.wanted)
    axis, lengths = call.axis(len(x.shape)), call.integers(graph, "split", 1)
    expect(call.get("num_outputs", count) == count, "num_outputs differs from the number of outputs")
    if (given := call.optional(1)) is not None:
        graph.sample_rules.totals[given] = x.shape[axis]
    if not lengths:
        whole = x.shape[axis]
        if call.opset < 18:
            lengths = [whole // count] * count
        else:
            each = symbolic.ceil_divide(whole, count)
            lengths = [each] * (count - 1) + [whole - each * (count - 1)]
    expect(len(lengths) == count, f"it has {count} outputs for {len(lengths)} parts")
    return split(graph, x, axis, lengths)


def _from_the_front(position: Index, extent: Index) -> Index:
    """Where a slice's bound lies. The limits of int32 and int64 stand for an open end."""
    if isinstance(position, int) and abs(position) >= LARGEST_DIMENSION and not isinstance(extent, int):
        return extent if position > 0 else -1
    return position + extent * indicator(-1 - position)


def _stepped(first: Scalar, count: Index, step: Scalar) -> Index | Scalar:
    start, stride = as_index(first), as_index(step)
    return first + integer(count) * step if start is None or stride is None else start + count * stride


def _cut(graph: Builder, start: Scalar, end: Scalar, step: Scalar, extent: Index) -> tuple[Scalar, Index, Scalar]:
    """The first position, the count and the step of a slice along one axis."""
    first, last, stride = as_index(start), as_index(end), as_index(step)
    expect(stride != 0, "a step is zero")
    if first is not None and last is not None and isinstance(stride, int):
        stride = max(-LARGEST_DIMENSION, min(stride, LARGEST_DIMENSION))
        first, last = maximum(_from_the_front(first, extent), 0), _from_the_front(last, extent)
        # ONNX's other clamps act only on an empty slice. Left out, they do not pile up along a chain of slices.
        first, last = (first, minimum(last, extent)) if stride > 0 else (minimum(first, extent - 1), maximum(last, -1))
        count = maximum(symbolic.ceil_divide(last - first if stride > 0 else first - last, abs(stride)), 0)
        return integer(first if count != 0 else 0), count, integer(stride)
    step = clamp(step, -LARGEST_DIMENSION, LARGEST_DIMENSION)
    backward, size = cast(apply("less", step, 0), DType.INT64), integer(extent)
    start, end = (select(apply("less", each, 0), each + size, each) for each in (start, end))
    start, end = clamp(start, 0, size - backward), clamp(end, -backward, size - backward)
    steps = relu((end - start + step + 2 * backward - 1) / require(step, apply("not", apply("equal", step, 0))))
    return start, graph.measure(steps, extent), step


@operator("Slice", low_bit=True)
def slice_operator(graph: Builder, call: Call) -> Value:
    x = call[0]

    def listed(name: str, position: int) -> list[Scalar]:
        value = call.optional(position)
        return [integer(each) for each in call.get(name, [])] if value is None else graph.scalars(value, name)

    starts, ends = listed("starts", 1), listed("ends", 2)
    axes = call.axes(graph, 3, len(x.shape)) or list(range(len(starts)))
    steps = listed("steps", 4) or [integer(1)] * len(starts)
    expect(len(starts) == len(ends) == len(set(axes)) == len(steps), "starts, ends, axes and steps differ in length")
    cuts = [(integer(0), extent, integer(1)) for extent in x.shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        cuts[axis] = _cut(graph, start, end, step, x.shape[axis])

    def source(at: Shape) -> list[Index | Scalar]:
        return [_stepped(first, index, step) for (first, _, step), index in zip(cuts, at, strict=True)]

    return graph.view(x, [count for _, count, _ in cuts], source)


def _padded_index(mode: str, index: Index, extent: Index) -> Index:
    if mode == "edge":
        return minimum(maximum(index, 0), extent - 1)
    if mode == "wrap":
        return symbolic.divide(index, extent)[1]
    if nonnegative(index + extent - 1) and nonnegative(2 * extent - 2 - index):
        folded = maximum(index, -index)
    else:
        folded = symbolic.divide(index, 2 * extent - 2)[1]
    return minimum(folded, 2 * extent - 2 - folded)


@operator("Pad", low_bit=True)
def pad(graph: Builder, call: Call) -> Value:
    x, mode = call[0], call.choice("mode", "constant", "reflect", "edge", "wrap")
    pads, axes = call.integers(graph, "pads", 1, signed=True) or [], call.axes(graph, 3, len(x.shape))
    axes = list(range(len(x.shape))) if axes is None else axes
    expect(len(pads) == 2 * len(axes), f"pads must have {2 * len(axes)} entries")
    shape, margins = list(x.shape), {}
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        shape[axis] += before + after
        if (before, after) != (0, 0):
            margins[axis] = (before, after)
    given = call.optional(2)
    fill = literal(call.get("value", 0), x.dtype) if given is None or given.size == 0 else only_element(given)

    def body(at: Shape) -> Scalar:
        source = list(at)
        for axis, (before, after) in margins.items():
            source[axis] -= before
            if mode != "constant":
                # Negative pads crop first; what is left is then reflected or repeated.
                cropped = maximum(-before, 0)
                left = x.shape[axis] - cropped - maximum(-after, 0)
                graph.require(left - minimum(shape[axis], 1), f"an empty axis cannot be padded in {mode} mode")
                source[axis] = cropped + _padded_index(mode, source[axis] - cropped, left)
        if mode != "constant" or fill is literal(0, x.dtype):
            return load(x, source)
        return select(inside(source, x.shape), load(x, source), fill)

    return graph.typed(graph.map(shape, body, x.dtype), graph.type(x))


@operator("CenterCropPad")
def center_crop_pad(graph: Builder, call: Call) -> Value:
    x, sizes = call[0], graph.integers(call[1], "the shape")
    shape, shifts = list(x.shape), list[Index]([0] * len(x.shape))
    for axis, size in zip(call.axes(graph, 2, len(shape)) or range(len(shape)), sizes, strict=True):
        shifts[axis] = maximum(shape[axis] - size, 0) // 2 - maximum(size - shape[axis], 0) // 2
        shape[axis] = size
    return graph.view(x, shape, lambda at: [index + shift for index, shift in zip(at, shifts, strict=True)])


@operator("DepthToSpace", "SpaceToDepth")
def move_blocks(graph: Builder, call: Call) -> Value:
    x, block, channels_last = call[0], call.need("blocksize"), call.choice("mode", "DCR", "CRD") == "DCR"
    expect(len(x.shape) == 4 and block > 0, "the input must have 4 axes, and blocksize must be positive")
    batch, channels, height, width = x.shape
    if call.operator == "DepthToSpace":
        depth = channels // block**2
        graph.agree(depth * block**2, channels, "the channels and a multiple of blocksize squared")

        def from_depth(at: Shape) -> Shape:
            within = flatten([at[2] % block, at[3] % block], [block, block])
            channel = within * depth + at[1] if channels_last else at[1] * block**2 + within
            return at[0], channel, at[2] // block, at[3] // block

        return graph.view(x, [batch, depth, height * block, width * block], from_depth)
    for extent in (height, width):
        graph.agree(extent // block * block, extent, "an extent and a multiple of blocksize")

    def from_space(at: Shape) -> Shape:
        if channels_last:
            row, column, channel = unflatten(at[1], [block, block, channels])
        else:
            channel, row, column = unflatten(at[1], [channels, block, block])
        return at[0], channel, at[2] * block + row, at[3] * block + column

    return graph.view(x, [batch, channels * block**2, height // block, width // block], from_space)


@operator("Trilu")
def triangle(graph: Builder, call: Call) -> Value:
    x, given, upper = call[0], call.optional(1), call.get("upper")
    if len(x.shape) < 2:
        raise Refusal("the input must have at least 2 axes")
    k = integer(0) if given is None else graph.known.expand(cast(only_element(given), DType.INT64))

    def body(at: Shape) -> Scalar:
        diagonal = integer(at[-1] - at[-2])
        return select(apply("less_equal", *((k, diagonal) if upper else (diagonal, k))), load(x, at), 0)

    return graph.map(x.shape, body, x.dtype)
