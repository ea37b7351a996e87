"""Runs a recipe's targets beside a reference, and reports how far apart they are."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TypeAlias

import buildsys_runtime
import click
from buildsys_runtime.engine import ENCODER
from buildsys_runtime.terminal import echo_table, printable

from buildsys.bundle.reader import entry_manifest, matching_targets, read_manifest
from buildsys.bundle.writer import write_bundle
from buildsys.errors import BuildError, CheckFailed
from buildsys.frontend.reference import Reference, random_nodes, with_ties_as_in, without_lists
from buildsys.ir.dtypes import DType
from buildsys.ir.execute import Executable
from buildsys.ir.operations import Array
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.lock.check import Lock
from buildsys.passes.tensor.accuracy import agreeing_rows, logits_among
from buildsys.passes.tile.checks import is_failed_check
from buildsys.pipeline import LockedEntry, compile_graph
from buildsys.progress import step
from buildsys.recipe.loader import sample_files
from buildsys.recipe.options import EIGHT_BITS, Recipe, TargetOptions
from buildsys.running.comparison import Verdict, coarsest_type, compare
from buildsys.running.opening import has_emulator, open_bundle
from buildsys.running.samples import Sample, generate_samples, read_sample
from buildsys.system.scratch import temporary_folder
from buildsys.targets import find_target, select_targets
from buildsys.verification.attention_lengths import with_true_lengths
from buildsys.verification.decoding import ReferenceDecoder, continue_prompts, listed_logits
from buildsys.verification.diagnosis import Diagnosis, arithmetic_type, quantised_graph
from buildsys.verification.partial_reference import PartialReference
from buildsys.verification.reproducer import files_in, write_reproducer
from buildsys.verification.sequences import run_in_sequence
from buildsys.verification.step_evaluator import evaluate_logits

_USUAL_COSINE = 0.99  # the least, where values are rounded to 8 bits or fewer

Expected: TypeAlias = list[tuple[Sample, dict[str, Array]]]
Pairs: TypeAlias = dict[str, tuple[Array, Array]]  # by tensor: what a bundle gave, and what it should have

_ADVICE = "so give `samples` in the recipe, or --input"


class Verification:
    def __init__(self, recipe: Recipe, inputs: Sequence[Path], emulate: bool, reproducer: Path | None = None) -> None:
        self.locked = LockedEntry(recipe, Lock(recipe.path, frozen=False).pins)
        self.recipe, self.emulate, self.reproducer = self.locked.recipe, emulate, reproducer
        self.model, self.graph = self.locked.model, self.locked.read()
        self.given = [read_sample(path, self.graph) for path in inputs or sample_files(self.recipe)]
        self.is_generated, self.labels = not self.given, list[int | str]()
        self.verdicts: dict[str, bool | None] = {}  # by target; None if it could not run
        self.comparisons: list[dict[str, object]] = []

    @cached_property
    def references(self) -> Expected:
        outputs = self.recipe.interface.outputs
        outputs = tuple(dict.fromkeys((*outputs, *self.graph.feedback))) if outputs else outputs
        with step("Loading the reference"):
            reference = Reference(self.model, replace(self.recipe.interface, outputs=outputs))
        self.labels = reference.labels
        return self._expected(reference)

    @cached_property
    def _generated(self) -> list[Sample]:
        return with_true_lengths(generate_samples(self.graph), self.model, self.recipe.interface)

    def _expected(self, reference: Reference | PartialReference) -> Expected:
        def run(inputs: Mapping[str, Array]) -> dict[str, Array]:
            try:
                return reference.run(inputs)
            except BuildError as error:
                if not self.is_generated:
                    raise
                raise BuildError(f"the reference refuses the generated inputs, {_ADVICE}: {error}") from None

        with step("Running the reference"):
            if self.graph.feedback:
                results = list(run_in_sequence(self.graph, self.given, run))
            else:
                results = [(each, run(each.inputs)) for each in self.given or self._generated]
        source = "generated inputs (the recipe has no samples)" if self.is_generated else "the given inputs"
        click.echo(f"Comparing with {reference.name} on {source}")
        return results

    def check(self, wanted: str | None, bundle: Path | None) -> None:
        """Raises `CheckFailed` if an output differs, and `BuildError` if nothing that was asked for could run."""
        targets = {find_target(options.arch).name: options for options in self.recipe.targets}
        names = select_targets(targets, wanted, "the recipe")
        with temporary_folder() as folder:
            self.verdicts = verdicts = {name: self._check_target(name, targets[name], bundle, folder) for name in names}
        if failed := [name for name, agrees in verdicts.items() if agrees is False]:
            raise CheckFailed(f"the results on {', '.join(failed)} differ from the reference")
        if not any(verdicts.values()) and (bundle is None or wanted):
            raise BuildError("nothing was checked: this machine cannot run " + ", ".join(names))

    def _check_target(self, name: str, options: TargetOptions, bundle: Path | None, folder: Path) -> bool | None:
        emulated = self.emulate and has_emulator(name)
        options = self.locked.options(options)
        if bundle is not None:  # A missing or foreign bundle is an error even where it could not have run.
            matching_targets(read_manifest(bundle), name)
        try:
            devices = buildsys_runtime.devices().get(name.partition(":")[0], [])
            if isinstance(devices, str) and not emulated:
                raise buildsys_runtime.Error(devices, buildsys_runtime.Status.UNAVAILABLE)
            if bundle is None:
                bundle = folder / "verify.bundle"
                write_bundle(bundle, self._compile(options))
            whole = open_bundle(bundle, name, emulate=emulated)
            model = whole.entry((self.recipe.name or None) if whole.entries else None)
        except buildsys_runtime.Error as error:
            if error.status != buildsys_runtime.Status.UNAVAILABLE:
                raise
            hint = "; --emulate runs its kernels on the host" if has_emulator(name) else ""
            click.echo(printable(f"{name}: not checked ({error}){hint}"))
            return None
        with whole:
            return self._compare(model, options, emulated, folder)

    def _compile(self, options: TargetOptions) -> list[Executable]:
        return [compile_graph(self.graph, options)]

    def _compare(self, model: buildsys_runtime.Model, options: TargetOptions, emulated: bool, folder: Path) -> bool:
        name, built, around = model.target, _precision_built(options, model), None
        title = f"{name}, emulated" if emulated else name
        partial_reference = partial(
            PartialReference, self.model, self.recipe.interface, options, emulated, folder / "shown"
        )
        try:
            if random_nodes(self.model) and (candidate := partial_reference()).trusted:
                around = candidate
            expected = self._expected(around) if around else self.references
        except BuildError:
            # If an input is at fault, the runtime names it, which the reference does not.
            for sample in self.given or self._generated[: 1 if not self.graph.feedback else 0]:
                self._run(model, sample)
            if not self.recipe.interface.operators:
                raise
            try:
                around = partial_reference()
                expected = self._expected(around)
            except BuildError as error:
                why = f"its operators have no reference ({error})"
                click.echo(printable(f"{name}: ran, but was not compared, since {why}"))
                return True
        with step(f"Running on {name}"):
            results = [self._run(model, sample) for sample, _ in expected]
        if any(actual.keys() != wanted.keys() for actual, (_, wanted) in zip(results, expected, strict=True)):
            raise BuildError(f"the bundle's outputs are {', '.join(results[0])}; it was not built from this recipe")
        precision, samples = coarsest_type(self.graph, built), [each for each, _ in expected]
        pairs = [
            _paired(actual, with_ties_as_in(actual, wanted, self.labels))
            for actual, (_, wanted) in zip(results, expected, strict=True)
        ]
        if around:
            return self._check_around(around, title, precision, samples, pairs)

        @cache
        def diagnosis(number: int) -> Diagnosis:
            stateless = replace(self.recipe.interface, state={}, operators=())
            return Diagnosis(self.model, stateless, options, samples[number].inputs, emulated, folder)

        is_close, verdicts = True, _verdicts(pairs, precision)
        is_lossy = options.is_quantised and built in EIGHT_BITS and not self.recipe.interface.operators
        if is_lossy:
            # Clipping puts single elements far off, so only the cosine bounds the loss.
            losses = _verdicts(pairs, precision, _least_cosine(options))
            is_close = all(self._report(f"{title}, what quantisation loses", samples, losses))
        if precision is not DType.FLOAT32 or options.least_agreement is not None:
            is_close &= _report_agreement(results, pairs, options.least_agreement)
        if is_lossy:
            title, arithmetic = f"{title}, against its quantised graph", arithmetic_type(self.graph, options)
            for number, (actual, defined) in enumerate(zip(results, self._defined(options, samples), strict=True)):
                verdicts[number] = _against_definition(actual, defined, arithmetic, partial(diagnosis, number))
        agreed = self._report(title, samples, verdicts)
        if not all(agreed):
            self._explain(diagnosis(agreed.index(False)))
        elif not is_close:
            click.echo("  no kernel is at fault; given a `cosine`, a build names the layers that lose most")
        return is_close and all(agreed)

    def _defined(self, options: TargetOptions, samples: list[Sample]) -> list[dict[str, Array]]:
        """What the quantised graph gives, with a state of its own."""
        with step("Evaluating the quantised graph"):
            run = partial(evaluate_graph, quantised_graph(self.graph, options.with_state_as_inputs()))
            if self.graph.feedback:
                return [outputs for _, outputs in run_in_sequence(self.graph, samples, run)]
            return [run(each.inputs) for each in samples]

    def _check_around(
        self, around: PartialReference, title: str, precision: DType, samples: list[Sample], pairs: list[Pairs]
    ) -> bool:
        pairs = [
            {name: pair for name, pair in (operands | outputs).items() if name not in around.trusted}
            for operands, outputs in zip(around.operands, pairs, strict=True)
        ]
        agreed = self._report(title, samples, _verdicts(pairs, precision)) if pairs[0] else []
        operators = ", ".join(around.operators)
        click.echo(printable(f"{title}: what {operators} computes was not compared, since it has no reference"))
        return all(agreed)

    def _report(self, title: str, samples: list[Sample], verdicts: list[dict[str, Verdict]]) -> list[bool]:
        """A line for each sample, with the output that is furthest off."""
        rows, agreed = [], []
        for sample, each in zip(samples, verdicts, strict=True):
            name, worst = max(each.items(), key=lambda item: (not item[1].agrees, item[1].error))
            rows.append(("ok" if worst.agrees else "DIFFERS", sample.label, name, worst.text))
            agreed.append(worst.agrees)
            place = {"check": title, "sample": sample.label}
            self.comparisons += [place | {"output": output, **vars(verdict)} for output, verdict in each.items()]
        click.echo(f"{title}: {'matches' if all(agreed) else 'DIFFERS'}")
        echo_table(rows, indent=2)
        return agreed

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
            given = {name: each for name, each in sample.inputs.items() if name not in self.graph.feedback.values()}
            return without_lists(model.run(given))
        except buildsys_runtime.Error as error:
            if is_failed_check(str(error)):
                raise CheckFailed(f"{sample.label}: {error}") from None
            advice = f"; the generated inputs do not suit this model, {_ADVICE}" if self.is_generated else ""
            raise BuildError(f"{sample.label}: {error}{advice}") from None


class GeneratorVerification(Verification):
    """Through the engine, which alone can run a step. `encoder` is the recipe's entry point of that name."""

    def __init__(self, recipe: Recipe, encoder: Recipe | None, inputs: Sequence[Path], emulate: bool) -> None:
        if inputs:
            raise BuildError("a bundle that generates is checked on random prompts, and takes no --input")
        super().__init__(replace(recipe, samples=()), (), emulate)
        self.encoder = LockedEntry(encoder, self.locked.pins) if encoder else None

    @cached_property
    def reference(self) -> ReferenceDecoder:
        with step("Loading the reference"):
            encoder = (self.encoder.model, self.encoder.recipe.interface) if self.encoder else None
            found = ReferenceDecoder(self.model, self.recipe.interface, encoder)
        click.echo(f"Comparing the likeliest tokens' logits with {found.reference.name}'s, after random prompts")
        return found

    def _compile(self, options: TargetOptions) -> list[Executable]:
        compiled = [replace(each, entry=self.recipe.name) for each in super()._compile(options)]
        if self.encoder:
            own = next(each for each in self.encoder.recipe.targets if each.arch == options.arch)
            compiled.append(replace(compile_graph(self.encoder.read(), self.encoder.options(own)), entry=ENCODER))
        return compiled

    def _compare(self, model: buildsys_runtime.Model, options: TargetOptions, emulated: bool, folder: Path) -> bool:
        with step(f"Running on {model.target}"):
            continuations = continue_prompts(model)
        samples = [Sample(f"a prompt of {len(each.prompt)}", {}) for each in continuations]
        title, built = f"{model.target}, emulated" if emulated else model.target, _precision_built(options, model)

        def report(title: str, rows: list[list[Array]], precision: DType, only_cosine: float | None = None) -> bool:
            pairs = [{"logits": listed_logits(*each)} for each in zip(continuations, rows, strict=True)]
            return all(self._report(title, samples, _verdicts(pairs, precision, only_cosine)))

        original = [list(self.reference.logits(x.prompt, x.tokens, x.source)) for x in continuations]
        if built not in EIGHT_BITS or self.encoder or self.recipe.interface.operators:
            return report(title, original, coarsest_type(self.graph, built))
        is_close = report(f"{title}, what quantisation loses", original, built, _least_cosine(options))
        chosen = [token for each in continuations for token in each.tokens]
        _echo_agreement("logits", [x == row.argmax() for x, row in zip(chosen, chain(*original), strict=True)], None)
        with step("Evaluating the quantised graph"):
            graph = quantised_graph(self.graph, options)
            defined = [list(evaluate_logits(graph, each.prompt, each.tokens)) for each in continuations]
        return (
            report(f"{title}, against its quantised graph", defined, arithmetic_type(self.graph, options)) and is_close
        )


