"""Scatters that write in place: into state, and into an intermediate that dies there."""

from dataclasses import replace

import buildsys_runtime
import numpy as np
import pytest

from buildsys.errors import VerifierError
from buildsys.frontend import import_model
from buildsys.ir.dtypes import DType
from buildsys.ir.execute_verifier import verify_plan
from buildsys.ir.symbolic import evaluate
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.ir.tile_verifier import verify_tile_graph
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import Dimension, Interface, TargetOptions
from buildsys.targets import find_target
from tests.cuda.devices import OnBestDevice
from tests.support import Built, Case, assert_close

BOTH = ["cpu", "cuda:sm_90a"]
# As exporters write `cache[:, :, at] = new`. Each makes `present` from `past`, `new` and `at`.
SPELLINGS = {
    "TensorScatter": "first = Slice(at, zero, one)  present = TensorScatter<axis = 2>(past, new, first)",
    "circular": 'first = Slice(at, zero, one)  present = TensorScatter<axis = 2, mode = "circular">(past, new, first)',
    "ScatterElements": """column = Unsqueeze(at, one)  size = Shape(new)  all = Expand(column, size)
        present = ScatterElements<axis = 2>(past, all, new)""",
    "ScatterND": """column = Unsqueeze(at, one)
        a = Transpose<perm = [2, 1, 0, 3]>(past)  b = Transpose<perm = [2, 1, 0, 3]>(new)
        c = ScatterND(a, column, b)  present = Transpose<perm = [2, 1, 0, 3]>(c)""",
}
INTERMEDIATE = Case(
    """(float[16, 40, 32] x, int64[n, 2] i, float[n, 32] u) => (float[16, 40, 32] y, float[16, 40, 32] z) {
         e = Exp(x)  z = Neg(e)  s = ScatterND(e, i, u)  y = Softmax(s)
       }""",
    shapes=({"n": 7}, {"n": 1}, {"n": 0}, {"n": 50}),
    integers_below=4,
)


def cached(spelling, length=512, heads=4, rest="y = ReduceSum(present, two)"):
    cache = f"float[1, {heads}, {length}, 64]"
    return Case(
        f"""({cache} past, float[1, {heads}, n, 64] new, int64[n] at, int64[1] row)
            => ({cache} present, float[1, {heads}, m, 64] y) {{ {SPELLINGS[spelling]}  {rest} }}""",
        {name: np.array([number]) for number, name in enumerate(("zero", "one", "two"))},
        opset=24,
    )


def build(case, arch, **options):
    graph = import_model(case.model(), Interface(dims={"n": Dimension(1, 16, 1)}, state={"present": "past"}))
    return (OnBestDevice if "cuda" in arch else Built)(compile_graph(graph, TargetOptions(arch, **options)))


def steps(case, positions):
    """Each run's inputs and expected outputs, from a reference that is handed its own state."""
    past, random = 0 * case.inputs({"n": 1})["past"], np.random.default_rng(0)
    for at in positions:
        new = random.standard_normal((1, past.shape[1], len(at), 64), np.float32)
        inputs = {"new": new, "at": np.array(at), "row": np.array(at[:1]) % past.shape[2]}
        expected = case.expected(inputs | {"past": past})
        past = expected.pop("present")
        yield inputs, expected


def moved_bytes(plan):
    return sum(evaluate(launch.work.bytes, plan.dimensions) for launch in plan.launches)


@pytest.mark.parametrize("arch", BOTH)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_token_into_a_16_mib_cache_moves_kilobytes(spelling, arch):
    case = cached(spelling, 8192, 8, "y = Gather<axis = 2>(present, row)")
    built = build(case, arch)
    plan = built.executable.plan
    assert moved_bytes(plan) < 64 << 10 and evaluate(plan.arena_bytes, plan.dimensions) < 64 << 10
    assert len({each.slot for each in plan.buffers if each.place in ("past", "present")}) == 1
    with built.load() as model:
        for inputs, expected in steps(case, [[8191], [0], [77, 78]]):
            assert_close(model.run(inputs), expected)


