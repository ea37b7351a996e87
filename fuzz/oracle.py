"""Decides whether a bundle's answer, or its refusal, is right.

Each element's tolerance is measured. The graph is evaluated in float64 many times, with every operand disturbed by
twice what the recipe's precision may round it by, and an element may be twice as far off as it ever was there. So a
cancellation widens the tolerance of just the elements that it reaches, and a sum of small terms is held to their size.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import onnxruntime

from buildsys.ir.operations import Array
from fuzz.float64 import ADDING, APPROXIMATED, CENTRING, EXACT, OPERATORS, PRODUCTS, SUMS, weigh_visible
from fuzz.graphs import MASKED, Arrays, Node
from fuzz.trials import Trial

# The relative error of one rounding, and the absolute error of the smallest numbers. In float32 sums are rounded at
# each step and functions are approximated, so it counts as eight roundings. Devices may flush its subnormal numbers.
_ROUNDING = {"fp32": (2**-21, 2**-126), "fp16": (2**-11, 2**-25), "bf16": (2**-8, 2**-126)}
_ROUNDING["tf32"] = (2**-10, 2**-25)  # Its activations are truncated, and its attention may be in fp16.
_FUNCTION_ERROR, _COARSE_FUNCTION_ERROR = 2**-22, 3e-5
_INPUT_STEPS, _WEIGHT_STEPS = 255, 96  # the largest magnitude, in roundings of int8
_READ_AS_INT8 = ("Add", "MaxPool", "AveragePool", "GlobalAveragePool")  # between two GEMMs
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_LARGEST_SQUARED = 1e18
_LONG_SUM = 4  # roundings
_NEAR_FP16_OVERFLOW = 65504 / 2
# Most answers pass against the first few evaluations. Only one that fails against all of them is wrong.
_EVALUATIONS = (4, 16, 96)


def largest(arrays: Iterable[Array]) -> float:
    return max((float(np.abs(each[np.isfinite(each)]).max(initial=0)) for each in arrays), default=0.0)


class Oracle:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.graph, self.counts = trial, trial.graph, Counter[str]()
        around_int8 = "fp16" if trial.family == "cuda" else "fp32"
        self.floats = around_int8 if trial.precision == "int8" else trial.precision
        self._random = np.random.default_rng(0)
        self._turns, self._may_overflow, self._flushes = itertools.count(), False, False

    def evaluate(self, inputs: Arrays, is_disturbed: bool = False, sums_in_turn: bool = False) -> Arrays:
        """Every tensor, in float64 but within the range of float32."""
        given = (self.graph.weights | inputs).items()
        values = {name: each.astype(np.float64) if each.dtype.kind == "f" else each for name, each in given}
        turn = next(self._turns) if is_disturbed else 0
        skips = is_disturbed and self.trial.family != "ascend" and turn % 2 == 0
        self._may_overflow = turn % 8 > 1  # Left to chance, some sum of a long chain would overflow every time.
        self._flushes = self.trial.family == "vulkan" and turn % 4 == 3  # Infinity times a flushed number is NaN.
        with np.errstate(all="ignore"):
            for node in self.graph.nodes:
                operands = [self._operand(node, n, values[n]) if is_disturbed else values[n] for n in node.inputs]
                result = np.asarray((self._skipping if skips else _computed)(node, operands))
                if node.operator in ("MatMul", *ADDING) and sums_in_turn:
                    result = np.where(np.isfinite(plain := _summed_in_turn(node, operands)), plain, result)
                if node.operator == "MatMul" and turn % 8 == 1:  # No other overflow hides it then.
                    result = np.where(_overflows_both_ways(*operands), self._noise(np.zeros(())) * np.inf, result)
                if is_disturbed and node.operator in CENTRING:
                    # A mean's own rounding shifts a whole row one way, which no noise on its elements does.
                    error = self._noise(np.zeros(())) * _ROUNDING["fp32"][0]
                    result = OPERATORS[node.operator](*operands, **node.attributes, mean_error=error)
                if is_disturbed and node.operator in APPROXIMATED:
                    error = _FUNCTION_ERROR if self.trial.precision == "fp32" else _COARSE_FUNCTION_ERROR
                    size = np.nan_to_num(np.abs(operands[0]), posinf=0) if node.operator == "Gelu" else 1
                    result = result + self._noise(result) * error * size
                if is_disturbed and self.trial.precision == "int8" and node.operator in PRODUCTS:
                    # The zero point's share is added to every sum and taken off again, also where no tap reaches.
                    result = result + self._noise(result) * self._ranges.get(node.output, 0.0) * _ROUNDING["fp32"][0]
                # A scale that is folded into the weights before it can keep an intermediate from overflowing.
                is_folded = is_disturbed and node.operator in PRODUCTS and self._random.integers(2)
                if result.dtype.kind == "f" and (node.output in self.graph.outputs or not is_folded):
                    result = np.where(np.abs(result) > _LARGEST_FLOAT, result * np.inf, result)
                values[node.output] = result
            if is_disturbed:
                values |= {name: self._rounded(values[name]) for name in self.graph.outputs}
        return values

    def fault(self, inputs: Arrays, actual: Arrays) -> str | None:
        """ONNX Runtime's answer is right, and so is float64's where the two differ."""
        exact = self.evaluate(inputs)
        for name in self.graph.outputs:
            if actual[name].shape != exact[name].shape:
                return f"'{name}' has the shape {actual[name].shape}, not {exact[name].shape}"
        theirs = self._onnx_runtime(inputs, exact)
        # Where only ONNX Runtime's answer is finite, float64 measures no spread. It then gets that of a long sum.
        share = _LONG_SUM * _ROUNDING[self.floats][0]
        spreads = {
            name: np.where(np.isfinite(theirs[name]) & ~np.isfinite(exact[name]), share * largest([theirs[name]]), 0.0)
            for name in self.graph.outputs
        }
        for done in range(1, _EVALUATIONS[-1] + 1):
            is_plain = done == _EVALUATIONS[1]
            disturbed = self.evaluate(inputs, is_disturbed=not is_plain, sums_in_turn=is_plain)
            spreads = {
                name: np.maximum(each, _distance(disturbed[name], exact[name])) for name, each in spreads.items()
            }
            if done not in _EVALUATIONS:
                continue
            wrong = {
                name: np.minimum(*(_distance(actual[name], each[name]) for each in (theirs, exact))) > 2 * spread
                for name, spread in spreads.items()
            }
            if not any(each.any() for each in wrong.values()):
                self.counts["elements compared"] += sum(int(np.isfinite(each).sum()) for each in spreads.values())
                self.counts["elements undefined"] += sum(int(np.isinf(each).sum()) for each in spreads.values())
                return None
        name = next(name for name, each in wrong.items() if each.any())
        at = tuple(map(int, np.argwhere(wrong[name])[0]))
        return (
            f"{wrong[name].sum()} of {wrong[name].size} elements of '{name}' are wrong: {list(at)} is "
            f"{actual[name][at]:.7g}, not {exact[name][at]:.7g} within {2 * spreads[name][at]:.2g}"
            + f" (ONNX Runtime gives {theirs[name][at]:.7g})"
            * (theirs is not exact)
        )

    def excuse_for_run(self, inputs: Arrays, message: str) -> str | None:
        """The kind of a refusal, if the inputs give cause for it."""
        values = self.evaluate(inputs)
        data = [each for name, each in values.items() if each.dtype.kind == "f" and not name.startswith(MASKED)]
        if "overflows fp16" in message and self.floats == "fp16" and largest(data) > _NEAR_FP16_OVERFLOW:
            return "a value overflows fp16"
        if "NaN" in message and self.trial.precision == "int8" and not all(np.isfinite(each).all() for each in data):
            return "a NaN reaches int8"
        depths = (values[node.inputs[0]].shape[-1] for node in self.graph.nodes if node.operator == "MatMul")
        if "cannot sum over nothing" in message and self.trial.family == "ascend" and 0 in depths:
            return "a GEMM's K is 0"
        return None

    def excuse_for_build(self, message: str) -> str | None:
        if "cannot calibrate" not in message:
            return None
        tensors = ([each[name] for each in self._samples] for name in self._ranges)
        is_unusable = any(not largest(each) or not all(np.isfinite(x).all() for x in each) for each in tensors)
        return "a tensor is zero or not finite in the samples" if is_unusable else None

    @cached_property
    def _samples(self) -> list[Arrays]:
        return [self.evaluate(run.inputs) for run in self.trial.runs if run.is_ordinary]

    @cached_property
    def _ranges(self) -> dict[str, float]:
        names = (name for name in self._samples[0] if name in self.graph.shapes and not name.startswith(MASKED))
        return {name: largest(each[name] for each in self._samples) for name in names}

    def _skipping(self, node: Node, operands: list[Array]) -> Any:
        """As flash attention does it, never reading the keys that a mask hides."""
        if node.operator == "Attention":
            return OPERATORS["Attention"](*operands, **node.attributes, skips=True)
        if node.operator == "Add" and node.output.startswith(MASKED):
            return np.where(operands[1] < 0, 0, operands[0]) + operands[1]
        if node.operator == "Where" and node.output.startswith(MASKED):
            return np.where(operands[0], operands[1], np.where(operands[2] < -1e38, -np.inf, operands[2]))
        # A sink's column is sliced off the weights.
        sliced = (
            each.inputs[0] for each in self.graph.nodes if (each.operator, each.output) == ("Slice", node.inputs[0])
        )
        weights = next(sliced, node.inputs[0])
        sources = (
            each.inputs[0] for each in self.graph.nodes if each.output == weights and each.attributes == {"axis": -1}
        )
        is_weighing = node.operator == "MatMul" and any(name.startswith(MASKED) for name in sources)
        return weigh_visible(*operands) if is_weighing else _computed(node, operands)

    def _noise(self, like: Array) -> Any:
        return self._random.uniform(1, 3, like.shape) * (2 * self._random.integers(2, size=like.shape) - 1)

    def _rounded(self, x: Array, step: float = 0.0) -> Any:
        """Zeros, infinities and NaNs are exact in every format."""
        relative, absolute = _ROUNDING[self.floats]
        error = self._noise(x) * (np.abs(x) * relative + absolute + step)
        return np.where(np.isfinite(x) & (x != 0), x + error, x)

    def _operand(self, node: Node, name: str, x: Array) -> Any:
        if x.dtype.kind != "f" or node.operator in EXACT or (name.startswith(MASKED) and name in self.graph.weights):
            return x
        if self._flushes:
            x = np.where(np.abs(x) < _ROUNDING["fp32"][1], x * 0, x)
        if node.operator in SUMS and self._may_overflow and self._random.integers(2):
            x = np.where(np.isfinite(x) & (np.abs(x) > _LARGEST_SQUARED), np.nan, x)
        has_weights = node.operator in PRODUCTS and node.inputs[1] in self.graph.weights
        if self.trial.precision != "int8" or not (has_weights or node.operator in _READ_AS_INT8):
            return self._rounded(x)
        if has_weights and name == node.inputs[1]:
            return self._rounded(x, largest([x]) / _WEIGHT_STEPS)
        return self._rounded(x, self._ranges.get(name, 0.0) / _INPUT_STEPS)

    @cached_property
    def _session(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return onnxruntime.InferenceSession(self.graph.model().SerializeToString(), options)

    def _onnx_runtime(self, inputs: Arrays, exact: Arrays) -> Arrays:
        """Or `exact`, if there is an empty tensor: many of its kernels refuse one, or leave their output unwritten."""
        if not all(each.size for each in exact.values()):
            self.counts["runs with an empty tensor"] += 1
            return exact
        return dict(zip(self.graph.outputs, self._session.run(None, inputs), strict=True))


def _computed(node: Node, operands: list[Array]) -> Any:
    return OPERATORS[node.operator](*operands, **node.attributes)


def _summed_in_turn(node: Node, operands: list[Array]) -> Array:
    """A plain loop's sums in float32. Where terms repeat, its roundings add up, which noise on operands misses."""
    if node.operator in ADDING:
        return np.asarray(ADDING[node.operator](*operands, **node.attributes, in_turn=True))
    a, b = operands
    if min(a.ndim, b.ndim) < 2:
        return np.asarray(a @ b)
    total = a[..., :0] @ b[..., :0, :]
    for k in range(a.shape[-1]):
        total = (total + a[..., k : k + 1] * b[..., k : k + 1, :]).astype(np.float32).astype(np.float64)
    return np.asarray(total)


def _overflows_both_ways(a: Array, b: Array) -> Any:
    """Where the positive terms overflow float32 and so do the negative ones. Their order then decides the sign."""
    size = np.abs(a) @ np.abs(b)
    return np.isfinite(size) & (size - np.abs(a @ b) > 2 * _LARGEST_FLOAT)


def _distance(a: Array, b: Array) -> Any:
    """Infinite between a NaN or an infinity and anything else. As a spread, that leaves an element undefined."""
    with np.errstate(invalid="ignore"):
        gap = np.abs(a.astype(np.float64) - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gap), np.inf, gap))
