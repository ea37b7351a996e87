"""Runs compilers in parallel, through the cache."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from buildsys.bundle.cache import Cache, key_of
from buildsys.errors import BuildError, Refused
from buildsys.ir.target import Job
from buildsys.progress import step

_SHOWN_LINES = 40
# These would change a compiler's output without changing the cache's key.
_HIDDEN_VARIABLES = (
    "CCC_OVERRIDE_OPTIONS",
    "CPATH",
    "CPLUS_INCLUDE_PATH",
    "C_INCLUDE_PATH",
    "LD_RUN_PATH",
    "NVCC_APPEND_FLAGS",
    "NVCC_CCBIN",
    "NVCC_PREPEND_FLAGS",
)


def run_jobs(jobs: Sequence[Job]) -> list[bytes]:
    """Each job's output, in order. Raises `BuildError` with what the first failing job printed.

    If all that is wrong is that some printed what they forbid, the error is `Refused`, and numbers every one of those.
    """
    cache = Cache.from_environment()
    keys = [_key(job) for job in jobs]
    distinct = dict(zip(keys, jobs, strict=True))
    results = {key: value for key in distinct if (value := cache.get(key)) is not None}
    missing = [key for key in distinct if key not in results]
    refusals: dict[str, Refused] = {}
    if missing:
        with step("Compiling", len(missing)) as advance, ThreadPoolExecutor(parallel_jobs()) as pool:
            futures = {pool.submit(_run, distinct[key]): key for key in missing}
            try:
                for future in as_completed(futures):
                    try:
                        results[futures[future]] = future.result()
                        cache.put(futures[future], future.result())
                    except Refused as refusal:
                        refusals[futures[future]] = refusal
                    advance()
            finally:
                pool.shutdown(cancel_futures=True)
        cache.trim()
    if refused := [number for number, key in enumerate(keys) if key in refusals]:
        raise Refused(str(refusals[keys[refused[0]]]), frozenset(refused))
    return [results[key] for key in keys]


def parallel_jobs() -> int:
    text = os.environ.get("BUILDSYS_JOBS")
    if not text:
        return len(os.sched_getaffinity(0))
    if not text.isdecimal() or int(text) < 1:
        raise BuildError(f"BUILDSYS_JOBS is {text!r}, but must be a positive whole number")
    return int(text)


def _key(job: Job) -> str:
    files = (part for name in sorted(job.files) for part in (name, job.files[name]))
    return key_of("job", job.toolchain, job.output, key_of(*job.arguments), key_of(*job.forbidden), *files)


def _run(job: Job) -> bytes:
    environment = {name: value for name, value in os.environ.items() if name not in _HIDDEN_VARIABLES}
    environment |= {"LC_ALL": "C", "TZ": "UTC", **job.environment}
    # Huge pages spare a compiler a quarter of its time where page faults are dear, as in a virtual machine.
    environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    try:
        with tempfile.TemporaryDirectory(prefix="buildsys-") as folder:
            for name, content in job.files.items():
                path = Path(folder, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.encode() if isinstance(content, str) else content)
            process = subprocess.run(
                [*job.program, *job.arguments],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                check=False,
            )
            printed = process.stdout.decode(errors="replace")
            if process.returncode:
                raise BuildError(_account(job, f"failed with status {process.returncode}", printed))
            for pattern in job.forbidden:
                if match := re.search(pattern, printed):
                    raise Refused(_account(job, f"reported {match[0]!r}", printed))
            return Path(folder, job.output).read_bytes()
    except OSError as error:
        raise BuildError(f"cannot make {job.output} with {job.toolchain}: {error}") from error


def _account(job: Job, what: str, printed: str) -> str:
    lines = printed.splitlines()
    shown = lines[:_SHOWN_LINES] + [f"... and {len(lines) - _SHOWN_LINES} more lines"] * (len(lines) > _SHOWN_LINES)
    return "\n".join([f"{job.toolchain} {what} while making {job.output}:", *shown])
