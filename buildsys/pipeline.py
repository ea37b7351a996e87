"""The whole build: recipe and model in, bundle and lock file out.

The front end and the passes are imported where they are used, so that a build with nothing to do stays quick.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, TypeAlias

from buildsys.bundle.atomic import replacing
from buildsys.bundle.jobs import run_jobs
from buildsys.bundle.locking import Lock
from buildsys.bundle.provenance import describe_model, describe_outputs, describe_settings
from buildsys.bundle.stamp import Signatures, Stamp, signatures
from buildsys.bundle.writer import write_archive
from buildsys.errors import BuildError
from buildsys.ir.execute import Executable
from buildsys.ir.target import Job
from buildsys.ir.tensor import Graph
from buildsys.progress import step
from buildsys.recipe.loader import load_recipe
from buildsys.recipe.lock import Pins, pinned_model, pinned_ranges, tuned_schedules
from buildsys.recipe.model_file import newest_model
from buildsys.recipe.options import Calibration, Recipe, TargetOptions
from buildsys.targets import find_target

AnyPath: TypeAlias = str | os.PathLike[str]


def build(
    recipe: AnyPath,
    output: AnyPath | None = None,
    *,
    frozen: bool = False,
    dump: AnyPath | None = None,
    lock: bool = True,
) -> Path:
    """Builds a recipe into a bundle, `build/NAME.bundle` by default, and returns its path. Raises `BuildError`.

    `frozen` refuses any difference from the lock file. Without `lock`, that file is followed but never written.
    """
    options = load_recipe(Path(recipe))
    path = Path(output) if output else Path("build") / f"{options.path.stem}.bundle"
    locked, settings = Lock(options.path, frozen=frozen), describe_settings(options)
    stamp = Stamp.of(options, settings, path)
    if locked.pins and not frozen and not dump and stamp.holds(locked.pins):
        logging.getLogger("buildsys").info("Nothing changed since the last build")
        return path
    source = Source(options, settings, locked.pins)
    is_sample = any(path.resolve().match(str(each.resolve())) for entry in options.entries for each in entry.samples)
    if is_sample or path.resolve() in map(Path.resolve, (*options.files, locked.path, *map(Path, source.files))):
        raise BuildError(f"cannot write the bundle to {path}: that file is an input of the build")
    locked.check("inputs", source.inputs)
    executables = source.compile(Path(dump) if dump else None)
    with replacing(path) as file:
        pins = source.write(file, executables)
        locked.check("outputs", pins["outputs"])
    if lock:
        locked.save(pins, required=False)
    stamp.record(pins, source.files | signatures([path]))
    return path


def update_lock(recipe: AnyPath, *, newest: bool = False) -> Path:
    """Brings a recipe's lock file up to date, and keeps no bundle. `newest` also asks the hub for its latest commit."""
    options = load_recipe(Path(recipe))
    locked = Lock(options.path, frozen=False)
    source = Source(options, describe_settings(options), locked.pins, newest)
    with open(os.devnull, "wb") as nowhere:
        locked.save(source.write(nowhere, source.compile(None)), required=True)
    return locked.path


class Source:
    """A recipe with its models found and hashed."""

    def __init__(self, recipe: Recipe, settings: Pins, locked: Pins | None, newest: bool = False) -> None:
        from buildsys.frontend import external_data, fetch_model

        self.recipe, self.inputs = recipe, deepcopy(settings)
        self.tuned = {"tuned": locked["tuned"]} if locked and "tuned" in locked else {}
        self.paths: dict[str, Path] = {}
        self.files: Signatures = {}
        for entry in recipe.entries:
            model = newest_model(entry.model) if newest else pinned_model(entry.model, locked, entry.name)
            path = self.paths[entry.name] = fetch_model(model)
            with step("Hashing the model"):
                self.files |= signatures([path])
                external = external_data(path)
                self.files |= signatures(path.parent / name for name in external)
                pins = describe_model(entry.model, path, external)
            self.inputs.setdefault("model", deepcopy(pins))
            if entry.name:
                self.inputs["entries"][entry.name]["model"] = pins
        self.pinned_ranges = pinned_ranges(locked, self.inputs)
        self.ranges: dict[str, dict[str, str]] = {}

    def compile(self, dump_folder: Path | None) -> list[Executable]:
        return [each for entry in self.recipe.entries for each in self._compile_entry(entry, dump_folder)]

    def _compile_entry(self, entry: Recipe, dump_folder: Path | None) -> Iterator[Executable]:
        from buildsys.frontend import import_model

        try:
            with step("Reading the model"):
                graph = import_model(self.paths[entry.name], entry.interface)
            for options in entry.targets:
                target = find_target(options.arch).name
                calibration = Calibration(dict(self.pinned_ranges.get(key := f"{entry.name} {target}".strip(), {})))
                tuned = replace(options.with_tuned(tuned_schedules(self.tuned, target)), calibration=calibration)
                yield replace(compile_graph(graph, tuned, dump_folder and dump_folder / entry.name), entry=entry.name)
                if calibration.used:
                    self.ranges[key] = {name: calibration.ranges[name] for name in calibration.used}
        except BuildError as error:
            error.args = (f"in the entry '{entry.name}': {error}",) if entry.name else error.args
            raise

    def write(self, file: BinaryIO, executables: Sequence[Executable]) -> Pins:
        with step("Writing the bundle"):
            sha256 = write_archive(file, executables, self.inputs)
        if signatures(self.files) != self.files:
            raise BuildError("the model changed during the build; build again")
        ranges = {"ranges": self.ranges} if self.ranges else {}
        return {"inputs": self.inputs, "outputs": describe_outputs(executables, sha256)} | self.tuned | ranges


def compile_graph(graph: Graph, options: TargetOptions, dump_folder: Path | None = None) -> Executable:
    from buildsys.passes.dump import Dump
    from buildsys.passes.order import lower
    from buildsys.passes.report import describe
    from buildsys.passes.tensor.rows import prove_independent_rows

    target = find_target(options.arch)
    dump = Dump(dump_folder, target.name)
    with step(f"Lowering for {target.name}"):
        lowered = lower(graph, target, options, dump)
        kernels = list(lowered.kernels.values())
        sources = target.backend.render(kernels)
        dump.sources(sources)
    flags: dict[str, None] = {}

    def run_and_record(jobs: Sequence[Job]) -> list[bytes]:
        flags.update((argument, None) for job in jobs for argument in job.arguments if argument.startswith("-"))
        return run_jobs(jobs)

    compiled = target.backend.compile(kernels, sources, options.compiler, run_and_record)
    return Executable(
        target=target.name,
        precision=str(options.coarsest_precision or "model"),
        stitch=options.stitch,
        plan=lowered.plan,
        kernels=lowered.kernels,
        sources=sources,
        modules=compiled.modules,
        toolchain=compiled.toolchain,
        flags=tuple(flags),
        report=describe(lowered, target.stitched(options.stitch)),
        batching=prove_independent_rows(graph),
        schedules={name: schedule.settings for name, schedule in lowered.schedules.items()},
    )
