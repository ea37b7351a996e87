import hashlib
import zipfile
from pathlib import Path

import buildsys_runtime
import numpy as np
import pytest
from buildsys_runtime import Error, Status
from buildsys_runtime.compile import RUNTIME
from buildsys_runtime.library import library

import buildsys
from buildsys.bundle import schema
from buildsys.bundle.c_header import c_header
from buildsys.bundle.writer import write_bundle
from buildsys.ir.dtypes import STORED_TYPES
from buildsys.ir.execute import ALIGNMENT
from tests.runtime.handmade import TABLE, executable, lookup_inputs, lookup_plan, lookup_result


def check(source, **options):
    inputs = lookup_inputs(2, 5)
    with buildsys_runtime.load(source, threads=1, **options) as model:
        np.testing.assert_array_equal(model.run(inputs)["y"], lookup_result(inputs))


def test_the_c_header_follows_the_schema():
    assert (RUNTIME / "src" / "format.h").read_text() == c_header(), "run `make format-header`"


def test_the_compiler_and_the_runtime_agree_on_types_and_version():
    for dtype in STORED_TYPES:
        number = schema.DTYPES[dtype.value]
        assert library().buildsys_dtype_name(number).decode() == dtype.value
        assert library().buildsys_dtype_bytes(number) == dtype.bytes
    assert library().buildsys_version().decode() == buildsys_runtime.__version__ == buildsys.__version__


def test_a_bundle_of_format_1_still_runs():
    """The fixture is `handmade.lookup_plan` as the first release wrote it. Never write it again."""
    check(Path(__file__).with_name("format1.zip"))


def test_a_bundle_loads_from_memory_and_from_a_folder(bundle, tmp_path):
    check(bundle.read_bytes())
    zipfile.ZipFile(bundle).extractall(tmp_path)
    check(tmp_path)
    next(tmp_path.glob("weights/*")).write_bytes(bytes(TABLE.nbytes))
    with pytest.raises(Error, match="the checksum of weights/"):
        check(tmp_path)


def test_weights_are_aligned_and_shared_between_targets(tmp_path):
    path = tmp_path / "two.bundle"
    write_bundle(path, [executable(lookup_plan()), executable(lookup_plan(np.asfortranarray(TABLE)), "cuda:sm_90a")])
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        assert sum(name.startswith("weights/") for name in archive.namelist()) == 1
    assert path.read_bytes().index(TABLE.tobytes()) % ALIGNMENT == 0


def test_only_the_bundle_with_the_given_hash_is_accepted(bundle):
    check(bundle, sha256=hashlib.sha256(bundle.read_bytes()).hexdigest().upper())
    for length in (0, 1, 55, 56, 63, 64, 65, 1000):
        data = bundle.read_bytes()[:length]
        with pytest.raises(Error, match=f"SHA-256 is {hashlib.sha256(data).hexdigest()}, not 00"):
            check(data, sha256="00")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(Error, match=r"cannot load .*nothing\.bundle: No such file"):
        check(tmp_path / "nothing.bundle")


def test_a_truncated_bundle_is_refused(bundle):
    data = bundle.read_bytes()
    for length in (*range(0, len(data), 97), len(data) - 1):
        with pytest.raises(Error) as caught:
            check(data[:length])
        assert caught.value.status is Status.INVALID_BUNDLE


def test_a_flipped_bit_is_refused_unless_it_is_in_something_unused(bundle):
    data, refused = bundle.read_bytes(), 0
    for position in range(0, len(data), 23):
        try:
            check(data[:position] + bytes([data[position] ^ 1 << position % 8]) + data[position + 1 :])
        except Error as error:
            assert error.status is Status.INVALID_BUNDLE
            refused += 1
    assert refused > len(data) // 23 // 4


@pytest.mark.parametrize("change", ["version", "field"])
def test_a_bundle_from_a_later_buildsys_is_refused(tmp_path, monkeypatch, change):
    if change == "version":
        monkeypatch.setattr(schema, "FORMAT_VERSION", 2)
    else:
        monkeypatch.setitem(schema.TABLES["bundles"].fields, "later", schema.Field("integer"))
        add = schema.Tables.add
        later = {"bundles": {"later": 1}}
        monkeypatch.setattr(
            schema.Tables, "add", lambda self, table, **row: add(self, table, **row, **later.get(table, {}))
        )
    write_bundle(tmp_path / "later.bundle", [executable(lookup_plan())])
    with pytest.raises(Error, match="needs a newer runtime"):
        check(tmp_path / "later.bundle")
