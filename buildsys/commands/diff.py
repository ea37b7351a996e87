"""`buildsys diff`."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from buildsys_runtime import load
from buildsys_runtime.commands import flags
from buildsys_runtime.serving.compatibility import broken_interface, narrowed_limits
from buildsys_runtime.terminal import echo_json, printable

from buildsys.bundle.reader import entry_manifest, read_checksums, read_manifest, read_sources
from buildsys.lock.file import differences
from buildsys.verification.regression import Samples, losses, time_in_turns

_TARGET_SETTINGS = ("precision", "stitch", "toolchain", "flags", "launches", "typical_arena_bytes", "weight_bytes")
_SHOWN_NAMES = 6
_LEAST_COSINE, _CACHE_TOKENS = 0.999, 8192


@click.command("diff")
@click.argument("old", type=Path)
@click.argument("new", type=Path)
@click.option("--sources", is_flag=True, help="Also show how the rendered sources differ, line by line.")
@click.option("-i", "--input", "files", type=Path, multiple=True, metavar="IN.npz", help="A sample to run both on.")
@flags.texts_option
@click.option("--min-cosine", type=flags.Bound(-1, 1), help=f"Of each output with OLD's.  [default: {_LEAST_COSINE}]")
@click.option("--max-error", type=flags.Bound(0), help="As a share of the largest magnitude in OLD's output.")
@click.option("--max-slowdown", type=flags.Bound(0), help="NEW's time over OLD's, as in 1.1.")
@click.option("--seconds", type=flags.Seconds(), default=2.0, show_default=True, help="How long to time them.")
@flags.entry_option
@flags.load_options
@flags.json_option
def command(
    old: Path,
    new: Path,
    sources: bool,
    files: tuple[Path, ...],
    texts_file: Path | None,
    min_cosine: float | None,
    max_error: float | None,
    max_slowdown: float | None,
    seconds: float,
    entry: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Tell how two bundles differ. The exit status is 1 if they do.

    With samples or a bound it also runs them. Then the status is 1 only if NEW passes a bound or breaks OLD's clients.
    """
    manifests, checksums = (read_manifest(old), read_manifest(new)), (read_checksums(old), read_checksums(new))
    lines, is_same = [], checksums[0] == checksums[1]
    if not is_same:
        lines = [*_manifest_differences(*manifests), *_named_differences("files", *map(_without_weights, checksums))]
        for target in (name for name in manifests[0]["targets"] if sources and name in manifests[1]["targets"]):
            lines += _source_differences(target, read_sources(old, target), read_sources(new, target))
    result: dict[str, Any] = {"same": is_same, "differences": lines}
    if files or texts_file or (min_cosine, max_error, max_slowdown) != (None, None, None):
        before, after = (entry_manifest(each, entry) for each in manifests)
        breaks = [
            f"it would break clients: {each}"
            for each in (*broken_interface(before, after), *narrowed_limits(before, after))
        ]
        if not breaks:
            result |= _measure(old, new, entry, options, files, texts_file, seconds)
        least = _LEAST_COSINE if min_cosine is None and max_error is None else min_cosine
        result["failures"] = breaks or list(_failures(result, least, max_error, None if is_same else max_slowdown))
    (echo_json if as_json else _echo)(result)
    raise SystemExit(int(bool(result.get("failures", not is_same))))


def _measure(
    old: Path, new: Path, entry: str | None, options: Any, files: Sequence[Path], texts: Path | None, seconds: float
) -> dict[str, Any]:
    # Both caches must fit one device, and a prompt that was found in one would not be timed.
    options = options | {"cache_tokens": _CACHE_TOKENS, "share_prefixes": False}
    with load(old, **options) as first, load(new, **options | {"target": first.target}) as second:
        models = first.entry(entry), second.entry(entry)
        samples = Samples(models[0], files, texts)
        outputs = [vars(each) for each in losses(*map(samples.run, models))]
        return {"target": first.target, "outputs": outputs, **time_in_turns(samples, *models, seconds)}


