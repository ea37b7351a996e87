"""`precision: int8`: products with weights multiply bytes, at scales that were measured on the recipe's samples."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from buildsys.errors import BuildError
from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import coordinates, coordinates_in
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import Index, bounds, product
from buildsys.ir.tensor import Contract, Graph, Map, Node
from buildsys.passes.tensor import integers
from buildsys.passes.tensor.rewriting import Rewriter, is_constant
from buildsys.passes.tensor.sampling import evaluate_samples
from buildsys.progress import step
from buildsys.recipe.options import TargetOptions

_SHALLOWEST = 32  # Below this depth, rounding the input takes longer than bytes save.
_LEVELS_AN_OCTAVE, _LEVELS = 4, 16


@dataclass(frozen=True)
class _Range:
    """A tensor, once each channel is divided by its share, lies between `low` and `high`.

    A few channels of a transformer are many times larger than the rest. With shares, the weights take over half of that
    difference, and the small channels keep their bits.
    """

    low: float
    high: float
    levels: str  # a hexadecimal digit for each channel, or nothing if all are 0

    @staticmethod
    def of(lows: Array, highs: Array) -> _Range:
        sizes = np.maximum(np.maximum(-lows, highs), 1e-30)
        levels = np.minimum(np.log2(sizes.max() / sizes) * _LEVELS_AN_OCTAVE / 2, _LEVELS - 1).astype(int)
        shares = _shares(levels)
        digits = "".join(f"{level:x}" for level in levels) if levels.any() else ""
        return _Range((lows / shares).min(), (highs / shares).max(), digits)

    @staticmethod
    def parse(name: str, text: str, channels: int) -> _Range:
        number = r"(\d\.\d+e[-+]\d\d)"
        if not (match := re.fullmatch(rf"-{number} {number}(?: ([0-9a-f]{{{channels}}}))?", text)):
            raise BuildError(f"the lock file's range of '{name}' is damaged: remove it to have it measured again")
        return _Range(-float(match[1]), float(match[2]), match[3] or "")

    def __str__(self) -> str:
        return f"-{abs(self.low):.4e} {abs(self.high):.4e} {self.levels}".strip()


def _shares(levels: Array) -> Array:
    return np.array([2 ** (-level / _LEVELS_AN_OCTAVE) for level in range(_LEVELS)], np.float32)[levels]


def quantize(graph: Graph, options: TargetOptions) -> Graph:
    """Ranges that `options.calibration` lacks are measured, and added to it."""
    chosen = {node: node.left for node in graph.nodes if isinstance(node, Contract) and _qualifies(node, options)}
    images = {left.value: True for left in chosen.values() if isinstance(left, Load)}
    for user, left in chosen.items():
        assert isinstance(left, Load)
        images[left.value] &= _weights_see_channels(user, left)
    keys = _keys(list(images))
    known = options.calibration.ranges
    if missing := {value: images[value] for value, key in keys.items() if key not in known}:
        known |= {keys[value]: str(each) for value, each in _measure(graph, missing, options).items()}
    options.calibration.used.update(keys.values())

    rewriter = Rewriter(graph)
    rounded: dict[Value, Map] = {}
    for node in graph.nodes:
        if not isinstance(node, Contract) or node not in chosen or not isinstance(node.left, Load):
            rewriter.nodes.append(node)
            continue
        image = node.left.value
        span = _Range.parse(keys[image], known[keys[image]], bounds(image.shape[-1])[1] if images[image] else 0)
        size = np.float32((span.high - span.low) / 255 or 1)
        sizes = _shares(np.array([int(digit, 16) for digit in span.levels or "0"])) * size
        zero = round(-span.low / float(size))
        if image not in rounded:
            rewriter.nodes.append(rounded.setdefault(image, _rounded(image, sizes, zero, node, graph)))
        rewriter.nodes += _product(node, rounded[image].output, sizes, zero)
    return rewriter.finish()


def _qualifies(node: Contract, options: TargetOptions) -> bool:
    return (
        options.precision_of(node.origins) is DType.INT8
        and node.left.dtype is DType.FLOAT32
        and integers.is_matrix_product_with_weights(node)
        and _SHALLOWEST <= bounds(product(node.extents))[1] <= integers.DEEPEST_EXACT_SUM
        and bool(np.isfinite(integers.weight_matrix(node)).all())
    )


def _weights_see_channels(node: Contract, image: Load) -> bool:
    """Whether each weight meets just one place along the image's last axis."""
    last = (image.position or ())[-1]
    is_static = isinstance(image.value.shape[-1], int)
    return is_static and coordinates_in(last).isdisjoint(node.roles[1]) and is_constant(scalar.integer(last))


def _keys(values: list[Value]) -> dict[Value, str]:
    """Their names, which passes need not keep distinct."""
    keys: dict[Value, str] = {}
    for value in values:
        keys[value] = value.name if value.name not in keys.values() else f"{value.name} {len(keys)}"
    return keys


def _measure(graph: Graph, by_channel: dict[Value, bool], options: TargetOptions) -> dict[Value, _Range]:
    lows, highs = ({value: np.zeros(1) for value in by_channel} for _ in range(2))
    with step("Calibrating"):
        for path, arrays in evaluate_samples(graph, options, "precision: int8"):
            for value, has_channels in by_channel.items():
                table = arrays[value].astype(np.float32).reshape(-1, arrays[value].shape[-1] if has_channels else 1)
                if not np.isfinite(table).all():
                    raise BuildError(f"cannot calibrate with {path}: it makes '{value.name}' infinite or NaN")
                lows[value] = np.minimum(lows[value], table.min(0, initial=0))
                highs[value] = np.maximum(highs[value], table.max(0, initial=0))
    return {value: _Range.of(lows[value], highs[value]) for value in by_channel}


def _per_channel(name: str, table: Array, channel: Index) -> Scalar:
    return scalar.load(scalar.constant(name, table), (channel if table.size > 1 else 0,))


def _rounded(image: Value, sizes: Array, zero: int, user: Node, graph: Graph) -> Map:
    axes = coordinates(image.shape)
    # Half a step more, so that the cast rounds to the nearest. A NaN becomes 0.
    steps = scalar.load(image, axes) * _per_channel(f"{image.name}.steps", 1 / sizes, axes[-1]) + (zero + 0.5)
    above = scalar.select(scalar.apply("less", 0, steps), steps, 0)
    within = scalar.select(scalar.apply("less", above, 255), above, 255)
    origins = graph.producers.get(image, user).origins
    return Map(Value(f"{image.name}.bytes", DType.UINT8, image.shape), origins, scalar.cast(within, DType.UINT8))


def _product(node: Contract, image: Value, sizes: Array, zero: int) -> list[Node]:
    assert isinstance(node.left, Load) and node.left.position is not None
    weights = integers.weight_matrix(node, node.right * _per_channel("sizes", sizes, node.left.position[-1]))
    # Each column's scale leaves room for sums of four in 16 bits, even if all four are rounded up.
    scales = np.maximum(integers.heaviest_sums(weights, 4) / (integers.SHORT_SUM_WEIGHT - 2), np.float32(1e-37))
    rounded = np.rint(weights / scales[:, None]).astype(np.int8)
    nodes, sums = integers.byte_product(node, image, scalar.literal(zero, DType.INT32), rounded)
    return [
        *nodes,
        Map(node.output, node.origins, scalar.cast(sums, DType.FLOAT32) * integers.by_column(node, "scales", scales)),
    ]
