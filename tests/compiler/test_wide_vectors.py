"""The micro-kernels for AVX-512, VNNI, BF16 and AMX: on models of the instructions, and on this processor."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from buildsys.cache.jobs import run_jobs
from buildsys.ir.dtypes import DType
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.targets.cpu import backend
from buildsys.targets.cpu.machine import ARCHITECTURES, Architecture, Level
from buildsys.targets.cpu.toolchain import find_toolchain
from tests.cases import CASES
from tests.compiler import integer_cases, quantised_files
from tests.compiler.test_cpu_masks import constant_mask
from tests.compiler.word_cases import GEMMS, SHARED_KEYS
from tests.support import assert_close

WIDE = ("-D__AVX512F__", "-U__SSE2__", "-Wno-psabi")
DOTS = (*WIDE, "-D__AVX512VNNI__", "-D__AVX512BF16__")
MODELS = {"avx512": WIDE, "avx_vnni": ("-D__AVXVNNI__",), "avx512_bf16": DOTS, "amx": (*DOTS, "-D__AMX_TILE__")}
BF16 = {"precision": DType.BFLOAT16}
GRAPHS = {
    "attention": (CASES["attention_masked_by_infinity"], {}, ["avx512"]),
    "quantised_weights": (CASES["residual_network"], {"weight_format": "int4"}, ["avx512"]),
    "int8_convolutions": (integer_cases.CONVOLUTIONS, {}, list(MODELS)),
    "deep_int8": (integer_cases.GEMMS["deeper_than_a_tile"][1], {}, ["amx"]),
    "bf16_gemms": (GEMMS, BF16, ["avx512", "avx512_bf16", "amx"]),
    "bf16_attention": (SHARED_KEYS, BF16, ["avx512_bf16", "amx"]),
    "bf16_attention_that_skips_keys": (constant_mask(), BF16, ["amx"]),
}


def check(case, options, built, **load_options):
    """The evaluator rounds as the graph defines, but keeps attention's weights in fp32."""
    defined = case.tiles(**options).source
    with built.load(**load_options) as model:
        for inputs in map(case.inputs, case.shapes):
            assert_close(model.run(inputs), evaluate_graph(defined, inputs), "float16" if options is BF16 else "model")


@pytest.mark.parametrize(
    ("name", "level"), [(name, level) for name, (*_, levels) in GRAPHS.items() for level in levels]
)
def test_modelled_instructions_give_the_defined_answer(name, level, monkeypatch):
    case, options, _ = GRAPHS[name]
    check(case, options, build_on_models(case, level, monkeypatch, **options), threads=1)


@pytest.mark.parametrize(("level", "options"), [("avx512_bf16", {"zeros": "packed"}), ("avx_vnni", {"bits": 8})])
def test_modelled_dot_products_of_blocks_give_what_this_processor_does(level, options, monkeypatch):
    case = quantised_files.n_bits(192, 88, 11, 1, level=4, **options)
    with case.build().load() as real, build_on_models(case, level, monkeypatch).load(threads=1) as modelled:
        for inputs in map(case.inputs, case.shapes):
            assert_close(modelled.run(inputs), real.run(inputs), "float16")


def build_on_models(case, level, monkeypatch, **options):
    headers = backend.read_headers("cpu/include")
    headers["instructions.h"] = Path(__file__).with_name("modelled_instructions.h").read_text()
    monkeypatch.setattr(backend, "read_headers", lambda _: headers)
    plain = Level("baseline", (), ("-march=x86-64", *MODELS[level]))
    monkeypatch.setitem(ARCHITECTURES, "cpu", Architecture("x86_64", (plain,)))
    built = case.build(every_level=True, **options)
    assert set(MODELS[level]) <= set(built.executable.flags)
    return built


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("bf16_gemms", ["amx", "avx512_bf16", "avx512"]),
        ("bf16_attention", ["amx", "avx512_bf16", "avx512"]),
        ("int8_convolutions", ["amx", "avx512_vnni", "avx512", "avx_vnni"]),
    ],
)
def test_a_bundle_holds_the_levels_that_it_gains_by_and_runs_at_any(name, more):
    case, options, _ = GRAPHS[name]
    built, levels = case.build(every_level=True, **options), [*more, "avx2", "baseline"]
    assert [module.file for module in built.executable.modules] == [f"kernels_{level}.so" for level in levels]
    for level in levels:
        check(case, options, built, cpu_level=level)


def test_the_device_names_the_level_that_runs():
    with CASES["residual_network"].build().load() as model:
        assert model.device.split()[1].rstrip(",") in ("avx512", "avx2", "baseline")


def test_avx512_loads_each_element_of_the_left_operand_once():
    """With a load folded into each multiply-add, the micro-kernel loses a quarter of its speed."""
    architecture = ARCHITECTURES["cpu"]
    level = next(each for each in architecture.levels if each.name == "avx512")
    job = find_toolchain(None, architecture).compile_job("multiply.c", backend.read_headers("cpu/include"), level)
    (assembly,) = run_jobs([replace(job, arguments=tuple("-S" if each == "-c" else each for each in job.arguments))])
    products = [line for line in assembly.decode().splitlines() if "vfmadd" in line]
    # Blocks of one vector have nothing to share.
    assert sum("{1to16}" in line for line in products) < len(products) / 5


def test_heads_that_share_keys_share_a_task():
    (group,) = (each for each in SHARED_KEYS.tiles().groups if each.program.kind == "attention")
    assert group.variants[0].schedule.tile["batch"] == 3
    built, inputs = SHARED_KEYS.build(), SHARED_KEYS.inputs({"n": 2, "m": 275})
    check(SHARED_KEYS, {}, built)
    check(SHARED_KEYS, {}, SHARED_KEYS.build(stitch="persistent"))
    # Few queries share out the keys. Some pieces are masked altogether here, and so is one head.
    inputs["bias"][..., 40:200] = inputs["bias"][:, 4] = -np.inf
    results = []
    for threads in (1, 3):
        with built.load(threads=threads) as model:
            results += [model.run(inputs) for _ in range(3)]
    assert_close(results[0], evaluate_graph(SHARED_KEYS.tiles().source, inputs))
    assert all(np.array_equal(each["y"], results[0]["y"], equal_nan=True) for each in results)
