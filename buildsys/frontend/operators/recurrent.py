"""RNN, GRU and LSTM. The inputs of all steps are multiplied at once; the recurrence is a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from buildsys.frontend.builder import Builder
from buildsys.frontend.call import Call, Operand, operator, tensor
from buildsys.frontend.loops import TRUE, Iteration
from buildsys.frontend.operators.control import repeat
from buildsys.frontend.operators.elementwise import ACTIVATIONS, clamp
from buildsys.frontend.operators.movement import stack, take
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Scalar, Value, apply, cast, integer, literal, load, require, select
from buildsys.ir.symbolic import Index, Shape

Activation = Callable[[Scalar], Scalar]

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_ACTIVATIONS: dict[str, tuple[Callable[..., Scalar], tuple[float, ...]]] = {
    "tanh": (lambda x: apply("tanh", x), ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: apply("tanh", x * beta) * alpha, (1.0, 1.0)),
    **{name.lower(): (ACTIVATIONS[name][0], ()) for name in ("Relu", "Sigmoid", "Softsign", "Softplus")},
    "leakyrelu": (ACTIVATIONS["LeakyRelu"][0], (0.01,)),
    "thresholdedrelu": (ACTIVATIONS["ThresholdedRelu"][0], (1.0,)),
    "hardsigmoid": (ACTIVATIONS["HardSigmoid"][0], (0.2, 0.5)),
    "elu": (ACTIVATIONS["Elu"][0], (1.0,)),
}


def _activations(call: Call, directions: int) -> list[list[Activation]]:
    """Each function that takes an alpha or a beta consumes the next from the lists."""
    defaults = _DEFAULT_ACTIVATIONS[call.operator]
    given = [iter(call.get(name, [])) for name in ("activation_alpha", "activation_beta")]

    def bound(name: str) -> Activation:
        expect(name.lower() in _ACTIVATIONS, f"the activation {name} is not supported")
        function, fallbacks = _ACTIVATIONS[name.lower()]
        parameters = [next(values, fallback) for values, fallback in zip(given, fallbacks, strict=False)]
        return lambda x: function(x, *parameters)

    functions, each = [bound(name) for name in call.get("activations") or defaults * directions], len(defaults)
    expect(len(functions) >= each * directions, f"it needs {each * directions} activations")
    return [functions[direction * each :][:each] for direction in range(directions)]


@dataclass
class _Cell:
    """One direction. States are [batch, hidden]."""

    graph: Builder
    call: Call
    direction: int
    activations: list[Activation]
    hidden: Index
    rounded: Callable[[Value], Value]  # what becomes of a tensor before it is multiplied by weights

    def parameter(self, position: int, gate: int, unit: Index) -> Scalar:
        """From the bias or the peepholes."""
        value = self.call.optional(position)
        return (
            literal(0, self.call[0].dtype)
            if value is None
            else load(value, (self.direction, gate * self.hidden + unit))
        )

    def clipped(self, x: Scalar) -> Scalar:
        limit = self.call.get("clip")
        return x if limit is None else clamp(x, -limit, limit)

    def recur(self, state: Value, first: int, gates: int) -> Callable[[Shape, int], Scalar]:
        """The state times the recurrent weights of some gates, with their bias."""
        state, weights, offset = self.rounded(state), self.call[2], first * self.hidden
        products = self.graph.contract(
            (state.shape[0], gates * self.hidden),
            [self.hidden],
            lambda at, inner: (load(state, (at[0], *inner)), load(weights, (self.direction, offset + at[1], *inner))),
        )
        return lambda at, gate: (
            load(products, (at[0], (gate - first) * self.hidden + at[1]))
            + self.parameter(3, _GATES[self.call.operator] + gate, at[1])
        )

    def step(self, projected: Value, state: list[Value]) -> list[Value]:
        def incoming(at: Shape, gate: int) -> Scalar:
            return load(projected, (at[0], gate * self.hidden + at[1])) + self.parameter(3, gate, at[1])

        if self.call.operator == "GRU":
            return [self._gated(incoming, state[0])]
        recurrent = self.recur(state[0], 0, _GATES[self.call.operator])
        if self.call.operator == "LSTM":
            return self._long_short(lambda at, gate: incoming(at, gate) + recurrent(at, gate), state[1])
        (activation,) = self.activations
        return [self.graph.map(state[0].shape, lambda at: activation(self.clipped(incoming(at, 0) + recurrent(at, 0))))]

    def _gated(self, incoming: Callable[[Shape, int], Scalar], state: Value) -> Value:
        (f, g), resets_after = self.activations, self.call.get("linear_before_reset")
        recurrent = candidate = self.recur(state, 0, 3 if resets_after else 2)

        def gate(at: Shape, number: int) -> Scalar:
            return f(self.clipped(incoming(at, number) + recurrent(at, number)))

        if not resets_after:
            candidate = self.recur(self.graph.map(state.shape, lambda at: gate(at, 1) * load(state, at)), 2, 1)

        def body(at: Shape) -> Scalar:
            new = g(self.clipped(incoming(at, 2) + candidate(at, 2) * (gate(at, 1) if resets_after else 1)))
            return (1 - gate(at, 0)) * new + gate(at, 0) * load(state, at)

        return self.graph.map(state.shape, body)

    def _long_short(self, summed: Callable[[Shape, int], Scalar], memory: Value) -> list[Value]:
        f, g, h = self.activations

        def gate(at: Shape, number: int, seen: Value) -> Scalar:
            peephole = self.parameter(7, number, at[1]) * load(seen, at) if self.call.optional(7) else 0
            return f(self.clipped(summed(at, number) + peephole))

        def remember(at: Shape) -> Scalar:
            forget = 1 - gate(at, 0, memory) if self.call.get("input_forget") else gate(at, 2, memory)
            return forget * load(memory, at) + gate(at, 0, memory) * g(self.clipped(summed(at, 3)))

        new = self.graph.map(memory.shape, remember)
        return [self.graph.map(new.shape, lambda at: gate(at, 1, new) * h(load(new, at))), new]


@dataclass
class _Run:
    """One direction's pass over the sequence `x`. A backward run counts its steps from each row's own end."""

    cell: _Cell
    x: Value
    is_backward: bool

    def __post_init__(self) -> None:
        self.graph, self.lengths, self.operand = self.cell.graph, self.cell.call.optional(4), self.cell.rounded(self.x)

    def advance(self, step: Index, state: list[Value]) -> list[Value]:
        updated = self.cell.step(self._projected(step), state)
        return [self._kept(step, new, old) for new, old in zip(updated, state, strict=True)]

    def results(self, stacked: Value, state: Sequence[Value]) -> list[Value]:
        """Every step's output, then the final state."""

        def output(at: Shape) -> Scalar:
            is_real = apply("less", integer(at[0]), self._length(at[1]))
            return select(is_real, load(stacked, self._in_running_order(at)), 0)

        def unless_empty(final: Value) -> Value:
            return self.graph.map(
                final.shape, lambda at: select(apply("less", 0, self._length(at[0])), load(final, at), 0), self.x.dtype
            )

        return [self.graph.map((self.x.shape[0], *state[0].shape), output, self.x.dtype), *map(unless_empty, state)]

    def _length(self, row: Index) -> Scalar:
        steps = integer(self.x.shape[0])
        given = steps if self.lengths is None else cast(load(self.lengths, [row]), DType.INT64)
        return require(given, apply("and", apply("less_equal", 0, given), apply("less_equal", given, steps)))

    def _in_running_order(self, at: Shape) -> tuple[Index | Scalar, ...]:
        return (self._length(at[1]) - 1 - integer(at[0]), *at[1:]) if self.is_backward else at

    def _kept(self, step: Index, new: Value, old: Value) -> Value:
        def element(at: Shape) -> Scalar:
            is_running = TRUE if self.lengths is None else apply("less", integer(step), self._length(at[0]))
            return select(is_running, load(new, at), load(old, at))

        return self.graph.map(new.shape, element, old.dtype)

    def _projected(self, step: Index) -> Value:
        """It needs no earlier step, so `stitch.depth` makes one GEMM of many steps."""
        x, weights = self.x, self.cell.call[1]
        row = self.graph.view(self.operand, x.shape[1:], lambda at: self._in_running_order((step, *at)))
        return self.graph.contract(
            (x.shape[1], weights.shape[1]),
            x.shape[2:],
            lambda at, inner: (load(row, (at[0], *inner)), load(weights, (self.cell.direction, at[1], *inner))),
        )


