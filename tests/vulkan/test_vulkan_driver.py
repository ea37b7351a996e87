import itertools
import subprocess
from dataclasses import replace
from pathlib import Path

import buildsys_runtime
import numpy as np
import pytest
from buildsys_runtime.compile import RUNTIME
from buildsys_runtime.timing.runs import Runs

from buildsys import BuildError
from buildsys.bundle.writer import write_bundle
from buildsys.profiling.measuring import profile_runs
from fuzz.devices import vulkan_prefix
from tests.cases import each
from tests.support import Built, Case, assert_close

DOUBLE = Case("(float[n] x) => (float[n] y) { y = Add(x, x) }", {}, each("n", 100, 35_000_000))


def test_a_tensor_may_be_larger_than_a_binding_and_a_grid_longer_than_a_row():
    x = np.arange(35_000_000, dtype=np.float32)  # 134 MiB, where lavapipe binds at most 128
    with DOUBLE.build(arch="vulkan").load() as model:
        np.testing.assert_array_equal(model.run({"x": x})["y"], x + x)


def test_more_arguments_than_push_constants_hold():
    names = [f"x{number}" for number in range(18)]
    case = Case(
        f"({', '.join(f'float[n] {name}' for name in names)}) => (float[n] y) {{ y = Sum({', '.join(names)}) }}",
        {},
        each("n", 9, 300),
    )
    built = case.build(arch="vulkan")
    assert max(len(kernel.parameters) for kernel in built.executable.kernels.values()) > 16
    case.check(built)


def test_more_shapes_than_recordings_are_kept():
    with DOUBLE.build(arch="vulkan").load() as model:
        for size in [*range(20, 0, -1), *range(20)]:
            inputs = DOUBLE.inputs({"n": size})
            assert_close(model.run(inputs), {"y": inputs["x"] * 2})


def test_device_arrays_are_used_in_place():
    x = np.arange(100, dtype=np.float32)
    with DOUBLE.build(arch="vulkan").load() as model:
        source, result = buildsys_runtime.DeviceArray(model, x), buildsys_runtime.DeviceArray(model, x * 0)
        with model.context() as context, source, result:
            context.bind({"x": source}, {"y": result})
            context.submit()
            context.wait()
            np.testing.assert_array_equal(result.numpy(), x * 2)


def test_runs_on_device_arrays_queue_up_behind_each_other():
    """Each doubles what the one before it wrote, and there are more shapes under way than recordings are kept."""
    with DOUBLE.build(arch="vulkan").load() as model, model.context() as context:
        arrays = [buildsys_runtime.DeviceArray(model, np.ones(100, np.float32)) for _ in range(21)]
        for source, result in itertools.pairwise(arrays):
            context.bind({"x": source}, {"y": result})
            context.submit()
        context.wait()
        np.testing.assert_array_equal(arrays[-1].numpy(), 2.0**20)


def test_weights_take_as_many_allocations_as_the_device_asks(tmp_path):
    shim, limit = tmp_path / "libsmall.so", 20 << 20
    sources = [Path(__file__).with_name("small_allocations.c"), f"-I{RUNTIME / 'drivers'}", f"-DLIMIT={limit}"]
    subprocess.run(
        ["cc", "-shared", "-fPIC", *sources, "-o", shim, "-Wl,--no-as-needed", "-l:libvulkan.so.1"], check=True
    )
    text = (
        "(int64[9] i) => (float[9, 1024] y) { a = Gather(u, i)  b = Gather(v, i)  c = Gather(w, i)  y = Sum(a, b, c) }"
    )
    case = Case(text, dict.fromkeys("uvw", (2400, 1024)), integers_below=2400)  # Two tables fit in the limit.
    case.check(case.build(arch="vulkan"), driver_library=shim)
    with pytest.raises(buildsys_runtime.Error, match=f"maxMemoryAllocationSize is {limit}"):
        Case(text, {"u": (6000, 1024), "v": (2, 1024), "w": (2, 1024)}).build(arch="vulkan").load(driver_library=shim)


