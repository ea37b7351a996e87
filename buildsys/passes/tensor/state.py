"""Turns the outputs that are the next run's inputs into state that stays on the device.

A tensor that only grows, like a key/value cache, is stored with its growing axis outermost. What was there is then a
prefix of what will be, and a run writes just the new part.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from buildsys.errors import BuildError
from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates
from buildsys.ir.scalar import Apply, Load, Scalar, Value
from buildsys.ir.symbolic import Index, Symbol, maximum, minimum, product, substitute, symbols
from buildsys.ir.target import Target
from buildsys.ir.tensor import TURN, CacheWrite, Custom, Graph, Kept, Map, Node, Origin, Requirement, Scatter, State
from buildsys.passes.tensor.rewriting import Rewriter

# Kernels are handed the new part by its own address, which their vector accesses need aligned.
_ALIGNMENT = 32


def keep_state(graph: Graph, target: Target, precision_of: Callable[[Sequence[Origin]], DType | None]) -> Graph:
    if not graph.feedback:
        return graph
    by_name = {value.name: value for value in graph.inputs}
    pairs = {output: by_name[name] for output, name in graph.feedback.items()}
    dimensions, requirements = _carry_dimensions(graph, pairs)
    rewriter, outputs, kept = Rewriter(graph), dict(graph.outputs), []
    replacements: dict[Node, list[Node]] = {}
    for name, past in pairs.items():
        if isinstance(graph.producers[outputs[name]], Scatter):
            kept.append(Kept(past, outputs[name], is_aliased=True))
            continue
        joining = behind_copies(graph, graph.producers[outputs[name]])
        axis = appended_axis(joining, past) if not graph.measured and not graph.loops else None
        asked = precision_of(joining.origins) if past.dtype.arithmetic is DType.FLOAT32 else None
        dtype = target.stored_type(asked) or past.dtype
        if axis is None or product(past.shape[:axis] + past.shape[axis + 1 :]) * dtype.bytes % _ALIGNMENT != 0:
            kept.append(Kept(past, outputs[name]))
            continue
        assert isinstance(joining, Map)
        stored, adding, whole = _as_append(joining, past, axis, dtype)
        twins = [node for node in graph.consumers[past] if isinstance(node, Map) and node.body is joining.body]
        is_needed_as_it_is = any(node.output in graph.results and node.output is not outputs[name] for node in twins)
        if is_needed_as_it_is or any(isinstance(n, Custom) for v in (past, outputs[name]) for n in graph.consumers[v]):
            kept.append(Kept(past, outputs[name]))
            continue
        replacements |= {node: [] for node in twins} | {twins[0]: [adding]}
        for old, new in ((past, stored), *((node.output, whole) for node in twins)):
            rewriter.redirects[old] = _reading(new, axis)
        outputs[name] = adding.output
        kept.append(Kept(stored, adding.output, whole))
    rewriter.nodes = [rewriter.updated(new) for node in graph.nodes for new in replacements.get(node, [node])]
    if all(each.whole or each.is_aliased for each in kept):
        del dimensions[TURN]  # It would only make each length two shapes.
    inputs = [value for value in graph.inputs if value not in pairs.values()]
    inputs += [value for each in kept for value in (each.past, each.whole) if value]
    rewriter.graph = replace(
        graph,
        inputs=tuple(inputs),
        outputs=outputs,
        dimensions={**dict.fromkeys(dimensions, 0), **graph.dimensions},
        requirements=(*requirements, *graph.requirements),
        feedback={},
        state=State(tuple(kept), dimensions),
    )
    return rewriter.finish()


def _carry_dimensions(graph: Graph, pairs: dict[str, Value]) -> tuple[dict[Symbol, Index], list[Requirement]]:
    """An extent that only the state has is remembered. One that an input has too must come as the state expects it."""
    given = {extent for value in graph.inputs if value not in pairs.values() for extent in value.shape}
    started = Symbol("state:started", 0, 1)
    following: dict[Symbol, Index] = {started: 1, TURN: 1 - TURN}
    requirements: dict[tuple[Index, Index], Requirement] = {}
    for name, past in pairs.items():
        present = graph.outputs[name]
        if (past.dtype, len(past.shape)) != (present.dtype, len(present.shape)):
            raise BuildError(f"state: '{name}' is {_describe(present)}, but '{past.name}' is {_describe(past)}")
        if present.shape and past.shape[0] in given and _is_emptied_by_a_branch(graph, present.shape[0]):
            raise BuildError(
                f"state: one branch of the model leaves '{name}' empty, as Optimum does with the cache of "
                "cross-attention. Add `task: generate`, which computes that cache once, or leave it out of `state`"
            )
        for extent, after in zip(past.shape, present.shape, strict=True):
            if isinstance(extent, Symbol) and extent not in given and following.setdefault(extent, after) == after:
                message = f"the state is full: {extent} may be at most {extent.high}; reset the context"
                requirements[extent, after] = Requirement(extent.high - extent, message)
            elif isinstance(extent, int) and isinstance(after, int) and extent != after:
                raise BuildError(f"state: '{name}' is {_describe(present)}, but '{past.name}' is {_describe(past)}")
            elif (extent, after) not in requirements and not (isinstance(extent, int) and extent == after):
                held = Symbol(f"state:extent{len(following)}", 0, 2**31 - 1)
                following[held] = after
                is_equal = minimum(extent - held, held - extent)
                message = f"the state of the run before has another {extent}; reset the context to change it"
                requirements[extent, after] = Requirement(maximum(-started, is_equal), message)
    return following, list(requirements.values())


def _is_emptied_by_a_branch(graph: Graph, extent: Index) -> bool:
    choices = symbols(extent) & {each for each in graph.measured if each.high == 1}
    return any(substitute(extent, {choice: taken}) == 0 for choice in choices for taken in (0, 1))


def _describe(value: Value) -> str:
    return f"{value.dtype}{list(value.shape)}"


def behind_copies(graph: Graph, node: Node) -> Node:
    while isinstance(node, Map) and isinstance(node.body, Load) and node.body.indices == node.axes:
        earlier = graph.producers.get(node.body.value)
        if earlier is None or (earlier.output.shape, earlier.output.dtype) != (node.output.shape, node.output.dtype):
            break
        node = earlier
    return node


def appended_axis(node: Node, past: Value) -> int | None:
    """The axis along which `node` is all of `past` followed by something else."""
    if not isinstance(node, Map) or not isinstance(node.body, Apply) or node.body.operation != "select":
        return None
    condition, first, _ = node.body.operands
    grown = [axis for axis, pair in enumerate(zip(past.shape, node.output.shape, strict=True)) if pair[0] != pair[1]]
    if len(grown) != 1 or first is not scalar.load(past, node.axes):
        return None
    return grown[0] if condition is scalar.holds(past.shape[grown[0]] - 1 - node.axes[grown[0]]) else None


def _as_append(joining: Map, past: Value, axis: int, dtype: DType) -> tuple[Value, Map, Value]:
    before, after = past.shape[axis], joining.output.shape[axis]
    others = past.shape[:axis] + past.shape[axis + 1 :]
    stored, added, whole = (
        Value(name, dtype, (length, *others))
        for name, length in (
            (past.name, before),
            (f"{joining.output.name}.added", after - before),
            (joining.output.name, after),
        )
    )
    place, *rest = coordinates(added.shape)
    mapping = bind(joining.axes, (*rest[:axis], before + place, *rest[axis:]))
    return stored, Map(added, joining.origins, scalar.substitute(joining.body.children[2], mapping)), whole


def _reading(value: Value, axis: int) -> Callable[[Load], Scalar]:
    return lambda load: scalar.load(value, (load.indices[axis], *load.indices[:axis], *load.indices[axis + 1 :]))


def with_cache_type(rewriter: Rewriter, node: CacheWrite, dtype: DType) -> CacheWrite:
    """A paged cache is the engine's own, so unlike other inputs and outputs it need not keep the model's type."""
    graph, new = rewriter.graph, {each: replace(each, dtype=dtype) for each in (node.place.value, node.output)}
    kept = (replace(x, past=new[x.past], written=new[x.written]) if x.past in new else x for x in graph.state.tensors)
    rewriter.graph = replace(
        graph,
        inputs=tuple(new.get(value, value) for value in graph.inputs),
        outputs={name: new.get(value, value) for name, value in graph.outputs.items()},
        state=replace(graph.state, tensors=tuple(kept)),
    )
    rewriter.redirect(node.output, new[node.output])
    return replace(node, output=new[node.output], place=Load(new[node.place.value], node.place.indices))
