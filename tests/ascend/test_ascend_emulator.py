"""Planted faults: the emulator must reject each, or its passing a kernel would mean little."""

import re
from dataclasses import replace

import buildsys_runtime
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.recipe.options import TilingRule
from tests.support import Built, Case

# Small tiles, so that every core takes several tasks and every loop turns more often than it has buffers.
GEMM = Case("(float16[1000, 200] x, float16[200, 16] w) => (float16[1000, 16] y) { y = MatMul(x, w) }")
GEMM_RULE = TilingRule("MatMul", TileRequest(m=16, n=16, k=64, inner={"k": 32}))
SOFTMAX = Case("(float16[300, 50] x) => (float16[300, 50] y) { y = Softmax(x) }")
SOFTMAX_RULE = TilingRule("Softmax", TileRequest(vec=(2, 64)))
KERNELS = {"gemm": (GEMM, GEMM_RULE), "softmax": (SOFTMAX, SOFTMAX_RULE)}
SYNCHRONISATION = re.compile(r"(?:set_flag|wait_flag|pipe_barrier)\(.*\);")


def edited(built, edit):
    sources = {name: edit(text) if name.endswith(".cpp") else text for name, text in built.executable.sources.items()}
    assert sources != built.executable.sources
    return Built(replace(built.executable, sources=sources))


@pytest.mark.parametrize("chip", ["a2", "a5"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_every_flag_and_barrier_is_needed(kernel, chip, monkeypatch):
    case, rule = KERNELS[kernel]
    lines = []

    def make_removable(match):
        lines.append(match[0])
        return f'if (!strstr(getenv("REMOVED"), " {len(lines) - 1} ")) {match[0]}'

    # One compilation serves for all: the environment says which lines to leave out.
    built = edited(
        case.build(arch=f"ascend:{chip}", tiling=(rule,)),
        lambda text: "#include <stdlib.h>\n#include <string.h>\n" + SYNCHRONISATION.sub(make_removable, text),
    )
    monkeypatch.setenv("REMOVED", "")
    case.check(built)
    assert len(lines) >= 16

    pairs = {}
    for number, line in enumerate(lines):
        if pipes := re.search(r"_flag\((\w+, \w+)", line):
            pairs.setdefault(pipes[1], []).append(number)
    # Taking out all flags between two pipes leaves none unpaired, so only a check of the accesses can notice.
    removals = [([number], "hazard|flag") for number in range(len(lines))]
    removals += [(numbers, "hazard|set twice") for numbers in pairs.values()]
    inputs = case.inputs({})
    with built.load() as model:
        for numbers, message in removals:
            monkeypatch.setenv("REMOVED", f" {' '.join(map(str, numbers))} ")
            with pytest.raises(buildsys_runtime.Error, match=message):
                model.run(inputs)
                pytest.fail(f"nothing missed line {numbers}: {lines[numbers[0]]}")


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"(tile0\()\d+", r"\g<1>190000", "ends at byte .* of UB"),
        (r"(tile0\(\d+)", r"\1 + 4", "misaligned"),
        (r"TEXPANDS\(.*-INFINITY\);", "", "unwritten bytes of UB"),
        (r"UbTile<float,", "UbTile<int32_t,", "lacks this type"),
        (r"&arguments.tensor0\[", "&arguments.tensor0[99999999 + ", "global memory are out of bounds"),
        (r"&arguments.tensor1\[[^\]]*", "&arguments.tensor1[0", "that core 0 has written"),
        (r"(set_flag\(PIPE_MTE2.*)", r"\1 \1", "set twice"),
        (r"(  run_core\(.*)", r"\1 set_flag(PIPE_S, PIPE_V, 5);", "left set"),
        (r"(  run_core\(.*)", r"wait_flag(PIPE_S, PIPE_V, 5); \1", "nothing sets"),
    ],
)
def test_planted_fault(pattern, replacement, message):
    built = edited(
        SOFTMAX.build(arch="ascend:a2", tiling=(SOFTMAX_RULE,)), lambda text: re.sub(pattern, replacement, text)
    )
    with pytest.raises(buildsys_runtime.Error, match=message):
        SOFTMAX.check(built)


def test_a_tile_of_rows_stays_in_l1_for_several_tiles_of_columns():
    case = Case("(float[40, 64] x) => (float[40, 700] y) { y = MatMul(x, w) }", {"w": (64, 700)})
    built = case.build(arch="ascend:a2", precision=DType.FLOAT16)
    (source,) = (text for name, text in built.executable.sources.items() if name.startswith("cube"))
    before, inside = source.split("for (index_t column_turn")
    assert (before.count("TLOAD"), inside.count("TLOAD")) == (1, 1)
    case.check(built)


@pytest.mark.parametrize("buffers", [1, 3])
def test_buffers_sets_the_copies_of_each_loaded_tile(buffers):
    rule = TilingRule("MatMul", replace(GEMM_RULE.request, buffers=buffers))
    built = GEMM.build(arch="ascend:a2", tiling=(rule,))
    copies = set(re.findall(r"l1_\d+\(modulo\(step, (\d)", "".join(built.executable.sources.values())))
    assert copies == ({"3"} if buffers == 3 else set())
    GEMM.check(built)
