"""`buildsys explain`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
from buildsys_runtime.commands.flags import json_option
from buildsys_runtime.terminal import echo_table, printable, size

from buildsys.ir.execute import Loop
from buildsys.lock.check import Lock
from buildsys.outputs import PAGE, check_outputs
from buildsys.passes.dump import Dump
from buildsys.passes.order import lower
from buildsys.passes.report import describe
from buildsys.pipeline import LockedEntry, input_files
from buildsys.profiling.page import View, write_page
from buildsys.profiling.summary import computes_padding, summarise
from buildsys.progress import step
from buildsys.recipe.loader import load_recipe
from buildsys.targets import find_target, select_targets


@click.command("explain")
@click.argument("recipe", type=Path)
@click.option("--target", metavar="T", help="Only this target, or this family of targets.")
@click.option("--html", type=Path, metavar="FILE", help="Write a page with the graph, the arena and every kernel's IR.")
@click.option("--summary", "is_brief", is_flag=True, help="Leave out the list of launches.")
@json_option
def command(recipe: Path, target: str | None, html: Path | None, is_brief: bool, as_json: bool) -> None:
    """Show where the modelled time goes and what would help; then each launch's nodes, tiles, precision and cost."""
    views = list(views_of(recipe, target, html))
    if html:
        write_page(html, recipe.name, views)
        click.echo(printable(f"Wrote {html}"), err=as_json)
    if as_json:
        part = "summary" if is_brief else "launches"
        click.echo(json.dumps({view.title: view.report[part] for view in views}, indent=2))
    if html or as_json:
        return
    for view in views:
        _echo_summary(view)
    for view in () if is_brief else views:
        click.echo(printable(f"The launches of {view.title}"))
        for number, launch in enumerate(view.report["launches"]):
            _echo_launch(number, launch)
        click.echo()


def views_of(path: Path, wanted: str | None, page: Path | None = None) -> Iterator[View]:
    """Nothing is compiled, so no toolchain is needed. `page` is where they will be written."""
    recipe, pins = load_recipe(path), Lock(path, frozen=False).pins
    asked = select_targets([find_target(each.arch).name for each in recipe.targets], wanted, "the recipe")
    entries = [LockedEntry(entry, pins) for entry in recipe.entries]
    check_outputs([(page, PAGE)], input_files(recipe, entries))
    for entry, locked in zip(recipe.entries, entries, strict=True):
        graph = locked.read()
        for options in entry.targets:
            if (target := find_target(options.arch)).name not in asked:
                continue
            options = locked.options(options)
            with step(f"Lowering for {target.name}"):
                lowered = lower(graph, target, options, Dump(None, ""))
                report, sources = (
                    describe(lowered, target),
                    target.backend.render(list(lowered.kernels.values())),
                )
            arena = max((each["offset"] + each["bytes"] for each in report["arena"]), default=0)
            shape = ", ".join(f"{name}={extent}" for name, extent in report["dims"].items())
            kernels = sum(all(other < n for other in each["chained_with"]) for n, each in enumerate(report["launches"]))
            chained = f" chained into {kernels}" * (kernels < len(report["launches"]))
            summary = f"{len(report['launches'])} launches{chained}, {size(arena)} of working memory"
            stitch = f"; stitch {options.stitch}, depth {options.stitch_depth}, workspace {size(options.workspace)}"
            stitch += f"; {report['padding']}" if "padding" in report and not computes_padding(report) else ""
            stitch += "".join(
                f"; launches {loop.launches.start} to {loop.launches[-1]} repeat{_driver_of(loop)}"
                for loop in lowered.unstitched.loops
            )
            report["summary"] = summarise(report, entry.interface, options, target)
            yield View(
                f"{entry.name} {target.name}".strip(), summary + f" at {shape}" * bool(shape) + stitch, report, sources
            )


def _driver_of(loop: Loop) -> str:
    return ", as the device decides" if loop.copies else ", each time after a round trip" * loop.ends_segments


def _echo_summary(view: View) -> None:
    summary = view.report["summary"]
    click.echo(printable(f"{view.title}: {view.summary}"))
    click.echo(f"\n  Time: {summary['time']}")
    echo_table(summary["kernels"], indent=4)
    for title, lines in (("Slow paths", summary["slow_paths"]), ("What would help", summary["advice"])):
        click.echo(f"  {title}:{' none' * (not lines)}")
        echo_table(([line] for line in lines), indent=4)
    click.echo()


def _echo_launch(number: int, launch: Mapping[str, Any]) -> None:
    members = f", {launch['members']} side by side" if launch["members"] > 1 else ""
    click.echo(f"\n{number}  {launch['group']}{members}")
    on_chip = ", ".join(f"{count} bytes of {level}" for level, count in launch["on_chip_bytes"].items())
    rows = [("nodes", ", ".join(launch["nodes"])), ("template", f"{launch['template']} {launch['tiles']}")]
    rows += [("other shapes", each) for each in launch["other_shapes"]]
    rows += [("precision", launch["precision"])]
    rows += [("kept wide", f"{', '.join(each['tensors'])}: {each['reason']}") for each in launch["kept_wide"]]
    rows += [("checked", each) for each in launch["checked"]]
    rows += [("on chip", on_chip or "registers only")]
    cost = "not modelled" if launch["microseconds"] is None else f"{launch['microseconds']:g} us, modelled"
    rows += [("cost", cost if launch["roofline"] is None else f"{cost}; its roofline is {launch['roofline']:g} us")]
    rows += [("warning", launch["warning"])] * bool(launch["warning"])
    rows += [("chained with", ", ".join(map(str, launch["chained_with"])))] * bool(launch["chained_with"])
    rows += [("result", "posted to its readers")] * launch["is_posted"]
    rows += [("not fused", f"with {each['launch']}: {each['reason']}") for each in launch["not_fused"]]
    echo_table(rows, indent=3)
