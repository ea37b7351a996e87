"""Makes grouped convolutions fit for the templates.

As imported, a filter's index also picks the channels that it reads, so no axis can be a GEMM's N.
"""

from __future__ import annotations

from dataclasses import replace

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, strides_of
from buildsys.ir.scalar import Load
from buildsys.ir.symbolic import Index, Symbol, coordinate, divide
from buildsys.ir.target import Target
from buildsys.ir.tensor import Contract, Graph, Map
from buildsys.passes.tensor.rewriting import Rewriter, offset_of, static_extents, tabulate
from buildsys.passes.tensor.weights import has_weights

_FEWEST_FILTERS = 8  # of a group that is worth a GEMM
# Tensor cores would starve on the loads of a small group, so such groups are merged, with zeros between their weights.
_MERGED_CHANNELS, _CHANNEL_MULTIPLE = 32, 16


def split_groups(graph: Graph, target: Target, precision: DType | None) -> Graph:
    rewriter = Rewriter(graph)
    for node in map(rewriter.updated, graph.nodes):
        if not isinstance(node, Contract) or not _is_grouped(node):
            rewriter.nodes.append(node)
            continue
        place = node.axes.index(node.roles[0][0])
        filters, alignment = _filters_of_a_group(node, place), target.copy_alignment.get(precision or node.output.dtype)
        # Where loads need no alignment, merging only saves a group from being too small for a GEMM at all.
        can_merge = alignment and (alignment > 1 or filters < _FEWEST_FILTERS)
        merged = _merged(node, place, filters) if can_merge else None
        if merged or filters >= _FEWEST_FILTERS:
            _put_in_place(node, merged or _split(node, place, filters, 1), place, rewriter)
        else:
            # It will be a reduction with a filter to each lane, so neighbouring filters' weights lie side by side.
            weights = tabulate(f"{node.output.name}.weights", node.right, node.inner + node.axes, node.right.dtype)
            rewriter.nodes.append(replace(node, right=weights))
    return rewriter.finish()


def _is_grouped(node: Contract) -> bool:
    batch, _, columns = node.roles
    is_convolution = isinstance(node.left, Load) and len(node.inner) > 1 and has_weights(node)
    if not is_convolution or len(batch) != 1 or 0 in node.extents:
        return False
    # A transposed convolution's phases are columns already, but too few.
    return not columns or _filters_of_a_group(node, node.axes.index(batch[0])) > 1


def _filters_of_a_group(node: Contract, place: int) -> int:
    """The longest run of filters that read the same elements."""
    (count,) = static_extents(node.axes[place : place + 1]) or [1]
    for filters in (each for each in range(count // 2, 1, -1) if count % each == 0):
        member = coordinate("member", filters)
        index = coordinate("group", count // filters) * filters + member
        if member not in scalar.substitute(node.left, bind(node.axes[place : place + 1], [index])).symbols:
            return filters
    return 1


def _merged(node: Contract, place: int, filters: int) -> Contract | None:
    """Merges the fewest groups that give enough contiguous channels, if channels come last."""
    (count, channels) = static_extents((node.axes[place], node.inner[-1])) or [1, 1]
    groups = count // filters
    together = next((each for each in range(1, groups + 1) if groups % each == 0 and _is_wide(each * channels)), 1)
    if filters == 1 or together == 1:
        return None
    merged = _split(node, place, filters, together)
    offset = offset_of(merged.left) if isinstance(merged.left, Load) else None
    affine = None if offset is None else strides_of(offset, merged.inner[-1:])
    return merged if affine and affine[0] == (1,) else None


def _is_wide(channels: int) -> bool:
    return channels >= _MERGED_CHANNELS and channels % _CHANNEL_MULTIPLE == 0


def _split(node: Contract, place: int, filters: int, together: int) -> Contract:
    """With the filters' axis as two, (group, member), where a group is `together` of the model's."""
    shape, members, channels = node.output.shape, together * filters, node.extents[-1]
    shape = (*shape[:place], shape[place] // members, members, *shape[place + 1 :])
    extents = (*node.extents[:-1], together * channels)
    axes, inner = coordinates(shape), coordinates(extents, "k")
    (group, member), (source, channel) = axes[place : place + 2], divide(inner[-1], channels)

    def at(member: Index) -> dict[Symbol, Index]:
        position = (*axes[:place], group * members + member, *axes[place + 2 :], *inner[:-1], channel)
        return bind(node.axes + node.inner, position)

    own = scalar.holds(source - member // filters, member // filters - source)
    left = scalar.substitute(node.left, at(source * filters))
    right = scalar.select(own, scalar.substitute(node.right, at(member)), 0)
    output = replace(node.output, name=f"{node.output.name}.grouped", shape=shape)
    terms = node.terms and scalar.substitute(node.terms, at(member))
    return replace(node, output=output, extents=extents, left=left, right=right, terms=terms).with_padding(own)


def _put_in_place(node: Contract, split: Contract, place: int, rewriter: Rewriter) -> None:
    position = (*node.axes[:place], *divide(node.axes[place], split.output.shape[place + 1]), *node.axes[place + 1 :])
    view = Map(node.output, node.origins, scalar.load(split.output, position))
    rewriter.nodes += [split, view]
    rewriter.redirects[node.output] = lambda load: load if load.position is None else view.element(load.position)
