"""The end of a step: logits for each sequence's last token alone, their penalties, and the choice of a token."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, unflatten
from buildsys.ir.scalar import Load, Value
from buildsys.ir.symbolic import Index, Symbol, substitute
from buildsys.ir.tensor import (
    Attention,
    CacheWrite,
    Contract,
    Custom,
    Graph,
    Map,
    Node,
    Origin,
    Reduce,
    Scatter,
    UserKernel,
)
from buildsys.passes.paging.step import SAMPLING_COLUMNS, Step
from buildsys.passes.tensor.rewriting import Rewriter
from buildsys.passes.tensor.rows import Layout

_ORIGINS = (Origin("sampling", "Sample"),)
_MOST_LISTED = 20  # BUILDSYS_MOST_LOGPROBS


def resized(node: Node, sizes: Mapping[Symbol, Index]) -> Node:
    """The same node, with other dimensions. Its caller redirects what it reads."""
    output = replace(node.output, shape=tuple(substitute(extent, sizes) for extent in node.output.shape))
    new = replace(node, output=output)
    if isinstance(new, Contract | Reduce):
        new = replace(new, extents=tuple(substitute(extent, sizes) for extent in new.extents))
    mapping = {**sizes, **bind(node.axes + node.inner, new.axes + new.inner)}
    return new.with_bodies(lambda body: scalar.substitute(body, mapping))


def sample(
    nodes: Sequence[Node], logits: Value, layouts: Mapping[Value, Layout], step: Step, kernel: UserKernel
) -> list[Node]:
    """The last node gives each sampled sequence's token and then the likeliest, each with its log-probability."""
    nodes, logits = _for_last_tokens(nodes, logits, layouts, step)
    scores = Value(f"{logits.name}.scores", DType.FLOAT32, (step.sampled, logits.size // step.sampled))
    row, token = coordinates(scores.shape)
    element = scalar.load(logits, unflatten(row * scores.shape[1] + token, logits.shape))
    nodes.append(Map(scores, _ORIGINS, scalar.cast(element, DType.FLOAT32)))

    (penalty,), updates = coordinates([step.penalties]), Value("sampling.penalised", DType.FLOAT32, (step.penalties,))
    row_and_token, numbers = ([step.read("penalties", penalty, n) for n in pair] for pair in ((0, 1), (2, 3)))
    place = Load(scores, tuple(scalar.cast(each, DType.INT64) for each in row_and_token))
    factor, subtracted = (scalar.bitcast(each, DType.FLOAT32) for each in numbers)
    scaled = scalar.select(scalar.apply("less", place, 0), place * factor, place / factor)
    penalised = replace(scores, name="sampling.scores")
    nodes += [Map(updates, _ORIGINS, scaled - subtracted), Scatter(penalised, _ORIGINS, place, updates)]

    settings = Value("sampling.settings", DType.INT32, (step.sampled, SAMPLING_COLUMNS))
    nodes.append(Map(settings, _ORIGINS, step.read("sampled", *coordinates(settings.shape))))
    chosen = Value("sampled", DType.INT32, (step.sampled, 1 + _MOST_LISTED, 2))
    return [*nodes, Custom(chosen, _ORIGINS, (penalised, settings), kernel)]


def keep_tokens(chosen: Value, step: Step) -> list[Node]:
    """For the next step to read, each in the row of the token that it follows."""
    (row,), tokens = coordinates([step.sampled]), Value("sampling.tokens", DType.INT32, (step.sampled,))
    kept = replace(step.chosen, name=f"{step.chosen.name}.written")
    place = scalar.cast(step.read("sampled", row), DType.INT64)
    return [
        Map(tokens, _ORIGINS, scalar.load(chosen, (row, 0, 0))),
        CacheWrite(kept, _ORIGINS, Load(step.chosen, (place,)), tokens),
    ]


def _for_last_tokens(
    nodes: Sequence[Node], logits: Value, layouts: Mapping[Value, Layout], step: Step
) -> tuple[list[Node], Value]:
    """From the last GEMM on, which is by far the widest, only the rows that are sampled are computed."""
    gemms = [node for node in nodes if isinstance(node, Contract | Attention)]
    tail = {gemms[-1].output} if isinstance(gemms[-1], Contract) else set()
    rewriter, sizes = Rewriter(Graph((), {}, ())), {step.tokens: step.sampled}
    new: dict[Value, Value] = {}

    def gather(value: Value, origins: tuple[Origin, ...]) -> None:
        shape = tuple(substitute(x, sizes) for x in value.shape)
        axis, inner = layouts[value].axis, layouts[value].inner
        at = coordinates(shape)
        last = scalar.cast(step.read("sampled", layouts[value].row_at(at, step.sampled)), DType.INT64)
        rest = at[axis] // inner // step.sampled * step.tokens * inner + at[axis] % inner
        index = last * scalar.integer(inner) + scalar.integer(rest)
        new[value] = Value(f"{value.name}.last", value.dtype, shape)
        rewriter.nodes.append(Map(new[value], origins, scalar.load(value, (*at[:axis], index, *at[axis + 1 :]))))
        rewriter.redirect(value, new[value])

    later = []
    for node in nodes:
        if node.output in tail or not tail.isdisjoint(node.inputs):
            tail.add(node.output)
            later.append(node)
        else:
            rewriter.nodes.append(node)
    for node in later:
        for value in node.inputs:
            if value in layouts and value not in new:
                gather(value, node.origins)
        rewriter.nodes.append(own := rewriter.updated(resized(node, sizes)))
        new[node.output] = own.output
        rewriter.redirect(node.output, own.output)
    if logits not in new:
        gather(logits, _ORIGINS)
    return rewriter.nodes, new[logits]
