"""Reads a decoder for `task: generate`, as it computes one new token of each of many sequences."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from buildsys.errors import BuildError
from buildsys.frontend.attempts import import_model
from buildsys.frontend.dimensions import DeclaredShape
from buildsys.frontend.feedback import pair_state
from buildsys.frontend.model_reader import read_model
from buildsys.frontend.signature import DeclaredInput, declared_inputs, output_names
from buildsys.ir.tensor import Graph
from buildsys.recipe.options import Dimension, Interface

TOKENS, PAST, SOURCE = "tokens", "past", "source"

_USUAL_STATE = {"present.*": "past_key_values.*"}
ENCODED, ENCODED_MASK = "encoder_hidden_states", "encoder_attention_mask"
_OF_ENCODER = re.compile("encoder|cross")
# Optimum merges the graphs for a prompt and for a later token into one If.
BRANCH, CACHE_POSITION = "use_cache_branch", "cache_position"
_MOST_SEQUENCES, _STEP_TOKENS, _LONGEST, _LONGEST_SOURCE, _TYPICAL_PAST = 256, 8192, 8192, 2048, 512


@dataclass(frozen=True)
class Decoder:
    """`graph` has the dimensions `TOKENS` as its batch, `PAST`, and `SOURCE` if it attends to an encoder's output.

    Its first output is the logits. Its `feedback` is the cache of its own tokens. If it takes the keys and values of
    the encoder's output as inputs, `projection` computes them from `encoded`, as outputs under those inputs' names.
    """

    graph: Graph
    ids: str
    positions: str | None
    encoded: str | None
    projection: Graph | None
    most_sequences: int


@dataclass(frozen=True)
class Ports:
    """What a decoder's inputs and outputs are for. The two caches map outputs to the inputs that they become."""

    inputs: Mapping[str, DeclaredInput]
    roles: Mapping[str, str]
    own: Mapping[str, str]
    crossing: Mapping[str, str]
    logits: str

    @staticmethod
    def of(path: Path, interface: Interface) -> Ports:
        proto = read_model(path).graph
        inputs = declared_inputs(proto, interface)
        if not interface.state and not any(name.startswith("past_key_values.") for name in inputs):
            raise BuildError(
                "task: generate needs a decoder that takes its KV cache as inputs, and `state` to name them"
            )
        pairs = pair_state(interface.state or _USUAL_STATE, [each.name for each in proto.output], inputs)
        own = {present: past for present, past in pairs.items() if not _OF_ENCODER.search(past)}
        roles = interface.find_token_inputs(inputs)
        ids, logits = inputs[roles["ids"]].shape, [name for name in output_names(proto, interface) if name not in pairs]
        if not own or not logits:
            raise BuildError("task: generate needs a cache of the decoder's own tokens, and an output of logits")
        if len(ids) != 2 or not isinstance(ids[0], str):
            raise BuildError(f"task: generate needs {roles['ids']!r} as [batch, seq] with any batch, not {list(ids)}")
        return Ports(inputs, roles, own, {name: past for name, past in pairs.items() if name not in own}, logits[0])


def import_decoder(path: Path, interface: Interface, trained_length: int | None = None) -> Decoder:
    """The recipe's ranges keep their meaning: the batch bounds the sequences, and `seq` the tokens of one step."""
    ports = Ports.of(path, interface)
    shapes = {name: each.shape for name, each in ports.inputs.items()}
    roles, own, crossing = ports.roles, ports.own, ports.crossing

    def asked(name: str | None, axis: int) -> Dimension:
        extent = shapes[name][axis] if name else None
        return interface.dims.get(extent, Dimension()) if isinstance(extent, str) else Dimension()

    first, encoded = next(iter(own.values())), ENCODED if ENCODED in shapes else None
    batch, length, past = asked(roles["ids"], 0), asked(roles["ids"], 1), asked(first, time_axis(first, shapes[first]))
    sequences = batch.max or _MOST_SEQUENCES
    dims = {
        TOKENS: Dimension(1, max(length.max or _STEP_TOKENS, sequences, 2), batch.typical or 1),
        PAST: Dimension(0, past.max or (trained_length or _LONGEST) - 1, past.typical or _TYPICAL_PAST),
    }
    dims |= (
        {SOURCE: Dimension(1, asked(encoded, 1).max or _LONGEST_SOURCE, asked(encoded, 1).typical)} if encoded else {}
    )
    inputs = dict(_shapes_of_a_step(shapes, roles, own, crossing))
    dims |= {name: each for name, each in interface.dims.items() if _names(inputs, name) and name not in dims}
    filled: dict[str, int | str] = dict.fromkeys((roles.get("mask", ""), ENCODED_MASK, BRANCH), 1)
    filled |= {roles.get("token_types", ""): 0, CACHE_POSITION: PAST}
    # onnxruntime-genai names the depth of a head, which its attention fixes.
    unsized = frozenset(x for shape in inputs.values() for x in shape if isinstance(x, str)) - dims.keys()
    step = replace(interface, inputs=inputs, dims=dims, unsized=unsized, outputs=(ports.logits,), state=own)
    step = replace(step, task=None, skip_padding=None)
    graph, projection = import_model(path, step, filled), None
    if crossing:
        projection = import_model(path, replace(step, outputs=tuple(crossing), state={}), filled | {BRANCH: 0})
        projection = replace(projection, outputs={past: projection.outputs[name] for name, past in crossing.items()})
    return Decoder(graph, roles["ids"], roles.get("positions"), encoded, projection, sequences)


def _shapes_of_a_step(
    shapes: Mapping[str, DeclaredShape], roles: Mapping[str, str], own: Mapping[str, str], crossing: Mapping[str, str]
) -> Iterator[tuple[str, DeclaredShape]]:
    """By what each input is for, since exporters name the axes in many ways."""
    known: dict[str, DeclaredShape] = {name: (TOKENS, 1) for name in roles.values()}
    known |= {roles.get("mask", ""): (TOKENS, f"{PAST} + 1"), ENCODED_MASK: (TOKENS, SOURCE)}
    known |= {BRANCH: (1,), CACHE_POSITION: (1,)}
    for name, shape in shapes.items():
        if name in own.values() or name in crossing.values():
            axis = time_axis(name, shape)
            yield name, (TOKENS, *shape[1:axis], PAST if name in own.values() else SOURCE, *shape[axis + 1 :])
        elif name == ENCODED:
            yield name, (TOKENS, SOURCE, *shape[2:])
        elif name in known:
            yield name, known[name]
        elif _OF_ENCODER.search(name):
            raise BuildError(f"no output of the model gives {name!r}; take the merged decoder, which computes it too")
        else:
            raise BuildError(
                f"task: generate has nothing to give the input {name!r}; name it under `state` or `token_inputs`"
            )


def time_axis(name: str, shape: DeclaredShape) -> int:
    varying = [axis for axis, extent in enumerate(shape) if axis and isinstance(extent, str)]
    if not varying and _OF_ENCODER.search(name):
        return len(shape) - 2
    if not varying:
        raise BuildError(f"the cache {name!r} has a fixed length, and task: generate needs one that grows")
    return varying[0]


def _names(shapes: Mapping[str, DeclaredShape], dimension: str) -> bool:
    return any(dimension in shape for shape in shapes.values())
