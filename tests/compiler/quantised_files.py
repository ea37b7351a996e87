"""GEMMs and embeddings as quantised files spell them."""

import ml_dtypes
import numpy as np

from tests.cases import each, integers
from tests.support import Case


def _tables(depth, columns, bits, block, zeros, seed=0):
    random, blocks = np.random.default_rng(seed), -(-depth // block)
    tables = {
        "w": random.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8),
        "s": (random.uniform(-1, 1, (columns, blocks)) / 2**bits).astype("f"),
    }
    if zeros == "packed":
        tables["z"] = random.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8)
    elif zeros == "float":
        tables["z"] = random.uniform(0, 2**bits - 1, (columns, blocks)).astype("f")
    return tables


def _n_bits(depth, columns, bits, block, level=0):
    return f"com.microsoft.MatMulNBits<K={depth}, N={columns}, bits={bits}, block_size={block}, accuracy_level={level}>"


def n_bits(depth, columns, *rows, bits=4, block=32, zeros=None, level=0):
    """`zeros` is None, "packed" or "float"."""
    text = f"""(float[rows, {depth}] x, float[rows, {columns}] skip) => (float[rows, {columns}] y) {{
        product = {_n_bits(depth, columns, bits, block, level)}(x, w, s{", z" * bool(zeros)})
        biased = Add(product, b)  y = Add(biased, skip)
    }}"""
    return Case(text, _tables(depth, columns, bits, block, zeros) | {"b": (columns,)}, each("rows", *rows))


def three_heads(depth, *rows):
    """Two that can be merged, though only one has zero points, and one of other bits."""
    text = f"""(float[rows, {depth}] x) => (float[rows, 96] y) {{
        q = {_n_bits(depth, 48, 4, 32)}(x, w0, s0, z0)  k = {_n_bits(depth, 16, 4, 32)}(x, w1, s1)
        v = {_n_bits(depth, 32, 8, 32)}(x, w2, s2)  y = Concat<axis = 1>(q, k, v)
    }}"""
    parts = (_tables(depth, 48, 4, 32, "packed"), _tables(depth, 16, 4, 32, None, 1), _tables(depth, 32, 8, 32, None))
    return Case(text, {f"{k}{n}": v for n, part in enumerate(parts) for k, v in part.items()}, each("rows", *rows))


def gated(depth, columns, *rows):
    text = f"""(float[rows, {depth}] x) => (float[rows, {columns}] y) {{
        gate = {_n_bits(depth, columns, 4, 32)}(x, w0, s0, z0)  up = {_n_bits(depth, columns, 4, 32)}(x, w1, s1)
        s = Sigmoid(gate)  silu = Mul(gate, s)  y = Mul(silu, up)
    }}"""
    parts = (_tables(depth, columns, 4, 32, "packed"), _tables(depth, columns, 4, 32, None, 1))
    return Case(text, {f"{k}{n}": v for n, part in enumerate(parts) for k, v in part.items()}, each("rows", *rows))


def tied(depth, words, *rows):
    """As onnxruntime-genai's builder shares an embedding with the head."""
    text = f"""(int64[rows] ids) => (float[rows, {words}] y) {{
        table = Reshape(w, flat)
        x = com.microsoft.GatherBlockQuantized<bits = 4, block_size = 32>(table, ids, s, z)
        y = {_n_bits(depth, words, 4, 32)}(x, w, s, z)
    }}"""
    weights = _tables(depth, words, 4, 32, "packed") | {"flat": integers(words, depth // 2)}
    return Case(text, weights, each("rows", *rows), integers_below=words)


def dequantised(depth, columns, *rows, block=0):
    """Blocks of int4 along K, or with no `block` int8 by column, under an embedding of the same kind."""
    random, dtype, half = np.random.default_rng(0), ml_dtypes.int4 if block else np.int8, 8 if block else 128
    shape = (depth // block, columns) if block else (columns,)
    text = f"""(int64[rows] ids) => (float[rows, {columns}] y) {{
        table = DequantizeLinear<axis = 0>(e, t)  x = Gather(table, ids)
        weights = DequantizeLinear<axis = {0 if block else 1}, block_size = {block}>(w, s, z)  y = MatMul(x, weights)
    }}"""
    weights = {
        "e": random.integers(-128, 128, (50, depth), np.int8),
        "t": random.uniform(0, 0.01, 50).astype("f"),
        "w": random.integers(-half, half, (depth, columns)).astype(dtype),
        "s": random.uniform(0, 1 / half, shape).astype("f"),
        "z": random.integers(-half, half, shape).astype(dtype),
    }
    return Case(text, weights, each("rows", *rows), integers_below=50, opset=21)


def bitsandbytes(depth, columns, *rows, kind=1):
    random = np.random.default_rng(0)
    text = f"""(float[rows, {depth}] x) => (float[rows, {columns}] y) {{
        y = com.microsoft.MatMulBnb4<K = {depth}, N = {columns}, block_size = 64, quant_type = {kind}>(x, w, s)
    }}"""
    size = depth * columns
    weights = {"w": random.integers(0, 256, size // 2, np.uint8), "s": random.uniform(0, 1, size // 64).astype("f")}
    return Case(text, weights, each("rows", *rows))


def stored_bytes(graph):
    return sum(value.data.nbytes for value in graph.consumers if value.data is not None)


def formats(graph):
    found = (getattr(node, "weight_format", None) for node in graph.nodes)
    return [(each.name, each.block) for each in found if each]
