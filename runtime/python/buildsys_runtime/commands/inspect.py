"""`buildsys inspect`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from buildsys_runtime.contents import read_manifest
from buildsys_runtime.terminal import echo_table, printable, size


@click.command("inspect")
@click.argument("bundle", type=Path)
@click.option("--json", "as_json", is_flag=True, help="Print the whole manifest.")
@click.option("--kernels/--no-kernels", default=True, help="List each target's kernels.")
def command(bundle: Path, as_json: bool, kernels: bool) -> None:
    """Show a bundle's inputs, outputs, targets, kernels, memory and provenance. None of its code is run."""
    manifest = read_manifest(bundle)
    if as_json:
        click.echo(json.dumps(manifest, indent=2))
        return
    for number, (name, entry) in enumerate(manifest.get("entries", {"": manifest}).items()):
        if name:
            click.echo("\n" * (number > 0) + printable(f"Entry {name}"))
        _echo_entry(entry, kernels)
    if provenance := manifest["provenance"]:
        model = provenance["model"]
        origin = f"{model['hub']} {model['file']} at {model['commit'][:12]}" if "hub" in model else "a model"
        click.echo("\n" + printable(f"Built by buildsys {provenance['buildsys']} from {origin}"))
        click.echo(printable(f"  SHA-256 {model['sha256']}"))


def _echo_entry(manifest: Mapping[str, Any], with_kernels: bool) -> None:
    rows = [
        (kind, tensor["name"], f"{tensor['dtype']} [{', '.join(map(str, tensor['shape']))}]")
        for kind, key in (("input", "inputs"), ("output", "outputs"), ("state", "state"))
        for tensor in manifest.get(key, ())
    ]
    rows += [
        ("dim", name, f"{d['min']} to {d['max']}, typically {d['typical']}") for name, d in manifest["dims"].items()
    ]
    # The compiler's own counters are carried from run to run too, and are no dimensions of the model.
    limits = {name: n for name, n in manifest.get("state_limits", {}).items() if not name.startswith("state:")}
    rows += [("dim", name, f"grows with the state, up to {n}") for name, n in limits.items()]
    if batching := manifest.get("batching"):
        proof = f"independent along {batching['dim']}" if batching["independent_rows"] else "not proved independent"
        rows.append(("rows", "", ": ".join(filter(None, (proof, batching.get("reason"))))))
    if task := manifest.get("task"):
        text = manifest.get("text", {})
        facts = ["with a tokenizer" if "tokenizer" in text else "token ids only"]
        facts += ["a chat template"] * bool(text.get("chat_template"))
        facts += [f"up to {text.get('max_length')} tokens"] * bool(text.get("max_length"))
        # The engine alone fills a decoder's tensors.
        rows = [("task", task, ", ".join(facts)), *(rows if task != "generate" else ())]
    echo_table(rows)
    for name, target in manifest["targets"].items():
        _echo_target(name, target, with_kernels)


def _echo_target(name: str, target: Mapping[str, Any], with_kernels: bool) -> None:
    precision = "the model's precision" if target["precision"] == "model" else target["precision"]
    click.echo()
    click.echo(printable(f"{name}: {precision}, {target['launches']} launches of {len(target['kernels'])} kernels"))
    memory = f"{size(target['weight_bytes'])} of weights, {size(target['typical_arena_bytes'])} of working memory"
    compiled = f"compiled by {target['toolchain']}"
    if target["kernels"] and not target["modules"]:
        compiled = "source only, since its compiler was not found: it runs only with --emulate"
    click.echo(printable(f"  {memory} at the typical shape; {compiled}"))
    if with_kernels:
        echo_table(((each["name"], each["schedule"], _nodes(each["nodes"])) for each in target["kernels"]), indent=2)


def _nodes(names: list[str]) -> str:
    return "".join(names[:1]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
