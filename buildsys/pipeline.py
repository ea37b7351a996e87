"""The whole build: recipe and model in, bundle out."""

from __future__ import annotations

from os import PathLike
from pathlib import Path

from buildsys.bundle.jobs import run_jobs
from buildsys.bundle.writer import write_bundle
from buildsys.frontend import fetch_model, import_model
from buildsys.ir.execute import Executable
from buildsys.ir.tensor import Graph
from buildsys.passes.dump import Dump
from buildsys.passes.order import lower
from buildsys.progress import step
from buildsys.recipe.loader import load_recipe
from buildsys.recipe.options import TargetOptions
from buildsys.targets import find_target


def build(
    recipe: str | PathLike[str], output: str | PathLike[str] | None = None, *, dump: str | PathLike[str] | None = None
) -> Path:
    """Builds a recipe into a bundle, `build/NAME.bundle` by default, and returns its path. Raises `BuildError`."""
    options = load_recipe(Path(recipe))
    model = fetch_model(options.model)
    with step("Reading the model"):
        graph = import_model(model, options.interface)
    executables = [compile_graph(graph, target, Path(dump) if dump else None) for target in options.targets]
    path = Path(output) if output else Path("build") / f"{options.path.stem}.bundle"
    with step("Writing the bundle"):
        write_bundle(path, executables)
    return path


def compile_graph(graph: Graph, options: TargetOptions, dump_folder: Path | None = None) -> Executable:
    target = find_target(options.arch)
    dump = Dump(dump_folder, target.name)
    with step(f"Lowering for {target.name}"):
        lowered = lower(graph, target, options, dump)
        kernels = list(lowered.kernels.values())
        sources = target.backend.render(kernels)
        dump.sources(sources)
    compiled = target.backend.compile(kernels, sources, options.compiler, run_jobs)
    precision = str(options.precision or "model")
    return Executable(
        target.name,
        precision,
        options.stitch,
        lowered.plan,
        lowered.kernels,
        sources,
        compiled.modules,
        compiled.toolchain,
    )
