"""What an expression comes to at a padded token, or at a real one."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Apply, Literal, Load, Scalar, Value
from buildsys.ir.tensor import Graph, Map
from buildsys.passes.tensor.uniform import only_value

_MOST_PARTS = 400


def expander(graph: Graph, is_wanted: Callable[[Load], bool]) -> Callable[[Scalar], Scalar]:
    """A function that replaces the wanted loads of maps by what those compute, again and again while it stays small."""

    @cache
    def inlined(part: Scalar) -> Scalar:
        if isinstance(part, Load) and part.position is not None and is_wanted(part):
            producer = graph.producers.get(part.value)
            return producer.element(part.position) if type(producer) is Map else part
        return part

    @cache
    def expanded(root: Scalar) -> Scalar:
        while len(scalar.walk(root)) <= _MOST_PARTS and (deeper := scalar.rewrite(root, inlined)) is not root:
            root = deeper
        return root

    return expanded


def assuming(root: Scalar, mask: Value, is_meant: Callable[[Load], bool], value: int) -> Scalar:
    """With `value` for those loads of the mask. A product with zero is zero, as a model that masks so intends."""

    def known(part: Scalar) -> Scalar:
        if isinstance(part, Load) and part.value is mask and is_meant(part):
            return scalar.literal(value, mask.dtype)
        is_product = isinstance(part, Apply) and part.operation == "mul"
        if is_product and any(scalar.is_literal(each, 0) for each in part.children):
            return scalar.literal(0, part.dtype)
        return part

    return scalar.rewrite(root, known)


def with_tables_read(root: Scalar) -> Scalar:
    """Settles each condition that constants make the same everywhere, as on the diagonal of a causal mask's table."""

    def settled(part: Scalar) -> Scalar:
        is_constant = part.dtype is DType.BOOL and all(each.value.data is not None for each in scalar.loads(part))
        is_score = any(isinstance(each, scalar.Product) for each in scalar.walk(part))
        return (only_value(part) if is_constant and not is_score else None) or part

    return scalar.rewrite(root, settled)


def offsets_of(score: Scalar) -> tuple[float, float]:
    """The least and the most that literals add to a score, or put in its place. All else in it counts as zero."""
    done: dict[Scalar, tuple[float, float]] = {}
    for part in scalar.walk(score):
        done[part] = (part.value, part.value) if isinstance(part, Literal) else (0, 0)
        if not isinstance(part, Apply) or not part.dtype.is_float:
            continue
        lows, highs = zip(*(done[each] for each in part.operands[part.operation == "select" :]), strict=True)
        factor = part.operands[-1].value if isinstance(part.operands[-1], Literal) else 0
        match part.operation:
            case "add" | "cast":
                done[part] = sum(lows), sum(highs)
            case "sub":
                done[part] = lows[0] - highs[1], highs[0] - lows[1]
            case "select":
                done[part] = min(lows), max(highs)
            case "max":
                done[part] = max(lows), max(highs)
            case "min":
                done[part] = min(lows), min(highs)
            case "mul" | "div" if factor > 0:
                scale = factor if part.operation == "mul" else 1 / factor
                done[part] = lows[0] * scale, highs[0] * scale
    return done[score]
