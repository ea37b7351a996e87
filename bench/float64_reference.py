"""Evaluates a node case in float64, to tell whose rounding is at fault when a result differs from the expected one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from buildsys.frontend.model_reader import all_nodes
from buildsys.ir.operations import Array

_NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT)
_TYPE_ATTRIBUTES = ("to", "dtype", "stash_type", "softmax_precision")


class AveragePool(OpRun):
    """ONNX's own evaluator counts the taps that `ceil_mode` puts beyond the padding. ONNX Runtime does not."""

    def _run(self, x: Array, **attributes: Any) -> tuple[Array]:  # type: ignore[override]
        if attributes["auto_pad"] != "NOTSET":
            raise NotImplementedError("auto_pad")
        rank = x.ndim - 2
        strides, dilations = (attributes[name] or [1] * rank for name in ("strides", "dilations"))
        pads = attributes["pads"] or [0] * 2 * rank
        for axis, size in enumerate(attributes["kernel_shape"]):
            extent, before, after = x.shape[axis + 2], pads[axis], pads[axis + rank]
            last = extent + after - (size - 1) * dilations[axis] - 1
            end = min(last + strides[axis], extent) if attributes["ceil_mode"] else last + 1
            taps = np.arange(-before, end, strides[axis])[:, None] + np.arange(size) * dilations[axis]
            hits = (taps[:, :, None] == np.arange(extent)).sum(1)
            counts = (taps < extent + after).sum(1) if attributes["count_include_pad"] else hits.sum(1)
            x = np.moveaxis(np.tensordot(hits / counts[:, None], x, (1, axis + 2)), 0, axis + 2)
        return (x,)


def evaluate_in_float64(model: ModelProto, inputs: Sequence[Array]) -> list[Array]:
    wide = ModelProto()
    wide.CopyFrom(model)
    attributes = [attribute for node in all_nodes(wide.graph.node) for attribute in node.attribute]
    for attribute in attributes:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _NARROW:
            attribute.i = TensorProto.DOUBLE
    for tensor in (*wide.graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type in _NARROW:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float64), tensor.name))
    feeds = {
        info.name: x.astype(np.float64) if info.type.tensor_type.elem_type in _NARROW else x
        for info, x in zip(wide.graph.input, inputs, strict=False)
    }
    return list(ReferenceEvaluator(wide, new_ops=[AveragePool]).run(None, feeds))


def is_nearer(ours: Array, expected: Array, exact: Array, rtol: float, atol: float) -> bool:
    """Whether each element is within the tolerance of the expected one, or else nearer than it to the exact one.

    Being the nearer is not enough: such an element must also be within the tolerance of the exact one.
    """
    if ours.dtype != expected.dtype or not ours.shape == expected.shape == exact.shape:
        return False
    ours, expected = ours.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        is_better = np.isclose(ours, exact, rtol, atol) & (abs(ours - exact) < abs(expected - exact))
    return bool(np.all(is_better | np.isclose(ours, expected, rtol, atol, equal_nan=True)))
