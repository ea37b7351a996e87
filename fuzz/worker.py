"""Builds and runs a trial in a process of its own, so that a hang or a crash is a finding like any other."""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from multiprocessing.connection import Connection
from pathlib import Path

import buildsys_runtime

from buildsys.errors import BuildError, VerifierError
from buildsys.pipeline import build
from buildsys.running.opening import open_bundle
from buildsys.targets.cpu.machine import ARCHITECTURES
from fuzz.devices import is_emulated
from fuzz.oracle import Oracle
from fuzz.trials import Trial

_SLOW_STAGE_SECONDS = 600  # for the compilers or the reference, on a busy machine


@dataclass(frozen=True)
class Stage:
    """What a worker is about to do."""

    name: str = "the build"
    run: int | None = None
    is_emulated: bool = False


@dataclass(frozen=True)
class Outcome:
    fault: str | None = None  # wrong value, refusal, traceback, crash or hang
    detail: str = ""
    stage: Stage = Stage()
    counts: Counter[str] = field(default_factory=Counter)


def examine(trial: Trial, timeout: float) -> Outcome:
    """A run may take `timeout` seconds."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="buildsys-fuzz-") as folder, receiver:
        worker, stage = context.Process(target=_work, args=(trial, Path(folder), sender)), Stage()
        worker.start()
        sender.close()
        try:
            while receiver.poll(limit := timeout if stage.name == "a run" else max(timeout, _SLOW_STAGE_SECONDS)):
                message = receiver.recv()
                if isinstance(message, Outcome):
                    return Outcome(message.fault, message.detail, stage, message.counts)
                stage = message
            return Outcome("hang", f"{stage.name} did not end in {limit:g} s", stage)
        except EOFError:
            worker.join()
            status = worker.exitcode or 0
            cause = signal.Signals(-status).name if status < 0 else f"status {status}"
            return Outcome("crash", f"{stage.name} died of {cause}", stage)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid or 0, signal.SIGKILL)  # with the compilers that it started
            worker.kill()
            worker.join()


def _work(trial: Trial, folder: Path, sender: Connection) -> None:
    os.setpgid(0, 0)
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder)  # which is removed even if this process is killed
    logging.getLogger("buildsys").setLevel(logging.ERROR)
    try:
        _drop_unused_levels(trial.load_options.get("cpu_level"))
        sender.send(_outcome(trial, folder, sender.send))
    except Exception:
        sender.send(Outcome("traceback", traceback.format_exc()))


def _drop_unused_levels(asked: str | None) -> None:
    """A CPU bundle has its kernels for every instruction set, and those that will not load take most of a build."""
    described, architecture = str(buildsys_runtime.devices()["cpu"]), ARCHITECTURES["cpu"]
    best = asked or next((each.name for each in architecture.levels if f" {each.name}," in described), "baseline")
    usable = list(dropwhile(lambda level: level.name != best, architecture.levels))
    always_built = next(level for level in usable if not level.serves)
    ARCHITECTURES["cpu"] = replace(architecture, levels=tuple(usable[: usable.index(always_built) + 1]))


def _outcome(trial: Trial, folder: Path, announce: Callable[[Stage], None]) -> Outcome:
    oracle, emulate = Oracle(trial), is_emulated(trial.target["arch"])
    announce(Stage("the build", None, emulate))
    try:
        bundle = build(trial.write(folder), folder / "trial.bundle", lock=False)
    except VerifierError:
        raise
    except BuildError as error:
        excuse = oracle.excuse_for_build(str(error))
        return Outcome(counts=Counter([f"builds refused: {excuse}"])) if excuse else Outcome("refusal", str(error))
    with open_bundle(bundle, emulate=emulate, **trial.load_options) as model:
        for number, run in enumerate(trial.runs):
            announce(Stage("a run", number, emulate))
            oracle.counts["runs"] += 1
            try:
                actual = model.run(run.inputs)
            except buildsys_runtime.Error as error:
                if not (excuse := oracle.excuse_for_run(run.inputs, str(error))):
                    return Outcome("refusal", str(error))
                oracle.counts[f"runs refused: {excuse}"] += 1
                continue
            announce(Stage("the reference", number, emulate))
            if fault := oracle.fault(run.inputs, actual):
                return Outcome("wrong value", fault)
    return Outcome(counts=oracle.counts)
