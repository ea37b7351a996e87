"""What the CPU does to keep dilated, depthwise and transposed work off its slow paths."""

from dataclasses import replace

import numpy as np
import pytest

from buildsys.ir.target import TileRequest
from buildsys.recipe.options import TilingRule
from tests.cases import each, integers
from tests.support import Case

IMAGES = ({"h": 12, "w": 13}, {"h": 1, "w": 1}, {"h": 7, "w": 30})


def dilated(channels, down, across):
    return Case(
        f"""(float[2, {channels}, h, w] x) => (float[] y) {{
              c = Conv<dilations = [{down}, {across}], pads = [{down}, {across}, {down}, {across}]>(x, f)  y = Relu(c)
            }}""",
        {"f": (80, channels, 3, 3)},
        IMAGES,
        least_size=1,
    )


def kernel_of(case, kind, **options):
    (group,) = (each for each in case.tiles(**options).groups if each.program.kind == kind)
    return group.program, group.variants[0].schedule


@pytest.mark.parametrize("dilations", [(2, 2), (1, 5)])
def test_winograds_algorithm_takes_dilated_filters(dilations):
    case, rules = dilated(8, *dilations), (TilingRule("c", TileRequest(), section="conv", algorithm="winograd"),)
    assert kernel_of(case, "contract", tiling=rules)[0].extent("batch") == 16
    case.check(case.build(tiling=rules))


@pytest.mark.parametrize("dilations", [(9, 8), (13, 40)])
def test_steps_of_k_end_with_the_taps_so_that_padding_is_skipped(dilations):
    case = dilated(256, *dilations)
    assert kernel_of(case, "contract")[1].tile["depth"] == 256
    case.check(case.build())


def test_an_infinite_weight_meets_the_padding():
    case, weights = dilated(256, 9, 8), np.ones((80, 256, 3, 3), np.float32)
    weights[3, 5, 0, 0] = np.inf
    case = replace(case, weights={"f": weights})
    with case.build().load() as model:
        y = model.run({"x": np.ones((2, 256, 12, 13), np.float32)})["y"]
    assert np.isnan(y[:, 3, :9]).all() and np.isfinite(y[:, :3]).all()


@pytest.mark.parametrize(("channels", "stride"), [(48, 1), (40, 2)])
def test_neighbouring_wide_windows_share_their_loads(channels, stride):
    case = Case(
        f"""(float[n, 8, 5, 28] x) => (float[] y) {{
              c = Conv(x, f)  d = Conv<group = {channels}, pads = [2, 2, 2, 2], strides = [1, {stride}]>(c, w)
              y = Conv(d, g)
            }}""",
        {"f": (channels, 8, 1, 1), "w": (channels, 1, 5, 5), "g": (4, channels, 1, 1)},
        each("n", 2, 1),
    )
    windows = (each for each in case.tiles().groups if each.origins[0].name == "d")
    assert next(windows).variants[0].schedule.options["together"] == 7
    case.check(case.build())


def test_a_transposition_goes_by_narrow_tiles_unless_it_has_few_rows():
    def transposition(columns):
        return Case(f"(float[1000, {columns}] x) => (float[] y) {{ y = Transpose(x) }}")

    case = transposition(300)
    assert kernel_of(case, "generic")[1].tile["column"] == 16
    assert kernel_of(transposition(3), "generic")[1].tile["column"] > 16
    case.check(case.build())


def test_gemms_that_mix_tokens_read_and_write_transposed():
    case = Case(
        """(float[n, 50, 70] x) => (float[] y) {
             t = Transpose<perm = [0, 2, 1]>(x)  u = MatMul(t, up)  r = Relu(u)  d = MatMul(r, down)
             b = Transpose<perm = [0, 2, 1]>(d)  y = Add(x, b)
           }""",
        {"up": (50, 130), "down": (130, 50)},
        each("n", 3, 1, 0),
    )
    case.check(case.build())


def test_the_buckets_of_a_relative_bias_are_found_once_for_all_heads():
    tensor = "float[1, 8, n, 16]"
    case = Case(
        f"""({tensor} q, {tensor} k, {tensor} v, int64[n, n] distances) => ({tensor} y) {{
              t = Transpose<perm = [0, 1, 3, 2]>(k)  raw = MatMul(q, t)
              d = Cast<to = 1>(distances)  root = Sqrt(d)  logarithm = Softplus(root)  buckets = Cast<to = 7>(logarithm)
              picked = Gather(table, buckets)  bias = Transpose<perm = [2, 0, 1]>(picked)
              scores = Add(raw, bias)  p = Softmax(scores)  y = MatMul(p, v)
            }}""",
        {"table": (32, 8)},
        each("n", 400, 37),
        integers_below=32,
        least_size=1,
    )
    written = [value for group in case.tiles().groups for value in group.written]
    assert [value.name.rpartition(".")[2] for value in written[-3:-1]] == ["indices", "tiled"]
    case.check(case.build())


def test_transformer_xls_shift_needs_no_division():
    case = Case(
        """(float[9, 17] x) => (float[] y) {
             p = Pad(x, pads)  turned = Reshape(p, tall)  cut = Slice(turned, one, end, zero)
             back = Reshape(cut, wide)  y = Slice(back, zero, nine, one)
           }""",
        {"pads": integers(0, 1, 0, 0), "tall": integers(18, 9), "wide": integers(9, 17), "end": integers(18)}
        | {"zero": integers(0), "one": integers(1), "nine": integers(9)},
    )
    program = kernel_of(case, "generic")[0]
    (load,), (row, column) = program.regions["store"].loads, (each.symbol for each in program.axes.values())
    assert (load.offset, load.valid) == (16 * row + column + 8, ())
    case.check(case.build())


@pytest.mark.parametrize("width", [2, 4, 8, 16])
def test_a_short_axis_that_repeats_within_a_vector_is_read_again(width):
    """Clang can take x[i % 8] for x[i]."""
    case = Case(
        f"""(float[2, 80, 1] a, float[2, 1, {width}] b) => (float[2, 80, {width}] y, float[1, 1, 1] m) {{
              y = Mul(a, b)  m = ReduceMax(y)
            }}"""
    )
    case.check(case.build())


@pytest.mark.parametrize("threads", [1, 3])
def test_iterations_that_take_their_tasks_backwards_change_no_bit(threads):
    case = Case(
        "(float[n, 2, 8] x) => (float[] y) { y = GRU<hidden_size = 96, linear_before_reset = 1>(x, w, r) }",
        {"w": (1, 288, 8), "r": (1, 288, 96)},
        each("n", 5, 2),
    )
    built, inputs = case.build(), case.inputs({"n": 5})
    case.check(built, threads=threads)
    with built.load(threads=threads) as one, built.load(threads=2) as other:
        np.testing.assert_array_equal(one.run(inputs)["y"], other.run(inputs)["y"])