def verification_of(
    entry: Recipe, whole: Recipe, inputs: Sequence[Path], emulate: bool, reproducer: Path | None
) -> Verification:
    if entry.interface.task != "generate":
        return Verification(entry, inputs, emulate, reproducer)
    encoder = next((each for each in whole.entries if each.name == ENCODER), None)
    return GeneratorVerification(entry, encoder, inputs, emulate)


def _precision_built(options: TargetOptions, model: buildsys_runtime.Model) -> DType | None:
    """The bundle's label can only tighten the recipe's tolerance, for when no layer took an integer precision."""
    if not options.is_quantised:
        return options.coarsest_precision
    described = entry_manifest(model.manifest, model.entry_name)
    return next((each for each in DType if str(each) == described["targets"][model.target]["precision"]), None)


def _paired(actual: dict[str, Array], expected: dict[str, Array]) -> Pairs:
    return {name: (actual[name], wanted) for name, wanted in expected.items()}


def _verdicts(pairs: list[Pairs], precision: DType, only_cosine: float | None = None) -> list[dict[str, Verdict]]:
    return [{name: compare(*pair, precision, only_cosine) for name, pair in each.items()} for each in pairs]


def _least_cosine(options: TargetOptions) -> float:
    """Of a quantised bundle with the original model."""
    return _USUAL_COSINE if options.least_cosine is None else options.least_cosine


