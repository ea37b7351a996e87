"""Imports a model as often as it takes to settle what its file only hints at: its dimensions, ranks and defaults."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import numpy as np
from onnx import ModelProto

from buildsys.errors import BuildError
from buildsys.frontend.builder import Builder
from buildsys.frontend.dimensions import DeclaredShape, Dimensions, Restart
from buildsys.frontend.feedback import pair_state
from buildsys.frontend.heads import has_head
from buildsys.frontend.importer import Filled, Importer
from buildsys.frontend.model_reader import TensorReader, read_model
from buildsys.frontend.refusal import NeedsConstant, UnsupportedModel
from buildsys.frontend.signature import DeclaredInput, declared_inputs, optional_inputs, output_names
from buildsys.frontend.survey import Survey
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Value
from buildsys.ir.tensor import Graph
from buildsys.recipe.options import Interface

_MOST_GUESSES = 4

Imported = tuple[Graph, dict[str, Value]]


def import_model(
    model: str | PathLike[str] | ModelProto, interface: Interface | None = None, filled: Filled | None = None
) -> Graph:
    """Raises `BuildError`; its subclass `UnsupportedModel` lists every node that cannot be built."""
    return import_with_tensors(model, interface or Interface(), filled)[0]


def import_with_tensors(
    model: str | PathLike[str] | ModelProto, interface: Interface, filled: Filled | None = None
) -> Imported:
    """Also gives the tensors of the outermost graph by the model's names, in order; but none of a low-bit type."""
    path = None
    if not isinstance(model, ModelProto):
        path = Path(model)
        model = read_model(path)
    inputs, outputs = declared_inputs(model.graph, interface), output_names(model.graph, interface)
    feedback = pair_state(
        interface.state, dict.fromkeys((*outputs, *(each.name for each in model.graph.output))), inputs
    )
    job = _Job(model, TensorReader(path), interface, inputs, list(dict.fromkeys((*outputs, *feedback))), filled or {})
    if feedback or filled or has_head(interface):  # Their inputs have roles, by which the runtime makes them.
        graph, named = job.settled()[0]
        return replace(graph, feedback=feedback), named
    optional = {name: each for name, each in optional_inputs(model, interface).items() if isinstance(each.type, DType)}
    fallbacks: list[str] = []
    while True:
        try:
            graph, named = replace(job, inputs=inputs | optional).surveyed()
            break
        except UnsupportedModel as error:
            if not optional:
                raise
            needed = error.needed_inputs & optional.keys() or optional.keys()  # as constants
            fallbacks += (
                f"The input {name!r} is fixed at its default and cannot be fed, {_cause(error, name)}"
                for name in sorted(needed)
            )
            optional = {name: each for name, each in optional.items() if name not in needed}
    stored = {each.name: each for each in reversed(model.graph.initializer) if each.name in optional}
    leeway = replace(graph.leeway, defaults={name: np.array(job.tensors.read(stored[name])) for name in optional})
    as_named = graph.as_named and replace(graph.as_named, leeway=leeway)
    return replace(graph, leeway=leeway, as_named=as_named, fallbacks=(*fallbacks, *graph.fallbacks)), named


def _cause(error: BuildError, needed: str = "") -> str:
    """Of many refused nodes, the one that needs this input as a constant, or else the first."""
    if not isinstance(error, UnsupportedModel):
        return f"since {error}"
    needing = (each for each in error.refusals if isinstance(each[1], NeedsConstant) and needed in each[1].inputs)
    place, reason = next(needing, error.refusals[0])
    return f"for the node {place}: {reason}"


@dataclass(frozen=True)
class _Job:
    model: ModelProto
    tensors: TensorReader
    interface: Interface
    inputs: Mapping[str, DeclaredInput]
    outputs: list[str]
    filled: Filled

    @property
    def shapes(self) -> dict[str, DeclaredShape]:
        return {name: declared.shape for name, declared in self.inputs.items()}

    def surveyed(self) -> Imported:
        """With only those axes tied that the graph ties."""
        try:
            (graph, named), learned = self.settled()
        except UnsupportedModel:
            survey = self._survey(Dimensions(self.shapes, self.interface))
            if not isinstance(survey, Survey) or not survey.untied():
                raise
            return self._renamed(survey).surveyed()
        survey = self._survey(learned)
        if isinstance(survey, BuildError):
            line = f"No dynamic axis broadcasts at run time, and axes of one name must be equal, {_cause(survey)}"
            return replace(graph, fallbacks=(line,)), named
        if survey and (untied := survey.untied()):
            try:
                apart, tensors = self._renamed(survey).surveyed()
                return replace(apart, as_named=graph if any(axis == 0 for _, axis in untied) else None), tensors
            except BuildError as error:
                axes = ", ".join(f"axis {axis} of {name!r}" for name, axis in untied)
                graph = replace(graph, fallbacks=(f"The model's names decide the size of {axes}, {_cause(error)}",))
        return replace(graph, leeway=replace(graph.leeway, stretches=survey.stretches() if survey else {})), named

    def settled(self) -> tuple[Imported, Dimensions]:
        first = Dimensions(self.shapes, self.interface)
        try:
            outcome: Imported | UnsupportedModel = self._attempt(first)
        except UnsupportedModel as error:
            outcome = error
        # Two things were guesses: that the names of axes are true formulas, and which rank a squeeze gives.
        is_refused, others = isinstance(outcome, UnsupportedModel), []
        if first.has_formulas and (is_refused or first.fixed):
            others.append(Dimensions(self.shapes, self.interface, reads_formulas=False))
        if is_refused:
            others += (Dimensions(self.shapes, self.interface, avoided=x) for x in first.guessed[-_MOST_GUESSES:])
        for other in others:
            with suppress(BuildError):
                result = self._attempt(other)
                if is_refused or len(other.fixed) < len(first.fixed):
                    return result, other
        if isinstance(outcome, UnsupportedModel):
            raise outcome
        return outcome, first

    def _attempt(self, dimensions: Dimensions) -> Imported:
        while True:
            with suppress(Restart):
                return self._import(Builder(dimensions))

    def _import(self, builder: Builder) -> Imported:
        importer = Importer(self.model, self.tensors, builder, self.interface.operators)
        return importer.run(self.inputs, self.outputs, self.interface, self.filled)

    def _survey(self, learned: Dimensions) -> Survey | BuildError | None:
        """None if there is nothing to find, and the error if the model builds only with its axes tied."""
        declared = Dimensions(self.shapes, self.interface, learned.reads_formulas)
        dynamic = [x for name in self.inputs for x in declared.shape(name) if not isinstance(x, int)]
        if len(learned.typical()) == len(dynamic):
            return None
        survey = Survey(self.shapes, self.interface, declared, learned)
        try:
            survey.read(self._import(survey)[0])
        except BuildError as error:
            return error
        return survey

    def _renamed(self, survey: Survey) -> _Job:
        """What the recipe says of an axis under its old name still holds, unless the graph fixes that axis."""
        inputs, dims, fixed = dict(self.inputs), dict(self.interface.dims), survey.fixed_axes()
        for (name, axis), new in survey.untied().items():
            shape = inputs[name].shape
            while any(new in each.shape for each in self.inputs.values()):
                new += "_"
            inputs[name] = replace(inputs[name], shape=(*shape[:axis], new, *shape[axis + 1 :]))
            if shape[axis] in dims and (name, axis) not in fixed:
                dims[new] = dims[str(shape[axis])]
        dims = {name: each for name, each in dims.items() if any(name in x.shape for x in inputs.values())}
        return replace(self, inputs=inputs, interface=replace(self.interface, dims=dims))
