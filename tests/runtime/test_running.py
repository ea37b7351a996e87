import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import buildsys_runtime
import numpy as np
import pytest
from buildsys_runtime import Error, Status
from hypothesis import given, settings
from hypothesis import strategies as st

from buildsys.bundle.writer import write_bundle
from buildsys.ir import symbolic
from buildsys.ir.block import Dispatch
from buildsys.ir.dtypes import DType
from buildsys.ir.execute import Buffer, Call, Plan
from tests.runtime.handmade import LEVELS, executable, launch, lookup_inputs, lookup_plan, lookup_result


@pytest.fixture
def model(bundle):
    with buildsys_runtime.load(bundle, threads=2) as model:
        yield model


def check(runner, batch=3, sequence=7, seed=0):
    inputs = lookup_inputs(batch, sequence, seed)
    outputs = runner.run(inputs)
    np.testing.assert_array_equal(outputs["y"], lookup_result(inputs))
    return outputs


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_shapes_grow_and_shrink(bundle, threads):
    with buildsys_runtime.load(bundle, threads=threads) as model:
        for shape in [(1, 1), (0, 3), (2, 1), (39, 512), (3, 7), (64, 1), (1, 1)]:
            check(model, *shape)


def test_each_cpu_level_takes_its_own_code(bundle, model):
    best = check(model)["level"]
    for name, level in LEVELS.items():
        assert check(buildsys_runtime.load(bundle, cpu_level=name))["level"] == min(level, best)


def test_a_launch_takes_the_first_call_whose_guard_holds(model):
    assert check(model, 1, 100)["level"] == 100
    assert check(model, 1, 99)["level"] in LEVELS.values()


def test_the_interface_is_described(model):
    assert [(each.name, each.dtype, each.shape) for each in model.inputs + model.outputs] == [
        ("ids", "int64", ("batch", "seq")),
        ("x", "float32", ("batch", "seq", 4)),
        ("y", "float32", ("batch", "seq", 4)),
        ("level", "int64", ()),
    ]
    assert model.manifest["targets"]["cpu"]["launches"] == 3
    assert model.context().output_shapes(lookup_inputs(2, 5)) == {"y": (2, 5, 4), "level": ()}


GOOD = lookup_inputs(2, 3)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"ids": GOOD["ids"]}, "input 'x' is missing"),
        (GOOD | {"z": GOOD["x"]}, "no input 'z'; it has 'ids', 'x'"),
        (GOOD | {"ids": GOOD["ids"].astype(np.int32)}, "input 'ids' is int32, but must be int64"),
        (GOOD | {"ids": None}, "input 'ids' is object, but must be int64"),
        (GOOD | {"ids": [[1], [1, 2]]}, "input 'ids' cannot be used as an array"),
        (GOOD | {"x": GOOD["x"][0]}, "input 'x' has rank 2, [3, 4], but must have rank 3, [batch, seq, 4]"),
        (GOOD | {"x": GOOD["x"][..., :3]}, "input 'x': axis 2 is 3, but must be 4"),
        (GOOD | {"x": GOOD["x"][:, :2]}, "input 'x': axis 1 (seq) is 2, but must be 3, as axis 1 of input 'ids' is"),
        (lookup_inputs(1, 513), "input 'ids': axis 1 (seq) is 513, but must be from 1 to 512"),
        (lookup_inputs(64, 512), "with batch = 64, seq = 512: at most 20000 tokens fit"),
        (GOOD | {"ids": GOOD["ids"] + 10}, "an index taken from the data is out of range"),
    ],
)
def test_a_wrong_input_is_named_and_harms_no_later_run(model, inputs, message):
    check(model, 2, 3)
    for _ in range(2):
        with pytest.raises(Error, match=re.escape(message)) as caught:
            model.run(inputs)
        assert caught.value.status is Status.INVALID_INPUT
    check(model, 2, 3)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_arrays_of_any_layout_are_read(model):
    misaligned = np.zeros(GOOD["x"].nbytes + 1, np.uint8)[1:].view(np.float32).reshape(2, 3, 4)
    misaligned[...] = GOOD["x"]
    strided = np.asfortranarray(GOOD["x"])
    for x in (strided, GOOD["x"].astype(">f4"), misaligned, OnlyDLPack(GOOD["x"]), OnlyDLPack(strided)):
        np.testing.assert_array_equal(model.run({"ids": GOOD["ids"].tolist(), "x": x})["y"], lookup_result(GOOD))


def test_outputs_go_into_the_callers_arrays(model):
    y = np.zeros((2, 3, 4), np.float32)
    model.run(GOOD, {"y": OnlyDLPack(y)})
    np.testing.assert_array_equal(y, lookup_result(GOOD))
    for wrong, message in [(y[:1], "must be float32"), (np.asfortranarray(y), "contiguous"), (GOOD["x"], "overlaps")]:
        with pytest.raises(Error, match=message):
            model.run(GOOD, {"y": wrong})


