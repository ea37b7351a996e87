"""Runs compilers in parallel, through the cache."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

from buildsys.cache.store import Cache, key_of
from buildsys.errors import BuildError, Refused
from buildsys.ir.target import Job
from buildsys.progress import step
from buildsys.system.children import run_in, stop_children
from buildsys.system.scratch import temporary_folder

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
        with step("Compiling", len(missing)) as advance, job_pool() as pool:
            futures = {pool.submit(_run, distinct[key]): key for key in missing}
            for future in as_completed(futures):
                try:
                    results[futures[future]] = future.result()
                    cache.put(futures[future], future.result())
                except Refused as refusal:
                    refusals[futures[future]] = refusal
                advance()
    if refused := [number for number, key in enumerate(keys) if key in refusals]:
        raise Refused(str(refusals[keys[refused[0]]]), frozenset(refused))
    return [results[key] for key in keys]


@contextmanager
def job_pool() -> Iterator[ThreadPoolExecutor]:
    """Threads that run compilers. After an error none is started, and after an interruption none is waited for."""
    pool = ThreadPoolExecutor(parallel_jobs())
    try:
        try:
            yield pool
        except Exception:
            pool.shutdown(cancel_futures=True)
            raise
        pool.shutdown()
    except BaseException as error:
        if not isinstance(error, Exception):
            closing = Thread(target=pool.shutdown, kwargs={"cancel_futures": True})
            closing.start()
            while closing.is_alive():  # A thread may have been just about to start its compiler.
                stop_children()
                closing.join(0.02)
        raise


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
        with temporary_folder() as folder:
            for name, content in job.files.items():
                path = Path(folder, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.encode() if isinstance(content, str) else content)
            status, printed = run_in(folder, [*job.program, *job.arguments], environment)
            if status:
                raise BuildError(_account(job, f"failed with status {status}", printed))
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
