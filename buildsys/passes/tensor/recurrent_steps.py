"""Makes a recurrent layer's step one kernel: a GEMM of the state, with the whole cell as its epilogue."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.tensor import Carry, Contract, Graph, Loop, Map, Node
from buildsys.passes.tensor.dequantisation import is_quantised
from buildsys.passes.tensor.rewriting import Rewriter, is_constant, replace_loads, tabulate
from buildsys.passes.tensor.weights import has_weights, width_of

_GATES = 4  # A GRU's three are padded with zero weights, so that a thread's accumulators hold whole units.
_COLUMN_MULTIPLE = 16  # With this, tensor cores give a thread at least four adjacent columns.


def fuse_recurrent_steps(graph: Graph) -> Graph:
    loops = []
    for loop in graph.loops:
        for copy in _operand_copies(loop):
            graph, loop = _carry_copy(graph, loop, copy)
        loops.append(replace(loop, body=_interleave_gates(loop.body, {each.current for each in loop.carries})))
    return replace(graph, loops=tuple(loops)) if loops else graph


def _operand_copies(loop: Loop) -> list[Map]:
    """The nodes that round a carried float32 tensor to 16 bits for a GEMM."""
    body, carried = loop.body, {each.current for each in loop.carries if each.current.dtype is DType.FLOAT32}
    return [
        node
        for node in body.nodes
        if isinstance(node, Map) and node.is_view and node.inputs[0] in carried and not loop.measured
        if node.loads[0].indices == node.axes and node.output.shape == node.inputs[0].shape
        if node.output.dtype.bytes == 2 and node.output not in body.results
        if all(isinstance(reader, Contract) for reader in body.consumers[node.output])
    ]


def _carry_copy(graph: Graph, loop: Loop, copy: Map) -> tuple[Graph, Loop]:
    """The step before then writes the copy, and no kernel has to make it."""
    old = next(each for each in loop.carries if each.current is copy.inputs[0])
    first, following = graph.producers[old.initial], loop.body.producers[old.next]
    if type(first) is not Map or type(following) is not Map:
        return graph, loop
    dtype = copy.output.dtype
    initial, updated, final = (
        Value(f"{each.name}.{dtype}", dtype, each.shape) for each in (old.initial, old.next, old.final)
    )

    def with_copy(around: Graph, of: Map, value: Value) -> Graph:
        after, narrowing = around.nodes.index(of) + 1, around.narrowing
        fitting = narrowing.fitting | ({value} if of.output in narrowing.fitting else set())
        return replace(
            around,
            nodes=(*around.nodes[:after], Map(value, copy.origins, of.body), *around.nodes[after:]),
            narrowing=replace(narrowing, fitting=fitting, carried=narrowing.carried | {value}),
        )

    body = with_copy(loop.body, following, updated)
    body = replace(
        body,
        inputs=(*body.inputs, copy.output),
        outputs={**body.outputs, updated.name: updated},
        nodes=tuple(node for node in body.nodes if node is not copy),
    )
    carries = (*loop.carries, Carry(initial, copy.output, updated, final))
    return with_copy(graph, first, initial), replace(
        loop, body=body, operands=(*loop.operands, initial), carries=carries
    )


def _interleave_gates(body: Graph, carried: set[Value]) -> Graph:
    """Puts the gates of each hidden unit in adjacent columns, where one thread accumulates them all."""
    changed: dict[Node, Node] = {}
    for node in body.nodes:
        if isinstance(node, Contract) and not carried.isdisjoint(node.inputs) and (units := _units_of(node, body)):
            output = replace(node.output, shape=(*node.output.shape[:-1], _GATES * units))
            column = coordinates(output.shape)[-1]
            gate, unit = column % _GATES, column // _GATES
            weights = scalar.substitute(node.right, bind(node.axes[-1:], [gate * units + unit]))
            weights = scalar.select(scalar.holds(width_of(node) // units - 1 - gate), weights, 0)
            right = tabulate(f"{output.name}.interleaved", weights, (column, *node.inner), DType.FLOAT32)
            changed[node] = replace(node, output=output, right=right, gates=_GATES)
            for reader in body.consumers[node.output]:
                move = partial(_moved, node.output, output, reader)
                changed[reader] = replace_loads(changed.get(reader, reader), move)
    rewriter = Rewriter(body)
    rewriter.nodes = [changed.get(node, node) for node in body.nodes]
    return rewriter.finish() if changed else body


def _units_of(node: Contract, body: Graph) -> int | None:
    """How many hidden units it has, if its columns are three or four gates that only elementwise nodes read."""
    readers = body.consumers[node.output]
    is_dense = has_weights(node) and node.roles[::2] == ((), node.axes[-1:]) and node.terms is None
    is_dense &= not is_quantised(node)
    if not is_dense or not node.operand_type.is_float or node.operand_type.bytes != 2 or node.output in body.results:
        return None
    for gates in (3, 4):
        units, excess = divmod(width_of(node), gates)
        shape = (*node.output.shape[:-1], units)
        *rows, unit = coordinates(shape)
        places = {(*rows, unit + gate * units) for gate in range(gates)}
        loads = {load.indices for reader in readers for load in reader.loads if load.value is node.output}
        is_cell = loads == places and all(type(each) is Map and each.output.shape == shape for each in readers)
        if is_cell and not excess and units * _GATES % _COLUMN_MULTIPLE == 0:
            return units
    return None


def _moved(old: Value, new: Value, reader: Node, load: Load) -> Scalar:
    """Biases are cut out of their tensor too, so that both directions of a layer have one program, and one launch."""
    unit, units = reader.axes[-1], reader.output.shape[-1]
    if load.value is old and load.position:
        return scalar.load(new, (*load.position[:-1], unit * _GATES + (load.position[-1] - unit) // units))
    if is_constant(load) and load.symbols == {unit}:
        return tabulate(f"{load.value.name}.gate", load, (unit,), load.value.dtype)
    return load
