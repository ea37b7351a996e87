"""Tiny models with a task, and a tokenizer that has a token for each byte."""

import json

import numpy as np
import onnx

import buildsys
from tests.support import Case

START, END, PAD = 256, 257, 258
VOCABULARY = 259
CHAT = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}{{ bos_token }}assistant:"
_TOKENS = "int64[batch, seq] input_ids, int64[batch, seq] attention_mask, int64[batch, seq] token_type_ids"
_HIDDEN = "word = Gather(words, input_ids)  kind = Gather(kinds, token_type_ids)  x = Add(word, kind)  h = Tanh(x)"
_TABLES = {"words": (VOCABULARY, 8), "kinds": (2, 8)}
EMBEDDER = Case(f"({_TOKENS}) => (float[batch, seq, 8] h) {{ {_HIDDEN} }}", _TABLES)
RERANKER = Case(
    f"""({_TOKENS}) => (float[batch, 1] y) {{
          {_HIDDEN}  real = Cast<to = 1>(attention_mask)  weight = Unsqueeze(real, two)  kept = Mul(h, weight)
          total = ReduceSum<keepdims = 0>(kept, one)  y = MatMul(total, w)
        }}""",
    _TABLES | {"w": (8, 1), "one": np.array([1]), "two": np.array([2])},
)


def write_tokenizer(folder, wraps=False):
    """`wraps` puts each text between a start and an end token."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    vocabulary = {chr(byte if byte in shown else 256 + hidden.index(byte)): byte for byte in range(256)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": text} | flags for n, text in enumerate(("<s>", "</s>", "<pad>"), START)],
        "pre_tokenizer": level,
        "decoder": level,
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", START], "sep": ["</s>", END]} if wraps else None,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "pad_token": "<pad>", "chat_template": CHAT}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_encoder(folder, task, settings="dims: {batch: {max: 16}, seq: {min: 1, max: 40}}"):
    """Returns the recipe."""
    write_tokenizer(folder, wraps=True)
    onnx.save((EMBEDDER if task == "embed" else RERANKER).model(), folder / "net.onnx")
    (folder / f"{task}.yaml").write_text(f"model: net.onnx\ntask: {task}\n{settings}\n")
    return folder / f"{task}.yaml"


def build(recipe):
    return buildsys.build(recipe, recipe.with_suffix(".bundle"))


def _alone(case, first, second=None):
    ids = [START, *first, END] + ([] if second is None else [*second, END])
    types = np.arange(len(ids)) > len(first) + 1
    inputs = {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": types}
    (result,) = case.expected({name: np.array([row], np.int64) for name, row in inputs.items()}).values()
    return result[0]


def vector_of(text):
    mean = _alone(EMBEDDER, text.encode()).mean(0)
    return mean / np.linalg.norm(mean)


def score_of(query, document):
    return 1 / (1 + np.exp(-_alone(RERANKER, query.encode(), document.encode())[0]))
