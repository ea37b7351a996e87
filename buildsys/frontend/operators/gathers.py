"""Loads at indices that a tensor holds."""

from __future__ import annotations

from buildsys.frontend.builder import Builder, replaced
from buildsys.frontend.call import Call, normal_axis, operator
from buildsys.frontend.knowledge import Source
from buildsys.frontend.refusal import Refusal, expect
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import coordinates_in, extent_of, strides_of
from buildsys.ir.scalar import Scalar, Value, apply, as_index, cast, integer, load, require, select
from buildsys.ir.symbolic import Index, Shape, bounds, maximum, nonnegative, total


def checked_index(graph: Builder, indices: Value, at: Shape, extent: Index) -> Scalar:
    """`indices[at]` as a position on an axis: counted from the end if negative, and an error of the run if outside."""
    index = cast(load(indices, at), DType.INT64)
    if indices.size == 0:
        return index
    if graph.known.source(indices) is not Source.DATA:
        known = as_index(graph.known.expand(index))
        if known is not None and (nonnegative(known) or nonnegative(-1 - known)):
            position = known if nonnegative(known) else known + extent
            if (ends := _extremes(position)) is not None:
                for condition in (ends[0], extent - 1 - ends[1]):
                    message = f"the index {ends[1]} must lie within an extent of {extent}"
                    graph.require(
                        maximum(condition, -indices.size) if bounds(indices.size)[0] < 1 else condition, message
                    )
                return integer(position)
            index = integer(position) if nonnegative(position) else integer(known)
        elif (array := graph.known.array(indices)) is not None and array.size:
            read = array[
                tuple(each if isinstance(each, int) else slice(None) for each in at)
            ]  # as one axis's of GatherND
            low, high = int(read.min()), int(read.max())
            graph.require(
                extent - max(high + 1, -low), f"indices {low} to {high} must lie within an extent of {extent}"
            )
            return index if low >= 0 else _wrapped(index, extent)
    index = _wrapped(index, extent)
    return require(index, apply("and", apply("less_equal", 0, index), apply("less", index, integer(extent))))


def _extremes(index: Index) -> tuple[Index, Index] | None:
    """The least and the greatest value of an index that rises or falls steadily with each coordinate."""
    axes = sorted(coordinates_in(index), key=lambda axis: axis.key)
    affine = strides_of(index, axes)
    if affine is None or not all(nonnegative(stride) or nonnegative(-stride) for stride in affine[0]):
        return None
    moves = [
        (nonnegative(stride), stride * (extent_of(axis) - 1)) for axis, stride in zip(axes, affine[0], strict=True)
    ]
    low, high = (affine[1] + total(move for rises, move in moves if rises == side) for side in (False, True))
    return low, high


def _wrapped(index: Scalar, extent: Index) -> Scalar:
    return select(apply("less", index, 0), index + integer(extent), index)


@operator("Gather", low_bit=True)
def gather(graph: Builder, call: Call) -> Value:
    x, indices = call[0], call[1]
    axis = call.axis(len(x.shape))
    end = axis + len(indices.shape)
    return graph.view(
        x,
        replaced(x.shape, axis, *indices.shape),
        lambda at: (*at[:axis], checked_index(graph, indices, at[axis:end], x.shape[axis]), *at[end:]),
    )


def require_within(graph: Builder, indices: Value, x: Value, axis: int) -> None:
    expect(len(indices.shape) == len(x.shape), "the data and the indices differ in rank")
    for inner, outer in zip(replaced(indices.shape, axis), replaced(x.shape, axis), strict=True):
        graph.require(outer - inner, f"the indices' extent {inner} must not exceed the data's {outer}")


@operator("GatherElements", low_bit=True)
def gather_elements(graph: Builder, call: Call) -> Value:
    x, indices = call[0], call[1]
    axis = call.axis(len(x.shape))
    require_within(graph, indices, x, axis)
    return graph.view(x, indices.shape, lambda at: replaced(at, axis, checked_index(graph, indices, at, x.shape[axis])))


def index_depth(indices: Value, available: int) -> int:
    depth = indices.shape[-1] if indices.shape else None
    if not isinstance(depth, int) or depth > available:
        raise Refusal(f"the indices' last extent must be a constant of at most {available}")
    return depth


@operator("GatherND", low_bit=True)
def gather_nd(graph: Builder, call: Call) -> Value:
    x, indices, batch = call[0], call[1], call.get("batch_dims", 0)
    depth, outer = index_depth(indices, len(x.shape) - batch), len(indices.shape) - 1
    graph.agree_shapes(x.shape[:batch], indices.shape[:batch], "the batch extents")

    def source(at: Shape) -> list[Index | Scalar]:
        picked = [checked_index(graph, indices, (*at[:outer], n), x.shape[batch + n]) for n in range(depth)]
        return [*at[:batch], *picked, *at[outer:]]

    return graph.view(x, (*indices.shape[:-1], *x.shape[batch + depth :]), source)


@operator("OneHot")
def one_hot(graph: Builder, call: Call) -> Value:
    indices, values = call[0], call[2]
    expect(call[1].size == 1 and values.shape == (2,), "depth must have one element, and values two")
    (depth,) = graph.integers(graph.convert(call[1], DType.INT64), "depth")
    axis = call.axis(len(indices.shape) + 1)

    def body(at: Shape) -> Scalar:
        index = cast(load(indices, replaced(at, axis)), DType.INT64)
        index = _wrapped(index, depth) if call.opset >= 11 else index
        return select(apply("equal", index, integer(at[axis])), load(values, [1]), load(values, [0]))

    return graph.map((*indices.shape[:axis], depth, *indices.shape[axis:]), body, values.dtype)


@operator("ReverseSequence")
def reverse_sequence(graph: Builder, call: Call) -> Value:
    x, lengths = call[0], call[1]
    batch, time = (normal_axis(call.get(name), len(x.shape)) for name in ("batch_axis", "time_axis"))
    graph.agree_shapes(lengths.shape, [x.shape[batch]], "the extents of the lengths and the batch")

    def source(at: Shape) -> tuple[Index | Scalar, ...]:
        length, step = load(lengths, [at[batch]]), integer(at[time])
        valid = apply("and", apply("less_equal", 0, length), apply("less_equal", length, integer(x.shape[time])))
        return replaced(at, time, require(select(apply("less", step, length), length - 1 - step, step), valid))

    return graph.view(x, x.shape, source)
