"""The runtime's CUDA driver, with the emulator in place of NVIDIA's library."""

import ctypes
import mmap
import subprocess
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import buildsys_runtime
import numpy as np
import pytest
from buildsys_runtime import DeviceArray, Error
from buildsys_runtime.compile import RUNTIME
from buildsys_runtime.library import library

from buildsys.bundle.writer import write_bundle
from buildsys.cache.jobs import run_jobs
from buildsys.emulators.cuda import build_emulator
from buildsys.ir.dtypes import DType
from tests.runtime.test_state import DECODER, build, check_sequence
from tests.support import Case

TABLE = np.arange(80, dtype=np.float32).reshape(10, 8)
CASE = Case("(int64[n] ids) => (float[n, 8] y) { y = Gather(table, ids) }", {"table": TABLE}, ({"n": 200},))


class Driver:
    def __init__(self, folder, built):
        self.built, self.path = built, folder / "counting.so"
        (folder / "emulator.so").write_bytes(build_emulator(self.built.executable.sources, run_jobs))
        sources = (Path(__file__).with_name("counting_driver.c"), "-Wl,--no-as-needed", folder / "emulator.so")
        subprocess.run(["cc", "-shared", "-fPIC", *sources, "-ldl", "-o", self.path], check=True)
        self.library = ctypes.CDLL(self.path)

    def load(self, **options):
        return buildsys_runtime.load(self.built.path, driver_library=self.path, **options)

    def take(self, name):
        counter = ctypes.c_long.in_dll(self.library, name)
        value, counter.value = counter.value, 0
        return value


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return Driver(tmp_path_factory.mktemp("driver"), CASE.build(arch="cuda:sm_90a"))


def ids_of(count, seed=0):
    return np.random.default_rng(seed).integers(0, 10, count)


def device_arrays(model, ids):
    return {"ids": DeviceArray(model, ids)}, {"y": DeviceArray(model, np.zeros((len(ids), 8), np.float32))}


@pytest.mark.parametrize("stitch", ["graph", "off"])
def test_host_arrays_of_changing_shapes_and_a_bad_index(driver, stitch):
    driver.take("captures")
    with driver.load(stitch=stitch) as model:
        for count in (1, 0, 200, 3, 200, 1):
            np.testing.assert_array_equal(model.run({"ids": ids_of(count)})["y"], TABLE[ids_of(count)])
            with pytest.raises(Error, match="out of range"):
                model.run({"ids": np.array([10])})
    assert (driver.take("captures") > 0) == (stitch == "graph")


def test_the_graph_cache_is_bounded_and_keeps_what_is_in_use(driver):
    with driver.load() as model:
        driver.take("captures"), driver.take("destroyed")
        for count in range(199, 49, -1):
            model.run({"ids": ids_of(200)}), model.run({"ids": ids_of(count)})
        assert (driver.take("captures"), driver.take("destroyed")) == (151, 151 - 128)
    assert driver.take("destroyed") == 128


def test_a_growing_state_needs_no_new_capture(tmp_path):
    driver = Driver(tmp_path, build(DECODER, "cuda:sm_90a", DType.FLOAT16, batch=4, seq=64, past=256))
    with driver.load() as model:
        for _ in range(2):
            steps = [{"batch": 2, "seq": seq} for seq in (9, *[1] * 12, 9, 1)]
            check_sequence(DECODER, model.run, steps, "float16")
            model.reset()
    assert driver.take("captures") == 2


def test_steady_device_pointers_are_used_without_copies(driver):
    with driver.load() as model, model.context() as context:
        inputs, outputs = device_arrays(model, ids_of(50))
        context.bind(inputs, outputs)
        context.submit(), context.submit()
        driver.take("copies"), driver.take("captures")
        context.submit(), context.wait()
        assert (driver.take("copies"), driver.take("captures")) == (0, 0)
        np.testing.assert_array_equal(outputs["y"].numpy(), TABLE[ids_of(50)])


def test_changing_device_pointers_are_right_and_cause_few_captures(driver):
    with driver.load() as model:
        driver.take("captures")
        arrays = [device_arrays(model, ids_of(50, seed)) for seed in range(12)]
        for seed, (inputs, outputs) in enumerate(arrays):
            for _ in range(3):
                model.run(inputs, outputs)
                np.testing.assert_array_equal(outputs["y"].numpy(), TABLE[ids_of(50, seed)])
        assert driver.take("captures") == 2


def test_a_run_on_another_stream_waits_for_the_one_before(driver):
    with driver.load() as model, model.context() as context:
        driver.take("stream_waits")
        results = []
        for seed, stream in enumerate((None, None, 0)):
            results.append(context.bind({"ids": ids_of(9, seed)}, stream=stream))
            context.submit()
        context.wait()
        assert driver.take("stream_waits") == 1
        for seed, result in enumerate(results):
            np.testing.assert_array_equal(result["y"], TABLE[ids_of(9, seed)])


@pytest.mark.parametrize(("access", "seen", "kept"), [(1, 5, 5), (2, None, 7), (3, 5, 7)])
def test_mapped_memory_is_read_and_written_as_its_access_says(driver, access, seen, kept):
    with driver.load() as model:
        array, host = DeviceArray(model, np.full(100, 5)), ctypes.c_void_p()
        library().buildsys_map(model._handle, array._handle, 800, access, host)
        view = np.frombuffer((ctypes.c_int64 * 100).from_address(host.value), np.int64)
        assert seen is None or (view == seen).all()
        view[:] = 7
        library().buildsys_unmap(model._handle, host)
        assert (array.numpy() == kept).all()


