"""`buildsys profile`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from buildsys_runtime.commands.flags import Seconds, input_options, json_option, load_options
from buildsys_runtime.terminal import echo_json, echo_table, printable
from buildsys_runtime.timing.runs import Runs

from buildsys.bundle.reader import read_report, read_sources, watch
from buildsys.errors import BuildError
from buildsys.outputs import PAGE, TRACE, check_outputs
from buildsys.profiling.limits import measure_limits
from buildsys.profiling.measuring import Profile, open_traced, profile_runs
from buildsys.profiling.page import View, write_page
from buildsys.profiling.perfetto import write_trace

_WIDTH = 96


@click.command("profile")
@click.argument("bundle", type=Path)
@input_options
@load_options
@click.option("--emulate", is_flag=True, help="Run an accelerator's kernels on the host; Ascend's pipes are modelled.")
@click.option("--seconds", type=Seconds(), default=1.0, show_default=True, help="How long to measure.")
@click.option("--html", type=Path, metavar="FILE", help="Write a page with the swimlanes and every kernel's IR.")
@click.option("--trace", type=Path, metavar="FILE", help="Write the swimlanes as JSON for Perfetto.")
@json_option
def command(
    bundle: Path,
    input_files: tuple[Path, ...],
    dims: tuple[str, ...],
    entry: str | None,
    emulate: bool,
    seconds: float,
    html: Path | None,
    trace: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Time each kernel within a whole run, against the device's limits, and show what ran where."""
    check_outputs([(html, PAGE), (trace, TRACE)], [bundle, *input_files])
    check_unchanged = watch(bundle)
    with open_traced(bundle, emulate, **options) as whole:
        model = whole.entry(entry)
        report, sources = read_report(bundle, model.target, entry), read_sources(bundle, model.target)
        check_unchanged()
        if whole.manifest["targets"][model.target]["stitch"] == "persistent":
            raise BuildError("a persistent kernel hides its launches; profile a build with `stitch: graph`")
        runs = Runs(model, input_files, dims)
        profile = profile_runs(runs, 0 if emulate else seconds, emulate)
        target, device = model.target, model.device
        precision = whole.manifest["targets"][target]["precision"]
    if not emulate:
        profile.hold_against(measure_limits(target, precision, options))
    kernels = list(_kernels(profile, report["launches"]))
    if as_json:
        run = {"microseconds": profile.nanoseconds / 1e3, "emulated": emulate, "kernels": kernels}
        echo_json({"target": target, "device": device, "inputs": runs.label, **run})
    else:
        click.echo(printable(f"{target} on {device}\n{runs.label}".replace("\n", "; ")))
        click.echo(profile.summary + "\n")
        _echo_kernels(kernels)
        _echo_lanes(profile)
    if html:
        summary = f"{device}; {runs.label}. {profile.summary}"
        view = View(target, summary, report, sources, profile.for_page())
        write_page(html, bundle.name, [view])
    if trace:
        write_trace(trace, profile, report["launches"], f"{target} on {device}")


def _kernels(profile: Profile, launches: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for kernel, (numbers, summed) in profile.by_kernel().items():
        first = launches[numbers[0]]
        names = {"kernel": kernel, "group": first["group"], "node": "".join(first["nodes"][:1])}
        yield {**names, "launches": len(numbers), **vars(summed), "of_limit": profile.share(summed)}


def _echo_kernels(kernels: list[dict[str, Any]]) -> None:
    rows: list[tuple[object, ...]] = [("us", "of run", "launches", "of limit", "kernel", "group", "first node")]
    total = sum(each["microseconds"] for each in kernels) or 1
    for each in kernels:
        times = (f"{each['microseconds']:9.1f}", f"{each['microseconds'] / total:6.1%}", f"{each['launches']:8}")
        rows.append((*times, each["of_limit"], each["kernel"], each["group"], each["node"]))
    echo_table(rows)


def _echo_lanes(profile: Profile) -> None:
    """A character for each slice of the run, darker where the lanes were busier."""
    click.echo(f"\n{profile.method}")
    echo_table(
        (name, "|" + "".join(" .:=#"[round(4 * each)] for each in busy) + "|") for name, busy in profile.busy(_WIDTH)
    )
