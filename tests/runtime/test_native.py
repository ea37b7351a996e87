"""The C library by itself: under the sanitizers, from the example, and as a file."""

import os
import re
import subprocess
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from buildsys_runtime.compile import RUNTIME, WARNINGS, compile_with_runtime, find_library

from buildsys.bundle.writer import write_bundle
from buildsys.frontend import import_model
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import Interface, TargetOptions
from tests.runtime.test_state import DECODER, RECURRENT, STATE
from tests.support import Case

ALLOCATORS = ("malloc", "calloc", "realloc", "aligned_alloc", "posix_memalign")


def run(*command, **environment):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout


def compile_harness(folder, sanitizers):
    flags = ["-O0", "-g", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", *WARNINGS]
    wraps = [f"-Wl,--wrap={name}" for name in ALLOCATORS]
    compile_with_runtime(folder / "harness", [str(Path(__file__).with_name("harness.c")), *flags, *wraps])
    return folder / "harness"


def fuzz(harness, bundle, rounds):
    data = bundle.read_bytes()
    with zipfile.ZipFile(bundle) as archive:
        programs = [archive.read(name) for name in archive.namelist() if name.endswith("/program.bin")]
        parts = [(data.index(part), len(part)) for part in (*programs * 4, archive.read("index.bin"))]
        parts.append((archive.start_dir, len(data) - archive.start_dir))
    options = "allocator_may_return_null=1:max_allocation_size_mb=64"
    assert run(harness, "fuzz", bundle, rounds, *np.ravel(parts), ASAN_OPTIONS=options) == "done\n"


def write_with_every_table(path):
    """Entry points with growing state, replaced state, a loop and a shape that depends on data."""
    loop = Case(
        """(int64 turns, bool go, float[n] x) => (int64[1, m] y) {
             sum = Loop(turns, go, x) <body = b (int64 i, bool c, float[n] s) => (bool d, float[n] t) {
               d = Identity(c)  t = Add(s, x)
             }>
             y = NonZero(sum)
           }"""
    )
    graphs = {
        "decoder": import_model(DECODER.model(), Interface(state=STATE)),
        "recurrent": import_model(RECURRENT.model(), Interface(state=STATE)),
        "loop": loop.graph(),
    }
    write_bundle(path, [replace(compile_graph(graph, TargetOptions()), entry=name) for name, graph in graphs.items()])
    return path


def test_runs_misuse_and_a_fuzzed_loader_are_clean_under_asan_and_ubsan(bundle, tmp_path):
    harness, rounds = compile_harness(tmp_path, "address,undefined"), int(os.environ.get("FUZZ_ROUNDS", "8000"))
    assert run(harness, "repeat", bundle) == "done\n"
    fuzz(harness, bundle, rounds)
    fuzz(harness, write_with_every_table(tmp_path / "every.bundle"), rounds // 4)


def test_concurrent_runs_are_clean_under_tsan(bundle, tmp_path):
    assert run(compile_harness(tmp_path, "thread"), "share", bundle) == "done\n"


def test_the_library_is_small_and_needs_and_exports_only_what_it_should(tmp_path):
    run("strip", find_library(), "-o", tmp_path / "stripped")
    assert (tmp_path / "stripped").stat().st_size < 300_000
    needed = re.findall(r"NEEDED.*\[(?:lib)?([a-z]+)", run("readelf", "--dynamic", find_library(), LC_ALL="C"))
    assert "c" in needed and set(needed) <= {"c", "m", "dl", "pthread", "ld"}
    exported = {line.split()[-1] for line in run("nm", "--dynamic", "--defined-only", find_library()).splitlines()}
    header = re.sub(r"//.*", "", (RUNTIME / "include" / "buildsys_runtime.h").read_text())
    assert exported == set(re.findall(r"(buildsys_\w+)\(", header))


ENCODER = Case(
    """(int64[batch, seq] input_ids, int64[batch, seq] attention_mask, int64[batch, seq] token_type_ids)
       => (float[batch, seq, 8] y) {
         ids = Add(input_ids, token_type_ids)
         kept = Mul(ids, attention_mask)
         rows = Gather(table, kept)
         y = MatMul(rows, w)
       }""",
    {"table": (8000, 4), "w": (4, 8)},
    ({"batch": 1, "seq": 4},),
)


@pytest.mark.parametrize("language", ["c", "c++"])
def test_the_header_compiles_strictly(language):
    run("cc", "-fsyntax-only", "-x", language, *WARNINGS, "-Wpedantic", RUNTIME / "include" / "buildsys_runtime.h")


def test_the_c_example_runs_a_bundle_without_python(tmp_path):
    built, folder, program = ENCODER.build(), find_library().parent, tmp_path / "embed"
    linking = (f"-L{folder}", "-lbuildsys_runtime", f"-Wl,-rpath,{folder}")
    run("cc", RUNTIME / "examples" / "embed.c", f"-I{RUNTIME / 'include'}", *WARNINGS, *linking, "-o", program)
    target, *values = run(program, built.path).split()
    ids = np.array([[101, 7592, 2088, 102]])
    expected = ENCODER.expected({"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})["y"]
    assert target == "cpu:"
    np.testing.assert_allclose(np.array(values, float), expected[0, 0, :4], atol=1e-6)


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": "3000000", "memory.stat": "anon_thp 7\nanon 1000000"},
        {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}
        | {"memory/memory.limit_in_bytes": "3000000", "memory/memory.stat": "rss 7\ntotal_rss 1000000"},
    ],
    ids=["v2", "v1"],
)
def test_a_control_groups_limits(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    source = (RUNTIME / "drivers" / "cpu_limits.c").read_text().replace("/sys/fs/cgroup", str(tmp_path))
    main = 'int main(void) { size_t bytes; usable_memory(&bytes); printf("%d %zu", usable_threads(), bytes); }'
    (tmp_path / "limits.c").write_text(source + main)
    folders = (f"-I{RUNTIME / each}" for each in ("drivers", "src", "include"))
    run(
        "cc", "-D_GNU_SOURCE", *folders, tmp_path / "limits.c", RUNTIME / "src" / "support.c", "-o", tmp_path / "limits"
    )
    assert run(tmp_path / "limits") == "1 2000000"