def test_a_bad_index_is_an_error_of_that_run_alone():
    case = Case("(int64[3] ids) => (float[3, 4] y) { y = Gather(table, ids) }", {"table": (5, 4)})
    with case.build(arch="vulkan").load() as model:
        with pytest.raises(buildsys_runtime.Error, match="out of range"):
            model.run({"ids": np.array([0, 1 << 40, 2])})
        assert_close(model.run(case.inputs({})), case.expected(case.inputs({})))


@pytest.mark.parametrize(
    "need", ["requiredSubgroupSize=32", "maxComputeSharedMemorySize>=999999", "aFeatureOfTheFuture"]
)
def test_a_device_is_refused_by_the_name_of_what_it_lacks(need):
    executable = DOUBLE.build(arch="vulkan").executable
    modules = tuple(replace(module, needs=(*module.needs, need)) for module in executable.modules)
    with pytest.raises(buildsys_runtime.Error, match=f"it needs {need}, and the device is llvmpipe"):
        Built(replace(executable, modules=modules)).load()


@pytest.mark.parametrize(("kind", "widths"), [("float16", [16, 32]), ("double", [64]), ("int32", [])])
def test_float_controls_are_asked_for_and_needed_for_each_width_in_use(kind, widths):
    case = Case(f"({kind}[9] x) => ({kind}[9] y) {{ y = Mul(x, x) }}")
    built = case.build(arch="vulkan")
    (module,) = built.executable.modules
    text = subprocess.run(
        [vulkan_prefix() / "bin/spirv-dis", "-"], input=module.data, capture_output=True, check=True
    ).stdout.decode()
    for mode, width in itertools.product(("SignedZeroInfNanPreserve", "RoundingModeRTE"), (16, 32, 64)):
        assert (f"{mode} {width}" in text) == (f"shader{mode}Float{width}" in module.needs) == (width in widths)
    case.check(built)


def test_devices_are_chosen_by_index_and_software_only_on_request(tmp_path):
    write_bundle(tmp_path / "both.bundle", [DOUBLE.build(arch=arch).executable for arch in ("vulkan", "cpu")])
    with buildsys_runtime.load(tmp_path / "both.bundle") as model:
        assert model.target == "cpu"
    with pytest.raises(buildsys_runtime.Error, match="there is no Vulkan device 7"):
        buildsys_runtime.load(tmp_path / "both.bundle", "vulkan", device=7)


def test_the_pipeline_cache_is_kept_and_replaced_when_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("BUILDSYS_PIPELINE_CACHE", str(tmp_path))
    built = DOUBLE.build(arch="vulkan")
    built.load().close()
    (cache,) = tmp_path.iterdir()
    sound = cache.read_bytes()
    cache.write_bytes(bytes(len(sound) + 5))
    built.load().close()
    assert cache.read_bytes() == sound


def test_a_function_that_spirv_lacks_is_refused():
    with pytest.raises(BuildError, match="SPIR-V has no exp for float64"):
        Case("(double[4] x) => (double[4] y) { y = Exp(x) }").build(arch="vulkan")


def test_a_run_with_no_launch_is_not_taken_for_a_device_with_no_timestamps():
    with DOUBLE.build(arch="vulkan").load() as model:
        profile = profile_runs(Runs(model, [], ["n=0"]), 0, emulated=False)
    assert not profile.launches
    assert "no timestamps" not in profile.method


def test_a_trace_has_each_launch_in_order_every_time():
    case = Case(
        "(float[n,n] x) => (float[n,n] y) { a = MatMul(x, x) b = MatMul(a, x) y = MatMul(b, a) }", {}, each("n", 70)
    )
    inputs = case.inputs({"n": 70})
    with case.build(arch="vulkan").load() as model, model.context() as context:
        expected, outputs = model.run(inputs), context.bind(inputs)
        launches = [number for number, kernel in enumerate(context.kernels()) if kernel]
        assert context.trace(2)[1] == len(launches) > 2
        for _ in range(2):
            numbers, _, starts, ends = context.trace(100)[0].T
            assert numbers.tolist() == launches
            assert (starts < ends).all()
            np.testing.assert_array_equal(starts[1:], ends[:-1])
            np.testing.assert_array_equal(outputs["y"], expected["y"])
