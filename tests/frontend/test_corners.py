"""Corners of the specification that compilers get wrong, with values that follow from it by plain arithmetic."""

import numpy as np
import pytest

from buildsys.pipeline import compile_graph
from buildsys.recipe.options import TargetOptions
from tests.frontend.models import imported, parse
from tests.support import Built

ROW = [[[1, 2, 3, 4, 5]]]
# The body, the opset, x, y and the constants.
CORNERS = {
    "a window that hangs over the padding does not count what hangs over": (
        "y = AveragePool<kernel_shape=[3], strides=[3], pads=[1,0], ceil_mode=1, count_include_pad=1>(x)",
        *(19, [[[3, 6, 1, 2, 3, 8]]], [[[3, 2, 8]]], {}),
    ),
    "a window that would start in the padding is dropped": (
        "y = MaxPool<kernel_shape=[2], strides=[3], pads=[1,1], ceil_mode=1>(x)",
        *(22, ROW, [[[1, 4]]], {}),
    ),
    "padding never wins a maximum": (
        "n = Neg(x) y = MaxPool<kernel_shape=[2], strides=[2], ceil_mode=1>(n)",
        *(12, ROW, [[[-1, -3, -5]]], {}),
    ),
    "same padding counts the dilation": (
        'y = Conv<dilations=[3], auto_pad="SAME_LOWER">(x, w)',
        *(17, ROW, [[[20, 30, 41, 52, 3]]], {"w": np.float32([[[1, 10]]])}),
    ),
    "transposed same padding crops the end": (
        'y = ConvTranspose<strides=[2], auto_pad="SAME_UPPER">(x, w)',
        *(17, [[[1, 2]]], [[[1, 10, 102, 20]]], {"w": np.float32([[[1, 10, 100]]])}),
    ),
    "broadcasting aligns the last axes": (
        "y = Add(x, w)",
        *(7, [[1, 2], [3, 4]], [[11, 22], [13, 24]], {"w": np.float32([10, 20])}),
    ),
    "no axes may mean no reduction, but the rest still applies": (
        "y = ReduceSumSquare<noop_with_empty_axes=1>(x, none)",
        *(18, [[1, -2]], [[1, 4]], {"none": np.int64([])}),
    ),
    "allowzero leaves -1 alone": ("y = Reshape<allowzero=1>(x, s)", 14, ROW, [[1], [2], [3], [4], [5]], {"s": [-1, 1]}),
    "the old names of sampling modes": (
        'y = GridSample<mode="bilinear", align_corners=1>(x, grid)',
        *(16, [[[[0, 4], [8, 12]]]], [[[[6, 3]]]], {"grid": np.float32([[[[0, 0], [0.5, -1]]]])}),
    ),
    "one pixel comes from the corner": (
        'y = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(x, "", "", s)',
        *(13, [[2, 4], [6, 8]], [[2, 2.5, 3.5, 4]], {"s": [1, 4]}),
    ),
    "a backward slice reaches the first element": (
        "y = Slice(x, start, end, axis, step)",
        *(13, ROW, [[[5, 3, 1]]], {"start": [2**63 - 1], "end": [-(2**63)], "axis": [-1], "step": [-2]}),
    ),
    "a sum is not regrouped": (
        "s = Add(x, one) y = Sub(s, x)",
        *(17, [1, 2**30, np.inf], [1, 0, np.nan], {"one": np.float32(1)}),
    ),
}


@pytest.mark.parametrize("name", CORNERS)
def test_corner(name):
    body, opset, x, y, constants = CORNERS[name]
    shape, rank = ",".join(map(str, np.shape(x))), ",".join("?" * np.ndim(y))
    graph = imported(parse(f"(float[{shape}] x) => (float[{rank}] y) {{ {body} }}", opset, **constants))
    with Built(compile_graph(graph, TargetOptions())).load() as model:
        np.testing.assert_array_equal(model.run({"x": np.float32(x)})["y"], np.float32(y), strict=True)
