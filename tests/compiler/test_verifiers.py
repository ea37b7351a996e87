"""Each level's verifier must reject the faults that are that level's to catch, and each level must print."""

from dataclasses import replace

import pytest

from buildsys.errors import VerifierError
from buildsys.ir import block, scalar
from buildsys.ir.block_verifier import verify_kernel
from buildsys.ir.dtypes import DType
from buildsys.ir.execute_verifier import verify_plan
from buildsys.ir.launch_verifier import verify_launches
from buildsys.ir.symbolic import coordinate
from buildsys.ir.target import TileRequest
from buildsys.ir.tensor_verifier import verify_graph
from buildsys.ir.tile_verifier import verify_tile_graph
from buildsys.passes.block.generic_template import GenericTemplate
from buildsys.passes.dump import Dump
from buildsys.passes.execute import persistent
from buildsys.passes.order import lower
from buildsys.recipe.options import TargetOptions
from buildsys.targets import find_target
from tests.cases import CASES, RESIDUAL_NETWORK
from tests.cuda.test_decoding import layer
from tests.support import Case

NEGATE = Case("(float[3, 4] x) => (float[3, 4] y) { y = Neg(x) }")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, axes: scalar.cast(scalar.load(x, axes), DType.INT32), "int32 expression gives a float32"),
        (lambda x, axes: scalar.Load(x, axes[:1]), "has rank 2"),
        (lambda x, axes: scalar.load(x, (axes[0], coordinate("stray", 4))), "stray.* is not in scope"),
        (lambda x, axes: scalar.load(replace(x, name="ghost"), axes), "used before it is defined"),
    ],
)
def test_tensor_level(body, message):
    graph = NEGATE.graph()
    last = graph.nodes[-1]
    with pytest.raises(VerifierError, match=message):
        verify_graph(replace(graph, nodes=(replace(last, body=body(graph.inputs[0], last.axes)),)))


def test_tile_level():
    tiles = NEGATE.tiles()
    (group,) = tiles.groups
    (store,) = group.program.regions["store"].stores
    twice = replace(group.program.regions["store"], stores=(replace(store, offset=store.offset // 2),))
    with pytest.raises(VerifierError, match="does not cover tensor1 exactly once"):
        verify_tile_graph(
            replace(tiles, groups=(replace(group, program=replace(group.program, regions={"store": twice})),)), {}
        )
    with pytest.raises(VerifierError, match="bytes of scratch, which has 100"):
        verify_tile_graph(CASES["deep_matmul"].tiles(), {"scratch": 100})


def test_block_level():
    program = CASES["softmax_of_any_length"].tiles().groups[0].program
    template = GenericTemplate(block.Record(""))
    kernel = template.lower(program, template.schedules(program, TileRequest(vec=(3, 8192)))[0], "kernel")
    verify_kernel(kernel)
    (function,) = kernel.functions
    (loop,) = function.body
    first = loop.body.index(block.Barrier())
    faulty = replace(function, body=(replace(loop, body=loop.body[:first] + loop.body[first + 1 :]),))
    with pytest.raises(VerifierError, match="read with no barrier after a write"):
        verify_kernel(replace(kernel, functions=(faulty,)))


def test_execute_level():
    plan = lower(RESIDUAL_NETWORK.graph(), find_target("cpu"), TargetOptions(), Dump(None, "")).plan
    with pytest.raises(VerifierError, match="overlap while both are live"):
        verify_plan(replace(plan, buffers=tuple(replace(buffer, offset=0) for buffer in plan.buffers)))
    with pytest.raises(VerifierError, match="no edge from its writer"):
        verify_plan(replace(plan, launches=tuple(replace(launch, after=()) for launch in plan.launches)))


def stitched(prefix, stitch):
    """The decoder on Hopper, and a function that verifies it with changes to the last kernel of that prefix."""
    target = find_target("cuda:sm_90a")
    lowered = lower(layer(), target, TargetOptions(target.name, DType.FLOAT16, stitch=stitch), Dump(None, ""))
    *_, kernel = (each for name, each in lowered.kernels.items() if name.startswith(prefix))

    def rejects(message, memory=target.memory, **changes):
        with pytest.raises(VerifierError, match=message):
            verify_launches(lowered.plan, lowered.kernels | {kernel.name: replace(kernel, **changes)}, memory)

    return kernel, rejects


def test_chains():
    kernel, rejects = stitched("chain", "graph")
    lead, *others = kernel.record.links
    large = replace(lead.kernel, dispatch=replace(lead.kernel.dispatch, threads=1024))
    rejects("needs more threads", record=replace(kernel.record, links=(lead._replace(kernel=large), *others)))
    rejects("another type", parameters=tuple(replace(each, dtype=DType.INT8) for each in kernel.parameters))
    rejects("only one of them is constant", parameters=tuple(replace(x, written=True) for x in kernel.parameters))
    rejects("do not match", sizes=(*kernel.sizes, coordinate("more", 2)))
    rejects("lie beyond", record=replace(kernel.record, shared=block.Layout({}, 1 << 17)))
    rejects("no entry point", is_stitched=True)
    rejects("bytes of on-chip memory, and has 64", {"shared": 64})


def test_persistent_kernels():
    kernel, rejects = stitched("persistent", "persistent")
    tables = kernel.record.tables

    def having(**changes):
        return replace(kernel.record, tables=replace(tables, **changes))

    rejects("without waiting", record=having(subgrids=[each._replace(end_wait=0) for each in tables.subgrids]))
    rejects(
        "will not rise", record=having(waits=[each._replace(subgrid=len(tables.subgrids)) for each in tables.waits])
    )
    rejects(
        "no earlier subgrid posts", record=having(posted_copies=[x._replace(source=0) for x in tables.posted_copies])
    )
    rejects("not given", record=having(words=tables.words + 1))


def test_the_kernels_that_stitching_adds_are_verified_in_a_build(monkeypatch):
    def without_sizes(*arguments):
        kernel, call = clearing(*arguments)
        return replace(kernel, sizes=()), call

    clearing = persistent._clearing
    monkeypatch.setattr(persistent, "_clearing", without_sizes)
    with pytest.raises(VerifierError, match="size1 is not in scope in run_task of kernel zero_counters"):
        lower(NEGATE.graph(), find_target("cpu"), TargetOptions(stitch="persistent"), Dump(None, ""))


@pytest.mark.parametrize(("arch", "in_block"), [("cpu", "function score_hook"), ("ascend:a2", "wait MTE1 -> M")])
def test_every_level_is_dumped(tmp_path, arch, in_block):
    graph = CASES["attention_masked_by_infinity"].graph()
    lower(graph, find_target(arch), TargetOptions(arch), Dump(tmp_path, "target"))
    last = {path.suffix: path.read_text() for path in sorted((tmp_path / "target").iterdir())}
    assert "= contract over" in last[".tensor"] and "axis depth: 48" in last[".tile"]
    assert in_block in last[".block"] and "launch 3:" in last[".execute"]
