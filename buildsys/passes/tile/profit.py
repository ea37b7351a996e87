"""Whether a legal fusion pays, judged at the typical shape."""

from __future__ import annotations

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import extent_of, flatten, invert, strides_of
from buildsys.ir.scalar import Load
from buildsys.ir.symbolic import Index, bounds, product
from buildsys.ir.target import Concurrency, Target
from buildsys.ir.tensor import Attention, Contract, Graph, Map, Node, Reduce
from buildsys.passes.tensor.rewriting import is_cheap, is_tangled, offset_of, only_symbols, reads_windows
from buildsys.passes.tile.draft import Draft, Placement, Refusal

# These keep kernels quick to compile and their arguments few.
_MOST_MEMBERS = 64
_MOST_INPUTS = 24
_LARGEST_INLINED = 128

# A prologue runs once for each tile of columns.
_PROLOGUE_COLUMNS = 128
_ALIGNED_RUN = 8
# Up to this many rows, each element of the other operand is read once, so a copy of it would triple the traffic.
_FEW_ROWS = 4
_QUERIES_THROUGH_A_TABLE = 512
_MANY_QUERIES = 1 << 21  # elements
# One task reduces a whole row, so a few long rows would leave most of the device idle.
_LONG_ROW = 1 << 15
_ENOUGH_ROWS = 32
_SHORTEST_SPARSE_ROW = 32
# From this many taps on, sharing loads between neighbouring windows gains more than fusing the norm after them.
_WIDE_WINDOW = 25
_WINDOWS_A_THREAD, _DEEP_WINDOW = 4, 512


def refusal_to_join(graph: Graph, draft: Draft, node: Node, placement: Placement, target: Target) -> Refusal | None:
    if len(draft.positions) >= _MOST_MEMBERS or len({*draft.inputs, *node.inputs}) > _MOST_INPUTS:
        return Refusal("the group is as large as a kernel should be")
    if _is_partial(draft.root) and isinstance(node, Reduce) and not _is_partial(node):
        return Refusal("it combines the pieces of a split reduction")
    if placement.rebase is not None and not reduces_rows(node):
        return Refusal("it reduces across rows")
    is_wide_window = isinstance(draft.root, Reduce) and graph.typical(draft.root.extents) >= _WIDE_WINDOW
    if placement.rebase is not None and is_wide_window and target.concurrency:
        return Refusal("threads that share a row cannot each take several rows of a wide window")
    columns = graph.typical(map(extent_of, node.inner if placement.rebase is not None else draft.columns))
    points = graph.typical(map(extent_of, node.axes + node.inner))
    if _LONG_ROW < columns <= points < columns * _ENOUGH_ROWS:
        return Refusal("the rows are too few and too long to keep the whole device busy")
    feeds_reduction = isinstance(node, Map) and isinstance(graph.sole_consumer(node.output), Reduce) and is_cheap(node)
    if feeds_reduction and draft.anchor and not any(graph.sole_consumer(v) for v in node.inputs if v in draft.offsets):
        return Refusal("the reduction after it can compute it from what is stored anyway")
    if isinstance(node, Map) and _is_cheaper_in_its_reader(graph, draft, node):
        return Refusal("its reader can compute it from what is stored anyway")
    if isinstance(node, Map) and node.is_view and node.output not in graph.results:
        if graph.sole_consumer(node.inputs[0]) is None:
            return Refusal("it would store a second copy")
        if not _is_contiguous(flatten(placement.position, node.output.shape), draft.space):
            return Refusal("its stores would be scattered")
    return None


def _is_cheaper_in_its_reader(graph: Graph, draft: Draft, node: Map) -> bool:
    """As the product with the cosine in a rotary embedding: other nodes take halves of its input, so that is stored."""
    reader, large = graph.sole_consumer(node.output), [x for x in node.inputs if x.size == node.output.size]
    if type(reader) is not Map or reader.output.size != node.output.size or len(large) != 1:
        return False
    others = (each for each in graph.consumers[large[0]] if isinstance(each, Map))
    return large[0] in draft.offsets and any(each.output.size * 2 == large[0].size for each in others)


