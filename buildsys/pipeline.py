"""The whole build: recipe and model in, bundle and lock file out.

The front end and the passes are imported where they are used, so that a build with nothing to do stays quick.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from buildsys.bundle.text import Text
from buildsys.bundle.writer import write_archive
from buildsys.cache.jobs import run_jobs
from buildsys.errors import BuildError, Refused
from buildsys.ir.execute import Batching, Executable
from buildsys.ir.target import Job, Target
from buildsys.ir.tensor import Graph
from buildsys.lock.check import Lock
from buildsys.lock.file import (
    Pins,
    lock_path,
    pinned_model,
    pinned_ranges,
    pinned_tokenizer,
    plain,
    ranges_key,
    refused_choices,
    tuned_schedules,
)
from buildsys.lock.provenance import (
    describe_data,
    describe_model,
    describe_outputs,
    describe_settings,
    describe_tokenizer,
)
from buildsys.lock.stamp import Signatures, Stamp, signatures
from buildsys.outputs import BUNDLE, DUMP, check_outputs, writing
from buildsys.progress import step
from buildsys.recipe.loader import load_recipe
from buildsys.recipe.model_file import newest_model
from buildsys.recipe.options import Calibration, Recipe, TargetOptions
from buildsys.recipe.sample_files import existing_samples
from buildsys.recipe.text_settings import trained_length, with_pooling
from buildsys.recipe.tokenizer_files import FILES, TOKENIZER, TokenizerFiles, locate_tokenizer, tokenizer_source
from buildsys.system.termination import cleaning_up
from buildsys.targets import find_target

if TYPE_CHECKING:
    from buildsys.passes.execute.plan import Lowered

AnyPath: TypeAlias = str | os.PathLike[str]

_MOST_FALLBACKS = 8
_log = logging.getLogger("buildsys")


@cleaning_up()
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
        _log.info("Nothing changed since the last build")
        return path
    source = Source(options, settings, locked.pins)
    dumped = [(each, DUMP) for each in _earlier_dumps(options, Path(dump))] if dump else []
    check_outputs([(path, BUNDLE), *dumped], input_files(options, source.entries), "build")
    locked.check("inputs", source.inputs)
    executables = source.compile(Path(dump) if dump else None)
    with writing(path, BUNDLE) as file:
        pins = source.write(file, executables)
        locked.check("outputs", pins["outputs"])
    if lock:
        locked.save(pins, required=False)
    stamp.record(pins, source.files | signatures([path]))
    return path


def input_files(recipe: Recipe, entries: Sequence[LockedEntry]) -> Iterator[Path]:
    """Every file that a recipe is made of or names."""
    yield from (*recipe.files, lock_path(recipe.path))
    for entry in entries:
        yield from (entry.model, *(entry.model.parent / name for name in entry.external))
        yield from existing_samples(entry.recipe.samples)
        if entry.tokenizer:
            yield from (entry.tokenizer.folder / name for name in entry.tokenizer.texts)


def _earlier_dumps(recipe: Recipe, folder: Path) -> Iterator[Path]:
    from buildsys.passes.dump import Dump

    for entry in recipe.entries:
        for options in entry.targets:
            yield from Dump(folder / entry.name, find_target(options.arch).name).files_at_stake()


def update_lock(recipe: AnyPath, *, newest: bool = False) -> Path:
    """Brings a recipe's lock file up to date, and keeps no bundle. `newest` also asks the hub for its latest commit."""
    options = load_recipe(Path(recipe))
    locked = Lock(options.path, frozen=False)
    source = Source(options, describe_settings(options), locked.pins, newest)
    locked.check("inputs", source.inputs)  # This hashes the models before they are read, as a build does.
    with open(os.devnull, "wb") as nowhere:
        locked.save(source.write(nowhere, source.compile(None)), required=True)
    return locked.path


