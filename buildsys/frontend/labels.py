"""Class labels that are strings. Bundles hold none, so each is given as its position in the model's list."""

from __future__ import annotations

from onnx import GraphProto, TensorProto

from buildsys.frontend.model_reader import tensors_read

_MOVES = frozenset({"ArrayFeatureExtractor", "Gather", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})


def label_table(graph: GraphProto) -> TensorProto | None:
    """The graph's one list of strings, if all it does is pick from it, as skl2onnx does after an ArgMax."""
    tables: list[TensorProto] = [each for each in graph.initializer if each.data_type == TensorProto.STRING]
    if len(tables) != 1 or len(tables[0].dims) != 1:
        return None
    strings = {tables[0].name}
    for node in graph.node:
        if not strings.isdisjoint(tensors_read(node)):
            if node.op_type not in _MOVES:
                return None
            strings.update(node.output)
    return tables[0]


def class_labels(graph: GraphProto) -> list[int | str]:
    """Those of the last classifier, in the order of its scores."""
    if (table := label_table(graph)) is not None:
        return [each.decode(errors="replace") for each in table.string_data]
    lists = [each for node in graph.node for each in node.attribute if each.name.startswith("classlabels_")]
    return [*lists[-1].ints, *(each.decode(errors="replace") for each in lists[-1].strings)] if lists else []
