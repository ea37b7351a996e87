"""ONNX Runtime's mixtures of experts, as products with picked matrices, of which `group_experts` makes GEMMs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from buildsys.frontend.builder import Builder, relu
from buildsys.frontend.call import Call
from buildsys.frontend.operators.elementwise import clamp, sigmoid, tanh_gelu
from buildsys.frontend.operators.microsoft import microsoft
from buildsys.frontend.operators.reductions import reduce_over, softmax
from buildsys.frontend.operators.sorting import sorted_positions
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Scalar, Value, apply, cast, load
from buildsys.ir.symbolic import Shape, product

_ACTIVATIONS: dict[str, Callable[[Scalar], Scalar]] = {
    "relu": relu,
    "relu2": lambda x: relu(x) * relu(x),
    "gelu": tanh_gelu,
    "silu": lambda x: x * sigmoid(x),
    "identity": lambda x: x,
}


@dataclass(frozen=True)
class _Layer:
    weights: Value  # [expert, column, K]
    bias: Value | None

    def half(self, graph: Builder, number: int, is_interleaved: bool) -> _Layer:
        """As a GEMM of its own, a half has the gate in its epilogue."""
        width = self.weights.shape[1] // 2
        graph.agree(2 * width, self.weights.shape[1], "the first matrix's width and an even number")

        def part(x: Value) -> Value:
            step, start = (2, number) if is_interleaved else (1, number * width)
            return graph.view(x, (x.shape[0], width, *x.shape[2:]), lambda at: (at[0], step * at[1] + start, *at[2:]))

        return _Layer(part(self.weights), self.bias and part(self.bias))

    def apply(self, graph: Builder, x: Value, chosen: Value) -> Value:
        """Gives [token, choice, column]. `x` has no choices if they would all be the same."""
        weights, bias, shape = self.weights, self.bias, (*chosen.shape, self.weights.shape[1])
        graph.agree(weights.shape[2], x.shape[-1], "the weights' extents and their inputs'")
        picked = graph.view(weights, (*shape, x.shape[-1]), lambda at: (load(chosen, at[:2]), *at[2:]))

        def operands(at: Shape, inner: Shape) -> tuple[Scalar, Scalar]:
            return load(x, (*at[: len(x.shape) - 1], *inner)), load(picked, (*at, *inner))

        y = graph.contract(shape, x.shape[-1:], operands)
        return graph.map(shape, lambda at: load(y, at) + load(bias, (load(chosen, at[:2]), at[2]))) if bias else y


def _hidden(graph: Builder, call: Call, x: Value, chosen: Value, first: _Layer, third: _Layer | None) -> Value:
    name = call.choice("activation_type", *_ACTIVATIONS, "swiglu", "geglu")
    fusion, limit = call.choice("swiglu_fusion", 0, 1, 2), call.get("swiglu_limit")
    alpha, beta = float(call.get("activation_alpha", 1)), float(call.get("activation_beta", 0))
    limits_after = call.get("swiglu_limit_after_activation")

    def gated(gate: Scalar, up: Scalar) -> Scalar:
        if name != "swiglu":
            return _ACTIVATIONS.get(name, tanh_gelu)(gate) * up
        if limit is None:
            return gate * sigmoid(gate * alpha) * (up + beta)
        gate = gate if limits_after else apply("min", gate, limit)
        gate = gate * sigmoid(gate * alpha)
        return (apply("min", gate, limit) if limits_after else gate) * (clamp(up, -limit, limit) + beta)

    if name not in _ACTIVATIONS:
        expect(bool(fusion) != bool(third), f"{name} needs either swiglu_fusion or a third matrix")
        first, third = (
            (first, third) if third else (first.half(graph, 0, fusion == 1), first.half(graph, 1, fusion == 1))
        )
    if third is None:
        return graph.elementwise(_ACTIVATIONS[name], first.apply(graph, x, chosen))
    return graph.elementwise(gated, first.apply(graph, x, chosen), third.apply(graph, x, chosen))


def _mixture(graph: Builder, call: Call, layers: list[_Layer], mixing: Value | None = None) -> Value:
    """With `mixing`, the router's logits only choose the experts."""
    given, logits, picks = call[0], call[1], call.get("k", 1)
    call.choice("use_sparse_mixer", 0)
    expect(len(logits.shape) == 2 and picks > 0, "router_probs must be (tokens, experts), and k positive")
    for layer in layers:
        expect(len(layer.weights.shape) == 3, "an expert's weights must have 3 axes")
        graph.agree(layer.weights.shape[0], logits.shape[1], "the numbers of experts and of the router's columns")
        if layer.bias:
            graph.agree_shapes(layer.bias.shape, layer.weights.shape[:2], "the extents of the biases and the weights")
    tokens = graph.agree(product(given.shape[:-1]), logits.shape[0], "the numbers of tokens and of the router's rows")
    graph.require(logits.shape[1] - picks, "k must not exceed the number of experts")
    x, chosen = graph.reshape(given, (tokens, given.shape[-1])), sorted_positions(graph, logits, 1, picks, True)

    def picked(scores: Value) -> Value:
        return graph.view(scores, chosen.shape, lambda at: (at[0], load(chosen, at)))

    is_normalised = call.get("normalize_routing_weights")
    if mixing is None:
        shares = softmax(graph, picked(logits), [1]) if is_normalised else picked(softmax(graph, logits, [1]))
    else:
        graph.agree_shapes(mixing.shape, logits.shape, "the extents of router_weights and router_probs")
        shares = picked(mixing)
        if is_normalised:
            shares = graph.elementwise(Scalar.__truediv__, shares, reduce_over(graph, "add", shares, [1]))
    y = layers[1].apply(graph, _hidden(graph, call, x, chosen, layers[0], layers[2] if layers[2:] else None), chosen)
    graph.agree(y.shape[2], x.shape[1], "the widths of the experts' results and of the input")

    def share(at: Shape, inner: Shape) -> Scalar:
        return load(y, (at[0], inner[0], at[1])) * load(shares, (at[0], inner[0]))

    return graph.reshape(graph.reduce("add", x.shape, [picks], share, given.dtype), given.shape)


