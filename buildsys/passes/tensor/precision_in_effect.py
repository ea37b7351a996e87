"""Which of the recipe's precisions some layer really uses. A layer takes one only if it is suitable."""

from __future__ import annotations

from collections.abc import Iterator

from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Apply
from buildsys.ir.tensor import Attention, Contract, Graph, PagedAttention
from buildsys.ir.weight_formats import WEIGHT_FORMATS
from buildsys.passes.tensor.integers import LARGEST_EXACT_K
from buildsys.passes.tensor.quantize import SMALLEST_INT8_K
from buildsys.recipe.options import COARSEST_FIRST, TargetOptions


def coarsest_in_effect(optimised: Graph, options: TargetOptions) -> DType | None:
    """A setting that no layer took must neither label a bundle nor loosen the checks of it."""
    if options.coarsest_precision not in (DType.FLOAT8, DType.INT8, DType.TFLOAT32):
        return options.coarsest_precision
    used = _operand_types(optimised) | {node.output.dtype for node in optimised.nodes if node.output.dtype.is_float}
    used |= {DType.INT8} if _has_rounded_weights(optimised) else set()
    used |= {DType.FLOAT8} if any(_fp8_caches(optimised)) else set()
    if any(isinstance(node, Contract) and node.is_tf32 for node in _products(optimised)):
        # Its attention may be in fp16, which is no coarser.
        used = used - ({DType.FLOAT16} if options.coarsest_precision is DType.TFLOAT32 else set()) | {DType.TFLOAT32}
    return next((each for each in COARSEST_FIRST if each in used), DType.FLOAT32)


def idle_settings(optimised: Graph, options: TargetOptions) -> Iterator[str]:
    if options.is_calibrated and DType.INT8 not in _operand_types(optimised):
        yield (
            f"no layer takes `precision: int8` on {options.arch}; it is for fp32 GEMMs with constant weights "
            f"and a K of {SMALLEST_INT8_K} to {LARGEST_EXACT_K}"
        )
    if options.asks_for_fp8 and DType.FLOAT8 not in _operand_types(optimised):
        yield (
            f"no layer takes `precision: fp8` on {options.arch}; it is for GEMMs with constant float weights and a K "
            f"that is a multiple of 16, from {SMALLEST_INT8_K} on. Convolutions need `samples`"
        )
    if options.cache_type and not (in_fp8 := _fp8_caches(optimised)):
        yield "`kv_cache: fp8` has no effect: only the decoder of `task: generate` has such a cache"
    elif options.cache_type and not all(in_fp8):
        yield (
            f"`kv_cache: fp8` leaves {in_fp8.count(False)} of {len(in_fp8)} attentions as they were: the model's norms "
            "and weights do not bound their keys and values closely enough to choose a scale"
        )
    if options.weight_format and not _has_rounded_weights(optimised):
        yield (
            f"no layer takes `weights: {options.weight_format}` on {options.arch}; it is for GEMMs that stay in "
            "floats, that no precision rule names, whose weights have more bits, and whose K is a multiple of "
            f"{WEIGHT_FORMATS[options.weight_format].block}"
        )


def _products(graph: Graph) -> Iterator[Contract | Attention]:
    return (node for each in graph.nested() for node in each.nodes if isinstance(node, Contract | Attention))


def _operand_types(graph: Graph) -> set[DType]:
    return {
        DType.FLOAT8 if isinstance(node, Contract) and node.is_fp8 else node.operand_type for node in _products(graph)
    }


def _fp8_caches(graph: Graph) -> list[bool]:
    paged = (node for node in graph.nodes if isinstance(node, PagedAttention))
    return [isinstance(node.key, Apply) and node.key.operation == "from_fp8" for node in paged]


def _has_rounded_weights(graph: Graph) -> bool:
    return any(isinstance(node, Contract) and node.has_rounded_weights for node in _products(graph))
