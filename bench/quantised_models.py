"""The models of `bench.quantised_gemms`, with seeded random weights."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import onnx

# Llama-3.1-8B's GEMMs, as (K, N).
LAYER = {"qkv": (4096, 6144), "out": (4096, 4096), "gate": (4096, 14336), "up": (4096, 14336), "down": (14336, 4096)}
MOST_ROWS = 4096


def _model(text: str, tables: dict[str, Any]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]> model {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in tables.items())
    return model


def four_bit_tables(name: str, block: int) -> tuple[Any, Any, Any]:
    """`MatMulNBits`' weights, scales and zero points, which are 7 or 8."""
    (depth, columns), random = LAYER[name], np.random.default_rng(list(LAYER).index(name))
    fields = random.integers(0, 256, (columns, depth // block, block // 2), np.uint8)
    scales = (random.uniform(0.15, 0.25, fields.shape[:2]) / depth**0.5).astype("e")
    return fields, scales, random.choice(np.uint8([0x77, 0x78, 0x87, 0x88]), (columns, depth // block // 2))


def dequantised(name: str, block: int) -> Any:
    """[N, K] in float32."""
    fields, scales, zeros = four_bit_tables(name, block)
    fields, zeros = (np.stack([x & 15, x >> 4], -1).reshape(*scales.shape, -1).view(np.int8) for x in (fields, zeros))
    return ((fields - zeros) * scales.astype("f")[..., None]).reshape(len(scales), -1)


def layer(block: int, is_quantised: bool) -> onnx.ModelProto:
    """A layer's GEMMs in a row, with its gate and residuals. The queries stand in for attention's result."""
    tables: dict[str, Any] = {"first": np.int64([0]), "end": np.int64([LAYER["out"][0]]), "axis": np.int64([1])}

    def gemm(name: str, x: str) -> str:
        if not is_quantised:
            tables[f"{name}_w"] = dequantised(name, block).astype("e")
            return f"{name} = Gemm<transB = 1>({x}, {name}_w)"
        tables.update(zip((f"{name}_w", f"{name}_s", f"{name}_z"), four_bit_tables(name, block), strict=True))
        sizes = f"K = {LAYER[name][0]}, N = {LAYER[name][1]}, bits = 4, block_size = {block}"
        return f"{name} = com.microsoft.MatMulNBits<{sizes}>({x}, {name}_w, {name}_s, {name}_z)"

    text = f"""(float16[rows, {LAYER["qkv"][0]}] x) => (float16[rows, {LAYER["down"][1]}] y) {{
        {gemm("qkv", "x")}  q = Slice(qkv, first, end, axis)  {gemm("out", "q")}  h = Add(out, x)
        {gemm("gate", "h")}  s = Sigmoid(gate)  silu = Mul(gate, s)  {gemm("up", "h")}  m = Mul(silu, up)
        {gemm("down", "m")}  y = Add(down, h)
    }}"""
    return _model(text, tables)


def fp8_numbers(rows: int, depth: int, seed: int) -> Any:
    numbers = np.random.default_rng(0).standard_normal(4096, np.float32).astype(ml_dtypes.float8_e4m3fn)
    return numbers[np.random.default_rng(seed).integers(0, len(numbers), (rows, depth), np.uint16)]


def fp8_gemm(rows: int, columns: int, depth: int) -> onnx.ModelProto:
    """Its input is in fp8 already, as that of `torch._scaled_mm` is."""
    text = f"""(float8e4m3fn[{rows}, {depth}] x) => (float16[{rows}, {columns}] y) {{
        a = DequantizeLinear(x, scale)  b = DequantizeLinear(w, scale)
        product = Gemm<transB = 1>(a, b)  y = Cast<to = 10>(product)
    }}"""
    return _model(text, {"w": fp8_numbers(columns, depth, 1), "scale": np.float32(0.125)})