class LockedEntry:
    """An entry point as its lock file has it. Every command that lowers a recipe gets its model and options here."""

    def __init__(self, recipe: Recipe, pins: Pins | None, newest: bool = False) -> None:
        from buildsys.frontend import fetch_model

        self.recipe, self.pins = recipe, pins
        self.model = fetch_model(
            newest_model(recipe.model) if newest else pinned_model(recipe.model, pins, recipe.name)
        )
        self.files: Signatures = {}
        self.tokenizer = self._read_tokenizer(None if newest else pins)
        if self.tokenizer:
            self.recipe = replace(recipe, interface=with_pooling(recipe.interface, self.tokenizer))

    def _read_tokenizer(self, pins: Pins | None) -> TokenizerFiles | None:
        if not (task := self.recipe.interface.task):
            return None
        source = tokenizer_source(self.recipe)
        pinned = pinned_tokenizer(source, pins, self.recipe.name, task)
        names = [name for name in FILES[task] if not pinned or name in pinned[1]]
        folder = locate_tokenizer(pinned[0] if pinned else source, names, all_exist=bool(pinned))
        self.files |= signatures(folder / name for name in names)
        if (folder / TOKENIZER).is_file():
            return TokenizerFiles.read(folder, names)
        if self.recipe.tokenizer:
            raise BuildError(f"{self.recipe.path}: there is no {TOKENIZER} in {getattr(source, 'repository', folder)}")
        _log.info(
            f"The bundle will take token ids but no text: name a `tokenizer`, or put {TOKENIZER} beside the model"
        )
        return TokenizerFiles(folder, {})

    @cached_property
    def external(self) -> list[str]:
        """The names of the files beside the model that hold its data."""
        from buildsys.frontend import external_data

        self.files |= signatures([self.model])
        return external_data(self.model)

    @cached_property
    def description(self) -> Pins:
        """Of the model. Its `files` are noted as they were before they were read."""
        with step("Hashing the model"):
            external = self.external
            self.files |= signatures(self.model.parent / name for name in external)
            return describe_model(self.recipe.model, self.model, external)

    def read(self) -> Graph:
        from buildsys.frontend import import_model
        from buildsys.frontend.decoders import import_decoder
        from buildsys.passes.paging.decoder import page_decoder
        from buildsys.passes.tensor.request_ranges import range_by_request
        from buildsys.targets.sampling import sampling_kernel

        with step("Reading the model"):
            if self.recipe.interface.task == "generate":
                length = trained_length(self.tokenizer) if self.tokenizer else None
                return page_decoder(import_decoder(self.model, self.recipe.interface, length), sampling_kernel())
            return range_by_request(import_model(self.model, self.recipe.interface))

    def options(self, asked: TargetOptions) -> TargetOptions:
        """One of the recipe's targets, with the lock's tuned schedules, rejected schedules and calibrated ranges."""
        target, ranges = find_target(asked.arch).name, {}
        if asked.pins_ranges:
            inputs = describe_data(self.recipe) | {"model": self.description}
            ranges = pinned_ranges(self.pins, self.recipe.name, target, inputs, asked.disabled_passes)
        tuned = asked.with_tuned(tuned_schedules(self.pins, target))
        return replace(tuned, refused=refused_choices(self.pins, target), calibration=Calibration(ranges))


class Source:
    """A recipe with its models found."""

    def __init__(self, recipe: Recipe, settings: Pins, locked: Pins | None, newest: bool = False) -> None:
        self.entries, self.settings = [LockedEntry(each, locked, newest) for each in recipe.entries], settings
        self.tuned = {"tuned": locked["tuned"]} if locked and "tuned" in locked else {}
        self.ranges: dict[str, dict[str, str]] = {}
        self.texts = {e.recipe.name: Text(e.recipe.interface, e.tokenizer) for e in self.entries if e.tokenizer}

    @cached_property
    def inputs(self) -> Pins:
        """The settings, with the hashes of the models and tokenizers, and the defaults that those brought."""
        inputs = deepcopy(self.settings)
        for entry in self.entries:
            found = {"model": entry.description, "interface": plain(entry.recipe.interface)}
            if entry.tokenizer and entry.tokenizer.texts:
                found["tokenizer"] = describe_tokenizer(tokenizer_source(entry.recipe), entry.tokenizer)
            if entry is self.entries[0]:
                inputs |= deepcopy(found)
            if entry.recipe.name:
                inputs["entries"][entry.recipe.name] |= found
        return inputs

    @property
    def files(self) -> Signatures:
        return {path: signature for entry in reversed(self.entries) for path, signature in entry.files.items()}

    def compile(self, dump_folder: Path | None) -> list[Executable]:
        return [each for entry in self.entries for each in self._compile_entry(entry, dump_folder)]

    def _compile_entry(self, entry: LockedEntry, dump_folder: Path | None) -> Iterator[Executable]:
        from buildsys.passes.report import warnings_in
        from buildsys.passes.tensor.rows import prove_independent_rows

        name = entry.recipe.name
        try:
            graph = entry.read()
            for line in (*graph.narrowed.values(), *graph.fallbacks):
                _log.info(line)
            batching = prove_independent_rows(graph)
            for options in map(entry.options, entry.recipe.targets):
                executable = compile_graph(graph, options, dump_folder and dump_folder / name, batching)
                for warning in warnings_in(executable.report):
                    _log.warning("warning: on %s, %s", f"{name} {executable.target}".strip(), warning)
                yield replace(executable, entry=name)
                if used := {tensor: options.calibration.ranges[tensor] for tensor in options.calibration.used}:
                    self.ranges[ranges_key(name, executable.target)] = used
        except BuildError as error:
            error.args = (f"in the entry '{name}': {error}",) if name else error.args
            raise

    def write(self, file: BinaryIO, executables: Sequence[Executable]) -> Pins:
        with step("Writing the bundle"):
            sha256 = write_archive(file, executables, self.inputs, self.texts)
        if signatures(self.files) != self.files:
            raise BuildError("the model changed during the build; build again")
        ranges = {"ranges": self.ranges} if self.ranges else {}
        return {"inputs": self.inputs, "outputs": describe_outputs(executables, sha256)} | self.tuned | ranges


