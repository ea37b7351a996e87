"""Whether an output agrees with the reference's."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Apply, walk
from buildsys.ir.tensor import Contract, Graph, Node

_BYTES = (DType.INT8, DType.UINT8)
# The largest error, as a share of the output's largest magnitude, and the least cosine.
# Where a model rounds activations to 8 bits, the last bit of a float moves one by a whole step, and that spreads.
_TOLERANCES = {
    DType.FLOAT8: (1e-1, 0.99),
    DType.INT8: (1e-1, 0.99),
    DType.BFLOAT16: (4e-2, 0.999),
    DType.FLOAT16: (1e-2, 0.9999),
    DType.TFLOAT32: (1e-2, 0.9999),
    DType.FLOAT32: (1e-4, -1.0),
}


@dataclass(frozen=True)
class Verdict:
    agrees: bool
    text: str
    error: float = np.inf


def coarsest_type(graph: Graph, precision: DType | None) -> DType:
    """What limits the accuracy of the computation."""
    types = {precision, *(node.output.dtype for node in graph.nodes if node.output.dtype.is_float)}
    types |= {DType.INT8 for node in graph.nodes if isinstance(node, Contract) and node.may_round_left}
    varying = set(graph.inputs)
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.add(node.output)
            producers = (graph.producers.get(value) for value in node.inputs)
            if node.output.dtype in _BYTES and any(_applies(each, "round") for each in producers):
                types.add(DType.INT8)
            # That is how the frontend spells a conversion to a float of 8 bits or fewer.
            if node.output.dtype is DType.UINT8 and _applies(node, "round") and _applies(node, "bitcast"):
                types.add(DType.FLOAT8)
    return next((dtype for dtype in _TOLERANCES if dtype in types), DType.FLOAT32)


def _applies(node: Node | None, operation: str) -> bool:
    return node is not None and any(
        isinstance(part, Apply) and part.operation == operation for part in walk(*node.bodies)
    )


def compare(actual: Array, expected: Array, precision: DType, only_cosine: float | None = None) -> Verdict:
    """Integers must be equal unless they are quantised, and so must infinities and NaNs.

    With `only_cosine`, that is the least cosine, and the largest error is only reported.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return Verdict(False, f"is {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}")
    if not DType.of(expected).is_float and not (precision is DType.INT8 and DType.of(expected) in _BYTES):
        wrong = int(np.count_nonzero(actual != expected))
        return Verdict(False, f"{wrong} of {expected.size} elements differ") if wrong else Verdict(True, "equal", 0)
    got, wanted = actual.astype(np.float64).reshape(-1), expected.astype(np.float64).reshape(-1)
    finite = np.isfinite(got) & np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return Verdict(False, "infinities or NaNs differ")
    largest = np.abs(wanted[finite]).max(initial=0) or 1.0
    got, wanted = got[finite] / largest, wanted[finite] / largest
    error, (most_error, least_cosine) = float(np.abs(got - wanted).max(initial=0)), _TOLERANCES[precision]
    limits_error, least_cosine = only_cosine is None, least_cosine if only_cosine is None else only_cosine
    lengths = np.linalg.norm(got) * np.linalg.norm(wanted)
    cosine = float(got @ wanted / lengths) if lengths else 1.0
    text = f"error {error:.1e}" + f" (limit {most_error:.0e})" * limits_error
    if least_cosine > 0:
        text += f", cosine {cosine:.6f} (limit {least_cosine})"
    is_near = error <= most_error or not limits_error
    return Verdict(is_near and (least_cosine < 0 or cosine >= least_cosine), text, error)
