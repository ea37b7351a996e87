"""Finds the tensors whose rounding to 16 bits a later node would amplify.

A logarithm, a root, a division or a huge factor amplifies small values, which fp16 flushes. A coordinate needs the same
absolute precision at pixel 4,000 as at pixel 1, and fp16 has none left there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from buildsys.ir import scalar
from buildsys.ir.scalar import Apply, Load, Scalar, Value
from buildsys.ir.symbolic import bounds, product
from buildsys.ir.tensor import Attention, Contract, Graph, Map, Node, Reduce, Scatter
from buildsys.passes.tensor.norms import is_square
from buildsys.passes.tensor.ranges import Ranges
from buildsys.passes.tensor.rewriting import is_constant

_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg", "abs", "min", "max", "select", "cast", "require", "sqrt"})
# These are about as small as their first operand, when that is small.
_ZERO_AT_ZERO = frozenset({"div", "pow", "tanh", "erf", "sin", "tan", "sinh", "asin", "atan", "asinh"})
_STEPS_OR_PERIODS = frozenset({"floor", "ceil", "rem", "sin", "cos", "tan"})
# Beside a bias or an epsilon of this size, what fp16 flushes is negligible.
_FLOOR = 2.0**-10.5
# A GEMM with so few terms applies an affine map to coordinates, and would gain nothing from tensor cores.
_LARGEST_GEOMETRIC_K = 16
# Times this, the step between fp16's subnormal numbers is as large as its rounding of 1.
_HUGE_FACTOR = 2.0**13
# After the last GEMM, values that are typically this large count pixels or cells, as a detector's boxes do.
_PIXELS = 8.0

Starts = Callable[[Apply], Iterable[Scalar]]


@dataclass
class Sensitive:
    """With the reason for each. `operands` has the results of the GEMMs that must also multiply in fp32."""

    values: dict[Value, str] = field(default_factory=dict)
    operands: dict[Value, str] = field(default_factory=dict)


def find_sensitive(graph: Graph, ranges: Ranges, has_fp16s_range: bool = False) -> Sensitive:
    found = Sensitive()

    def trace(what: str, starts: Starts, follows: Callable[[Scalar], bool], crosses: Callable[[Node], bool]) -> None:
        """Goes back from the operands that `starts` gives, through the parts it `follows` and nodes it `crosses`."""
        reasons: dict[Value, str] = {}
        for node in reversed(graph.nodes):
            needed: dict[Scalar, str] = {}
            if node.output in reasons and crosses(node):
                needed = dict.fromkeys(_terms(node), reasons[node.output])
                if isinstance(node, Contract | Attention):
                    found.operands.setdefault(node.output, reasons[node.output])
            term = [node.term] if isinstance(node, Contract) and node.left.dtype is node.right.dtype else []
            for part in reversed(scalar.walk(*node.bodies, *term)):
                if isinstance(part, Load) and part in needed:
                    reasons.setdefault(part.value, needed[part])
                elif isinstance(part, Apply):
                    if part in needed and follows(part):
                        needed |= {each: needed[part] for each in part.operands if each.dtype.is_float}
                    started = dict.fromkeys(starts(part), reason := f"{what} in '{node.origins[0].name}'")
                    needed |= started
                    if started and part in term:
                        found.operands.setdefault(node.output, reason)
        found.values = reasons | found.values

    def is_floored(part: Apply) -> bool:
        floor = _FLOOR if part.operation == "div" else _FLOOR**2
        return all(ranges.of(each).least_magnitude >= floor for each in _under(part))

    # A quiet passage stays quiet after the whole signal is normalised, so to a logarithm a norm gives no scale.
    quiet, unscaled = _unscaled(graph, ranges, True), _unscaled(graph, ranges, False)
    trace(
        "an input of unknown scale reaches the logarithm",
        lambda part: quiet.intersection(part.operands) if part.operation == "log" else (),
        lambda part: part in quiet and part not in ranges.normalised and not _is_exponential(part),
        lambda node: not quiet.isdisjoint(_terms(node)),
    )
    trace(
        "an input of unknown scale reaches the root or divisor",
        lambda part: () if is_floored(part) else unscaled.intersection(_under(part)),
        lambda part: part in unscaled and not _is_exponential(part),
        lambda node: not unscaled.isdisjoint(_terms(node)),
    )
    trace(
        "an input of unknown scale reaches the huge factor",
        lambda part: unscaled.intersection(_amplified(part, ranges) if has_fp16s_range else ()),
        lambda part: part in unscaled and not _is_exponential(part),
        lambda node: not unscaled.isdisjoint(_terms(node)),
    )
    # A norm with an ordinary epsilon amplifies nothing that fp16 flushes, so what it sums may be rounded.
    trace(
        "an input of unknown scale reaches the root or divisor",
        lambda part: unscaled.intersection(_under(part)),
        lambda part: part in unscaled and not _is_exponential(part),
        lambda node: not unscaled.isdisjoint(_terms(node)) and not isinstance(node, Reduce),
    )
    trace(
        "it reaches the logarithm, root or divisor",
        lambda part: part.operands if part.operation == "log" else _under(part),
        lambda part: isinstance(part, Apply) and part.operation in _ARITHMETIC and not is_square(part),
        lambda node: isinstance(node, Map | Reduce | Scatter),
    )
    trace("it is a coordinate or a phase", _coordinates, lambda part: part not in ranges.normalised, _is_geometric)
    pixels = (value for value in _after_the_last_gemm(graph) if ranges.of_value(value).typical >= _PIXELS)
    found.values = dict.fromkeys(pixels, "it has the size of a coordinate, and no GEMM follows") | found.values
    return found


def _after_the_last_gemm(graph: Graph) -> list[Value]:
    """A long sum, as a norm's, counts as one too: what goes into it is no coordinate."""
    summed: set[Value] = set()
    for node in reversed(graph.nodes):
        is_sum = node.combiner == "add" if isinstance(node, Reduce) else isinstance(node, Contract | Attention)
        if node.output in summed or (is_sum and bounds(product(node.inner_extents))[1] > _LARGEST_GEOMETRIC_K):
            summed.update(node.inputs)
    return [node.output for node in graph.nodes if isinstance(node, Map) and node.output not in summed]


