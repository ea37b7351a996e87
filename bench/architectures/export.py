"""Writes FOLDER/CASE/model.onnx, and inputs of two shapes. It needs the exporters, and nothing of buildsys.

The networks are the libraries' own classes, two layers deep and narrow, with seeded random weights.
"""

from __future__ import annotations

import importlib
import shutil
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from bench.architectures.classical import export_classical

Feed = dict[str, Any]
SHAPES = ((1, 9), (3, 17))  # the batch, and what sets the other dynamic axes
TRACED = (2, 12)
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WIDTHS = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _WIDTHS | {"vocab_size": 512, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512}
_TWO_STACKS = {"vocab_size": 512, "d_model": 64, "pad_token_id": 1, "decoder_start_token_id": 2} | {
    f"{stack}_{key}": size
    for stack in ("encoder", "decoder")
    for key, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 128))
}
_PATCHES = _WIDTHS | {"image_size": 32, "patch_size": 8}
_CONFIGS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "mpnet", "albert", "electra", "gpt_neox"), _TEXT),
    **dict.fromkeys(("llama", "qwen2", "qwen3"), _DECODER),
    "phi3": _DECODER | {"original_max_position_embeddings": 512},
    **dict.fromkeys(("bart", "marian"), _TWO_STACKS),
    **dict.fromkeys(("vit", "dinov2"), _PATCHES),
    "distilbert": {"vocab_size": 512, "dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 4},
    "deberta-v2": _TEXT | {"relative_attention": True, "position_buckets": 32, "pos_att_type": ["p2c", "c2p"]},
    "modernbert": _TEXT | {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2},
    "t5": {"vocab_size": 512, "d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4},
    "gpt2": {"vocab_size": 512, "n_embd": 64, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 2},
    "bloom": {"vocab_size": 512, "hidden_size": 64, "n_layer": 2, "n_head": 4},
    "gemma2": _DECODER | {"sliding_window": 8, "query_pre_attn_scalar": 16},
    "mixtral": _DECODER | {"num_local_experts": 4},
    "qwen3_moe": _DECODER | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "resnet": {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]},
    "convnext": {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "mobilenet_v2": {"depth_multiplier": 0.25, "initializer_range": 0.3},
    "swin": {"image_size": 32, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4},
    "segformer": {"hidden_sizes": [8, 16, 20, 32], "depths": [1, 1, 1, 1]},
    "wav2vec2": _WIDTHS | {"conv_dim": [16] * 3, "conv_stride": [5, 2, 2], "conv_kernel": [10, 3, 3]},
    "whisper": _TWO_STACKS | {"max_source_positions": 50, "bos_token_id": 0, "eos_token_id": 2},
    "clip": {"text_config": _TEXT, "vision_config": _PATCHES, "projection_dim": 32},
}


def _transformer(name: str, head: str = "AutoModel", **changes: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(name, **_CONFIGS[name] | changes)
    options = {"experts_implementation": "batched_mm"} if hasattr(config, "num_experts_per_tok") else {}
    return getattr(transformers, head).from_config(config, **options).eval()


def _tokens(batch: int, length: int) -> Feed:
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, length - 2 :] = 0
    return {"input_ids": torch.randint(3, 500, (batch, length)), "attention_mask": mask}


class _Network(torch.nn.Module):
    """`axes` names the dynamic axes of each input."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.feed: Callable[[int, int], Feed] = _tokens
        self.axes = {key: {0: "batch", 1: "length"} for key in ("input_ids", "attention_mask")}
        self.options: dict[str, Any] = {}
        if name in ("unet", "vae"):
            self._diffusion(name)
        elif name == "lstm":
            self.inner = torch.nn.LSTM(16, 32, 2, batch_first=True, bidirectional=True)
            self._takes("input", lambda n: (n, 16), {1: "length"})
        else:
            self._from_transformers(name)

    def _takes(self, key: str, shape: Callable[[int], tuple[int, ...]], axes: dict[int, str]) -> None:
        self.feed, self.axes = lambda batch, n: {key: torch.randn(batch, *shape(n))}, {key: {0: "batch"} | axes}

    def _from_transformers(self, name: str) -> None:
        is_decoder = "num_key_value_heads" in _CONFIGS[name] or name == "gpt2"
        self.inner = _transformer(name, "AutoModelForCausalLM" if is_decoder else "AutoModel")
        self.options = {"use_cache": False} if is_decoder else {}
        self.inner = self.inner.encoder if name in ("t5", "whisper") else self.inner
        if name in ("resnet", "convnext", "segformer"):
            self._takes("pixel_values", lambda n: (3, 32 + 4 * n, 64), {2: "height", 3: "width"})
        elif name in ("vit", "dinov2", "swin", "mobilenet_v2"):
            self._takes("pixel_values", lambda n: (3, 32, 32), {})
        elif name == "wav2vec2":
            self._takes("input_values", lambda n: (100 * n,), {1: "samples"})
        elif name == "whisper":
            self._takes("input_features", lambda n: (80, 100), {})
        elif name == "clip":
            self.feed = lambda batch, n: _tokens(batch, n) | {"pixel_values": torch.randn(batch + 1, 3, 32, 32)}
            self.axes["pixel_values"] = {0: "images"}

    def _diffusion(self, name: str) -> None:
        diffusers = importlib.import_module("diffusers")
        sizes = {"block_out_channels": (32, 64), "layers_per_block": 1}
        if name == "vae":
            blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
            self.inner = diffusers.AutoencoderKL(**sizes, **blocks).decoder
            return self._takes("sample", lambda n: (4, n + 3, 8), {2: "height", 3: "width"})
        blocks = {
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        }
        self.inner = diffusers.UNet2DConditionModel(**sizes, **blocks, cross_attention_dim=32, attention_head_dim=2)
        self.feed = lambda batch, n: {
            "sample": torch.randn(batch, 4, 8, 8),
            "timestep": torch.rand(batch) * 100,
            "encoder_hidden_states": torch.randn(batch, n, 32),
        }
        self.axes = {key: {0: "batch"} for key in self.feed(1, 1)}
        self.axes["encoder_hidden_states"][1] = "length"

    def forward(self, *tensors: Any) -> Any:
        result = self.inner(**dict(zip(self.axes, tensors, strict=True)), **self.options)
        return result if isinstance(result, torch.Tensor) else result[0]


def _pytorch(name: str, path: Path, dynamo: bool = False, is_fixed: bool = False) -> list[Feed]:
    network = _Network(name).eval()
    options: dict[str, Any] = {"dynamic_axes": network.axes, "opset_version": 17}
    if dynamo:
        options = {"dynamic_shapes": (tuple(network.axes.values()),), "verbose": False}
    options = {key: each for key, each in options.items() if not (is_fixed and key.startswith("dynamic"))}
    example = tuple(network.feed(*TRACED).values())
    torch.onnx.export(network, example, path, input_names=list(network.axes), dynamo=dynamo, **options)
    return [network.feed(*shape) for shape in ((TRACED, TRACED) if is_fixed else SHAPES)]


def _optimiser(name: str, path: Path) -> list[Feed]:
    runtime, feeds = importlib.import_module("onnxruntime"), _pytorch(name, path)
    if name == "mobilenet_v2":
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(path)
        runtime.InferenceSession(path.read_bytes(), options)
    else:
        # ONNX Runtime has no CPU kernels for most of what it makes of diffusion models.
        shutil.copy(path, path.with_name("original.onnx"))
        optimizer = importlib.import_module("onnxruntime.transformers.optimizer")
        optimizer.optimize_model(str(path), name, opt_level=0).save_model_to_file(str(path))
    return feeds


def _text_feeds(path: Path, config: Any) -> list[Feed]:
    """A prompt with an empty cache, and a step of a batch with a full one."""
    inputs, feeds = onnx.load(path, load_external_data=False).graph.input, []
    has_cache = any("past" in each.name for each in inputs)
    for batch, length in SHAPES:
        past = length - 1 if has_cache and batch > 1 else 0
        ids = _tokens(batch, length - past)["input_ids"]
        known = {"input_ids": ids, "decoder_input_ids": ids[:, :3], "token_type_ids": 0 * ids}
        known["attention_mask"] = _tokens(batch, length)["attention_mask"] | has_cache
        known["position_ids"] = torch.arange(past, length).repeat(batch, 1)
        for each in (each for each in inputs if each.name not in known):
            _, heads, _, width = (axis.dim_value for axis in each.type.tensor_type.shape.dim)
            room = config.sliding_window if "sliding" in each.type.tensor_type.shape.dim[2].dim_param else past
            known[each.name] = torch.randn(batch, heads, room, width or config.head_dim)
        feeds.append({each.name: known[each.name] for each in inputs})
    return feeds


def _optimum(name: str, path: Path) -> list[Feed]:
    head, task = "AutoModelForCausalLM", "text-generation-with-past"
    if name in ("electra", "xlm-roberta"):
        head, task = "AutoModelForSequenceClassification", "text-classification"
    elif name in ("bart", "marian"):
        head, task = "AutoModelForSeq2SeqLM", "text2text-generation"
    model, exporter = _transformer(name, head), importlib.import_module("optimum.exporters.onnx")
    exporter.onnx_export_from_model(model, path.parent, task=task, monolith="Seq2Seq" in head, do_validation=False)
    return _text_feeds(path, model.config)


def _genai(name: str, path: Path) -> list[Feed]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    model = _transformer(name, "AutoModelForCausalLM", vocab_size=len(tokenizer))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        precision = "fp32" if name in ("llama", "gemma2") else "int4"
        options = ["-i", folder, "-o", str(path.parent), "-p", precision, "-e", "cpu", "-c", f"{folder}/cache"]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        subprocess.run([*builder, *options, "--extra_options", "hf_token=false"], check=True)
    return _text_feeds(path, model.config)


_SOURCES: dict[str, Callable[[str, Path], list[Feed]]] = {
    "torchscript": _pytorch,
    "dynamo": lambda name, path: _pytorch(name, path, dynamo=True),
    "fixed-torchscript": lambda name, path: _pytorch(name, path, is_fixed=True),
    "fixed-dynamo": lambda name, path: _pytorch(name, path, dynamo=True, is_fixed=True),
    "optimum": _optimum,
    "genai": _genai,
    "optimiser": _optimiser,
    "classical": export_classical,
}


def main(root: str, *cases: str) -> None:
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    for case in cases:
        source, name = case.split("/")
        (folder := Path(root, case)).mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        try:
            for number, feed in enumerate(_SOURCES[source](name, folder / "model.onnx")):
                np.savez(folder / f"input{number}.npz", **feed)
        except Exception:
            (folder / "export.log").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
