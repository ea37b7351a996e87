"""Lets a scatter of few elements write into the tensor that it updates, where nothing needs the old contents.

That tensor is then an intermediate that dies there, or state that the scatter's result replaces: a KV cache of fixed
size. The caller's inputs are never written.
"""

from __future__ import annotations

from dataclasses import replace

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import coordinates, extent_of
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.tensor import STATUS, CacheWrite, Custom, Graph, Map, Node, Scatter, ScatterByCopy
from buildsys.passes.tensor.rewriting import Rewriter, only_symbols, remove_dead_nodes, replace_loads


def alias_scatters(graph: Graph, is_allowed: bool) -> Graph:
    """Every `ScatterByCopy` becomes a `Scatter` or a plain map."""
    if not any(isinstance(node, ScatterByCopy) for node in graph.nodes):
        return graph
    # A run with host steps can fail between launches, and then nothing would restore the state.
    may_alias = is_allowed and not graph.loops and not graph.measured
    may_alias &= not any(isinstance(node, Custom) for node in graph.nodes)  # It could not be given a copy to read.
    chains = {name: _scatters_into_state(graph, name) for name in graph.feedback} if may_alias else {}
    of_state = {node for chain in chains.values() for node in chain}
    live = remove_dead_nodes(graph)
    producers: dict[Value, Node] = {}
    state = {graph.outputs[name] for name in graph.feedback}
    state |= {value for value in graph.inputs if value.name in graph.feedback.values()}

    def without_transposes(load: Load) -> Load:
        # Later passes fold a view into its readers, but not into a gather, and would copy the whole tensor for one.
        direct = _behind_transposes(load, producers)
        return direct if load.children and isinstance(producers.get(direct.value), Scatter) else load

    for node in graph.nodes:
        if isinstance(node, ScatterByCopy):
            if node in of_state or (may_alias and _updates_dying_tensor(live, node, of_state)):
                if node.updates in state:
                    # Later passes lay the state out anew, or overwrite it, and cannot redirect a scatter's operands.
                    copy = _copy(node.updates, "copied", node)
                    producers[copy.output] = copy
                    node = replace(node, updates=copy.output)
                scatter, node = _in_place(node, producers)
                producers[scatter.output] = scatter
            else:
                node = Map(node.output, node.origins, node.body)
        producers[node.output] = replace_loads(node, without_transposes)
    updated = {name: _source(graph.outputs[name], producers) for name, chain in chains.items() if chain}
    return replace(graph, nodes=tuple(producers.values()), outputs={**graph.outputs, **updated})


def protect_overwritten(graph: Graph) -> Graph:
    """Runs last, since other passes move reads. What reads a tensor after a scatter into it gets an earlier copy.

    A run that fails must leave the state as it was. So the elements that it overwrites are saved first, and put back at
    the end if the status is an error.
    """
    if not any(isinstance(node, Scatter) for node in graph.nodes):
        return graph
    rewriter, order = Rewriter(graph), {node: number for number, node in enumerate(graph.nodes)}
    saved: dict[Value, list[tuple[Scatter, Value]]] = {each.past: [] for each in graph.state.tensors}
    for original in graph.nodes:
        node = rewriter.updated(original)
        if isinstance(node, Scatter):
            base = node.place.value
            if any(order[reader] > order[original] for reader in graph.consumers[base]):
                rewriter.nodes.append(copy := _copy(base, "before", node))
                rewriter.redirect(base, copy.output)
            if base in saved and not isinstance(node, CacheWrite):
                old = replace(node.updates, name=f"{node.output.name}.overwritten", data=None)
                rewriter.nodes.append(Map(old, node.origins, node.place))
                saved[node.output] = [*saved.pop(base), (node, old)]
        rewriter.nodes.append(node)
    restored = _restore_on_failure({value: each for value, each in saved.items() if each}, rewriter.nodes)
    kept = tuple(replace(each, written=restored.get(each.written, each.written)) for each in graph.state.tensors)
    outputs = {name: restored.get(value, value) for name, value in graph.outputs.items()}
    return replace(graph, nodes=tuple(rewriter.nodes), outputs=outputs, state=replace(graph.state, tensors=kept))


