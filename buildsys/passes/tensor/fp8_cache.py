"""Stores a paged KV cache in E4M3. Each tensor's scale comes from its proven bound, so nothing is ever clipped."""

from __future__ import annotations

import math
from dataclasses import replace

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import FP8_LARGEST
from buildsys.ir.scalar import Load, Product, Value
from buildsys.ir.tensor import CacheWrite, Graph, Map, Node, PagedAttention
from buildsys.passes.tensor.fp8 import fp8_copy
from buildsys.passes.tensor.intervals import Range
from buildsys.passes.tensor.ranges import Ranges
from buildsys.passes.tensor.rewriting import Rewriter
from buildsys.passes.tensor.state import with_cache_type

# Of a bound over the typical value. E4M3's normal numbers span almost 15 octaves, so 2 or 3 are left below that value.
_LOOSEST_BOUND = 2.0**12


def use_fp8_cache(graph: Graph) -> Graph:
    ranges, rewriter = Ranges(graph), Rewriter(graph)
    attentions = [node for node in graph.nodes if isinstance(node, PagedAttention)]
    readers: dict[Node, list[Value]] = {
        node: [x.value for body in (node.key, node.value) for x in scalar.loads(body) if x.dtype.is_float]
        for node in attentions
    }
    scales = {x: _scale_for(ranges.of_value(x)) if x.data is None else 0.0 for each in readers.values() for x in each}
    for reader in (x for x in attentions if not (isinstance(x.key, Load) and isinstance(x.value, Load))):
        scales |= dict.fromkeys(readers[reader], 0.0)
    # One attention's keys and values have one type, and layers may share a cache.
    while wide := [caches for caches in readers.values() if 0 < sum(bool(scales[x]) for x in caches) < len(caches)]:
        scales |= {each: 0.0 for caches in wide for each in caches}
    for original in graph.nodes:
        node = rewriter.updated(original)
        if isinstance(node, CacheWrite) and (scale := scales.get(node.output)):
            rewriter.nodes.append(copy := fp8_copy(node.updates, scale, node.origins))
            rewriter.nodes.append(with_cache_type(rewriter, replace(node, updates=copy.output), DType.UINT8))
        elif isinstance(node, PagedAttention) and node.key.dtype is DType.UINT8:
            rewriter.nodes += _widening(node, *(scales[each] for each in readers[original]))
        else:
            rewriter.nodes.append(node)
    return rewriter.finish()


def _scale_for(bounds: Range) -> float:
    """A power of two, or 0 if the bound is too loose."""
    if not 0 < bounds.magnitude <= bounds.typical * _LOOSEST_BOUND:
        return 0.0
    return float(2.0 ** math.ceil(math.log2(bounds.magnitude / FP8_LARGEST)))


def _widening(node: PagedAttention, key_scale: float, value_scale: float) -> list[Node]:
    """The scales apply to the scores and the result, which are far fewer than the cache's elements."""
    key, value = (scalar.apply("from_fp8", each) for each in (node.key, node.value))
    score = scalar.rewrite(node.score, lambda part: part * key_scale if isinstance(part, Product) else part)
    scaled = Value(f"{node.output.name}.scaled", DType.FLOAT32, node.output.shape)
    return [
        replace(node, output=scaled, key=key, value=value, score=score),
        Map(node.output, node.origins, scalar.load(scaled, node.axes) * value_scale),
    ]
