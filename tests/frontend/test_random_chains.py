"""Seeded chains of operators that change an image's extents, with random attributes and opsets, against ONNX Runtime.

Each step works on extents that are formulas of the steps before it, which is what strains the index algebra.
"""

import random

import numpy as np
import pytest

from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import TargetOptions
from tests.frontend.models import floats, imported, onnx_runtime, parse
from tests.support import Built, assert_close

LAST, FIRST = 2**63 - 1, -(2**63)
SHAPES = ((1, 4, 9, 12), (2, 4, 16, 7), (1, 4, 5, 5), (3, 4, 13, 20))


class Chain:
    """Every tensor is [batch, 4, height, width]."""

    def __init__(self, seed):
        self.random, self.lines, self.constants = random.Random(seed), [], {}
        self.pick, self.opset, self.images = self.random.choice, 7 + seed % 16, ["x"]
        steps = [self.convolve, self.transposed, self.pool, self.pad, self.slice, self.regroup, self.reduce]
        steps += [self.resize, self.resize_like, self.round_up, self.fold] * (self.opset >= 11)
        for _ in range(self.random.randint(1, 4)):
            self.images.append(self.pick(steps)(self.images[-1]))
        text = f"(float[n,4,h,w] x) => (float[?,?,?,?] {self.images[-1]}) {{ {' '.join(self.lines)} }}"
        self.model = parse(text, self.opset, **self.constants)

    def node(self, operator, *operands, **attributes):
        name, names = f"t{len(self.lines)}", []
        for each in operands:
            names.append(each if isinstance(each, str) else f"c{len(self.constants)}")
            self.constants |= {} if isinstance(each, str) else {names[-1]: each}
        listed = ", ".join(f"{key}={value!r}".replace("'", '"') for key, value in attributes.items())
        self.lines.append(f"{name} = {operator}{f'<{listed}>' * bool(listed)}({', '.join(names)})")
        return name

    def numbers(self, low, high, count=2):
        return [self.random.randint(low, high) for _ in range(count)]

    def window(self, kernel, dilates=True):
        """ONNX Runtime takes no dilation with SAME, and no pads as wide as the kernel."""
        if self.random.random() < 0.3:
            mode = self.pick(["SAME_UPPER", "SAME_LOWER", "VALID"])
            return {"strides": [self.random.randint(1, size) for size in kernel], "auto_pad": mode}
        explicit = {"strides": self.numbers(1, 3), "pads": [self.random.randrange(size) for size in kernel * 2]}
        return explicit | ({"dilations": self.numbers(1, 2)} if dilates else {})

    def convolve(self, x):
        kernel, groups = self.numbers(1, 3), self.pick([1, 2, 4])
        return self.node("Conv", x, floats(4, 4 // groups, *kernel), floats(4), group=groups, **self.window(kernel))

    def transposed(self, x):
        kernel, groups = self.numbers(1, 4), self.pick([1, 2, 4])
        window = self.window(kernel)
        extra = (
            {"output_padding": [self.random.randrange(each) for each in window["strides"]]} if "pads" in window else {}
        )
        return self.node("ConvTranspose", x, floats(4, 4 // groups, *kernel), group=groups, **window, **extra)

    def pool(self, x):
        kernel, is_max = self.numbers(1, 3), self.pick([True, False])
        x = self.node("Tile", x, [1, 1, 2, 2]) if len(self.images) > 1 else x  # so that a window always fits
        attributes = self.window(kernel, dilates=not is_max and self.opset >= 19)
        attributes |= {"ceil_mode": self.pick([0, 1])} if self.opset >= 10 and "pads" in attributes else {}
        attributes |= {} if is_max else {"count_include_pad": self.pick([0, 1])}
        return self.node("MaxPool" if is_max else "AveragePool", x, kernel_shape=kernel, **attributes)

    def pad(self, x):
        mode = self.pick(["constant", "reflect", "edge", *["wrap"] * (self.opset >= 19)])
        pads = [each for _ in range(2) for each in (0, 0, *self.numbers(-(mode == "constant"), 2))]
        if self.opset < 11:
            return self.node("Pad", x, mode=mode, pads=pads, value=0.5)
        return self.node("Pad", x, self.node("Cast", np.float32(pads), to=7), np.float32(0.5), mode=mode)

    def slice(self, x):
        axis, step = self.pick([2, 3]), self.pick([1, 2, 3, -1, -2]) if self.opset >= 10 else 1
        bounds = [self.pick([0, 1, 2, -4, -99, FIRST]), self.pick([-1, -2, 5, 99, 2**31 - 1, LAST])]
        if self.opset < 10:
            return self.node("Slice", x, starts=bounds[:1], ends=bounds[1:], axes=[axis])
        start, end = bounds if step > 0 else bounds[::-1]
        return self.node("Slice", x, [start], [end], [axis], [step])

    def regroup(self, x):
        return self.pick(
            [
                lambda: self.node("Transpose", x, perm=[0, 1, 3, 2]),
                lambda: self.node("Tile", x, [1, 1, *self.numbers(1, 2)]),
                lambda: self.node("Concat", x, self.node("Neg", x), axis=self.pick([0, 2, 3])),
                lambda: self.node("DepthToSpace", self.node("Concat", x, x, x, x, axis=1), blocksize=2),
                lambda: self.node("Gather", x, [-1, 0, 0], axis=self.pick([2, 3])),
            ]
        )()

    def reduce(self, x):
        operator = self.pick(["ReduceMean", "ReduceMax", "ReduceL2", "Softmax", "LogSoftmax"])
        axes = self.random.sample(range(4), self.pick([1, 2]))
        if operator.endswith("oftmax"):
            return self.node(operator, x, axis=axes[0])
        return self.node(
            "Sub", x, self.node(operator, x, axes) if self.opset >= 18 else self.node(operator, x, axes=axes)
        )

    def resized(self, x, scales, *sizes, modes=("nearest", "linear", "cubic")):
        attributes = {
            "mode": self.pick(modes),
            "coordinate_transformation_mode": self.pick(["half_pixel", "pytorch_half_pixel", "asymmetric"]),
            "nearest_mode": self.pick(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
        }
        return self.node("Resize", x, np.float32([]), np.float32(scales), *sizes, **attributes)

    def resize(self, x):
        return self.resized(x, [1, 1, self.pick([0.5, 2, 4]), self.pick([0.5, 2])])

    def resize_like(self, x):
        """Which pixel is nearest at a tie depends on ONNX Runtime's rounding, unless the ratio is a power of two."""
        if self.pick([True, False]):
            return self.resized(x, [], self.node("Mul", self.node("Shape", x), [1, 1, 2, 4]))
        own, other = self.node("Shape", x), self.node("Shape", self.pick(self.images))
        sizes = self.node("Concat", self.node("Slice", own, [0], [2]), self.node("Slice", other, [2], [4]), axis=0)
        return self.resized(x, [], sizes, modes=("linear",))

    def round_up(self, x):
        shape, multiples = self.node("Shape", x), [1, 1, *self.numbers(2, 4)]
        if self.pick([True, False]):
            after = self.node("Mod", self.node("Neg", shape), multiples)
        else:
            steps = self.node("Ceil", self.node("Div", self.node("Cast", shape, to=1), np.float32(multiples)))
            after = self.node("Sub", self.node("Mul", self.node("Cast", steps, to=7), multiples), shape)
        return self.node("Pad", x, self.node("Concat", [0] * 4, after, axis=0))

    def fold(self, x):
        swapped = self.node("Gather", self.node("Shape", x), [0, 1, 3, 2])
        flat = self.node("Transpose", self.node("Reshape", x, [0, 2, -1]), perm=[0, 2, 1])
        return self.node("Reshape", flat, swapped)


def check(seed, make_runner):
    """Returns at how many shapes it could be checked: those that leave every step some elements."""
    chain, checked = Chain(seed), 0
    run = make_runner(imported(chain.model))
    for name in chain.images[1:-1]:
        chain.model.graph.output.add(name=name)
    for shape in SHAPES:
        inputs = {"x": floats(*shape)}
        try:
            expected = onnx_runtime(chain.model, inputs)
        except Exception:  # its errors share no base class
            continue
        if all(each.size for each in expected.values()):
            last = chain.images[-1]
            assert_close(run(inputs), {last: expected[last]}, note=f"{chain.lines} {shape}")
            checked += 1
    return checked


def test_imported_chains():
    assert sum(check(seed, lambda graph: lambda x: evaluate_graph(graph, x)) for seed in range(100)) > 300


@pytest.mark.parametrize("seed", range(100, 106))
def test_compiled_chains(seed):
    assert check(seed, lambda graph: Built(compile_graph(graph, TargetOptions())).load().run)