def _report_agreement(results: list[dict[str, Array]], pairs: list[Pairs], least: float | None) -> bool:
    """A cosine can stay high while the top answers change."""
    is_enough = True
    for name in logits_among(results[0], or_any=least is not None):
        if rows := [row for each in pairs for row in agreeing_rows(*each[name])]:
            is_enough &= sum(rows) >= (least or 0) * len(rows)
            _echo_agreement(name, rows, least)
    return is_enough


def _echo_agreement(name: str, rows: list[bool], least: float | None) -> None:
    limit = "" if least is None else f" (limit {least:.1%})"
    share = f"{sum(rows) / len(rows):.1%}{limit}, in {sum(rows)} of {len(rows)} rows"
    click.echo(printable(f"  {name}: top-1 agreement with the original model {share}"))


def _against_definition(
    actual: dict[str, Array], defined: dict[str, Array], precision: DType, diagnosis: Callable[[], Diagnosis]
) -> dict[str, Verdict]:
    """A rounding that falls the other way can grow, through many layers, past any limit. Then each kernel is tried."""
    strict, lenient = (_verdicts([_paired(actual, defined)], precision, each)[0] for each in (None, _USUAL_COSINE))
    if precision not in EIGHT_BITS:
        return strict
    if all(each.agrees for each in strict.values()) or not all(each.agrees for each in lenient.values()):
        return strict
    if not diagnosis().only_roundings_differ(actual):
        return strict
    return {name: replace(each, text=f"{each.text}; each kernel is right to a step") for name, each in lenient.items()}