def _run_together(graph: Builder, runs: Sequence[_Run], state: Sequence[Value]) -> list[list[Value]]:
    """Both directions share one loop, so that their steps can share a launch. `state` has each one's in turn."""
    each = len(state) // len(runs)

    def advance(step: Index, before: Sequence[Operand]) -> Iteration:
        updated = [run.advance(step, list(map(tensor, before[n * each :][:each]))) for n, run in enumerate(runs)]
        return Iteration([value for values in updated for value in values], [values[0] for values in updated])

    wide = [graph.convert(value, runs[0].x.dtype.arithmetic) for value in state]
    results = list(map(tensor, repeat(graph, runs[0].x.shape[0], wide, advance)))
    return [run.results(results[len(state) + n], results[n * each :][:each]) for n, run in enumerate(runs)]


@operator(*_GATES)
def recurrent(graph: Builder, call: Call, rounded: Callable[[Value], Value] = lambda x: x) -> list[Value]:
    order = call.choice("direction", "forward", "reverse", "bidirectional")
    directions, gates, batch_first = 1 + (order == "bidirectional"), _GATES[call.operator], call.get("layout")
    call.accept("clip", "input_forget", "linear_before_reset")  # the cell reads them
    expect(len(call[0].shape) == len(call[2].shape) == 3, "X and R must have 3 axes")

    def time_first(position: int) -> Value | None:
        value = call.optional(position)
        return graph.transpose(value, [1, 0, 2]) if value and batch_first else value

    x, hidden = time_first(0) or call[0], call.get("hidden_size", call[2].shape[2])
    batch, starts = x.shape[1], [time_first(position) for position in ((5, 6) if gates == 4 else (5,))]
    expected = {
        1: (gates * hidden, x.shape[2]),
        2: (gates * hidden, hidden),
        3: (2 * gates * hidden,),
        7: (3 * hidden,),
    }
    checks = [(call.optional(position), (directions, *shape)) for position, shape in expected.items()]
    for value, shape in [
        *checks,
        (call.optional(4), (batch,)),
        *((each, (directions, batch, hidden)) for each in starts),
    ]:
        if value is not None:
            graph.agree_shapes(value.shape, shape, f"the extents of {value.name!r} and those of the cell")
    zeros, runs, state = graph.map((batch, hidden), lambda at: literal(0, x.dtype)), [], []
    for direction, activations in enumerate(_activations(call, directions)):
        state += [zeros if start is None else take(graph, start, 0, direction) for start in starts]
        cell = _Cell(graph, call, direction, activations, hidden, rounded)
        runs.append(_Run(cell, x, direction == 1 or order == "reverse"))
    outputs, *finals = zip(*_run_together(graph, runs, state), strict=True)
    every = stack(graph, outputs, 1)
    every = graph.transpose(every, [2, 0, 1, 3]) if batch_first else every
    return [every, *(stack(graph, final, 1 if batch_first else 0) for final in finals)]
