"""Runs a recipe's targets beside a reference, and reports how far apart they are."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import buildsys_runtime
import click

from buildsys.bundle.locking import Lock
from buildsys.bundle.reader import matching_targets, read_manifest
from buildsys.bundle.writer import write_bundle
from buildsys.commands.comparison import coarsest_type, compare
from buildsys.commands.diagnosis import Diagnosis
from buildsys.commands.opening import has_emulator, open_bundle
from buildsys.commands.reproducer import files_in, write_reproducer
from buildsys.commands.samples import Sample, generate_samples, read_sample
from buildsys.commands.sequences import run_in_sequence
from buildsys.commands.text import echo_table, printable
from buildsys.errors import BuildError, CheckFailed
from buildsys.frontend import fetch_model, import_model
from buildsys.frontend.reference import Reference
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array
from buildsys.pipeline import compile_graph
from buildsys.progress import step
from buildsys.recipe.loader import sample_files
from buildsys.recipe.lock import pinned_model, tuned_schedules
from buildsys.recipe.options import Recipe, TargetOptions
from buildsys.targets import find_target, select_targets


class Verification:
    def __init__(self, recipe: Recipe, inputs: Sequence[Path], emulate: bool, reproducer: Path | None = None) -> None:
        self.recipe, self.emulate, self.reproducer = recipe, emulate, reproducer
        if reproducer and (taken := files_in(reproducer)):
            raise BuildError(f"{taken[0]} exists; give --reproducer another folder")
        given = [read_sample(path) for path in inputs or sample_files(self.recipe)]
        self.pins = Lock(recipe.path, frozen=False).pins
        self.model = fetch_model(pinned_model(recipe.model, self.pins, recipe.name))
        with step("Reading the model"):
            self.graph = import_model(self.model, self.recipe.interface)
        self.given, self.is_generated = given, not given

    @cached_property
    def references(self) -> list[tuple[Sample, dict[str, Array]]]:
        with step("Running the reference"):
            outputs = tuple(self.graph.outputs) if self.recipe.interface.outputs else ()
            reference = Reference(self.model, replace(self.recipe.interface, outputs=outputs))
            if self.graph.feedback:
                results = list(run_in_sequence(self.graph, self.given, reference.run))
            else:
                results = [(each, reference.run(each.inputs)) for each in self.given or generate_samples(self.graph)]
        source = "generated inputs (the recipe has no samples)" if self.is_generated else "the given inputs"
        click.echo(f"Comparing with {reference.name} on {source}")
        return results

    def check(self, wanted: str | None, bundle: Path | None) -> None:
        """Raises `CheckFailed` if an output differs, and `BuildError` if nothing that was asked for could run."""
        targets = {find_target(options.arch).name: options for options in self.recipe.targets}
        names = select_targets(targets, wanted, "the recipe")
        with tempfile.TemporaryDirectory(prefix="buildsys-") as folder:
            verdicts = {name: self._check_target(name, targets[name], bundle, Path(folder)) for name in names}
        if failed := [name for name, agrees in verdicts.items() if agrees is False]:
            raise CheckFailed(f"the results on {', '.join(failed)} differ from the reference")
        if not any(verdicts.values()) and (bundle is None or wanted):
            raise BuildError("nothing was checked: this machine cannot run " + ", ".join(names))

    def _check_target(self, name: str, options: TargetOptions, bundle: Path | None, folder: Path) -> bool | None:
        emulated = self.emulate and has_emulator(name)
        options = options.with_tuned(tuned_schedules(self.pins, name))
        if bundle is not None:  # A missing or foreign bundle is an error even where it could not have run.
            matching_targets(read_manifest(bundle), name)
        try:
            devices = buildsys_runtime.devices().get(name.partition(":")[0], [])
            if isinstance(devices, str) and not emulated:
                raise buildsys_runtime.Error(devices, buildsys_runtime.Status.UNAVAILABLE)
            if bundle is None:
                bundle = folder / "verify.bundle"
                write_bundle(bundle, [compile_graph(self.graph, options)])
            whole = open_bundle(bundle, name, emulate=emulated)
            model = whole.entry((self.recipe.name or None) if whole.entries else None)
        except buildsys_runtime.Error as error:
            if error.status != buildsys_runtime.Status.UNAVAILABLE:
                raise
            hint = "; --emulate runs its kernels on the host" if has_emulator(name) else ""
            click.echo(printable(f"{name}: not checked ({error}){hint}"))
            return None
        with whole:
            try:
                samples = [sample for sample, _ in self.references]
            except BuildError as error:
                # If an input is at fault, the runtime names it, which the reference does not.
                for sample in self.given or generate_samples(self.graph)[: 1 if not self.graph.feedback else 0]:
                    self._run(model, sample)
                if not self.recipe.interface.operators:
                    raise
                click.echo(
                    printable(f"{name}: ran, but was not compared, since its operators have no reference ({error})")
                )
                return True
            with step(f"Running on {name}"):
                results = [self._run(model, sample) for sample in samples]
        precision = coarsest_type(self.graph, options.coarsest_precision)
        agreed = self._report(f"{name}, emulated" if emulated else name, precision, results)
        if not all(agreed):
            stateless = replace(self.recipe.interface, state={}, operators=())
            inputs = samples[agreed.index(False)].inputs
            self._explain(Diagnosis(self.model, stateless, options.in_separate_launches(), inputs, emulated, folder))
        return all(agreed)

    def _explain(self, diagnosis: Diagnosis) -> None:
        with step("Looking for the cause"):
            cause = diagnosis.cause(self.recipe.interface.operators)
        click.echo(f"  {printable(cause.text)}")
        if self.reproducer and cause.nodes and not files_in(self.reproducer):
            with step("Writing a reproducer"):
                outcome = write_reproducer(diagnosis, cause, self.reproducer)
            click.echo(f"  {printable(outcome)}")

    def _run(self, model: buildsys_runtime.Model, sample: Sample) -> dict[str, Array]:
        try:
            return model.run(
                {name: each for name, each in sample.inputs.items() if name not in self.graph.feedback.values()}
            )
        except buildsys_runtime.Error as error:
            advice = "; the generated inputs do not suit this model, so give it `samples`" if self.is_generated else ""
            raise BuildError(f"{sample.label}: {error}{advice}") from None

    def _report(self, title: str, precision: DType, results: list[dict[str, Array]]) -> list[bool]:
        """A line for each sample, with the output that is furthest off."""
        rows, agreed = [], []
        for (sample, expected), actual in zip(self.references, results, strict=True):
            if actual.keys() != expected.keys():
                raise BuildError(f"the bundle's outputs are {', '.join(actual)}; it was not built from this recipe")
            verdicts = {name: compare(actual[name], expected[name], precision) for name in expected}
            worst = max(verdicts, key=lambda name: (not verdicts[name].agrees, verdicts[name].error))
            rows.append(("ok" if verdicts[worst].agrees else "DIFFERS", sample.label, worst, verdicts[worst].text))
            agreed.append(verdicts[worst].agrees)
        click.echo(f"{title}: {'matches' if all(agreed) else 'DIFFERS'}")
        echo_table(rows, indent=2)
        return agreed
