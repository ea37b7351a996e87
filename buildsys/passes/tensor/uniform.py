"""Finds nodes that have one value everywhere, at every shape: exporters compute many such masks from positions."""

from __future__ import annotations

import math

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.operations import RequirementError, identity_of
from buildsys.ir.scalar import Literal, Scalar
from buildsys.ir.tensor import Map, Node, Reduce
from buildsys.ir.tensor_evaluator import Space

_MOST_POINTS = 1 << 22


def as_uniform(node: Node) -> Map | None:
    """The node as a map of a literal, if it is one."""
    if not isinstance(node, Map | Reduce) or node.loads or (value := only_value(node.body)) is None:
        return None
    if isinstance(node, Reduce):
        identity = identity_of(node.combiner, value.dtype)
        if not scalar.is_literal(value, identity):
            return None
        value = scalar.literal(identity, value.dtype)
    return Map(node.output, node.origins, value) if value.dtype is node.output.dtype else None


def only_value(body: Scalar) -> Scalar | None:
    """Tries every value of every coordinate and dimension. Floats are left alone: a device may round them otherwise."""
    if isinstance(body, Literal):
        return body
    symbols = tuple(body.symbols)
    if math.prod(each.high - each.low + 1 for each in symbols) > _MOST_POINTS:
        return None
    if any(part.dtype.is_float for part in scalar.walk(body)):
        return None
    space = Space((), {}, {})
    space.bindings.update(zip(symbols, np.ix_(*(np.arange(each.low, each.high + 1) for each in symbols)), strict=True))
    try:
        with np.errstate(all="ignore"):
            values = space.evaluate(body)
    except RequirementError:
        return None
    return scalar.literal(values.flat[0], body.dtype) if (values == values.flat[0]).all() else None
