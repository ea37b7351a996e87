"""Single operators and short chains, at sizes that are small, skewed and large, in each layout."""

from itertools import product

import numpy as np

from tests.cases import integers
from tests.support import Case

MATRICES = [(7, 33), (2, 1 << 24), (1 << 22, 3), (32, 151936), (200, 70001), (4096, 1000), (16384, 4096)]
IMAGES = [
    (1, 16, 9, 7),
    (2, 128, 512, 512),
    (32, 96, 56, 56),
    (1, 32, 1024, 1023),
    (256, 1280, 7, 7),
    (4, 512, 1, 32000),
]


def _ones(*shape):
    return np.ones(shape, np.float32)


def _on_matrices(shape, axis):
    """Name -> the nodes from `x` to `y`, and their constants."""
    extent, axes = shape[axis], {"axes": integers(axis)}
    yield "mean", "y = ReduceMean(x, axes)", axes
    yield "log_sum_exp", "y = ReduceLogSumExp(x, axes)", axes
    yield "l2_norm", f"y = LpNormalization<axis = {axis}>(x)", {}
    yield "standardise", f"y = MeanVarianceNormalization<axes = [{axis}]>(x)", {}
    yield "softmax", f"y = Softmax<axis = {axis}>(x)", {}
    yield "log_softmax", f"y = LogSoftmax<axis = {axis}>(x)", {}
    yield "arg_max", f"i = ArgMax<axis = {axis}>(x)  y = Cast<to = 1>(i)", {}
    yield "cumsum", "y = CumSum(x, axis)", {"axis": np.array(axis)}
    for count in (each for each in (2, 50) if each <= extent):
        yield f"top_{count}", f"y, i = TopK<axis = {axis}>(x, k)", {"k": integers(count)}
        yield f"least_{count}", f"y, i = TopK<axis = {axis}, largest = 0>(x, k)", {"k": integers(count)}
    picks = np.random.default_rng(0).integers(0, extent, min(extent, 4096))
    yield "gather", f"y = Gather<axis = {axis}>(x, picks)", {"picks": picks}
    yield "gather_elements", f"i = Cast<to = 7>(x)  y = GatherElements<axis = {axis}>(x, i)", {}
    yield "concat", f"n = Neg(x)  y = Concat<axis = {axis}>(x, n, x)", {}
    yield "reverse", "y = Slice(x, last, end, axes, last)", {"last": integers(-1), "end": integers(-(1 << 40)), **axes}
    if min(shape) == shape[1 - axis] <= 200:
        operands = "t, x" if axis == 0 else "x, t"
        yield "gram", f"t = Transpose(x)  y = MatMul({operands})", {}
    for width in (each for each in (1, 10) if extent <= 1 << 18):
        yield f"project_to_{width}", f"y = Gemm<transA = {1 - axis}>(x, w)", {"w": _ones(extent, width)}


