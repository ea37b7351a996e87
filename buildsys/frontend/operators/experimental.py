"""Operators that early versions of ONNX called experimental. Old files still have them, and ONNX Runtime runs them."""

from __future__ import annotations

from onnx import NodeProto, helper

from buildsys.frontend.builder import Builder
from buildsys.frontend.call import Call, operator
from buildsys.frontend.operators.elementwise import softplus
from buildsys.frontend.operators.movement import section, slice_operator
from buildsys.frontend.refusal import expect
from buildsys.ir.scalar import Value, apply, load

NAMES = ("Affine", "Scale", "ScaledTanh", "ParametricSoftplus", "ImageScaler", "Crop", "DynamicSlice")
# These became standard, in the opsets given. Before that they are read as that opset has them.
ADOPTED = {"ThresholdedRelu": 10, "MeanVarianceNormalization": 9}

operator("DynamicSlice")(slice_operator)


def as_adopted(node: NodeProto) -> NodeProto:
    """MeanVarianceNormalization had flags where it now has `axes`."""
    if node.op_type != "MeanVarianceNormalization":
        return node
    flags = {each.name: each.i for each in node.attribute}
    expect(flags.get("normalize_variance", 1), "normalize_variance=0 is not supported")
    axes = [0, 1, 2, 3] if flags.get("across_channels") else [0, 2, 3]
    return helper.make_node(node.op_type, node.input, node.output, node.name, axes=axes)


@operator("Affine")
def affine(graph: Builder, call: Call) -> Value:
    alpha, beta = call.get("alpha", 1.0), call.get("beta", 0.0)
    return graph.elementwise(lambda x: x * alpha + beta, call[0], dtype=call[0].dtype)


@operator("Scale")
def scale(graph: Builder, call: Call) -> Value:
    return graph.elementwise(lambda x: x * call.get("scale", 1.0), call[0], dtype=call[0].dtype)


@operator("ScaledTanh", "ParametricSoftplus")
def scaled_activation(graph: Builder, call: Call) -> Value:
    alpha, beta, is_tanh = call.need("alpha"), call.need("beta"), call.operator == "ScaledTanh"
    return graph.elementwise(
        lambda x: (apply("tanh", x * beta) if is_tanh else softplus(x * beta)) * alpha, call[0], dtype=call[0].dtype
    )


@operator("ImageScaler")
def image_scaler(graph: Builder, call: Call) -> Value:
    x, factor = call[0], call.get("scale", 1.0)
    expect(len(x.shape) == 4, "the image must have 4 axes")
    biases = graph.convert(graph.constant(call.need("bias")), x.dtype.arithmetic)
    graph.agree(x.shape[1], biases.size, "the channels and the number of biases")
    return graph.map(x.shape, lambda at: load(x, at) * factor + load(biases, at[1:2]), x.dtype)


@operator("Crop")
def crop(graph: Builder, call: Call) -> Value:
    x, border, size = call[0], call.need("border"), call.get("scale")
    expect(len(x.shape) == len(border) == 4 and min(border) >= 0, "it takes an image of 4 axes, and 4 borders")
    left, top, right, bottom = border
    for axis, before, after in ((2, top, bottom), (3, left, right)):
        length = size[axis - 2] if size else x.shape[axis] - before - after
        graph.require(x.shape[axis] - before - length, "the crop must lie within the image")
        x = section(graph, x, axis, before, length)
    return x