def test_bind_refuses_an_input_that_it_would_have_to_copy(model):
    for x in (np.asfortranarray(GOOD["x"]), OnlyDLPack(np.asfortranarray(GOOD["x"])), GOOD["x"].tolist()):
        with pytest.raises(Error, match="input 'x' must be a contiguous array"):
            model.context().bind(GOOD | {"x": x})
    with pytest.raises(Error, match="outputs must be a mapping"):
        model.run(GOOD, np.zeros(3))


def test_bound_arrays_are_read_again_by_each_submit(model):
    context, inputs = model.context(), lookup_inputs(2, 3)
    outputs = context.bind(inputs)
    assert context.kernels() == ["lookup", "add", "report_level"]
    for launches in ([None], [0, 1], ["lookup", "add"]):
        inputs["x"] += 1
        for position in launches:
            context.submit(position)
        context.wait()
        np.testing.assert_array_equal(outputs["y"], lookup_result(inputs))
    with pytest.raises(Error, match="no launch runs a kernel 'report'"):
        context.submit("report")
    context.reset()
    with pytest.raises(Error, match="nothing is bound"):
        context.submit()


def test_a_context_outlives_its_model(bundle):
    with buildsys_runtime.load(bundle) as model:
        context = model.context()
    check(context)
    with pytest.raises(Error, match="the model is closed"):
        check(model)


def test_many_threads_run_one_model(model):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda seed: check(model, seed % 7, seed + 1, seed), range(120)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_and_closes_the_model(model):
    check(model)
    if not (child := os.fork()):
        status = 1
        try:
            check(model, 20, 50)
            model.close()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_the_best_target_that_fits_is_taken_but_never_in_place_of_the_one_asked_for(tmp_path):
    path, no_driver = tmp_path / "two.bundle", {"driver_library": tmp_path / "missing.so"}
    write_bundle(path, [executable(lookup_plan(), "cuda:sm_90a"), executable(lookup_plan())])
    assert buildsys_runtime.load(path, **no_driver).target == "cpu"
    for target, message in [("cuda", "no NVIDIA driver"), ("vulkan", "no target 'vulkan'; it has cuda:sm_90a, cpu")]:
        with pytest.raises(Error, match=message) as caught:
            buildsys_runtime.load(path, target, **no_driver)
        assert caught.value.status is Status.UNAVAILABLE


def test_code_that_needs_what_the_device_lacks_is_refused(tmp_path):
    whole = executable(lookup_plan())
    write_bundle(tmp_path / "wide.bundle", [replace(whole, modules=whole.modules[:1])])
    with pytest.raises(Error, match="it needs avx512"):
        buildsys_runtime.load(tmp_path / "wide.bundle", cpu_level="avx2")


@pytest.mark.parametrize("option", [{"threads": -1}, {"device": 1}, {"cpu_level": "sse"}, {"stitch": "on"}])
def test_a_wrong_option_is_named(bundle, option):
    with pytest.raises(Error, match=next(iter(option))):
        buildsys_runtime.load(bundle, **option)


A, B = symbolic.Symbol("a"), symbolic.Symbol("b")


def evaluate_in_c(folder, indices):
    buffers = (Buffer("x", DType.UINT8, (0, A, B), "input"), Buffer("out", DType.INT64, (len(indices),), "output"))
    plan = Plan({A: 1, B: 1}, (), buffers, (launch(Call(0, "report", (1,), tuple(indices), Dispatch(len(indices)))),))
    write_bundle(folder / "indices.bundle", [executable(plan)])
    model = buildsys_runtime.load(folder / "indices.bundle", threads=1)
    return lambda a, b: model.run({"x": np.empty((0, a, b), np.uint8)})["out"].tolist()


def combinations(operands):
    operators = [lambda x, y: x + y, lambda x, y: x - y, lambda x, y: x * y, symbolic.minimum, symbolic.maximum]
    divisors = st.sampled_from([A, B, A * B, A + 1, 3, 8])
    return st.builds(lambda apply, x, y: apply(x, y), st.sampled_from(operators), operands, operands) | st.builds(
        lambda x, y, part: symbolic.divide(x, y)[part], operands, divisors, st.integers(0, 1)
    )


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.recursive(st.sampled_from([A, B]) | st.integers(-9, 9), combinations, max_leaves=8), min_size=8))
def test_c_evaluates_indices_as_python_does(tmp_path_factory, indices):
    indices = [*indices, (A - 5) // B, (A - 5) % B]
    run = evaluate_in_c(tmp_path_factory.mktemp("indices"), indices)
    for a, b in [(0, 0), (0, 3), (4, 0), (1, 1), (7, 13), (100, 9)]:
        assert run(a, b) == [symbolic.evaluate(index, {A: a, B: b}) for index in indices]


def test_a_size_that_overflows_is_refused(tmp_path):
    run = evaluate_in_c(tmp_path, [A * A * A])
    assert run(2**21 - 1, 1) == [(2**21 - 1) ** 3]
    with pytest.raises(Error, match="does not fit 64 bits"):
        run(2**21, 1)