def _on_images(shape):
    _, channels, height, width = shape
    affine, tall = {"g": _ones(channels), "b": _ones(channels)}, min(height, 2)
    for axes in ((0,), (1,), (2,), (3,), (2, 3), (0, 2, 3), (1, 2, 3), (0, 1, 2, 3)):
        yield f"sum_{''.join(map(str, axes))}", "y = ReduceSum(x, axes)", {"axes": integers(*axes)}
    for axis in (1, 2, 3):
        yield f"softmax_{axis}", f"y = Softmax<axis = {axis}>(x)", {}
        yield f"arg_max_{axis}", f"i = ArgMax<axis = {axis}>(x)  y = Cast<to = 1>(i)", {}
        yield f"cumsum_{axis}", "y = CumSum(x, axis)", {"axis": np.array(axis)}
        yield f"concat_{axis}", f"n = Neg(x)  y = Concat<axis = {axis}>(x, n)", {}
    for order in ((0, 2, 3, 1), (0, 3, 1, 2), (0, 1, 3, 2), (3, 2, 1, 0)):
        yield f"transpose_{''.join(map(str, order))}", f"y = Transpose<perm = {list(order)}>(x)", {}
    yield "instance_norm", "y = InstanceNormalization(x, g, b)", affine
    yield "layer_norm", "y = LayerNormalization<axis = 1>(x, g)", {"g": _ones(1)}
    for groups in (each for each in (2, 32) if channels % each == 0):
        nodes = "r = Reshape(x, groups)  i = InstanceNormalization(r, g, g)  y = Reshape(i, shape)"
        yield (
            f"group_norm_{groups}",
            nodes,
            {"groups": integers(0, groups, -1), "shape": integers(*shape), "g": _ones(groups)},
        )
    yield "response_norm", "y = LRN<size = 5>(x)", {}
    yield "squeeze_and_excite", "p = GlobalAveragePool(x)  s = Sigmoid(p)  y = Mul(x, s)", {}
    yield "max_pool", "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)", {}
    yield "wide_max_pool", "y = MaxPool<kernel_shape = [13, 13], pads = [6, 6, 6, 6]>(x)", {}
    for bins in (1, 2, 6):
        window = [max(1, height // bins), max(1, width // bins)]
        yield f"pool_to_{bins}", f"y = AveragePool<kernel_shape = {window}, strides = {window}>(x)", {}
    for mode, scale in (("nearest", 2), ("linear", 2), ("cubic", 2), ("linear", 0.25)):
        scales = np.array([1, 1, scale if height > 1 else 1, scale], np.float32)
        yield f"{mode}_resize_{scale}", f'y = Resize<mode = "{mode}">(x, , scales)', {"scales": scales}
    for mode in ("constant", "reflect"):
        pads = integers(0, 0, tall - 1, 3, 0, 0, tall - 1, 3)
        yield f"{mode}_pad", f'y = Pad<mode = "{mode}">(x, pads)', {"pads": pads}
    yield "pixel_shuffle", 'y = DepthToSpace<blocksize = 2, mode = "CRD">(x)', {}
    yield "pick_channels", "y = Gather<axis = 1>(x, picks)", {"picks": np.random.default_rng(0).permutation(channels)}
    for name, taps, members in (
        ("depthwise_3", 3, 1),
        ("depthwise_7", 7, 1),
        ("groups_of_4", 3, 4),
        ("groups_of_16", 3, 16),
    ):
        nodes = f"y = Conv<group = {channels // members}, pads = {[taps // 2] * 4}>(x, w)"
        yield name, nodes, {"w": _ones(channels, members, taps, taps)}
    yield "one_filter", "y = Conv<pads = [1, 1, 1, 1]>(x, w)", {"w": _ones(1, channels, 3, 3)}
    for name, groups, filters in (
        ("transposed", 1, 16),
        ("transposed_to_rgb", 1, 3),
        ("transposed_depthwise", channels, 1),
    ):
        nodes = f"y = ConvTranspose<group = {groups}, strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)"
        yield name, nodes, {"w": _ones(channels, filters, 4, 4)}


def _named(shape):
    return "x".join(map(str, shape))


def cases():
    """Name -> case. An image comes from the caller, with its channels first, or from a convolution, with them last."""
    found = {}
    for shape, axis in product(MATRICES, (0, 1)):
        for name, nodes, constants in _on_matrices(shape, axis):
            text = f"(float{list(shape)} x) => (float[] y) {{ {nodes} }}"
            found[f"{name}_along_{axis}/{_named(shape)}"] = Case(text, constants)
    for shape in IMAGES:
        for name, nodes, constants in _on_images(shape):
            text = f"(float{list(shape)} x) => (float[] y) {{ {nodes} }}"
            found[f"{name}/{_named(shape)}"] = Case(text, constants)
            text = f"(float{[shape[0], 16, *shape[2:]]} image) => (float[] y) {{ x = Conv(image, stem)  {nodes} }}"
            found[f"{name}_channels_last/{_named(shape)}"] = Case(text, constants | {"stem": _ones(shape[1], 16, 1, 1)})
    return found
