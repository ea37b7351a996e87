"""Calibrates MiniLM to int8 on one text, and compares its sentence embeddings of another with those of fp32."""

from __future__ import annotations

import re
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import buildsys_runtime
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Tokenizer

import buildsys
from bench import ROOT
from buildsys.recipe.loader import load_recipe

RECIPE = ROOT / "recipes" / "minilm.yaml"
LEAST_COSINE = 0.99


def sentences(text: str, count: int) -> list[str]:
    found = re.findall(r"\b[A-Z][a-z]*(?:,? [\w'-]+){4,40}\.", " ".join(text.split()))
    return found[:: max(1, len(found) // count)][:count]


def encode(tokenizer: CompiledTokenizer, sentence: str) -> dict[str, np.ndarray]:
    ids = np.array([tokenizer.encode(sentence).ids], np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def main() -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(load_recipe(RECIPE).model.repository, "tokenizer.json"))
    tokenizer.padding = None
    tokenizer = tokenizer.compile()
    seen = sentences(" ".join(topics.values()), 64)  # Python's reference manual
    unseen = sentences(" ".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md"))), 200)
    embeddings = []
    with tempfile.TemporaryDirectory() as folder:
        for number, sentence in enumerate(seen):
            np.savez(Path(folder, f"{number}.npz"), **encode(tokenizer, sentence))
        for precision in ("fp32", "int8"):
            recipe = Path(folder, f"{precision}.yaml")
            recipe.write_text(f"{{extends: '{RECIPE}', target: cpu, precision: {precision}, samples: '*.npz'}}")
            with buildsys_runtime.load(buildsys.build(recipe, Path(folder, precision))) as model:
                means = np.array(
                    [model.run(encode(tokenizer, each))["last_hidden_state"][0].mean(0) for each in unseen]
                )
            embeddings.append(means / np.linalg.norm(means, axis=1, keepdims=True))
    cosines = (embeddings[0] * embeddings[1]).sum(1)
    print(f"Calibrated on {len(seen)} sentences; on {len(unseen)} others, the cosine with fp32 is")
    print(f"{cosines.mean():.4f} on average, and {cosines.min():.4f} at the least")
    sys.exit(0 if cosines.min() >= LEAST_COSINE else 1)


if __name__ == "__main__":
    main()