def should_inline(graph: Graph, producer: Map, consumer: Node, target: Target) -> bool:
    """Whether `consumer` should compute the elements that it needs, rather than read them from memory."""
    loads = [load for load in consumer.loads if load.value is producer.output]
    parts = scalar.walk(producer.body)
    if any(load.position is None for load in loads) or len(parts) * len(loads) > _LARGEST_INLINED:
        return False
    if len({*consumer.inputs, *producer.inputs}) > _MOST_INPUTS or is_tangled(producer):
        return False
    used_once = len(graph.consumers[producer.output]) == 1 and len(loads) == 1
    if isinstance(consumer, Attention):
        if not set(loads).isdisjoint(scalar.loads(consumer.key, consumer.value)):
            return _reads_keys_in_place(graph, producer, consumer)
        if producer.is_view and loads[0] in scalar.loads(consumer.score) and producer.origins == consumer.origins:
            return False  # it is a bias that was copied for this attention
        is_query = loads[0] in scalar.loads(consumer.query)
        if is_query and consumer.operand_type.bytes == 2 and graph.typical(producer.output.shape) >= _MANY_QUERIES:
            return False  # tensor cores outrun anything but a plain copy of their operands
        return is_cheap(producer) or (used_once and is_query)
    if isinstance(consumer, Contract):
        is_picked = _gathers_rows(producer) and loads[0] is consumer.right and consumer.operand_type.is_float
        if used_once and is_picked and graph.typical(map(extent_of, consumer.roles[1])) <= _FEW_ROWS:
            return True
        return used_once and _is_good_prologue(graph, producer, consumer, loads[0])
    points = graph.typical(map(extent_of, consumer.axes + consumer.inner))
    if isinstance(consumer, Map) and reads_windows(producer) and _transposes(consumer, loads[0]):
        return False  # one scattered store costs less than a scattered load for each tap
    if producer.is_view and target.concurrency and _is_deep_window(graph, consumer, producer, target.concurrency):
        return False
    if used_once and isinstance(consumer, Map) and _gathers_rows(producer):
        return points <= 2 * graph.typical(producer.output.shape)  # as into a concatenation
    return is_cheap(producer) or (used_once and points <= graph.typical(producer.output.shape))


def _transposes(node: Map, load: Load) -> bool:
    """Whether the load is contiguous along another of the node's axes than the last."""
    offset = offset_of(load) or 0
    return any(_is_contiguous(offset, (axis,)) for axis in only_symbols(node.axes)[:-1])


def _is_deep_window(graph: Graph, node: Node, view: Map, device: Concurrency) -> bool:
    """Whether it has too few windows for a thread each, and only a copy lets several threads share one."""
    outputs, terms = graph.typical(node.output.shape), graph.typical(node.inner_extents)
    overlaps = outputs * terms > graph.typical(view.output.shape)
    is_deep = overlaps and outputs < _WINDOWS_A_THREAD * device.threads and terms >= _DEEP_WINDOW
    return is_deep and reduces_rows(node) and _transposes(view, view.loads[0])


def _reads_keys_in_place(graph: Graph, producer: Map, consumer: Attention) -> bool:
    """Every tile of queries reads all keys and values, so with many tiles a copy in the operand's own form pays."""
    queries = graph.typical(consumer.output.shape[-2:-1])
    if _gathers_rows(producer):
        return consumer.operand_type is DType.FLOAT32 or queries <= _QUERIES_THROUGH_A_TABLE
    return producer.is_view and producer.loads[0].indices == producer.axes and queries <= _FEW_ROWS


def _gathers_rows(node: Map) -> bool:
    """Whether it only copies runs of a tensor that an index tensor picks."""
    load, last = node.body, only_symbols(node.axes)[-1:]
    if not isinstance(load, Load) or not load.children or not last:
        return False
    return load.indices[-1] == last[0] and not any(last[0] in index.symbols for index in load.children)


def reduces_rows(node: Node) -> bool:
    """Whether a reduction's lanes should lie along the reduced axis. Otherwise each lane loops over a window."""
    if not isinstance(node, Reduce):
        return False
    if node.split_step:
        return node.split_step == "combine" or len(node.inner) == 1
    for load in node.loads:
        offset = offset_of(load)
        if offset is not None and _is_contiguous(offset, node.inner):
            is_dense = invert(offset, node.axes + node.inner, load.value.size, 0) is not None
            is_filter = load.value.data is not None and len(only_symbols(node.inner)) > 1
            is_long = bounds(extent_of(only_symbols(node.inner)[-1]))[1] >= _SHORTEST_SPARSE_ROW
            if is_dense or (is_long and not is_filter):
                return True
    return not only_symbols(node.axes)


def _is_partial(node: Node) -> bool:
    return isinstance(node, Reduce) and node.split_step == "partial"


def _is_contiguous(offset: Index, axes: tuple[Index, ...]) -> bool:
    affine = strides_of(offset, only_symbols(axes)[-1:])
    return affine is not None and affine[0] in ((1,), ())


def _is_good_prologue(graph: Graph, producer: Map, consumer: Contract, load: Load) -> bool:
    if (consumer.operand_type.bytes <= 2 or consumer.is_tf32) and product(consumer.extents) % _ALIGNED_RUN == 0:
        return False  # tensor cores outrun anything but a plain copy of their operands
    batch, rows, columns = consumer.roles
    own, other = (rows, columns) if load in scalar.loads(consumer.left) else (columns, rows)
    reads = graph.typical(map(extent_of, batch + own + consumer.inner))
    if graph.typical(map(extent_of, other)) > _PROLOGUE_COLUMNS or reads > graph.typical(producer.output.shape):
        return False
    offsets = (offset_of(inner) for inner in scalar.loads(producer.element(load.position or ())))
    innermost = only_symbols(consumer.inner)[-1:]
    return all(offset is not None and (strides_of(offset, innermost) or [()])[0] in ((0,), (1,)) for offset in offsets)
