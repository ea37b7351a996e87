"""Seeded random graphs: fused against the reference, so that fusion cannot fit only the models it was written for."""

import os
import random

import numpy as np
import pytest

from buildsys.recipe.options import Fusion
from tests.cases import each, integers
from tests.support import Case

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", "12")))


class Grower:
    """Adds random nodes to a graph whose tensors are all [n, ...], with `n` symbolic."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.weights = [], {}
        self.shapes = {"x": tuple(self.random.choice([2, 3, 4, 6, 8, 17]) for _ in range(self.random.randint(1, 3)))}

    def weight(self, shape_or_data):
        self.weights[name := f"w{len(self.weights)}"] = shape_or_data
        return name

    def add(self, call, shape):
        self.lines.append(f"t{len(self.lines)} = {call}")
        self.shapes[name := f"t{len(self.lines) - 1}"] = tuple(shape)
        return name

    def grow(self):
        choice = self.random.choice
        source = choice(list(self.shapes)[-3:])
        steps = [self.unary, self.binary, self.binary, self.transpose, self.reshape, self.reduce, self.normalise]
        choice([*steps, self.matmul, self.slice, self.concat, self.convolve])(source, self.shapes[source])

    def unary(self, source, shape):
        self.add(f"{self.random.choice(['Relu', 'Tanh', 'Neg', 'Abs', 'Sigmoid', 'Erf'])}({source})", shape)

    def binary(self, source, shape):
        fitting = [
            n
            for n, s in self.shapes.items()
            if len(s) == len(shape) and all(a in (1, b) for a, b in zip(s, shape, strict=True))
        ]
        constant = tuple(self.random.choice([1, extent]) for extent in shape)
        other = self.random.choice(fitting) if self.random.random() < 0.7 else self.weight(constant)
        self.add(f"{self.random.choice(['Add', 'Mul', 'Max'])}({source}, {other})", shape)

    def transpose(self, source, shape):
        order = self.random.sample(range(len(shape)), len(shape))
        self.add(f"Transpose<perm = {[0, *(axis + 1 for axis in order)]}>({source})", [shape[axis] for axis in order])

    def reshape(self, source, shape):
        size, new = int(np.prod(shape)), []
        for _ in range(self.random.randint(0, 2)):
            new.append(self.random.choice([d for d in range(1, size + 1) if size % d == 0]))
            size //= new[-1]
        self.add(f"Reshape({source}, {self.weight(integers(0, *new, size))})", [*new, size])

    def reduce(self, source, shape):
        axes = self.random.sample(range(len(shape)), self.random.randint(1, len(shape)))
        operator = self.random.choice(["ReduceMean", "ReduceMax", "ReduceL1"])
        reduced = [1 if axis in axes else extent for axis, extent in enumerate(shape)]
        result = self.add(f"{operator}({source}, {self.weight(integers(*(axis + 1 for axis in axes)))})", reduced)
        self.add(f"Add({source}, {result})", shape)

    def normalise(self, source, shape):
        self.add(f"Softmax<axis = {self.random.randint(1, len(shape))}>({source})", shape)

    def matmul(self, source, shape):
        if len(shape) > 1 and self.random.random() < 0.4:
            order = [*range(len(shape) - 1), len(shape), len(shape) - 1]
            flipped = self.add(f"Transpose<perm = {order}>({source})", [*shape[:-2], shape[-1], shape[-2]])
            scores = self.add(f"MatMul({source}, {flipped})", [*shape[:-1], shape[-2]])
            axis = self.random.choice([-1, -1, -2])  # the last is a near miss of attention
            weights = self.add(f"Softmax<axis = {axis}>({scores})", self.shapes[scores])
            self.add(f"MatMul({weights}, {source})", shape)
        else:
            width = self.random.choice([1, 5, 16, shape[-1]])
            self.add(f"MatMul({source}, {self.weight((shape[-1], width))})", [*shape[:-1], width])

    def slice(self, source, shape):
        axis = self.random.randrange(len(shape))
        start, step = self.random.randrange(shape[axis]), self.random.choice([1, 2])
        operands = ", ".join(self.weight(integers(value)) for value in (start, 99999, axis + 1, step))
        self.add(
            f"Slice({source}, {operands})", [*shape[:axis], len(range(start, shape[axis], step)), *shape[axis + 1 :]]
        )

    def concat(self, source, shape):
        other = self.random.choice([name for name, each_shape in self.shapes.items() if each_shape == shape])
        axis = self.random.randrange(len(shape))
        self.add(f"Concat<axis = {axis + 1}>({source}, {other})", [*shape[:axis], 2 * shape[axis], *shape[axis + 1 :]])

    def convolve(self, source, shape):
        if len(shape) > 1:
            filters, taps, spatial = self.random.choice([3, 8]), self.random.choice([1, 3]), len(shape) - 1
            weight = self.weight((filters, shape[0], *[taps] * spatial))
            self.add(f"Conv<pads = {[taps // 2] * 2 * spatial}>({source}, {weight})", [filters, *shape[1:]])


def random_case(seed):
    grower = Grower(seed)
    while len(grower.lines) < 12:
        grower.grow()
    names = list(grower.shapes)[1:]
    outputs = dict.fromkeys([names[-1], *grower.random.sample(names, 2)])

    def declare(name):
        return f"float[n, {', '.join(map(str, grower.shapes[name]))}] {name}"

    text = f"({declare('x')}) => ({', '.join(map(declare, outputs))}) {{\n" + "\n".join(grower.lines) + "\n}"
    return Case(text, grower.weights, each("n", 3, 1, 7))


@pytest.mark.parametrize("seed", SEEDS)
def test_fused(seed):
    case = random_case(seed)
    case.check(case.build())


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_unfused(seed):
    case = random_case(seed)
    case.check(case.build(fusion=Fusion(depth=False)))
