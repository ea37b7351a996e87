"""Renders recipes with whichever `buildsys` is first on the path, and compiles nothing.

Each commit is rendered by its own copy of this file, which is the tool's only use of the compiler's internals.
Arguments: the folder for texts. Each line of input: a recipe, a tab, and the file for its index of texts.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from buildsys.errors import BuildError
from buildsys.ir.block import Kernel
from buildsys.ir.execute import Plan
from buildsys.ir.execute_text import format_plan
from buildsys.ir.target import Target, TileRequest
from buildsys.ir.tile import TileGraph
from buildsys.ir.tile_text import format_tile_graph
from buildsys.passes.dump import Dump
from buildsys.passes.order import lower
from buildsys.passes.tile.schedule import candidate_schedules, typical_sizes
from buildsys.pipeline import LockedEntry
from buildsys.recipe.loader import load_recipe
from buildsys.targets import find_target


def render(recipe: Path) -> dict[str, str]:
    """File name -> text, for a recipe of one target."""
    entry = LockedEntry(load_recipe(recipe), None)
    options = entry.options(entry.recipe.targets[0])
    target = find_target(options.arch)
    try:
        lowered = lower(entry.read(), target, options, Dump(None, ""))
    except BuildError as error:
        return {"refusal": f"{error}\n"}
    listing, others = _candidates(lowered.tiles, target)
    return {
        "groups": "".join(f"{group.id} {group.origins[0].name}\n" for group in lowered.tiles.groups),
        "tiles": format_tile_graph(lowered.tiles),
        "candidates": listing,
        "plan": format_plan(lowered.plan) + "".join(_calls_and_weights(lowered.plan)),
        **target.backend.render([*lowered.kernels.values(), *others]),
    }


def _candidates(tiles: TileGraph, target: Target) -> tuple[str, list[Kernel]]:
    """Every schedule with its cost, and a kernel for each mode of each template, since tuning may choose any."""
    lines: list[str] = []
    kernels: dict[object, Kernel] = {}
    for group in {group.id: group for group in tiles.groups}.values():
        for schedule in candidate_schedules(group.program, target, TileRequest()):
            template = target.template(schedule.template)
            cost = template.cost(group.program, schedule, typical_sizes(group, tiles))
            lines.append(f"{group.id} {schedule} {dict(schedule.footprint)}: {cost:.6g} us\n")
            mode = (schedule.template, *(min(value, 2) for key, value in schedule.options.items() if key != "stages"))
            if group.program.kind != "generic" and mode not in kernels:
                name = f"candidate_{hashlib.sha256(f'{group.id} {schedule}'.encode()).hexdigest()[:10]}"
                kernels[mode] = template.lower(group.program, schedule, name)
    return "".join(lines), list(kernels.values())


def _calls_and_weights(plan: Plan) -> Iterator[str]:
    for launch in plan.launches:
        yield from (f"{each.kernel}{each.buffers} {each.sizes} {each.dispatch}\n" for each in launch.calls)
    for buffer in plan.buffers:
        if buffer.data is not None:
            yield f"{buffer.name}: sha256 {hashlib.sha256(buffer.data.tobytes()).hexdigest()}\n"


def main() -> None:
    logging.disable(logging.WARNING)
    texts = Path(sys.argv[1])
    for line in sys.stdin:
        recipe, index = map(Path, line.rstrip("\n").split("\t"))
        hashes = {}
        for name, text in render(recipe).items():
            hashes[name] = hashlib.sha256(text.encode()).hexdigest()
            _put(texts / hashes[name], text)
        _put(index, json.dumps(hashes))


def _put(path: Path, text: str) -> None:
    """By a rename, so that an interrupted run leaves no half of a file in the cache."""
    if not path.exists():
        (partial := path.with_suffix(f".{os.getpid()}")).write_text(text, "utf-8")
        partial.replace(path)


if __name__ == "__main__":
    main()