@pytest.mark.parametrize(
    ("arch", "stitch"), [*((arch, mode) for arch in BOTH for mode in ("graph", "persistent")), ("vulkan", "graph")]
)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_cache_holds_the_last_update_of_each_place(spelling, arch, stitch):
    case, positions = cached(spelling), [[3], [3, 4, 5], [500, 9, 500, 9, 2], [0]]
    positions += {"circular": [[510, 0, 0, 0]], "TensorScatter": []}.get(spelling, [[-1, 511, -512]])
    with build(case, arch, stitch=stitch).load() as model:
        for _ in range(2):
            for inputs, expected in steps(case, positions):
                assert_close(model.run(inputs), expected)
            model.reset()


@pytest.mark.parametrize("stitch", ["graph", "persistent"])
@pytest.mark.parametrize("arch", BOTH)
def test_a_run_that_fails_leaves_the_cache_as_it_was(arch, stitch):
    """It may fail in the scatter, or after the cache is written."""
    rest = "sum = ReduceSum(present, two)  picked = Gather<axis = 2>(present, row)  y = Add(sum, picked)"
    case = cached("ScatterND", rest=rest)
    with build(case, arch, stitch=stitch).load() as model:
        for inputs, expected in steps(case, [[1, 2], [2, 3], [7, 1]]):
            for bad in ({"at": np.array([1, 512])}, {"at": np.array([1, 400]), "row": np.array([512])}):
                with pytest.raises(buildsys_runtime.Error, match="index"):
                    model.run(inputs | bad)
            assert_close(model.run(inputs), expected)


@pytest.mark.parametrize("arch", BOTH)
def test_what_reads_the_cache_between_and_after_scatters_sees_its_own_version(arch):
    case = cached("ScatterND", rest="y = Sub(s, o)")
    text = case.text.replace(
        "c = ScatterND(a, column, b)", "d = Neg(b)  h = ScatterND(a, column, d)  c = ScatterND(h, column, b)"
    )
    late = "t = Transpose<perm = [2, 1, 0, 3]>(h)  p = Add(t, past)  o = ReduceSum(p, two)  s = ReduceSum(present, two)"
    case = replace(case, text=text.replace("y = Sub", f"{late}  y = Sub"))
    built = build(case, arch)
    assert sum(each.aliases is not None for each in built.executable.plan.buffers) == 4
    with built.load() as model:
        for inputs, expected in steps(case, [[5], [5, 6], [6]]):
            assert_close(model.run(inputs), expected)


@pytest.mark.parametrize("arch", BOTH)
def test_attention_reads_the_cache_where_it_is(arch):
    rest = "t = Transpose<perm = [0, 1, 3, 2]>(present)  s = MatMul(new, t)  p = Softmax(s)  y = MatMul(p, present)"
    case = cached("TensorScatter", rest=rest)
    built = build(case, arch, precision=DType.FLOAT16)
    assert evaluate(built.executable.plan.arena_bytes, built.executable.plan.dimensions) < 16 << 10
    with built.load() as model:
        for inputs, expected in steps(case, [list(range(9)), [9]]):
            assert_close(model.run(inputs), expected, "float16")


@pytest.mark.parametrize("stitch", ["graph", "persistent"])
@pytest.mark.parametrize("arch", BOTH)
def test_an_intermediate_that_dies_is_updated_in_place(arch, stitch):
    built = INTERMEDIATE.build(arch=arch, stitch=stitch)
    assert sum(each.aliases is not None for each in built.executable.plan.buffers) == 1
    INTERMEDIATE.check(built)
    inputs = INTERMEDIATE.inputs({"n": 50})
    assert_close(evaluate_graph(INTERMEDIATE.tiles(arch=arch).source, inputs), INTERMEDIATE.expected(inputs))


@pytest.mark.parametrize(
    "body",
    [
        "s = ScatterND(x, i, u)  y = Softmax(s)  z = Neg(x)",
        "e = Exp(x)  s = ScatterND(e, i, u)  y = Softmax(s)  z = Add(e, s)",
        "z = Exp(x)  s = ScatterND(z, i, u)  y = Softmax(s)",
    ],
)
def test_an_input_an_output_and_a_live_tensor_are_copied(body):
    case = replace(INTERMEDIATE, text=f"{INTERMEDIATE.text.partition('{')[0]} {{ {body} }}")
    built = case.build(arch="cpu")
    assert all(each.aliases is None for each in built.executable.plan.buffers)
    case.check(built)


