"""One resident kernel gives what separate launches do."""

import numpy as np
import pytest

from buildsys.bundle.reader import read_manifest
from buildsys.frontend import import_model
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, extent_of
from buildsys.ir.symbolic import evaluate
from buildsys.passes.dump import Dump
from buildsys.passes.execute.bands import find_bands
from buildsys.passes.order import lower, lower_to_tiles
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import Dimension, Interface, TargetOptions
from buildsys.targets import find_target
from fuzz.trials import draw_trial
from tests.cases import CASES, each, integers
from tests.compiler.test_unrolling import SPELLED_OUT
from tests.cuda.devices import OnBestDevice, working_kernels
from tests.steering.test_rules import branches
from tests.support import Case

ENCODER = CASES["attention_masked_by_the_lowest_float"]
WITH_EMPTY_SUBGRIDS = Case(
    """(float[n, 64] x, float[40, 64] z) => (float[n, 64] y, float[40, 64] v) {
         a = MatMul(z, w)  b = MatMul(a, w)  c = MatMul(x, w)  y = MatMul(c, w)  d = MatMul(b, w)  v = Softmax(d)
       }""",
    {"w": (64, 64)},
    each("n", 150, 0, 7),
)
SELECTING = Case(
    "(float[50] x) => (float[1, k] y) { r = Relu(x)  i = NonZero(r)  f = Cast<to = 1>(i)  y = Softmax(f) }"
)
FEW_QUERIES = Case(
    """(float[2, 4, m, 16] q, float[2, 4, 16, n] k, float[2, 4, n, 16] v) => (float[2, 4, 1, 16] y) {
         s = MatMul(q, k)  p = Softmax(s)  o = MatMul(p, v)  y = ReduceMax(o, axes)
       }""",
    {"axes": integers(2)},
    tuple({"m": m, "n": n} for m, n in ((8, 200), (1, 11), (4, 700), (0, 5), (5, 1))),
)
MODELS = {
    "encoder": ENCODER,
    "residual": CASES["residual_network"],
    "branches": branches(3),
    "empty": WITH_EMPTY_SUBGRIDS,
    "loop": SPELLED_OUT,
    "measured": SELECTING,
}


@pytest.mark.parametrize("name", MODELS)
def test_every_mode_gives_the_same_bits_on_the_cpu(name):
    """More threads than cores, so that tasks are held up at random."""
    case = MODELS[name]
    apart, stitched = (
        case.build(stitch="off"),
        case.build(stitch="persistent", workspace=0 if name == "empty" else 1 << 20),
    )
    assert set(stitched.templates) == {"zero_counters", "persistent"}
    with apart.load(threads=1) as one, stitched.load(threads=7) as many:
        for inputs in map(case.inputs, case.shapes):
            expected = one.run(inputs)
            for _ in range(20):
                np.testing.assert_equal(many.run(inputs), expected)


@pytest.mark.parametrize("name", ["encoder", "empty", "branches"])
def test_on_cuda(name):
    options = TargetOptions("cuda:sm_90a", DType.FLOAT16, stitch="persistent")
    built = OnBestDevice(compile_graph(MODELS[name].graph(), options))
    assert working_kernels(built) == ["zero_counters", "persistent"]
    MODELS[name].check(built)


def test_attention_of_few_queries_on_the_cpu():
    """A launch of its own splits the keys, through memory that all the pool's threads share."""
    built = FEW_QUERIES.build(stitch="persistent")
    (attention,) = (each for each in built.executable.kernels.values() if each.name.startswith("attention"))
    assert attention.record.few.most_pieces == 1
    FEW_QUERIES.check(built, threads=5)


@pytest.mark.parametrize("arch", ["cpu", "cuda:sm_90a"])
def test_an_encoder_waits_band_by_band(arch):
    options = TargetOptions(arch, DType.FLOAT16, stitch="persistent")
    kernels = lower(ENCODER.graph(), find_target(arch), options, Dump(None, "")).kernels
    (tables,) = (each.record.tables for name, each in kernels.items() if name.startswith("persistent"))
    assert any(wait.own_elements for wait in tables.waits)


def test_the_manifest_counts_the_launches_that_run():
    case = Case(
        "(float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w)  y = MatMul(a, w) }",
        {"w": (64, 64)},
        each("n", 1, 4096),
    )
    built = case.build(arch="cuda:sm_90a", precision=DType.FLOAT16, stitch="persistent")
    target = read_manifest(built.path)["targets"]["cuda:sm_90a"]
    assert target["launches"] == 2 < len(target["steps"])


@pytest.mark.parametrize("arch", ["vulkan", "ascend:a2"])
def test_other_targets_build_a_graph_and_say_so(arch, caplog):
    built = Case("(float[9] x) => (float[9] y) { y = Neg(x) }").build(arch=arch, stitch="persistent")
    assert built.executable.stitch == "graph" and f"{arch} has no persistent kernel" in caplog.text


def test_a_band_touches_only_the_elements_that_it_claims():
    """Lists every access of every point, which the proof does not."""
    checked = 0
    graphs = [case.graph() for case in (ENCODER, CASES["residual_network"], WITH_EMPTY_SUBGRIDS)]
    for trial in (draw_trial("cpu", seed) for seed in range(20)):
        dims = {
            name: Dimension(each["min"], each.get("max", 999), each["typical"]) for name, each in trial.dims.items()
        }
        graphs.append(import_model(trial.graph.model(), Interface(dims=dims)))
    for graph in graphs:
        tiles = lower_to_tiles(graph, find_target("cpu"), TargetOptions(), Dump(None, ""))
        for group, bands in ((g, find_bands(g, g.variants[-1].schedule)) for g in tiles.groups):
            if not bands:
                continue
            program, dimensions = group.program, tiles.source.dimensions
            sizes = bind(program.sizes, (dimensions[symbol] for symbol in group.dimensions))
            accesses = [
                *(load for region in program.regions.values() for load in region.loads),
                *program.regions["store"].stores,
            ]
            is_batched = "batch" in program.axes and program.extent("batch") != 1
            leading = program.axes["batch" if is_batched else "row"].symbol
            for access in (access for access in accesses if group.arguments[access.parameter] in bands.elements):
                axes = list({leading, *access.offset.symbols} - sizes.keys())
                points = dict(
                    zip(axes, np.indices([evaluate(extent_of(a), sizes) for a in axes], sparse=True), strict=True)
                )
                height = evaluate(extent_of(leading), sizes) // evaluate(bands.count, dimensions)
                band = points[leading] // (height if is_batched else group.variants[-1].schedule.tile["row"])
                share = evaluate(bands.elements[group.arguments[access.parameter]], dimensions)
                assert (evaluate(access.offset, sizes | points) // share == band).all()
                checked += 1
    assert checked > 20
