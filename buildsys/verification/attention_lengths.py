"""GroupQueryAttention is told how long its sequences are. Where the caller tells it, random numbers will not do."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from buildsys.frontend.attempts import import_with_tensors
from buildsys.frontend.model_reader import read_model
from buildsys.ir.symbolic import Symbol, evaluate, symbols
from buildsys.recipe.options import Interface
from buildsys.running.samples import Sample

_QUERY, _PAST, _LASTS, _TOTAL = 0, 3, 5, 6


def with_true_lengths(samples: list[Sample], model: Path, interface: Interface) -> list[Sample]:
    """Each row is a first prompt. A single row follows all of a growing cache; ONNX Runtime lets no larger batch."""
    nodes = (node for node in read_model(model).graph.node if node.op_type == "GroupQueryAttention")
    node = next((each for each in nodes if not samples[0].inputs.keys().isdisjoint(each.input[_LASTS:][:2])), None)
    if node is None:
        return samples
    graph, tensors = import_with_tensors(model, interface)
    if node.input[_QUERY] not in tensors:  # The recipe's outputs do not need it.
        return samples
    (batch, tokens, _), past = tensors[node.input[_QUERY]].shape, tensors.get(node.input[_PAST])
    cached = 0 if past is None or isinstance(past.shape[2], int) else past.shape[2]

    def corrected(sample: Sample) -> Sample:
        given = [
            (value.shape, sample.inputs[value.name].shape) for value in graph.inputs if value.name in sample.inputs
        ]
        sizes = {x: size for pair in given for x, size in zip(*pair, strict=True) if isinstance(x, Symbol)}
        if not symbols(batch + tokens + cached) <= sizes.keys():
            return sample
        total = evaluate(tokens + cached if evaluate(batch, sizes) == 1 else tokens, sizes)
        numbers = {node.input[_LASTS]: total - 1, node.input[_TOTAL]: total}
        inputs = {name: np.full_like(x, numbers[name]) if name in numbers else x for name, x in sample.inputs.items()}
        return Sample(sample.label, inputs)

    return [corrected(each) for each in samples]
