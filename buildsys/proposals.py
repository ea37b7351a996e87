"""What `init` proposes for a model. It proposes only what it has seen import."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from buildsys.errors import BuildError
from buildsys.frontend import import_model
from buildsys.frontend.model_reader import read_model
from buildsys.frontend.signature import DeclaredInput, declared_inputs, output_names
from buildsys.ir.symbolic import LARGEST_DIMENSION, Index, Symbol, bounds
from buildsys.ir.tensor import Graph
from buildsys.pipeline import LockedEntry
from buildsys.recipe.options import Dimension, HubFile, Interface, Recipe, Task
from buildsys.recipe.tokenizer_files import FILES, TOKENIZER, locate_tokenizer, tokenizer_source
from buildsys.running.samples import nearest_valid_sizes


@dataclass
class Proposal:
    inputs: Mapping[str, DeclaredInput]
    shapeless: Collection[str]
    outputs: Sequence[str]
    state: Mapping[str, str]
    dims: dict[str, Dimension] = field(default_factory=dict)
    narrowed: Mapping[str, str] = field(default_factory=dict)  # by dimension: the node that sets its `max`
    optional: Sequence[str] = ()  # the inputs that may be left out
    fallbacks: Sequence[str] = ()
    task: Task | None = None  # what the model looks made for
    tokenizer: Path | None = None
    has_task: bool = False  # whether the files beside the model bear that out
    obstacle: str = ""  # why it does not import with the task
    fault: BuildError | None = None  # why it does not import at all


def propose(model: Path, hub: HubFile | None, path: Path) -> Proposal:
    proto = read_model(model).graph
    shapeless = [info.name for info in proto.input if not info.type.tensor_type.HasField("shape")]
    inputs = declared_inputs(proto, Interface(inputs=dict.fromkeys(shapeless, ())))
    outputs = output_names(proto, Interface())
    found = Proposal(inputs, shapeless, outputs, _state_patterns(outputs, inputs))
    try:
        graph = import_model(model)
    except BuildError as error:
        found.fault = error
        return found
    found.dims, found.narrowed = dict(_ranges(graph, inputs)), graph.narrowed
    found.optional, found.fallbacks = list(graph.leeway.defaults), graph.fallbacks
    found.task = _likely_task(graph, found)
    if found.task in ("embed", "rerank"):
        # A recipe's `max` would override the limit that the model was trained for, and the graph's own holds anyway.
        found.dims = {name: replace(each, max=None) for name, each in found.dims.items()}
    if found.task:
        _try_task(
            found, Recipe(path, hub or model, interface=Interface(task=found.task, state=found.state, dims=found.dims))
        )
    return found


def _state_patterns(outputs: Sequence[str], inputs: Collection[str]) -> dict[str, str]:
    """Exporters name a KV cache `present...` on its way out, and `past...` on its way in."""
    presents = [name.removeprefix("present") for name in outputs if name.startswith("present")]
    for past in ("past_key_values", "past"):
        if presents and all(past + rest in inputs for rest in presents):
            return {"present*": f"{past}*"}
    return {}


def _ranges(graph: Graph, inputs: Mapping[str, DeclaredInput]) -> Iterator[tuple[str, Dimension]]:
    """For the names that the file has: a valid typical size, and the limits that the graph itself sets."""
    sizes = nearest_valid_sizes(graph, graph.input_dimensions) or graph.input_dimensions
    extents: dict[int | str, set[Index]] = defaultdict(set)
    for value in (value for value in graph.inputs if value.name in inputs):
        for label, extent in zip(inputs[value.name].shape, value.shape, strict=True):
            extents[label].add(extent)
    for symbol, typical in sizes.items():
        if isinstance(symbol, Symbol) and symbol.name in extents:
            # A `max` would also hold for the axes that have only their name in common with this one.
            has_max = all(bounds(each)[1] <= symbol.high < LARGEST_DIMENSION // 2 for each in extents[symbol.name])
            yield symbol.name, Dimension(None, symbol.high if has_max else None, typical)


def _likely_task(graph: Graph, found: Proposal) -> Task | None:
    roles, first = Interface().find_token_inputs(found.inputs), next(iter(graph.outputs.values()))
    if "ids" not in roles or not first.dtype.is_float:
        return None
    if found.state:
        return "generate"
    if {*roles.values()} != {*found.inputs}:
        return None
    if first.shape[1:] == (1,):
        return "rerank"
    return "embed" if len(first.shape) in (2, 3) and "logits" not in graph.outputs else None


def _try_task(found: Proposal, recipe: Recipe) -> None:
    """An encoder may be meant for anything, unless sentence-transformers saved it."""
    assert found.task
    with suppress(BuildError):
        folder = locate_tokenizer(tokenizer_source(recipe), FILES[found.task], all_exist=False)
        found.tokenizer = folder if (folder / TOKENIZER).is_file() else None
    if found.tokenizer and (found.task != "embed" or (found.tokenizer / "modules.json").is_file()):
        try:
            LockedEntry(recipe, None).read()
            found.has_task = True
        except BuildError as error:
            found.obstacle = str(error)