@microsoft("MoE")
def mixture_of_experts(graph: Builder, call: Call) -> Value:
    return _mixture(
        graph, call, [_Layer(call[n], call.optional(n + 1)) for n in (2, 4, 6) if n < 6 or call.optional(n)]
    )


def _fields(packed: Array, bits: int) -> Array:
    """Those of each byte along the last axis, lowest bits first."""
    fields: Array = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return fields.reshape(*packed.shape[:-1], -1)


def _dequantised(graph: Builder, call: Call, number: int) -> _Layer:
    bits, first = call.get(f"fc{number + 1}_expert_weight_bits", call.get("expert_weight_bits", 4)), 2 + 3 * number
    expect(bits in (2, 4, 8), f"weights of {bits} bits are not supported")
    fields, scales = _fields(graph.array(call[first], "the weights"), bits), graph.array(call[first + 1], "the scales")
    scales = scales.reshape(*fields.shape[:2], -1)
    block, given = fields.shape[2] // scales.shape[2], call.optional(11 + number)
    expect(block * scales.shape[2] == fields.shape[2], "the blocks must divide a row of weights")
    tables = [graph.constant(each) for each in (fields, scales)]
    zeros = given and graph.constant(
        _fields(graph.array(given, "the zero points"), bits).reshape(*fields.shape[:2], -1)
    )

    def weight(at: Shape) -> Scalar:
        where = (*at[:2], at[2] // block)
        zero = cast(load(zeros, where), DType.FLOAT32) if zeros else float(2 ** (bits - 1))
        return (cast(load(tables[0], at), DType.FLOAT32) - zero) * load(tables[1], where)

    return _Layer(graph.map(fields.shape, weight, call[0].dtype), call.optional(first + 2))


@microsoft("QMoE")
def quantised_mixture_of_experts(graph: Builder, call: Call) -> Value:
    call.choice("quant_type", "int")
    call.choice("weights_prepacked", -1, 0)
    call.accept("accuracy_level", "block_size", "fc3_expert_weight_bits")  # The scales' shape tells the blocks.
    layers = [_dequantised(graph, call, number) for number in range(3 if call.optional(8) else 2)]
    return _mixture(graph, call, layers, call.optional(14))
