"""Nothing that is done to a bundle's file reaches a model that was loaded from it."""

import ctypes
import hashlib
import os
import subprocess
import threading
import zipfile
from dataclasses import replace

import buildsys_runtime
import numpy as np
import pytest
from buildsys_runtime import Error, Model
from buildsys_runtime.library import LoadOptions, library

from buildsys.bundle.writer import write_bundle
from buildsys.running.opening import open_bundle
from tests.runtime.handmade import TABLE, executable, lookup_inputs, lookup_plan, lookup_result
from tests.support import Case, assert_close

INPUTS = lookup_inputs(2, 5)
LARGE_TABLE = np.resize(TABLE, (1 << 20, 4))


def write(path, *tables):
    names = ("first", "second") if len(tables) > 1 else ("",)
    plans = zip(names, map(lookup_plan, tables), strict=True)
    write_bundle(path, [replace(executable(plan), entry=name) for name, plan in plans])
    return path


def files_of(path):
    return [each for each in path.rglob("*") if each.is_file()] if path.is_dir() else [path]


def spoil(path):
    """In place, as `cp` does."""
    for file in files_of(path):
        file.write_bytes(b"\x42" * file.stat().st_size)


def truncate(path):
    for file in files_of(path):
        os.truncate(file, 0)


def load_first_entry(path, **options):
    """As a C program does: Python's `load` takes every entry point at once."""
    handle, given = ctypes.c_void_p(), LoadOptions(size=ctypes.sizeof(LoadOptions), **options)
    library().buildsys_load(os.fsencode(path), given, handle)
    return Model(handle, 0)


def load_entry(model, name):
    handle = ctypes.c_void_p()
    library().buildsys_load_entry(model._handle, name, None, handle)
    return Model(handle, 0)


@pytest.mark.parametrize("change", [spoil, truncate])
@pytest.mark.parametrize("is_unpacked", [False, True], ids=["file", "folder"])
@pytest.mark.parametrize("table", [TABLE, LARGE_TABLE], ids=["small", "large"])
def test_answers_the_manifest_and_later_entry_points_stay(tmp_path, table, is_unpacked, change):
    path = write(tmp_path / "net.bundle", table, table + 1)
    if is_unpacked:
        zipfile.ZipFile(path).extractall(path := tmp_path / "unpacked")
    with load_first_entry(path, threads=2) as model:
        change(path)
        np.testing.assert_array_equal(model.run(INPUTS)["y"], lookup_result(INPUTS))
        assert list(model.manifest["entries"]) == ["first", "second"]
        with load_entry(model, b"second") as second:
            np.testing.assert_array_equal(second.run(INPUTS)["y"], (TABLE + 1)[INPUTS["ids"]] + INPUTS["x"])


def test_a_large_table_needs_no_temporary_folder_and_leaves_nothing_in_one(tmp_path, monkeypatch):
    path = write(tmp_path / "net.bundle", LARGE_TABLE)
    for folder in (tmp_path, tmp_path / "missing"):
        monkeypatch.setenv("TMPDIR", str(folder))
        with buildsys_runtime.load(path, sha256=hashlib.sha256(path.read_bytes()).hexdigest()) as model:
            assert list(tmp_path.iterdir()) == [path]
            np.testing.assert_array_equal(model.run(INPUTS)["y"], lookup_result(INPUTS))


# Its table is uploaded in several pieces.
ROWS = Case(
    "(int64[64] ids) => (float[64, 8] y) { y = Gather(table, ids) }", {"table": (150000, 8)}, integers_below=150000
)


@pytest.mark.parametrize("arch", ["cuda:sm_90a", "ascend:a2", "vulkan"])
def test_a_model_on_a_device_keeps_nothing_of_the_file(tmp_path, arch, request):
    if arch == "vulkan":
        request.getfixturevalue("vulkan_device")
    path, inputs = tmp_path / "net.bundle", ROWS.inputs({})
    write_bundle(path, [ROWS.build(arch=arch).executable])
    with open_bundle(path, arch, emulate=arch != "vulkan") as model:
        truncate(path)
        assert_close(model.run(inputs), ROWS.expected(inputs))
        assert list(model.manifest["targets"]) == [arch]


def test_a_device_loads_a_later_entry_point_from_what_it_kept(tmp_path, vulkan_device):
    path, inputs, built = tmp_path / "net.bundle", ROWS.inputs({}), ROWS.build(arch="vulkan").executable
    write_bundle(path, [replace(built, entry=name) for name in ("first", "second")])
    with load_first_entry(path, target=b"vulkan") as model:
        spoil(path)
        with load_entry(model, b"second") as second:
            assert_close(second.run(inputs), ROWS.expected(inputs))


@pytest.mark.parametrize(("command", "is_refused"), [("cp {new} {path}", True), ("mv {new} {path}", False)])
def test_writing_during_a_load_is_an_error_and_renaming_is_not(tmp_path, command, is_refused):
    """Loading runs the constructor of the kernels' library, and this one replaces the bundle."""
    path, new = tmp_path / "net.bundle", write(tmp_path / "new.bundle", TABLE + 1)
    built = executable(lookup_plan())
    source = f"""{built.sources["kernels.c"]}
        int system(const char*);
        __attribute__((constructor)) static void replace(void) {{ system("{command.format(new=new, path=path)}"); }}"""
    compiler = ["cc", "-shared", "-fPIC", "-DLEVEL=0", "-xc", "-", "-o", tmp_path / "kernels.so"]
    subprocess.run(compiler, input=source, text=True, check=True)
    module = replace(built.modules[-1], data=(tmp_path / "kernels.so").read_bytes())
    write_bundle(path, [replace(built, modules=(module,))])
    if is_refused:
        with pytest.raises(Error, match="changed while it was being loaded"):
            buildsys_runtime.load(path)
    else:
        with buildsys_runtime.load(path) as model:
            np.testing.assert_array_equal(model.run(INPUTS)["y"], lookup_result(INPUTS))


def test_loads_that_race_with_copies_give_one_whole_bundle_or_an_error(tmp_path):
    path, tables = tmp_path / "net.bundle", (TABLE, TABLE + 1)
    contents, stop = [write(path, table).read_bytes() for table in tables], threading.Event()
    results = {hashlib.sha256(each).hexdigest()[:32]: each[INPUTS["ids"]] + INPUTS["x"] for each in tables}

    def copy():
        while not stop.wait(0.0003):
            path.write_bytes(contents[0])
            contents.reverse()

    (writer := threading.Thread(target=copy)).start()
    try:
        for _ in range(300):
            try:
                model = buildsys_runtime.load(path, threads=1)
            except Error as error:
                assert error.status is buildsys_runtime.Status.INVALID_BUNDLE
                continue
            with model:
                weight = model.manifest["targets"]["cpu"]["weights"][0]["file"].removeprefix("weights/")
                np.testing.assert_array_equal(model.run(INPUTS)["y"], results[weight])
    finally:
        stop.set()
        writer.join()
