"""ONNX Runtime's mixture of experts."""

from __future__ import annotations

from collections.abc import Callable

from buildsys.frontend.builder import Builder, relu
from buildsys.frontend.call import Call
from buildsys.frontend.operators.elementwise import clamp, sigmoid, tanh_gelu
from buildsys.frontend.operators.microsoft import microsoft
from buildsys.frontend.operators.movement import take
from buildsys.frontend.operators.reductions import softmax
from buildsys.frontend.operators.sorting import sorted_positions
from buildsys.frontend.refusal import expect
from buildsys.ir.scalar import Scalar, Value, apply, load
from buildsys.ir.symbolic import Index, Shape, product

_ACTIVATIONS: dict[str, Callable[[Scalar], Scalar]] = {
    "relu": relu,
    "gelu": tanh_gelu,
    "silu": lambda x: x * sigmoid(x),
    "identity": lambda x: x,
}


class _Experts:
    """Activations are [token, slot, width].

    Few tokens have a slot for each expert that they chose, and read only those weights. Many tokens need all weights
    anyway, so they have a slot for every expert, which makes each layer one large GEMM.
    """

    def __init__(self, graph: Builder, chosen: Value, count: Index) -> None:
        self.graph, self.chosen, self.count = graph, chosen, count
        self.is_sparse = graph.typical(chosen.size) <= graph.typical(count)
        self.slots = chosen.shape[1] if self.is_sparse else count

    def expert(self, at: Shape) -> Index | Scalar:
        return load(self.chosen, at[:2]) if self.is_sparse else at[1]

    def choice(self, x: Value, token: Index, rank: Index, column: Index) -> Scalar:
        return load(x, (token, rank if self.is_sparse else load(self.chosen, (token, rank)), column))

    def linear(self, x: Value, weights: Value, bias: Value | None) -> Value:
        """`x` has no slots if they would all be the same."""
        graph, tokens = self.graph, self.chosen.shape[0]
        expect(len(weights.shape) == 3, "an expert's weights must have 3 axes")
        graph.agree_shapes(weights.shape[::2], (self.count, x.shape[-1]), "the weights' extents and their inputs'")
        if bias is not None:
            graph.agree_shapes(bias.shape, weights.shape[:2], "the extents of the biases and of the weights")
        shape = (tokens, self.slots, weights.shape[1])
        if self.is_sparse:
            weights = graph.view(weights, (*shape, x.shape[-1]), lambda at: (self.expert(at), *at[2:]))

        def operands(at: Shape, inner: Shape) -> tuple[Scalar, Scalar]:
            return load(x, (*at[: len(x.shape) - 1], *inner)), load(
                weights, (*at[0 if self.is_sparse else 1 :], *inner)
            )

        y = graph.contract(shape, x.shape[-1:], operands)
        return graph.map(shape, lambda at: load(y, at) + load(bias, (self.expert(at), at[2]))) if bias else y


def _activated(graph: Builder, call: Call, x: Value, other: Value | None) -> Value:
    """`other` is the result of a third matrix, if the experts have one."""
    name, fusion = call.choice("activation_type", *_ACTIVATIONS, "swiglu"), call.choice("swiglu_fusion", 0, 1)
    alpha, beta = float(call.get("activation_alpha", 1)), float(call.get("activation_beta", 0))
    limit = call.get("swiglu_limit")
    call.choice("swiglu_limit_after_activation", 0)
    if name != "swiglu":
        y = graph.elementwise(_ACTIVATIONS[name], x)
        return graph.elementwise(Scalar.__mul__, y, other) if other else y
    expect(bool(fusion) != bool(other), "swiglu needs either swiglu_fusion or a third matrix")
    if other is None:
        half = x.shape[2] // 2
        graph.agree(2 * half, x.shape[2], "the first matrix's width and an even number")
        pairs = graph.reshape(x, (*x.shape[:2], half, 2))
        x, other = take(graph, pairs, 3, 0), take(graph, pairs, 3, 1)

    def swiglu(gate: Scalar, up: Scalar) -> Scalar:
        if limit is not None:
            gate, up = apply("min", gate, limit), clamp(up, -limit, limit)
        return gate * sigmoid(gate * alpha) * (up + beta)

    return graph.elementwise(swiglu, x, other)


@microsoft("MoE")
def mixture_of_experts(graph: Builder, call: Call) -> Value:
    given, logits, picks = call[0], call[1], call.get("k", 1)
    call.choice("use_sparse_mixer", 0)
    expect(len(logits.shape) == 2 and picks > 0, "router_probs must be (tokens, experts), and k positive")
    tokens = graph.agree(product(given.shape[:-1]), logits.shape[0], "the numbers of tokens and of the router's rows")
    graph.require(logits.shape[1] - picks, "k must not exceed the number of experts")
    x, chosen = graph.reshape(given, (tokens, given.shape[-1])), sorted_positions(graph, logits, 1, picks, True)

    def picked(scores: Value) -> Value:
        return graph.view(scores, chosen.shape, lambda at: (at[0], load(chosen, at)))

    is_normalised = call.get("normalize_routing_weights")
    shares = softmax(graph, picked(logits), [1]) if is_normalised else picked(softmax(graph, logits, [1]))
    experts = _Experts(graph, chosen, logits.shape[1])
    third = experts.linear(x, call[6], call.optional(7)) if call.optional(6) else None
    hidden = _activated(graph, call, experts.linear(x, call[2], call.optional(3)), third)
    y = experts.linear(hidden, call[4], call.optional(5))
    graph.agree(y.shape[2], x.shape[1], "the widths of the experts' results and of the input")

    def share(at: Shape, inner: Shape) -> Scalar:
        return experts.choice(y, at[0], inner[0], at[1]) * load(shares, (at[0], inner[0]))

    return graph.reshape(graph.reduce("add", x.shape, [picks], share, given.dtype), given.shape)
