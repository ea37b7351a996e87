"""`make ascend-report`: builds the test graphs with bisheng, checks them on an NPU, and prints a report."""

from __future__ import annotations

import multiprocessing
import os
import platform
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported.

import buildsys_runtime
import click

import buildsys
from buildsys.ir.dtypes import DType
from buildsys.targets import find_target
from buildsys.targets.ascend.backend import SOURCE_ONLY, cann_home
from buildsys.targets.ascend.chips import CHIPS
from tests.cases import CASES
from tests.support import Case

# The shared table asks little of the scalar unit, whose C++ is where bisheng differs most from a host compiler.
GRAPHS = CASES | {
    "scalar_unit": Case("""(float[9, 70] x, bool[9, 70] on) => (float[9, 70] y) {
        m = Cast<to = 1>(on)  s = Sin(x)  c = Cos(m)  r = Mod<fmod = 1>(x, c)  f = Floor(x)  y = Sum(m, s, r, f)
    }""")
}
PRECISIONS = {"fp32": None, "fp16": DType.FLOAT16, "bf16": DType.BFLOAT16}
_MOST_LINES = 30  # of one message


def isolated(work: Callable[[], None], seconds: float) -> tuple[bool, str]:
    """Whether it succeeded, and all that it printed. ACL may crash, hang or keep an error, so it gets a process."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "a+", errors="replace") as log:
        process = multiprocessing.get_context("fork").Process(target=_run_logged, args=(work, log, folder))
        process.start()
        try:
            process.join(seconds)
            status = process.exitcode
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid or 0, signal.SIGKILL)  # with the compilers that it started
            process.kill()
            process.join()
        if status is None or status < 0:
            log.write(f"no end in {seconds:g} s" if status is None else f"died of {signal.Signals(-status).name}")
        log.seek(0)
        return status == 0, log.read().strip()


def _run_logged(work: Callable[[], None], log: IO[str], folder: str) -> None:
    os.setpgid(0, 0)
    tempfile.tempdir = folder
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    try:
        work()
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")


def _print_chip() -> None:
    found = buildsys_runtime.devices()["ascend"]
    if isinstance(found, str):
        sys.exit(found)
    print(found[0])


def _check(case: Case, arch: str, precision: DType | None, emulate: bool) -> None:
    built = case.build(arch=arch, precision=precision)
    print("built", flush=True)
    case.check(built, emulate=emulate)


def _output_of(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown"


def _versions() -> dict[str, str]:
    def commit(folder: str | Path) -> str:
        return _output_of("git", "-C", folder, "describe", "--always", "--dirty")

    headers = os.environ.get("PTO_LIB_PATH")
    return {
        "buildsys": f"{buildsys.__version__}, commit {commit(Path(__file__).parent)}",
        "system": f"Python {platform.python_version()} on {platform.platform()}",
        "CANN": str(Path(cann_home()).resolve()),
        "pto-isa": f"commit {commit(headers)}" if headers else "CANN's",
        "npu-smi": _output_of("npu-smi", "info"),
    }


@click.command(context_settings={"show_default": True})
@click.argument("names", metavar="[GRAPH]...", type=click.Choice(list(GRAPHS)), nargs=-1)
@click.option("--chip", type=click.Choice(list(CHIPS)), help="[default: that of device 0]")
@click.option("--precision", "precisions", type=click.Choice(list(PRECISIONS)), multiple=True, default=("fp32", "fp16"))
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=300, help="Seconds for each graph.")
@click.option("--emulate", is_flag=True, help="Run in the emulator, with no NPU.")
def main(names: tuple[str, ...], chip: str | None, precisions: tuple[str, ...], timeout: float, emulate: bool) -> None:
    """Check the test graphs on an NPU against ONNX Runtime. The status is 1 if any fails."""
    has_device, device = (True, "the emulator") if emulate else isolated(_print_chip, timeout)
    arch = f"ascend:{chip or ('a5' if '950' in device else 'a3' if '910_93' in device else 'a2')}"
    has_compiler, compiler = isolated(lambda: print(find_target(arch).backend.toolchain(None)), timeout)
    for key, text in (_versions() | {"compiler": compiler, "device": device, "target": arch}).items():
        click.echo(f"{key:<10}{textwrap.indent(text, ' ' * 10).lstrip()}")
    # With a compiler and no device, what compiles is still worth knowing.
    if not emulate and (not has_compiler or compiler == SOURCE_ONLY):
        sys.exit("bisheng was not found, or does not run: set ASCEND_HOME_PATH, or give --emulate")
    if not has_device and not chip:
        sys.exit("there is no NPU: give --chip to see which graphs compile")
    counts = Counter[str]()
    for name in names or GRAPHS:
        for precision in precisions:
            passed, log = isolated(partial(_check, GRAPHS[name], arch, PRECISIONS[precision], emulate), timeout)
            lines = [line for line in log.splitlines() if line not in ("", "built")]
            outcome = "passed" if passed else "failed to run" if "built" in log.splitlines() else "failed to build"
            counts[outcome] += 1
            click.echo(f"{outcome:<17}{name}, {precision}")
            if len(lines) > _MOST_LINES:
                lines[_MOST_LINES - 2 : -1] = ["..."]
            for line in () if passed else lines:
                click.echo(f"    {line}")
    click.echo(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    sys.exit(set(counts) != {"passed"})


if __name__ == "__main__":
    main()