def test_the_verifiers_reject_a_read_of_what_is_overwritten():
    tiles = INTERMEDIATE.tiles(arch="cpu")
    scatter = next(group for group in tiles.groups if group.aliased)
    ((output, base),) = scatter.aliased.items()
    last = tiles.groups[-1]
    stale = replace(last, arguments=tuple(base if each is output else each for each in last.arguments))
    with pytest.raises(VerifierError, match="read after a store that aliases it"):
        verify_tile_graph(replace(tiles, groups=(*tiles.groups[:-1], stale)), find_target("cpu").memory)
    plan = build(cached("TensorScatter"), "cpu").executable.plan
    for number, fault in ((-2, "status before it is final"), (-1, "while it is live")):
        launches = list(plan.launches)
        own = {plan.users()[each][0] for each in launches[number].reads if each in plan.users()}
        launches[number] = replace(launches[number], after=tuple(own))
        launches[-2] = launches[-2] if number == -2 else replace(launches[-2], after=(), reads=())
        with pytest.raises(VerifierError, match=fault):
            verify_plan(replace(plan, launches=tuple(launches)))


def test_indices_may_be_smaller_than_the_data_by_a_dynamic_amount():
    case = Case(
        """(float[b, 64, 256] x, int64[m, 2, 256] i, float[m, 2, 256] u) => (float[b, 64, 256] y) {
             e = Exp(x)  s = ScatterElements<axis = 1>(e, i, u)  y = Neg(s)
           }""",
        shapes=({"b": 3, "m": 2}, {"b": 4, "m": 4}, {"b": 1, "m": 0}),
        integers_below=64,
    )
    built = case.build(arch="cpu")
    assert any(each.aliases is not None for each in built.executable.plan.buffers)
    case.check(built)


@pytest.mark.parametrize("updates", ["other_past", "other_present"])
@pytest.mark.parametrize(
    ("length", "operator"),
    [("p", "Concat<axis = 1>(other_past, new)"), (64, "TensorScatter<axis = 1>(other_past, new, at)")],
)
def test_the_updates_may_be_another_tensor_of_the_state(length, operator, updates):
    case = Case(
        f"""(float[1, 512, 256] past, float[1, {length}, 256] other_past, float[1, 2, 256] new, int64[1] at)
            => (float[1, 512, 256] present, float[1, q, 256] other_present, float[1, 512, 256] y) {{
              other_present = {operator}  present = TensorScatter<axis = 1>(past, {updates}, at)  y = Neg(present)
            }}""",
        opset=24,
    )
    interface = Interface(dims={"p": Dimension(0, 16, 4)} if length == "p" else {}, state={"*present": "*past"})
    built = Built(compile_graph(import_model(case.model(), interface), TargetOptions("cpu")))
    assert any(each.aliases is not None for each in built.executable.plan.buffers)
    inputs = case.inputs({"p": 0})
    state = {name: 0 * inputs.pop(name) for name in ("past", "other_past")}
    with built.load() as model:
        for at in (3, 9, 4):
            inputs["at"][0] = at
            expected = case.expected(inputs | state)
            state = {name: expected.pop(name.replace("past", "present")) for name in state}
            assert_close(model.run(inputs), expected)


def test_the_read_of_the_status_shares_no_launch_with_a_comparison_of_the_model():
    """That launch would come before the failure, and the cache would keep what the failed run wrote."""
    case = Case(
        """(float[512, 64] past, float[1, 64] new, int64[1, 1] at, int64[1] row, int32 count)
           => (float[512, 64] present, float[1, 64] y, bool has_any) {
             has_any = Less(none, count)  present = ScatterND(past, at, new)  y = Gather(present, row)
           }""",
        {"none": np.array(0, np.int32)},
    )
    built = Built(compile_graph(import_model(case.model(), Interface(state={"present": "past"})), TargetOptions("cpu")))
    inputs = {"new": np.ones((1, 64), np.float32), "count": np.array(1, np.int32)}
    with built.load() as model:
        model.run(inputs | {"at": np.array([[0]]), "row": np.array([0])})
        with pytest.raises(buildsys_runtime.Error, match="index"):
            model.run(inputs | {"at": np.array([[5]]), "row": np.array([512])})
        assert not model.run(inputs | {"at": np.array([[0]]), "row": np.array([5])})["y"].any()
