"""One resident kernel gives what separate launches do."""

import numpy as np
import pytest

from buildsys import BuildError
from buildsys.ir import tile
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, extent_of
from buildsys.ir.symbolic import evaluate
from buildsys.passes.execute.bands import find_bands
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import TargetOptions
from tests.cases import CASES, each
from tests.compiler.test_random_graphs import SEEDS, random_case
from tests.compiler.test_sewing import SPELLED_OUT
from tests.cuda.devices import OnBestDevice, working_kernels
from tests.steering.test_rules import branches
from tests.support import Case

ENCODER = CASES["attention_masked_by_the_lowest_float"]
WITH_EMPTY_STAGES = Case(
    """(float[n, 64] x, float[40, 64] z) => (float[n, 64] y, float[40, 64] v) {
         a = MatMul(z, w)  b = MatMul(a, w)  c = MatMul(x, w)  y = MatMul(c, w)  d = MatMul(b, w)  v = Softmax(d)
       }""",
    {"w": (64, 64)},
    each("n", 150, 0, 7),
)
SELECTING = Case(
    "(float[50] x) => (float[1, k] y) { r = Relu(x)  i = NonZero(r)  f = Cast<to = 1>(i)  y = Softmax(f) }"
)
MODELS = {
    "encoder": ENCODER,
    "residual": CASES["residual_network"],
    "branches": branches(3),
    "empty": WITH_EMPTY_STAGES,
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


@pytest.mark.parametrize("arch", ["vulkan", "ascend:a2"])
def test_other_targets_refuse(arch):
    with pytest.raises(BuildError, match=f"{arch} has no persistent kernel"):
        ENCODER.tiles(arch=arch, stitch="persistent")


def test_a_band_touches_only_the_elements_that_it_claims():
    """Lists every access of every point, which the proof does not."""
    checked = 0
    for case in (ENCODER, CASES["residual_network"], WITH_EMPTY_STAGES, *map(random_case, SEEDS)):
        tiles = case.tiles()
        for group, bands in ((g, find_bands(g, g.variants[-1].schedule)) for g in tiles.groups):
            if not bands:
                continue
            program, dimensions = group.program, tiles.source.dimensions
            sizes = bind(program.sizes, (dimensions[symbol] for symbol in group.dimensions))
            accesses = [
                *(op for op in program.operations if isinstance(op, tile.Load)),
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
