"""Makes a model's `config.pbtxt` from a manifest, keeping whatever its user wrote there."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from buildsys_runtime.protocol import DATATYPES, served_shape
from buildsys_runtime.serving.options import DEFAULT_QUEUE, keeps_state

from buildsys.errors import BuildError
from buildsys.serving.text_proto import Field, messages, one_line, parse, quote, scalar

BACKEND = "buildsys"
IDLE_SECONDS = 60  # after which a sequence loses its instance and its state
_SEQUENCES = f"sequence_batching {{ max_sequence_idle_microseconds: {IDLE_SECONDS * 10**6} }}"
_LIMIT_NOTE = re.compile(r"[ \t]*# the bundle allows (\d+)(?:; you chose (\d+))?")
_SET_ASIDE = re.compile(r"^# not in this bundle: (input|output) (\{.*\})\r?\n?", re.MULTILINE)
_SCHEDULERS = ("dynamic_batching", "sequence_batching")
_MADE_KEYS = ("name", "data_type", "dims", "reshape", "allow_ragged_batch", "optional")
_DECOUPLED = "model_transaction_policy { decoupled: true }"
# What a model that generates takes and gives, as runtime/triton/generation.c reads and writes them.
_SETTINGS = {
    **dict.fromkeys(("max_tokens", "top_k", "seed"), "int64"),
    **dict.fromkeys(("temperature", "top_p", "presence_penalty", "frequency_penalty", "repetition_penalty"), "float32"),
    "ignore_eos": "bool",
}
_GENERATION: Mapping[str, Any] = {
    "inputs": [
        {"name": "input_ids", "dtype": "int64", "shape": ["tokens"]},
        *({"name": name, "dtype": dtype, "shape": [], "optional": True} for name, dtype in _SETTINGS.items()),
    ],
    "outputs": [
        {"name": name, "dtype": dtype, "shape": []}
        for name, dtype in (("token", "int64"), ("logprob", "float32"), ("finish_reason", "string"))
    ],
}


def why_not_batched(manifest: Mapping[str, Any]) -> str | None:
    if manifest.get("task") == "generate":
        return "its engine batches them, step by step"
    if manifest.get("state"):
        return "it keeps state, so each instance serves one sequence at a time"
    batching = manifest.get("batching", {})
    return None if batching.get("independent_rows") else batching.get("reason", "the bundle records no proof")


def batch_limit(manifest: Mapping[str, Any]) -> tuple[int, str]:
    """The most rows of one run; or 0, and why."""
    if reason := why_not_batched(manifest):
        return 0, reason
    return min(target["dims"][manifest["batching"]["dim"]]["max"] for target in manifest["targets"].values()), ""


def max_batch_size(manifest: Mapping[str, Any]) -> int:
    """Triton batches no tensor that has only one axis. The backend then gathers the requests itself."""
    has_vector = any(len(tensor["shape"]) < 2 for tensor in (*manifest["inputs"], *manifest["outputs"]))
    return 0 if has_vector else batch_limit(manifest)[0]


def scheduling(manifest: Mapping[str, Any], queue: int) -> str:
    if keeps_state(manifest):
        return _SEQUENCES
    return f"dynamic_batching {{ default_queue_policy {{ max_queue_size: {queue} }} }}"


def parameter(key: str, value: object) -> str:
    return f"parameters {{ key: {quote(key)} value {{ string_value: {quote(str(value))} }} }}"


def read_parameter(config: str, key: str) -> str | None:
    entries = (entry for entry in messages(parse(config), "parameters") if scalar(entry, "key") == key)
    return next((scalar(value, "string_value") for entry in entries for value in messages(entry, "value")), None)


def update_config(config: str, manifest: Mapping[str, Any], target: str | None, live_limit: int | None = None) -> str:
    """`config` is empty for a new model, which has no `live_limit`. Raises `ValueError` if it cannot be parsed."""
    fields = parse(config)
    other = scalar(fields, "platform") or scalar(fields, "backend")
    if other not in (None, "", BACKEND):
        raise BuildError(f"that model runs on {other}, whose versions would stop working: choose another --name")
    config = _replace(config, "backend", f"backend: {quote(BACKEND)}")
    config, batched = _with_batch_size(config, max_batch_size(manifest), live_limit)
    generates = manifest.get("task") == "generate"
    for kind in ("input", "output"):
        config = _with_tensors(config, kind, (_GENERATION if generates else manifest)[f"{kind}s"], batched)
    if generates:
        config = _replace(config, "model_transaction_policy", _DECOUPLED)
    else:
        config = config.replace(_DECOUPLED + "\n", "")
    scheduler = next((field for field in parse(config) if field.name in _SCHEDULERS), None)
    if scheduler and keeps_state(manifest) != (scheduler.name == "sequence_batching"):
        if _text(config, scheduler) not in (_SEQUENCES, scheduling({}, DEFAULT_QUEUE)):
            why = "keeps state between runs, and needs" if keeps_state(manifest) else "keeps no state, and needs no"
            raise BuildError(f"the bundle {why} sequences: remove {scheduler.name}")
        config = _replace(config, scheduler.name, scheduling(manifest, DEFAULT_QUEUE))
    if not scheduler and (not other or keeps_state(manifest)):
        config = _append(config, scheduling(manifest, DEFAULT_QUEUE))
    return with_parameter(config, "target", target)


def _with_batch_size(config: str, limit: int, live_limit: int | None) -> tuple[str, bool]:
    """The size follows the bundle's limit until the user lowers it, which the note beside it tells.

    The note also keeps the user's choice while a bundle allows no more than that.
    """
    chosen = None
    if field := next((field for field in parse(config) if field.name == "max_batch_size"), None):
        if not field.scalar.isdecimal():
            raise ValueError(f"max_batch_size is {field.scalar!r}, but must be a number")
        note = _LIMIT_NOTE.match(config, field.end)
        allowed = int(note[1]) if note else live_limit  # Tools that rewrite the file drop its comments.
        if int(field.scalar) != allowed:
            chosen = int(field.scalar)
        elif note and note[2]:
            chosen = int(note[2])
        if note:
            config = config[: note.start()] + config[note.end() :]
    size = limit if chosen is None else min(limit, chosen)
    config = _replace(config, "max_batch_size", f"max_batch_size: {size}")
    end = next(field.end for field in parse(config) if field.name == "max_batch_size")
    remark = f"# the bundle allows {limit}" + f"; you chose {chosen}" * (chosen is not None and chosen >= limit)
    line_break = "" if re.match(r"[ \t]*(#|\r?\n|\Z)", config[end:]) else "\n"
    return f"{config[:end]}  {remark}{line_break}{config[end:]}", size > 0


def _with_tensors(config: str, kind: str, tensors: list[dict[str, Any]], batched: bool) -> str:
    """What the user wrote for a tensor that this bundle lacks waits in a comment, for a bundle that has it again."""
    waiting = "".join(f"{kind} {match[2]}\n" for match in _SET_ASIDE.finditer(config) if match[1] == kind)
    own = _users_fields(waiting, kind) | _users_fields(config, kind)
    config = _SET_ASIDE.sub(lambda match: "" if match[1] == kind else match[0], config)
    lines = []
    for tensor in tensors:
        parts = [
            f"name: {quote(tensor['name'])}",
            f"data_type: TYPE_{DATATYPES.get(tensor['dtype'], 'STRING')}",
            f"dims: {served_shape(tensor['shape'])[batched:]}",
        ]
        parts += ["optional: true"] * tensor.get("optional", False)
        if batched and kind == "input":  # Triton then hands over every waiting request, and the backend sorts them.
            parts.append("allow_ragged_batch: true")
        lines.append(f"  {{ {' '.join((*parts, *own.pop(tensor['name'], ())))} }}")
    config = _replace(config, kind, f"{kind} [\n" + ",\n".join(lines) + "\n]")
    for name, fields in own.items():
        if fields:
            config = _append(
                config, f"# not in this bundle: {kind} {{ name: {quote(name)} {one_line(' '.join(fields))} }}"
            )
    return config


def _users_fields(config: str, kind: str) -> dict[str, list[str]]:
    return {
        scalar(message, "name") or "": [_text(config, field) for field in message if field.name not in _MADE_KEYS]
        for message in messages(parse(config), kind)
    }


def without_parameter(config: str, key: str) -> str:
    """Only one that stands as `with_parameter` wrote it."""
    return config.replace(parameter(key, read_parameter(config, key)) + "\n", "")


def with_parameter(config: str, key: str, value: str | None) -> str:
    if value is None or value == read_parameter(config, key):
        return config
    for entry in messages(parse(config), "parameters"):
        if scalar(entry, "key") == key:
            made = f"key: {quote(key)} value {{ string_value: {quote(value)} }}"
            return config[: entry[0].start] + made + config[entry[-1].end :]
    return _append(config, parameter(key, value))


def _replace(config: str, name: str, text: str) -> str:
    """Puts `text` where the field first stands, or at the end, and removes its other occurrences."""
    found = [field for field in parse(config) if field.name == name]
    for field in reversed(found):
        config = config[: field.start] + (text if field is found[0] else "") + config[field.end :]
    return config if found else _append(config, text)


def _append(config: str, text: str) -> str:
    return config + ("\n" if config and not config.endswith("\n") else "") + text + "\n"


def _text(config: str, field: Field) -> str:
    return config[field.start : field.end]
