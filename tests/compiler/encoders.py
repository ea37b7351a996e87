"""A small masked encoder, with the ways in which real ones use positions."""

import numpy as np
import onnx

from buildsys.frontend import import_model
from buildsys.frontend.reference import Reference
from buildsys.recipe.options import Dimension, Interface
from tests.support import Case

WIDTH, LONGEST = 32, 300
_INTEGERS = {"zero": 0, "one": 1, "a0": [0], "a1": [1], "a2": [2], "a12": [1, 2], "reach": 5, "last": -1}
_INTEGERS |= {"heads": [0, 0, 2, 16], "joined": [0, 0, WIDTH], "flat": [-1, WIDTH]}
_WEIGHTS = {name: np.array(value) for name, value in _INTEGERS.items()}
_WEIGHTS |= {name: np.array(value, np.float32) for name, value in {"unit": 1, "nought": 0, "lowest": -3e38}.items()}
_WEIGHTS |= {"words": (50, WIDTH), "places": (LONGEST, WIDTH), "buckets": (2 * LONGEST,), "gain": (WIDTH,)}
_WEIGHTS |= {name: (WIDTH, WIDTH) for name in ("wq", "wk", "wv", "wo")} | {"classes": (WIDTH, 1), "taps": (32, 32, 3)}

_START = """
    shape = Shape(input_ids)  length = Gather(shape, one)  position = Range(zero, length, one)
    column = Unsqueeze(position, a1)  distance = Sub(position, column)
    real = Cast<to = 1>(attention_mask)  padded = Sub(unit, real)  hiding = Mul(padded, lowest)
    key_mask = Unsqueeze(hiding, a12)  embedded = Gather(words, input_ids)"""
_PLAIN = "x0 = Identity(embedded)"
_KEYS_ONLY = "bias = Identity(key_mask)"
POSITIONS = {
    "absolute": f"placed = Gather(places, position)  x0 = Add(embedded, placed)  {_KEYS_ONLY}",
    "counted": f"""count = CumSum(attention_mask, one)  before = Sub(count, one)  placed = Gather(places, before)
        x0 = Add(embedded, placed)  {_KEYS_ONLY}""",
    "rotary": f"angle = Cast<to = 1>(column)  turn = Cos(angle)  x0 = Mul(embedded, turn)  {_KEYS_ONLY}",
    "relative": f"{_PLAIN}  learnt = Gather(buckets, distance)  bias = Add(learnt, key_mask)",
    "window": f"{_PLAIN}  far = Abs(distance)  near = Less(far, reach)  bias = Where(near, key_mask, lowest)",
    "causal": f"{_PLAIN}  seen = LessOrEqual(distance, zero)  bias = Where(seen, key_mask, lowest)",
    "convolved": f"""across = Transpose<perm = [0, 2, 1]>(embedded)  mixed = Conv<pads = [1, 1]>(across, taps)
        x0 = Transpose<perm = [0, 2, 1]>(mixed)  {_KEYS_ONLY}""",
    "stretched": f"size = Cast<to = 1>(length)  x0 = Div(embedded, size)  {_KEYS_ONLY}",
    "from the end": f"""left = Sub(length, position)  placed = Gather(buckets, left)  each = Unsqueeze(placed, a1)
        x0 = Mul(embedded, each)  {_KEYS_ONLY}""",
    "unmasked": f"{_PLAIN}  bias = Unsqueeze(real, a12)",
}
_LAYER = """
    q# = MatMul(x#, wq)  qh# = Reshape(q#, heads)  qt# = Transpose<perm = [0, 2, 1, 3]>(qh#)
    k# = MatMul(x#, wk)  kh# = Reshape(k#, heads)  kt# = Transpose<perm = [0, 2, 3, 1]>(kh#)
    v# = MatMul(x#, wv)  vh# = Reshape(v#, heads)  vt# = Transpose<perm = [0, 2, 1, 3]>(vh#)
    s# = MatMul(qt#, kt#)  b# = Add(s#, bias)  p# = Softmax(b#)  mixed# = MatMul(p#, vt#)
    at# = Transpose<perm = [0, 2, 1, 3]>(mixed#)  rows# = Reshape(at#, flat)  o# = Gemm(rows#, wo)
    size# = Shape(x#)  back# = Reshape(o#, size#)  sum# = Add(back#, x#)  x$ = LayerNormalization(sum#, gain)"""
ENDS = {
    "tokens": "y = Identity(x2)",
    "first": "first = Gather<axis = 1>(x2, zero)  y = MatMul(first, classes)",
    "final": "y = Gather<axis = 1>(x2, last)",
    "masked mean": """weight = Unsqueeze(real, a2)  kept = Mul(x2, weight)  total = ReduceSum<keepdims = 0>(kept, a1)
        terms = ReduceSum(real, a1)  most = Max(terms, unit)  y = Div(total, most)""",
    "scored": "y = Identity(x2)  first = Gather<axis = 1>(x2, zero)  score = ReduceMax<keepdims = 0>(first, a1)",
    "plain mean": "y = ReduceMean<keepdims = 0>(x2, a1)",
}


class Encoder:
    def __init__(self, folder, positions="absolute", end="tokens", dims=None, **interface):
        layers = "".join(_LAYER.replace("#", str(n)).replace("$", str(n + 1)) for n in range(2))
        signature = "(int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask) => (float[] y)"
        signature = signature.replace(" y)", " y, float[] score)") if end == "scored" else signature
        self.path = folder / "encoder.onnx"
        onnx.save(
            Case(f"{signature} {{ {_START} {POSITIONS[positions]} {layers} {ENDS[end]} }}", _WEIGHTS).model(), self.path
        )
        dims = {"batch": Dimension(1, 64, 4), "tokens": Dimension(1, LONGEST, 40)} | (dims or {})
        self.interface = Interface(dims=dims, **interface)
        self.graph = import_model(self.path, self.interface)

    def expected(self, inputs):
        return Reference(self.path, self.interface).run(inputs)


def batch_of(*masks):
    """Each row is given as text, such as `1101`, or as its number of real tokens."""
    rows = [[1] * each if isinstance(each, int) else list(map(int, each)) for each in masks]
    mask = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    return {"input_ids": np.random.default_rng(mask.size).integers(0, 50, mask.shape), "attention_mask": mask}


# Padding on the right and on the left, holes, and a row with no token.
AWKWARD = batch_of(19, 1, "0000111", "1100101", 0, 7)
