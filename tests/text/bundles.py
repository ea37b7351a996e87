"""Tiny models with a task, and a tokenizer that has a token for each byte."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
from buildsys_runtime.text.tokenizer import Tokenizer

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
_CACHE = "float[batch, 2, past, 16]"
# It has no causal mask, so it is right only for a token at a time, or for the last of several: it has one layer.
DECODER = Case(
    f"""(int64[batch, seq] input_ids, int64[batch, seq] position_ids, {_CACHE} past_k, {_CACHE} past_v)
        => (float[batch, seq, {VOCABULARY}] logits, float[batch, 2, all, 16] k, float[batch, 2, all, 16] v) {{
          word = Gather(words, input_ids)  place = Gather(places, position_ids)  x = Add(word, place)
          head = Unsqueeze(x, one)  q = MatMul(head, wq)  new_k = MatMul(head, wk)  new_v = MatMul(head, wv)
          k = Concat<axis = 2>(past_k, new_k)  v = Concat<axis = 2>(past_v, new_v)
          kt = Transpose<perm = [0, 1, 3, 2]>(k)  scores = MatMul(q, kt)  p = Softmax(scores)  seen = MatMul(p, v)
          flat = ReduceSum<keepdims = 0>(seen, one)  h = Add(flat, x)  logits = MatMul(h, wo)
        }}""",
    {"one": np.array([1])},
)
LONGEST = 96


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


def sentencepiece():
    """A tokenizer like Llama 2's: it has the pieces 256 to 258, and spells all else in bytes."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁": 256, "a": 257, "▁a": 258}
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    first_space = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    decoder = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, first_space]}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [["▁", "a"]], "byte_fallback": True}
    return Tokenizer(json.dumps({"version": "1.0", "added_tokens": [], "decoder": decoder, "model": model}).encode())


def write_encoder(folder, task, settings="dims: {batch: {max: 16}, seq: {min: 1, max: 40}}"):
    """Returns the recipe."""
    write_tokenizer(folder, wraps=True)
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    onnx.save((EMBEDDER if task == "embed" else RERANKER).model(), folder / "net.onnx")
    (folder / f"{task}.yaml").write_text(f"model: net.onnx\ntask: {task}\n{settings}\n")
    return folder / f"{task}.yaml"


def decoder_case(seed):
    random = np.random.default_rng(seed)
    shapes = {"words": (VOCABULARY, 16), "places": (LONGEST, 16), "wo": (16, VOCABULARY)}
    shapes |= dict.fromkeys(("wq", "wk", "wv"), (2, 16, 16))
    weights = {name: random.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    return replace(DECODER, weights=DECODER.weights | weights)


def write_decoder(folder, seed=0):
    """Returns the recipe."""
    write_tokenizer(folder)
    onnx.save(decoder_case(seed).model(), folder / "decoder.onnx")
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": LONGEST}))
    (folder / "generate.yaml").write_text("model: decoder.onnx\ntask: generate\nstate: {k: past_k, v: past_v}\n")
    return folder / "generate.yaml"


def greedy(prompt, count, seed=0):
    """The tokens that follow, and their log-probabilities. Each comes from a run over the whole sequence."""
    session = onnxruntime.InferenceSession(decoder_case(seed).model().SerializeToString())
    tokens, logprobs, empty = list(prompt), [], np.zeros((1, 2, 0, 16), np.float32)
    for _ in range(count):
        given = {"input_ids": np.array([tokens]), "position_ids": np.arange(len(tokens))[None]}
        logits = session.run(["logits"], given | {"past_k": empty, "past_v": empty})[0][0, -1]
        tokens.append(int(logits.argmax()))
        logprobs.append(logits.max() - np.logaddexp.reduce(logits))
    return tokens[len(prompt) :], logprobs


def text_of(tokens):
    return bytes(token for token in tokens if token < START).decode(errors="replace")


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
