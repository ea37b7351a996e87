"""The peers of `bench.generation` and `bench.encoding`, which need an environment of their own, with PyTorch.

That environment's Python runs this file. It reads a call on each line, and answers each with a line of JSON.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any, Self


class Peer:
    """Calls the functions of this file in another Python."""

    def __init__(self, python: str, threads: int = 1) -> None:
        pipes, environment = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE), {"OMP_NUM_THREADS": str(threads)}
        self.process = subprocess.Popen([python, "-P", __file__], env=os.environ | environment, **pipes)

    def call(self, function: str, *arguments: object) -> Any:
        self.process.stdin.write(json.dumps([function, *arguments], default=str).encode() + b"\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.communicate()


def _threads() -> int:
    return int(os.environ["OMP_NUM_THREADS"])


def greedy(repository: str, prompts: list[Any], count: int) -> list[str]:
    """A prompt is text or chat messages."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    has_encoder = transformers.AutoConfig.from_pretrained(repository).is_encoder_decoder
    loader = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model, texts = loader.from_pretrained(repository, dtype=torch.float32), []
    for prompt in prompts:
        if isinstance(prompt, str):
            inputs = tokenizer(prompt, return_tensors="pt")
        else:
            inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0]
        new = tokens[0 if has_encoder else inputs["input_ids"].shape[1] :]
        texts.append(tokenizer.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False))
    return texts


def write_gguf(repository: str, path: str) -> None:
    """A Llama with a byte-level tokenizer, in fp32, for llama.cpp."""
    import gguf
    import torch
    import transformers
    from huggingface_hub import hf_hub_download

    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    pieces = json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(pieces["vocab"], key=pieces["vocab"].get))
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in pieces["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # It rotates neighbours, where transformers rotates halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_genai(repository: str, folder: str) -> None:
    from huggingface_hub.constants import HF_HUB_CACHE

    builder = (sys.executable, "-m", "onnxruntime_genai.models.builder", "--extra_options", "hf_token=false")
    subprocess.run(
        [*builder, "-m", repository, "-p", "fp32", "-e", "cpu", "-c", HF_HUB_CACHE, "-o", folder], check=True
    )


@cache
def _genai(folder: str) -> Any:
    import onnxruntime_genai as genai

    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": _threads()}}}}))
    return genai.Model(config)


def genai_tokens(folder: str, prompts: list[list[int]], count: int) -> list[list[int]]:
    """It has no server, so it gets its clients' prompts as one batch."""
    import onnxruntime_genai as genai

    model, length = _genai(folder), len(prompts[0]) + count
    settings = genai.GeneratorParams(model)
    settings.set_search_options(batch_size=len(prompts), min_length=length, max_length=length, do_sample=False)
    generator = genai.Generator(model, settings)
    generator.append_tokens(prompts)
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(row)[len(prompts[0]) :].tolist() for row in range(len(prompts))]


def export_encoder(repository: str, path: str, is_reranker: bool) -> None:
    import torch
    import transformers

    loader = transformers.AutoModelForSequenceClassification if is_reranker else transformers.AutoModel
    model, tokenizer = loader.from_pretrained(repository).eval(), transformers.AutoTokenizer.from_pretrained(repository)
    inputs = dict(tokenizer(["an example with some words", "another"], padding=True, return_tensors="pt"))
    axes = {name: {0: "batch", 1: "seq"} for name in inputs}
    output = "logits" if is_reranker else "last_hidden_state"
    torch.onnx.export(model, (), path, kwargs=inputs, output_names=[output], dynamic_shapes=axes, verbose=False)


@cache
def _embedder(repository: str, backend: str) -> Any:
    import onnxruntime
    from sentence_transformers import SentenceTransformer

    session = onnxruntime.SessionOptions()
    session.intra_op_num_threads = _threads()
    settings = {"session_options": session, "export": True} if backend == "onnx" else {}
    return SentenceTransformer(repository, device="cpu", backend=backend, model_kwargs=settings)


def embed(repository: str, texts: list[str]) -> list[list[float]]:
    return _embedder(repository, "torch").encode(texts, batch_size=1).tolist()


def embed_in_batches(repository: str, backend: str, texts: list[str]) -> None:
    _embedder(repository, backend).encode(texts)


def rerank(repository: str, query: str, documents: list[str]) -> list[float]:
    from sentence_transformers import CrossEncoder

    return CrossEncoder(repository, device="cpu").predict([(query, each) for each in documents], batch_size=1).tolist()


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The libraries print their progress.
    for line in sys.stdin:
        name, *given = json.loads(line)
        print(json.dumps(globals()[name](*given)), file=answers, flush=True)