def _restore_on_failure(saved: dict[Value, list[tuple[Scatter, Value]]], nodes: list[Node]) -> dict[Value, Value]:
    """Adds the nodes that undo each tensor's scatters, the latest first. Returns what each tensor is after them."""
    failed, restored = Value("run.failed", DType.BOOL, ()), dict[Value, Value]()
    for value, scatters in saved.items():
        if not restored:
            # On a GPU the status is in host memory, so a single thread reads it.
            nodes.append(Map(failed, scatters[0][0].origins, scalar.apply("less", 0, scalar.load(STATUS, (0,)))))
        restored[value] = value
        for node, old in reversed(scatters):
            first, *rest = node.place.indices
            index = scalar.select(
                scalar.load(failed, ()), first if isinstance(first, Scalar) else scalar.integer(first), -1
            )
            place = Load(restored[value], (index, *rest))
            restored[value] = replace(node.output, name=f"{node.output.name}.restored")
            nodes.append(Scatter(restored[value], node.origins, place, old))
    return restored


def _transposition(node: Node | None) -> Load | None:
    """Its one load, if the node does nothing but reorder a tensor's axes."""
    if not (isinstance(node, Map) and node.is_view and isinstance(node.body, Load)):
        return None
    load, axes = node.body, only_symbols(node.axes)
    pairs = zip(load.position or (), load.value.shape, strict=True)
    is_whole = all((index == 0 or index in axes) and extent_of(index) == extent for index, extent in pairs)
    is_whole &= load.value.dtype is node.output.dtype
    return load if is_whole and all(load.indices.count(axis) == 1 for axis in axes) else None


def _behind_transposes(load: Load, producers: dict[Value, Node]) -> Load:
    """The same element, in the tensor that the loaded one is a transposition of."""
    while (view := _transposition(node := producers.get(load.value))) and node:
        # On an axis of one element, an index still says whether the element is in bounds.
        if any(index != 0 and axis == 0 for axis, index in zip(node.axes, load.indices, strict=True)):
            break
        load = Load(view.value, tuple(load.indices[node.axes.index(i)] if i != 0 else 0 for i in view.indices))
    return load


def _whole(value: Value) -> Load:
    return Load(value, coordinates(value.shape))


def _copy(value: Value, suffix: str, reader: Node) -> Map:
    return Map(replace(value, name=f"{value.name}.{suffix}"), reader.origins, _whole(value))


def _source(value: Value, producers: dict[Value, Node]) -> Value:
    return _behind_transposes(_whole(value), producers).value


def _scatters_into_state(graph: Graph, output: str) -> list[ScatterByCopy]:
    """The scatters by which the output is made from the input that it replaces, if nothing else is done to it."""
    chain: list[ScatterByCopy] = []
    element = _behind_transposes(_whole(graph.outputs[output]), graph.producers)
    while isinstance(node := graph.producers.get(element.value), ScatterByCopy):
        chain.append(node)
        element = _behind_transposes(Load(node.place.value, element.indices), graph.producers)
        if _behind_transposes(node.place, graph.producers).value is not element.value:
            return []
    past = element.value
    is_fed_back = past in graph.inputs and past.name == graph.feedback[output] and element is _whole(past)
    # Two tensors of the state that start as one need memory of their own.
    others = (_source(graph.outputs[name], graph.producers) for name in graph.feedback if name != output)
    return chain if is_fed_back and {node.output for node in chain}.isdisjoint(others) else []


def _updates_dying_tensor(graph: Graph, node: ScatterByCopy, of_state: set[ScatterByCopy]) -> bool:
    base = _behind_transposes(node.place, graph.producers).value
    if node not in graph.nodes or base not in graph.producers or graph.producers[base] in of_state:
        return False
    outputs = {_source(value, graph.producers) for value in graph.outputs.values()}
    later = graph.nodes[graph.nodes.index(node) + 1 :]
    read_later = {_source(value, graph.producers) for each in later for value in each.inputs}
    return node.output not in outputs and base not in outputs | read_later and base not in graph.results


def _in_place(node: ScatterByCopy, producers: dict[Value, Node]) -> tuple[Scatter, Map]:
    place, element = (_behind_transposes(each, producers) for each in (node.place, _whole(node.place.value)))
    if element.value is not place.value:
        place, element = node.place, _whole(node.place.value)
    updated = Value(f"{node.output.name}.in_place", place.value.dtype, place.value.shape)
    view = Map(node.output, node.origins, scalar.load(updated, element.indices))
    return Scatter(updated, node.origins, place, node.updates), view