def _amplified(part: Apply, ranges: Ranges) -> list[Scalar]:
    """What it multiplies by a huge constant, or divides by a tiny one."""
    first, last = part.operands[0], part.operands[-1]
    if part.operation == "div":
        return [first] * (is_constant(last) and 0 < ranges.of(last).typical * _HUGE_FACTOR <= 1)
    pairs = ((first, last), (last, first)) if part.operation == "mul" and part.dtype.is_float else ()
    return [each for each, factor in pairs if is_constant(factor) and ranges.of(factor).typical >= _HUGE_FACTOR]


def _terms(node: Node) -> tuple[Scalar, ...]:
    """The expressions that the node's result is proportional to."""
    return (node.value,) if isinstance(node, Attention) else node.bodies


def _is_exponential(part: Scalar) -> bool:
    """It is tiny for an argument of ordinary size, so an unknown scale starts at it and goes back no further."""
    return isinstance(part, Apply) and part.operation == "exp"


def _under(part: Apply) -> tuple[Scalar, ...]:
    """What it takes the root of, or divides by."""
    if not part.dtype.is_float:
        return ()
    return part.operands[1:] if part.operation == "div" else part.operands[:1] * (part.operation in ("sqrt", "pow"))


def _coordinates(part: Apply) -> tuple[Scalar, ...]:
    # A cast to 8 bits is quantisation, which is coarser than either 16-bit float.
    is_index = part.operation == "cast" and part.type.is_integer and part.type.bytes > 1
    is_coordinate = is_index or part.operation in _STEPS_OR_PERIODS
    return tuple(each for each in part.operands if is_coordinate and each.dtype.is_float)


def _is_geometric(node: Node) -> bool:
    if isinstance(node, Contract):
        return bounds(product(node.extents))[1] <= _LARGEST_GEOMETRIC_K
    return isinstance(node, Map | Reduce | Scatter)


def _unscaled(graph: Graph, ranges: Ranges, includes_norms: bool) -> set[Scalar]:
    """The expressions that shrink with an input or an exponential, with no bias or norm on the way to scale them."""
    values = {value for value in graph.inputs if value.dtype.bytes > 1 and value not in graph.state.completed_by}
    parts: set[Scalar] = set()

    def shrinks(part: Scalar) -> bool:
        if not isinstance(part, Apply):
            return isinstance(part, Load) and part.value in values
        if part in ranges.normalised:
            return includes_norms
        if _is_exponential(part):
            return ranges.of(part).least_magnitude < _FLOOR
        if part.operation in _ZERO_AT_ZERO:
            return part.operands[0] in parts
        if part.operation in ("add", "sub"):
            # A single number is an epsilon or an offset, not a bias.
            others = (each for each in part.operands if each not in parts and each.symbols)
            if any(ranges.of(each).magnitude >= _FLOOR for each in others):
                return False
        return part.operation in _ARITHMETIC and not parts.isdisjoint(part.operands)

    for node in graph.nodes:
        for part in scalar.walk(*node.bodies):
            if shrinks(part):
                parts.add(part)
        if not parts.isdisjoint(_terms(node)):
            values.add(node.output)
    return parts