def compile_graph(
    graph: Graph, options: TargetOptions, dump_folder: Path | None = None, batching: Batching | None = None
) -> Executable:
    """Lowers, renders and compiles one target. `batching` is the graph's, if it has been proved already.

    If the compiler spills or serialises a kernel, the next best schedule is tried. Such refusals are found anew, and
    not taken from the lock file.
    """
    from buildsys.passes.dump import Dump
    from buildsys.passes.execute.plan import choices_behind
    from buildsys.passes.order import lower
    from buildsys.passes.tensor.rows import prove_independent_rows

    target, refused = find_target(options.arch), frozenset[str]()
    if options.stitch == "persistent" and not target.persistence:
        _log.warning("warning: %s has no persistent kernel, so it is built with `stitch: graph`", target.name)
        options = options.in_separate_launches()
    for tries_left in count(_MOST_FALLBACKS, -1):
        dump = Dump(dump_folder, target.name)
        with step(f"Lowering for {target.name}"):
            lowered = lower(graph, target, replace(options, refused=refused), dump)
            sources = target.backend.render(list(lowered.kernels.values()))
            dump.sources(sources)
        try:
            executable = compile_lowered(lowered, sources, target, options)
            break
        except Refused as error:
            if not tries_left or not (choices := choices_behind(lowered.tiles, error.culprits) - refused):
                raise
            refused |= choices
            _log.warning("warning: giving up %s: %s", ", ".join(sorted(choices)), str(error).partition(":\n")[0])
    return replace(executable, batching=batching or prove_independent_rows(graph), refused=refused)


def compile_lowered(lowered: Lowered, sources: Mapping[str, str], target: Target, options: TargetOptions) -> Executable:
    from buildsys.passes.report import describe
    from buildsys.passes.tensor.precision_in_effect import coarsest_in_effect
    from buildsys.targets.user_lines import with_file_names

    flags: dict[str, None] = {}

    def run_and_record(jobs: Sequence[Job]) -> list[bytes]:
        flags.update((argument, None) for job in jobs for argument in job.arguments if argument.startswith("-"))
        return run_jobs(jobs)

    try:
        compiled = target.backend.compile(list(lowered.kernels.values()), sources, options.compiler, run_and_record)
    except BuildError as error:
        own = (group.program.custom.kernel.templates for group in lowered.tiles.groups if group.program.custom)
        error.args = (with_file_names(str(error), (each for templates in own for each in templates.values())),)
        raise
    return Executable(
        target=target.name,
        precision=str(coarsest_in_effect(lowered.tiles.source, options) or "model"),
        stitch=options.stitch,
        plan=lowered.plan,
        kernels=lowered.kernels,
        sources=sources,
        modules=compiled.modules,
        toolchain=compiled.toolchain,
        flags=tuple(flags),
        report=describe(lowered, target),
        lengthening=lowered.tiles.source.lengthening,
        schedules={name: schedule.settings for name, schedule in lowered.schedules.items()},
    )
