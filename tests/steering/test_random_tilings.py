"""Random rules, on shapes that leave tails. Those that a target refuses are drawn again."""

import json
import os
import random

import pytest

from buildsys import BuildError
from tests.steering.recipes import checked, groups_of
from tests.support import Case

SEEDS = range(int(os.environ.get("BUILDSYS_TEST_TILINGS", 2)))


def sides(generator):
    def side(*sizes):
        size = generator.choice(sizes)
        return [generator.choice([4, 16, 32, 64]), size] if generator.random() < 0.2 else size

    found = {"m": side(7, 16, 48, 64, 128), "n": side(16, 48, 64, 128, 192), "k": side(16, 32, 64, 128, 256)}
    return {key: size for key, size in found.items() if generator.random() < 0.8}


def extras(generator):
    found = {
        "buffers": generator.randint(1, 4),
        "l1_reuse": generator.randint(1, 3),
        "split_k": generator.randint(2, 3),
    }
    return {key: value for key, value in found.items() if generator.random() < 0.4}


def product(generator):
    depth, columns = generator.choice([40, 104, 203]), generator.choice([72, 131, 264])
    text = f"(float[rows, {depth}] x) => (float[rows, {columns}] y) {{ p = MatMul(x, w)  y = Add(p, b) }}"
    case = Case(text, {"w": (depth, columns), "b": (columns,)}, ({"rows": 131}, {"rows": 1}))
    return case, lambda: {"match": "p", "cube": sides(generator), **extras(generator)}


def convolution(generator):
    channels, stride = generator.choice([5, 16, 24]), generator.choice([1, 1, 2])
    text = f"""(float[batch, {channels}, 7, 11] x) => (float[batch, 70, h, w] y) {{
        y = Conv<pads = [1, 0, 1, 1], strides = [{stride}, {stride}]>(x, f)
    }}"""
    case = Case(text, {"f": (70, channels, 3, 3)}, ({"batch": 3}, {"batch": 1}))
    algorithm = generator.choice(["implicit", "im2col", *["winograd"] * (stride == 1)])
    return case, lambda: {"match": "y", "conv": {"algorithm": algorithm, **sides(generator)}, **extras(generator)}


def attention(generator):
    text = """(float[2, n, 24] q, float[2, 24, n] k, float[2, n, 24] v) => (float[2, n, 24] y) {
        s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v)
    }"""
    sizes = [8, 16, 32, 48, 64, 128]
    case = Case(text, {}, ({"n": 133}, {"n": 5}))
    return case, lambda: {"match": "p", "attention": {key: generator.choice(sizes) for key in ("queries", "keys")}}


def vector(generator):
    operator, columns = generator.choice(["Exp", "Softmax"]), generator.choice([61, 200])
    case = Case(f"(float[n, {columns}] x) => (float[n, {columns}] y) {{ y = {operator}(x) }}", {}, ({"n": 19},))
    return case, lambda: {"match": "y", "vec": [generator.randint(1, 9), generator.choice([3, 50, 64, 256])]}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", [product, convolution, attention, vector])
def test_a_random_legal_tiling_keeps_the_answer(family, seed, arch):
    case, draw = family(random.Random(f"{arch} {seed}"))
    for _ in range(300):
        settings = f"tiling: [{json.dumps(draw())}]"
        try:
            groups_of(case, arch, settings)
        except BuildError as error:
            assert "r.yaml:" in str(error)
        else:
            print(settings)
            checked(case, arch, settings)
            return
    pytest.fail("no rule was legal")
