"""Evaluates a decoder's paged graph in NumPy for one sequence, in steps like those of the engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from buildsys.ir import scalar, symbolic
from buildsys.ir.indexing import bind
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import bounds
from buildsys.ir.tensor import STATUS, CacheWrite, Custom, Graph, PagedAttention
from buildsys.ir.tensor_evaluator import dimensions_of, evaluate_node
from buildsys.passes.paging.step import BLOCK_TOKENS, SAMPLING_COLUMNS


def evaluate_logits(graph: Graph, prompt: Sequence[int], answer: Sequence[int]) -> Iterator[Array]:
    """Those from which each token of `answer` was chosen. The decoder has no encoder.

    passes/paging/step.py describes the inputs.
    """
    ids, (sizes, numbers, *caches) = [*prompt, *answer[:-1]], graph.inputs
    most_tokens, most_sampled = (bounds(sizes.shape[axis])[1] for axis in (1, 4))
    blocks, start = -(-len(ids) // BLOCK_TOKENS), 0
    written: dict[Value, Array] = {}
    while start < len(ids):
        first_sampled = max(start, len(prompt) - 1)
        end = min(len(ids), start + most_tokens, first_sampled + most_sampled)
        count, sampled = end - start, range(first_sampled, end)
        segment = [0, count, start, 0, 0, 0, start]
        tokens = [(ids[position], position, position, -1) for position in range(start, end)]
        settings = [(position - start, *[0] * (SAMPLING_COLUMNS - 1)) for position in sampled]
        shape = (0, count, 1, count, len(sampled), 0, 0, blocks, blocks, *sizes.shape[9:])
        arrays = {sizes: np.zeros([int(symbolic.evaluate(each, {})) for each in shape], np.int32)}
        dimensions = dimensions_of(arrays)
        arrays[numbers] = np.concatenate(
            [np.array(x, np.int32).ravel() for x in (segment, tokens, settings, range(blocks))]
        )
        arrays[STATUS] = np.zeros(1, np.int32)
        for cache in caches:
            empty = np.zeros([symbolic.evaluate(extent, dimensions) for extent in cache.shape], cache.dtype.numpy)
            arrays[cache] = written.get(cache, empty)
        for node in graph.nodes:
            if isinstance(node, Custom):  # the sampler
                yield from arrays[node.inputs[0]].astype(np.float64)
                arrays[node.output] = np.zeros([symbolic.evaluate(x, dimensions) for x in node.output.shape], np.int32)
            elif isinstance(node, PagedAttention):
                own = dimensions | dict(zip(node.segment, segment, strict=True))
                arrays[node.output] = evaluate_node(_with_keys(node, end), arrays, own)
            else:
                arrays[node.output] = evaluate_node(node, arrays, dimensions)
        written = {node.place.value: arrays[node.output] for node in graph.nodes if isinstance(node, CacheWrite)}
        start = end


def _with_keys(node: PagedAttention, keys: int) -> PagedAttention:
    """NumPy would otherwise compute a score for every position that the cache could hold."""
    shorter = replace(node, keys=keys)
    return shorter.with_bodies(lambda body: scalar.substitute(body, bind(node.inner, shorter.inner)))
