"""Finds a recipe's tokenizer and the settings that lie beside it, fetching them from the hub if need be."""

from __future__ import annotations

import codecs
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildsys.errors import BuildError
from buildsys.recipe.model_file import cannot_fetch, hub_file
from buildsys.recipe.options import HubFile, HubFolder, Recipe

TOKENIZER = "tokenizer.json"
_COMMON = (TOKENIZER, "tokenizer_config.json", "special_tokens_map.json", "config.json")
_SENTENCE_TRANSFORMERS = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
FILES = {
    "generate": (*_COMMON, "generation_config.json", "genai_config.json", "chat_template.jinja"),
    "embed": (*_COMMON, *_SENTENCE_TRANSFORMERS, "1_Pooling/config.json"),
    "rerank": (*_COMMON, *_SENTENCE_TRANSFORMERS),
}
_MOST_BYTES = 256 << 20


@dataclass(frozen=True)
class TokenizerFiles:
    folder: Path
    texts: Mapping[str, str]  # of those that exist, by name

    @staticmethod
    def read(folder: Path, names: Collection[str]) -> TokenizerFiles:
        return TokenizerFiles(folder, {name: _read_text(folder / name) for name in names if (folder / name).is_file()})

    def parsed(self, name: str, kind: type = dict) -> Any:
        """Empty for a file that is not there."""
        try:
            value = json.loads(self.texts[name]) if name in self.texts else kind()
        except (ValueError, RecursionError) as error:
            raise BuildError(f"{self.folder / name} is not valid JSON: {error}") from None
        if not isinstance(value, kind):
            raise BuildError(f"{self.folder / name} must hold a JSON {'object' if kind is dict else 'array'}")
        return value


def tokenizer_source(recipe: Recipe) -> Path | HubFolder:
    """By default the model's repository or folder. Optimum keeps the model one level down, in onnx/."""
    if recipe.tokenizer:
        return recipe.tokenizer
    if isinstance(recipe.model, HubFile):
        return HubFolder(recipe.model.repository, recipe.model.revision)
    folder = recipe.model.absolute().parent
    return folder.parent if folder.name == "onnx" and not (folder / TOKENIZER).exists() else folder


def locate_tokenizer(source: Path | HubFolder, names: Collection[str], *, all_exist: bool) -> Path:
    """The folder. If the files are known to exist and are cached, no network is used."""
    if isinstance(source, Path):
        return source.parent if source.name == TOKENIZER else source
    if all_exist:
        paths = {name: hub_file(source.repository, name, source.revision) for name in names}
        return paths[TOKENIZER].parent
    import huggingface_hub.utils

    try:
        with huggingface_hub.utils.disable_progress_bars():  # type: ignore[attr-defined]
            return Path(
                huggingface_hub.snapshot_download(source.repository, revision=source.revision, allow_patterns=[*names])
            )
    except Exception as error:
        raise cannot_fetch(source.repository, TOKENIZER, error) from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(min(path.stat().st_size, _MOST_BYTES) + 1)
        if len(data) > _MOST_BYTES:
            raise BuildError(f"{path} has more than {_MOST_BYTES} bytes")
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        raise BuildError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