def _failures(
    result: Mapping[str, Any], least_cosine: float | None, most_error: float | None, most_slowdown: float | None
) -> Iterator[str]:
    for each in result["outputs"]:
        if least_cosine is not None and each["cosine"] < least_cosine:
            yield f"{each['output']} of {each['sample']} has the cosine {each['cosine']:.6f}, under {least_cosine}"
        # A cosine is blind to scale, which may move an output no further than the angle may.
        elif least_cosine is not None and (each["scale"] - 1) ** 2 > 2 * (1 - least_cosine):
            yield f"{each['output']} of {each['sample']} is {each['scale']:.3g} times as large"
        elif most_error is not None and each["error"] > most_error:
            yield f"{each['output']} of {each['sample']} has the error {each['error']:.1e}, over {most_error}"
    if most_slowdown is not None and result["slowdown"] > most_slowdown:
        yield f"it takes {result['slowdown']:.2f} times as long, over {most_slowdown}"


def _echo(result: Mapping[str, Any]) -> None:
    lines = ["The bundles are the same"] if result["same"] else list(result["differences"])
    if outputs := result.get("outputs"):
        error, cosine = max(each["error"] for each in outputs), min(each["cosine"] for each in outputs)
        times = f"{result['old_ms']:.3f} ms before and {result['new_ms']:.3f} now"
        lines += ["", f"accuracy on {result['target']}: largest error {error:.1e}, least cosine {cosine:.6f}"]
        lines.append(f"time for all samples: {times}, {result['slowdown']:.2f} times as long")
    if (failures := result.get("failures")) is not None:
        more = [f"and {len(failures) - _SHOWN_NAMES} more"] * (len(failures) > _SHOWN_NAMES)
        lines += [f"FAILED: {each}" for each in (*failures[:_SHOWN_NAMES], *more)] or ["Within the bounds"]
    for line in lines:
        click.echo(printable(line))


def _manifest_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    yield from differences(old["provenance"], new["provenance"], "provenance")
    before, after = old.get("entries", {}), new.get("entries", {})
    yield from _named_differences("entries", dict.fromkeys(before), dict.fromkeys(after))
    shared = [name for name in before if name in after]
    for name in shared:
        yield from (f"{name}: {line}" for line in _entry_differences(before[name], after[name]))
    if not shared:
        yield from _entry_differences(old, new)


def _entry_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key in ("task", "text", "inputs", "outputs", "state", "state_limits", "dims"):
        yield from differences(old.get(key), new.get(key), key)
    yield from _named_differences("targets", dict.fromkeys(old["targets"]), dict.fromkeys(new["targets"]))
    for name in (name for name in old["targets"] if name in new["targets"]):
        pair = old["targets"][name], new["targets"][name]
        for key in _TARGET_SETTINGS:
            yield from differences(pair[0][key], pair[1][key], f"{name} {key}")
        for key in ("kernels", "weights"):
            before, after = ({_title(each): each for each in target[key]} for target in pair)
            yield from _named_differences(f"{name} {key}", before, after)


def _title(item: Mapping[str, Any]) -> str:
    return f"{item['name']} ({item['schedule']})" if item.get("schedule") else str(item["name"])


def _without_weights(files: Mapping[str, str]) -> dict[str, str]:
    return {
        name: checksum
        for name, checksum in files.items()
        if not name.startswith("weights/") or checksum[:32] != name[8:]
    }


def _named_differences(what: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    changes = {
        "removed": [name for name in old if name not in new],
        "added": [name for name in new if name not in old],
        "changed": [name for name in old if name in new and old[name] != new[name]],
    }
    for verb, names in changes.items():
        if names:
            more = f" and {len(names) - _SHOWN_NAMES} more" if len(names) > _SHOWN_NAMES else ""
            yield f"{what} {verb}: {', '.join(names[:_SHOWN_NAMES])}{more}"


def _source_differences(target: str, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for name in sorted(old.keys() | new.keys()):
        before, after = old.get(name, "").splitlines(), new.get(name, "").splitlines()
        yield from difflib.unified_diff(before, after, f"old/{target}/{name}", f"new/{target}/{name}", lineterm="")
