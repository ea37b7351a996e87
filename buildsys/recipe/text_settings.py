"""What transformers and sentence-transformers would take from the files beside a tokenizer."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from buildsys.errors import BuildError
from buildsys.recipe.options import Interface, Pooling, Task
from buildsys.recipe.tokenizer_files import TOKENIZER, TokenizerFiles

_POOLINGS: dict[str, Pooling] = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}
_POOLINGS["lasttoken"] = "last"
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")


def with_pooling(interface: Interface, files: TokenizerFiles) -> Interface:
    """Fills in what an embedder's recipe leaves open."""
    if interface.task != "embed":
        return interface
    with _well_formed(files):
        modules = [each["type"].rpartition(".")[2] for each in files.parsed("modules.json", list)]
        normalize = "Normalize" in modules or not modules if interface.normalize is None else interface.normalize
        return replace(interface, pooling=interface.pooling or _pooling(files, modules), normalize=normalize)


def text_settings(task: Task, files: TokenizerFiles) -> dict[str, Any]:
    """What the runtime needs besides `tokenizer.json`, as the manifest holds it."""
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_str(files.texts[TOKENIZER]).compile()
    except ValueError as error:
        raise BuildError(f"{files.folder / TOKENIZER} is not a tokenizer: {error}") from None
    with _well_formed(files):
        config = files.parsed("special_tokens_map.json") | files.parsed("tokenizer_config.json")
        named = {key: config[key] for key in _SPECIAL_TOKENS if config.get(key)}
        special = {key: token if isinstance(token, str) else token["content"] for key, token in named.items()}
        ids = {key: number for key, token in special.items() if (number := tokenizer.token_to_id(token)) is not None}
        if task == "generate":
            ends = _end_tokens(files) | {ids[key] for key in ids.keys() & {"eos_token"}}
            tokens = {"start_tokens": _start_tokens(files), "end_tokens": sorted(ends), "special_tokens": special}
            return tokens | {"chat_template": _template(files, config)}
        own, outer = files.parsed("sentence_bert_config.json"), files.parsed("config_sentence_transformers.json")
        length = own.get("max_seq_length") or config.get("model_max_length")
        return {
            "max_length": length and int(length),
            "pad_token": ids.get("pad_token", 0),
            "lower_case": bool(own.get("do_lower_case")),
            "prefix": str(outer.get("prompts", {}).get(outer.get("default_prompt_name"), "")),
        } | ({"sigmoid": _has_sigmoid(files, outer)} if task == "rerank" else {})


def tokenizer_spec(files: TokenizerFiles) -> str:
    """Where SentencePiece merges spaces it also drops those at the end, as transformers does. Older files omit that."""
    if '" {2,}"' not in (text := files.texts[TOKENIZER]):
        return text
    with _well_formed(files):
        spec = files.parsed(TOKENIZER)
        steps = (spec.get("normalizer") or {}).get("normalizers", [])
        if not any(each.get("pattern") == {"Regex": " {2,}"} and each["content"] == " " for each in steps):
            return text
        steps.append({"type": "Strip", "strip_left": False, "strip_right": True})
        return json.dumps(spec)


def trained_length(files: TokenizerFiles) -> int | None:
    """The longest sequence that a decoder is meant for."""
    with _well_formed(files):
        config = files.parsed("genai_config.json").get("model", {}) | files.parsed("config.json")
        return next(
            (int(config[key]) for key in ("max_position_embeddings", "context_length") if config.get(key)), None
        )


def _pooling(files: TokenizerFiles, modules: list[str]) -> Pooling | None:
    config = files.parsed("1_Pooling/config.json")
    flagged = [key.removeprefix("pooling_mode_") for key, on in config.items() if "pooling_mode_" in key and on]
    named = config.get("pooling_mode") or flagged or "mean"
    mode = named if isinstance(named, str) else " and ".join(named)
    problems = [f"a {name} module" for name in modules if name not in ("Transformer", "Pooling", "Normalize")]
    problems += [f"the pooling {mode}"] * (mode not in _POOLINGS)
    problems += ["a pooling that leaves the prompt out"] * (config.get("include_prompt") is False)
    if problems:
        raise BuildError(
            f"the sentence-transformers model in {files.folder} has {problems[0]}, which `task: embed` does not add. "
            "Setting `pooling` gives vectors without it. If the ONNX graph holds it, also name the output that has it, "
            "as in `outputs: [sentence_embedding]`"
        )
    return _POOLINGS[mode] if config else None


def _start_tokens(files: TokenizerFiles) -> list[int]:
    """What the decoder of an encoder-decoder model begins with. BART forces a second token."""
    config = files.parsed("config.json") | files.parsed("generation_config.json")
    return [
        int(config[key]) for key in ("decoder_start_token_id", "forced_bos_token_id") if config.get(key) is not None
    ]


def _end_tokens(files: TokenizerFiles) -> set[int]:
    configs = (
        files.parsed("generation_config.json"),
        files.parsed("genai_config.json").get("model", {}),
        files.parsed("config.json"),
    )
    found: Any = next((each["eos_token_id"] for each in configs if each.get("eos_token_id") is not None), [])
    return set(map(int, found if isinstance(found, list) else [found]))


def _template(files: TokenizerFiles, config: dict[str, Any]) -> str | None:
    template = files.texts.get("chat_template.jinja") or config.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    return template and str(template)


def _has_sigmoid(files: TokenizerFiles, outer: dict[str, Any]) -> bool:
    """A cross-encoder names its activation in one of three places, by its age."""
    config = files.parsed("config.json")
    named = outer.get("activation_fn") or config.get("sentence_transformers", {}).get("activation_fn")
    name = (named or config.get("sbert_ce_default_activation_function") or "Sigmoid").rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise BuildError(f"the cross-encoder in {files.folder} has the activation {name}, which is not supported")
    return bool(name == "Sigmoid")


@contextmanager
def _well_formed(files: TokenizerFiles) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise BuildError(f"a setting beside the tokenizer in {files.folder} has the wrong form: {error!r}") from None