def test_kernels_write_imported_host_memory_in_place(driver):
    y, address = np.frombuffer(mmap.mmap(-1, 1600), np.float32).reshape(50, 8), ctypes.c_void_p()
    with driver.load(stitch="off") as model:
        library().buildsys_import(model._handle, y.ctypes.data, y.nbytes, address)
        interface = {"data": (address.value, False), "shape": y.shape, "typestr": y.dtype.str}
        inputs = {"ids": DeviceArray(model, ids_of(50))}
        driver.take("copies")
        model.run(inputs, {"y": SimpleNamespace(__cuda_array_interface__=interface)})
        assert driver.take("copies") == 0
        np.testing.assert_array_equal(y, TABLE[ids_of(50)])
        with pytest.raises(Error, match="already registered"):
            library().buildsys_import(model._handle, y.ctypes.data, y.nbytes, address)
        library().buildsys_unimport(model._handle, y.ctypes.data)


SAME_AS_NVIDIA = {
    "CUDA_OUT_OF_MEMORY": "CUDA_ERROR_OUT_OF_MEMORY",
    "CUDA_DEVICE_CAPABILITY_MAJOR": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
    "CUDA_DEVICE_CAPABILITY_MINOR": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
    "CUDA_FUNCTION_MAX_DYNAMIC_SHARED_BYTES": "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES",
    "CUDA_HOST_ALLOCATION_MAPPED": "CU_MEMHOSTALLOC_DEVICEMAP",
    "CUDA_HOST_REGISTER_MAPPED": "CU_MEMHOSTREGISTER_DEVICEMAP",
    "CUDA_STREAM_NON_BLOCKING": "CU_STREAM_NON_BLOCKING",
    "CUDA_EVENT_WITHOUT_TIMING": "CU_EVENT_DISABLE_TIMING",
    "CUDA_CAPTURE_RELAXED": "CU_STREAM_CAPTURE_MODE_RELAXED",
    "CUDA_LAUNCH_CLUSTER_DIMENSION": "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION",
    "CUDA_LAUNCH_PROGRAMMATIC_SERIALIZATION": "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION",
    "CUDA_MAP_NOT_INTERLEAVED": "CU_TENSOR_MAP_INTERLEAVE_NONE",
    "CUDA_MAP_SWIZZLE_NONE": "CU_TENSOR_MAP_SWIZZLE_NONE",
    "CUDA_SET_CAPTURE_DEPENDENCIES": "CU_STREAM_SET_CAPTURE_DEPENDENCIES",
    "CUDA_MAP_PROMOTE_128": "CU_TENSOR_MAP_L2_PROMOTION_L2_128B",
    "CUDA_MAP_FILL_ZERO": "CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE",
    **{f"CUDA_MAP_SWIZZLE_{size}": f"CU_TENSOR_MAP_SWIZZLE_{size}B" for size in (32, 64, 128)},
    **{
        f"CUDA_MAP_{name}": f"CU_TENSOR_MAP_DATA_TYPE_{name}"
        for name in ("UINT8", "UINT16", "UINT32", "UINT64", "FLOAT16", "FLOAT32", "FLOAT64", "BFLOAT16")
    },
    "sizeof(struct cuda_launch_attribute)": "sizeof(CUlaunchAttribute)",
    "offsetof(struct cuda_launch_attribute, value)": "offsetof(CUlaunchAttribute, value)",
    "sizeof(struct cuda_launch_config)": "sizeof(CUlaunchConfig)",
    "offsetof(struct cuda_launch_config, stream)": "offsetof(CUlaunchConfig, hStream)",
    "offsetof(struct cuda_launch_config, attribute_count)": "offsetof(CUlaunchConfig, numAttrs)",
    "sizeof(struct cuda_node_parameters)": "sizeof(CUDA_KERNEL_NODE_PARAMS)",
    "offsetof(struct cuda_node_parameters, parameters)": "offsetof(CUDA_KERNEL_NODE_PARAMS, kernelParams)",
    "sizeof(struct cuda_tensor_map)": "sizeof(CUtensorMap)",
    "_Alignof(struct cuda_tensor_map)": "_Alignof(CUtensorMap)",
}


def test_an_old_driver_or_a_jetson_is_named_and_the_next_target_is_taken(tmp_path):
    driver = Driver(tmp_path, CASE.build(arch="cuda:sm_80"))
    write_bundle(both := tmp_path / "both.bundle", [driver.built.executable, CASE.build().executable])
    for version, capability, message in ((12040, 80, r"driver 580 or later.*CUDA 12\.4"), (13000, 87, "needs sm_80")):
        ctypes.c_long.in_dll(driver.library, "driver_version").value = version
        ctypes.c_long.in_dll(driver.library, "capability").value = capability
        with pytest.raises(buildsys_runtime.Error, match=message):
            driver.load()
        assert buildsys_runtime.load(both, driver_library=driver.path).target == "cpu"


def test_our_declarations_match_nvidias_header():
    header = next(file.locate() for file in metadata.files("nvidia-cuda-runtime") if file.name == "cuda.h")
    lines = [f'#include "{path}"' for path in (header, RUNTIME / "drivers" / "cuda_api.h")]
    lines += [f'_Static_assert((int){ours} == (int){theirs}, "");' for ours, theirs in SAME_AS_NVIDIA.items()]
    # A name that the header redefines stands for an older version of the function.
    lines += [
        "#define SPELL(name) #name",
        "#define CHECK(name, ...) _Static_assert(sizeof &name && sizeof #name == sizeof SPELL(name), #name);",
    ]
    lines += ["FOR_EACH_CUDA_FUNCTION(CHECK)"]
    subprocess.run(["cc", "-fsyntax-only", "-x", "c", "-"], input="\n".join(lines), text=True, check=True)
