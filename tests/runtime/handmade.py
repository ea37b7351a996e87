"""A bundle whose plan and kernels are written by hand, so that the runtime is tested apart from the compiler.

It computes `y[b, s, :] = table[ids[b, s], :] + x[b, s, :]` in two launches, and reports which code ran.
"""

import numpy as np

from buildsys.cache.jobs import run_jobs
from buildsys.ir.block import Dispatch, Kernel, Record
from buildsys.ir.dtypes import DType
from buildsys.ir.execute import Buffer, Call, Executable, Launch, Module, Plan
from buildsys.ir.symbolic import Symbol
from buildsys.ir.target import Job
from buildsys.ir.tensor import Requirement

BATCH, SEQUENCE = Symbol("batch", 0, 64), Symbol("seq", 1, 512)
TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
LEVELS = {"avx512": 2, "avx2": 1, "baseline": 0}

SOURCE = """
typedef long long word;
struct lookup { const word* ids; const float* table; float* rows; int* status; };
struct add { const float *rows, *x; float* y; };
struct report { word* out; word values[]; };

void lookup(const struct lookup* a, word task, float* scratch) {
  word id = a->ids[task];
  if (id < 0 || id >= 10 || (word)scratch % 64) { __atomic_store_n(a->status, 1, __ATOMIC_RELAXED); return; }
  for (int i = 0; i < 4; i++) scratch[i] = a->table[id * 4 + i];
  for (int i = 0; i < 4; i++) a->rows[task * 4 + i] = scratch[i];
}
void add(const struct add* a, word task, void* scratch) {
  for (word i = task * 4; i < task * 4 + 4; i++) a->y[i] = a->rows[i] + a->x[i];
}
void report(const struct report* a, word task, void* scratch) { a->out[task] = a->values[task]; }
void report_level(const struct report* a, word task, void* scratch) { a->out[0] = LEVEL; }
"""
KERNELS = ("lookup", "add", "report", "report_level")


def modules():
    flags = ("-shared", "-fPIC", "-nostdlib", "-O1", "-s", "-Wl,-z,noseparate-code", "kernels.c", "-o", "kernels.so")
    jobs = [Job("cc", ("cc",), (f"-DLEVEL={n}", *flags), {"kernels.c": SOURCE}, "kernels.so") for n in LEVELS.values()]
    return tuple(
        Module(f"{level}.so", data, KERNELS, (level,) if level != "baseline" else ())
        for level, data in zip(LEVELS, run_jobs(jobs), strict=True)
    )


def executable(plan, target="cpu"):
    kernels = {name: Kernel(name, Record("handmade"), (), (), (), Dispatch(1)) for name in KERNELS}
    return Executable(target, "model", "graph", plan, kernels, {"kernels.c": SOURCE}, modules(), "cc")


def launch(*calls, after=()):
    return Launch(calls[-1].kernel, (f"node of {calls[-1].kernel}",), calls, (), (), after)


def lookup_plan(table=TABLE):
    rows, shape = BATCH * SEQUENCE, (BATCH, SEQUENCE, 4)
    buffers = (
        Buffer("ids", DType.INT64, (BATCH, SEQUENCE), "input"),
        Buffer("x", DType.FLOAT32, shape, "input"),
        Buffer("table", DType.FLOAT32, table.shape, "weight", data=table),
        Buffer("rows", DType.FLOAT32, shape, "arena", 256),
        Buffer("y", DType.FLOAT32, shape, "output"),
        Buffer("level", DType.INT64, (), "output"),
        Buffer("status", DType.INT32, (1,), "status"),
    )
    launches = (
        launch(Call(0, "lookup", (0, 2, 3, 6), (), Dispatch(rows, shared_bytes=16))),
        launch(Call(0, "add", (3, 1, 4), (), Dispatch(rows)), after=(0,)),
        # From 100 positions on, `level` is the length instead.
        launch(
            Call(SEQUENCE - 100, "report", (5,), (SEQUENCE,), Dispatch(1)),
            Call(0, "report_level", (5,), (), Dispatch(1)),
        ),
    )
    requirements = (Requirement(20000 - rows, "at most 20000 tokens fit"),)
    return Plan({BATCH: 1, SEQUENCE: 8}, requirements, buffers, launches, 256 + rows * 16)


def lookup_inputs(batch, sequence, seed=0):
    random = np.random.default_rng(seed)
    return {"ids": random.integers(0, 10, (batch, sequence)), "x": random.random((batch, sequence, 4), np.float32)}


def lookup_result(inputs):
    return TABLE[inputs["ids"]] + inputs["x"]
