"""The PyTorch side of `bench.padding`. For each line, `export` or a batch size, it prints the milliseconds taken."""

from __future__ import annotations

import json
import sys
import time
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

FOLDER = Path(sys.argv[1])


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner = transformers.BertModel(transformers.BertConfig()).half().float()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return self.inner(input_ids=input_ids, attention_mask=attention_mask)[0]


def export() -> None:
    torch.manual_seed(0)
    model, ids = Encoder().eval(), torch.ones(2, 16, dtype=torch.int64)
    model.inner.save_pretrained(FOLDER / "peer")
    axes = [{0: "batch", 1: "length"}] * 2
    torch.onnx.export(
        model, (ids, ids.clone()), FOLDER / "bert.onnx", dynamic_shapes=axes, output_names=["last_hidden_state"]
    )


@cache
def peer() -> tuple[Any, list[str]]:
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(FOLDER / "tokenizer.json"), pad_token="[PAD]")
    tokenizer.save_pretrained(FOLDER / "peer")
    model = import_module("sentence_transformers").SentenceTransformer(str(FOLDER / "peer"))
    return model.half() if torch.cuda.is_available() else model, json.loads((FOLDER / "texts.json").read_text())


def answer(line: str) -> float:
    if line == "export":
        export()
        return 0
    (model, texts), start = peer(), time.perf_counter()
    vectors = model.encode(texts, batch_size=int(line), normalize_embeddings=True)
    seconds = time.perf_counter() - start
    np.save(FOLDER / "vectors.npy", vectors)
    return seconds * 1e3


if __name__ == "__main__":
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            taken = answer(line.strip())
        print(taken, flush=True)
