"""Puts a task and its tokenizer into a bundle."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

from buildsys.bundle.archive import Archive
from buildsys.errors import BuildError
from buildsys.recipe.options import Interface
from buildsys.recipe.text_settings import text_settings, tokenizer_spec
from buildsys.recipe.tokenizer_files import TOKENIZER, TokenizerFiles


class Text:
    def __init__(self, interface: Interface, files: TokenizerFiles) -> None:
        assert interface.task
        self._interface = interface
        self._settings = text_settings(interface.task, files) if TOKENIZER in files.texts else {}
        self._tokenizer = tokenizer_spec(files).encode() if TOKENIZER in files.texts else b""

    def add_to(self, archive: Archive, entry: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the keys that the entry point's manifest gains."""
        text = dict(self._settings)
        if self._interface.task != "generate":
            text |= self._encoder(entry)
        if self._tokenizer:
            sha256 = hashlib.sha256(self._tokenizer).hexdigest()
            text["tokenizer"] = {"file": f"tokenizers/{sha256[:32]}.json", "sha256": sha256}
            if text["tokenizer"]["file"] not in archive.files:
                archive.add(text["tokenizer"]["file"], self._tokenizer)
        return {"task": self._interface.task, "text": text}

    def _encoder(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        shapes = {tensor["name"]: tensor["shape"] for tensor in entry["inputs"]}
        inputs = self._interface.find_token_inputs(shapes)
        if unfilled := [name for name in shapes if name not in inputs.values()]:
            raise BuildError(f"a tokenizer cannot fill the input {unfilled[0]!r}: give its role in `token_inputs`")
        length = shapes[inputs["ids"]][-1]
        most = entry["dims"][length]["max"] if length in entry["dims"] else length
        is_chosen = length in self._interface.dims and self._interface.dims[length].max
        return {
            "inputs": inputs,
            "pooling": self._interface.pooling,
            "normalize": bool(self._interface.normalize),
            "max_length": most if is_chosen else min(most, self._settings.get("max_length") or most),
        }
