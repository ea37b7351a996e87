"""Small decoders, spelled as exporters spell them, and the check of an engine's answers against ONNX Runtime."""

import queue

import numpy as np
import onnx
from buildsys_runtime.engine import MOST_LOGPROBS

import buildsys
from buildsys.recipe.loader import load_recipe
from buildsys.running.opening import open_bundle
from buildsys.verification.decoding import Continuation, ReferenceDecoder, listed_logits
from fuzz.devices import is_emulated
from tests.cases import integers, number
from tests.support import Case

VOCABULARY, WIDTH, KV_HEADS, GROUP, DEPTH = 200, 64, 2, 3, 32
POISON = VOCABULARY - 1  # Its embedding is NaN.

_CACHE = f"float[batch, {KV_HEADS}, past, {DEPTH}]"
_START = """
    x0 = Gather(words, input_ids)
    places = Cast<to = 1>(position_ids)  column = Unsqueeze(places, angle_axes)  angles = Mul(column, frequencies)
    cosine = Cos(angles)  sine = Sin(angles)
    lengths = Shape(attention_mask)  total = Gather(lengths, step)  keys = Range(zero, total, step)
    rows = Unsqueeze(position_ids, score_axes)  distance = Sub(rows, keys)  is_earlier = GreaterOrEqual(distance, zero)
    given = Cast<to = 9>(attention_mask)  is_real = Unsqueeze(given, mask_axes)  is_causal = And(is_earlier, is_real)
    is_near = Less(distance, window)  is_seen = And(is_causal, is_near)  bias = Where(is_seen, nothing, lowest)
"""
_HEADS = """
    {0}_flat# = MatMul(n#, w{0}#)  {0}_split# = Reshape({0}_flat#, heads)
    {0}_normed# = RMSNormalization({0}_split#, positive_head)  {0}_heads# = Transpose<perm = [0, 2, 1, 3]>({0}_normed#)
    {0}_low#, {0}_high# = Split<axis = 3, num_outputs = 2>({0}_heads#)  {0}_minus# = Neg({0}_high#)
    {0}_swapped# = Concat<axis = 3>({0}_minus#, {0}_low#)  {0}_across# = Mul({0}_swapped#, sine)
    {0}_along# = Mul({0}_heads#, cosine)  {0}# = Add({0}_along#, {0}_across#)
"""
_LAYER = f"""
    n# = RMSNormalization(x#, positive_width)  {_HEADS.format("q")}  {_HEADS.format("k")}
    v_flat# = MatMul(n#, wv#)  v_split# = Reshape(v_flat#, heads)  v# = Transpose<perm = [0, 2, 1, 3]>(v_split#)
    "present.#.key" = Concat<axis = 2>("past_key_values.#.key", k#)
    "present.#.value" = Concat<axis = 2>("past_key_values.#.value", v#)
    grouped# = Reshape(q#, groups)  keys# = Unsqueeze("present.#.key", two)  values# = Unsqueeze("present.#.value", two)
    turned# = Transpose<perm = [0, 1, 2, 4, 3]>(keys#)  raw# = MatMul(grouped#, turned#)  scaled# = Mul(raw#, scale)
    WEIGHTS
    seen# = MatMul(p#, values#)  tokens# = Transpose<perm = [0, 3, 1, 2, 4]>(seen#)  joined# = Reshape(tokens#, flat)
    o# = MatMul(joined#, wo#)  r# = Add(x#, o#)
    CROSSING
    m# = RMSNormalization(s#, positive_width)  gate# = MatMul(m#, wg#)  open# = Sigmoid(gate#)  up# = MatMul(m#, wu#)
    h# = Mul(open#, up#)  down# = MatMul(h#, wd#)  x$ = Add(s#, down#)
"""
SOFTMAX = "masked# = Add(scaled#, bias)  p# = Softmax(masked#)"
SOFT_CAP = "capped# = Tanh(scaled#)  masked# = Add(capped#, bias)  p# = Softmax(masked#)"
SINKS = """masked# = Add(scaled#, bias)  outer# = Shape<end = 4>(masked#)  shape# = Concat<axis = 0>(outer#, one)
    sink# = Expand(sinks, shape#)  both# = Concat<axis = 4>(masked#, sink#)  all# = Softmax(both#)
    p# = Slice(all#, start, last, last)"""
_CROSSING = """
    cq# = MatMul(r#, wcq#)  ck# = MatMul(encoder_hidden_states, wck#)  cv# = MatMul(encoder_hidden_states, wcv#)
    ct# = Transpose<perm = [0, 2, 1]>(ck#)  cs# = MatMul(cq#, ct#)  scaled_cs# = Mul(cs#, scale)
    cp# = Softmax(scaled_cs#)  co# = MatMul(cp#, cv#)  s# = Add(r#, co#)
"""
# As Optimum merges two graphs: only the first step projects the source, and later ones give empty placeholders.
_PROJECTED = "ck# = MatMul(encoder_hidden_states, wck#)  cv# = MatMul(encoder_hidden_states, wcv#)"
_MERGED = """ck#, cv#, "present.#.encoder.key", "present.#.encoder.value" = If(use_cache_branch) <
    then_branch = later () => (float[] a, float[] b, float[] c, float[] d) {
      a = Identity("past_key_values.#.encoder.key")  b = Identity("past_key_values.#.encoder.value")
      c = Identity(placeholder)  d = Identity(placeholder) },
    else_branch = first () => (float[] e, float[] f, float[] g, float[] h) {
      e = MatMul(encoder_hidden_states, wck#)  f = MatMul(encoder_hidden_states, wcv#)
      g = Identity(e)  h = Identity(f) }>"""
ENCODER = Case(
    f"""(int64[batch, source] input_ids) => (float[batch, source, {WIDTH}] y) {{
          x = Gather(words, input_ids)  y = RMSNormalization(x, positive)
        }}""",
    {"words": (VOCABULARY, WIDTH), "positive": (WIDTH,)},
    opset=23,
)


def decoder(weights=SOFTMAX, window=10**6, layers=2, has_encoder=False, is_merged=False, change=("", "")):
    """Grouped heads with norms and a rotary embedding, and a gated unit. `change` replaces a piece of the text."""
    layer = _LAYER.replace("WEIGHTS", weights).replace("CROSSING", _CROSSING if has_encoder else "s# = Identity(r#)")
    cached = [f"{n}.{kind}" for n in range(layers) for kind in ("key", "value")]
    inputs = ["int64[batch, seq] input_ids", "int64[batch, seq] position_ids", "int64[batch, all] attention_mask"]
    inputs += [f'{_CACHE} "past_key_values.{name}"' for name in cached]
    inputs += [f"float[batch, source, {WIDTH}] encoder_hidden_states"] * has_encoder
    outputs = [f"float[batch, seq, {VOCABULARY}] logits"]
    outputs += [f'{_CACHE.replace("past", "all")} "present.{name}"' for name in cached]
    if is_merged:
        layer, crossing = layer.replace(_PROJECTED, _MERGED), [name.replace(".", ".encoder.") for name in cached]
        inputs += [
            "bool[1] use_cache_branch",
            *(f'float[batch, seen, {WIDTH}] "past_key_values.{x}"' for x in crossing),
        ]
        outputs += [f'float[a, b, {WIDTH}] "present.{name}"' for name in crossing]
    body = "".join(layer.replace(*change).replace("#", str(n)).replace("$", str(n + 1)) for n in range(layers))
    words = np.random.default_rng(0).standard_normal((VOCABULARY, WIDTH), np.float32)
    words[POISON] = np.nan
    wide, narrow = KV_HEADS * GROUP * DEPTH, KV_HEADS * DEPTH
    shapes = {"wq": (WIDTH, wide), "wk": (WIDTH, narrow), "wv": (WIDTH, narrow), "wo": (wide, WIDTH)}
    shapes |= dict.fromkeys(("wg", "wu", "wd", *("wcq", "wck", "wcv") * has_encoder), (WIDTH, WIDTH))
    lists = {"angle_axes": (1, 3), "score_axes": (1, 2, 4), "mask_axes": (1, 2, 3), "heads": (0, 0, -1, DEPTH)}
    lists |= {"groups": (0, KV_HEADS, GROUP, -1, DEPTH), "flat": (0, 0, -1)}
    lists |= {"start": (0,), "one": (1,), "two": (2,), "last": (-1,)}
    return Case(
        f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {_START} {body} logits = MatMul(x{layers}, head) }}",
        {f"{name}{n}": shape for name, shape in shapes.items() for n in range(layers)}
        | {name: integers(*each) for name, each in lists.items()}
        | {"zero": np.array(0), "step": np.array(1), "window": np.array(window)}
        | {"nothing": number(0), "lowest": number(np.finfo(np.float32).min), "scale": number(DEPTH**-0.5)}
        | {"words": words, "head": (WIDTH, VOCABULARY), "positive_head": (DEPTH,), "positive_width": (WIDTH,)}
        | {"frequencies": np.tile(np.geomspace(1, 1e-3, DEPTH // 2, dtype=np.float32), 2)}
        | {"placeholder": np.zeros((0, 1, WIDTH), np.float32)}
        | {"sinks": np.linspace(-1, 3, KV_HEADS * GROUP, dtype=np.float32).reshape(KV_HEADS, GROUP, 1, 1)},
        opset=23,
    )


class _WithContributed(Case):
    def model(self):
        model = super().model()
        model.opset_import.add(domain="com.microsoft", version=1)
        return model


# As onnxruntime-genai's builder writes it: lengths from the mask, and a name for the depth of a head.
GENAI = _WithContributed(
    f"""(int64[batch, seq] input_ids, int64[batch, all] attention_mask,
         float[batch, 2, past, depth] "past_key_values.0.key", float[batch, 2, past, depth] "past_key_values.0.value")
        => (float[batch, seq, {VOCABULARY}] logits, float[batch, 2, all, depth] "present.0.key",
            float[batch, 2, all, depth] "present.0.value") {{
          counts = ReduceSum(attention_mask, one)  fewer = Sub(counts, one)  last = Cast<to = 6>(fewer)
          lengths = Shape(attention_mask)  length = Gather(lengths, step)  total = Cast<to = 6>(length)
          x = Gather(words, input_ids)  qkv = MatMul(x, w)
          y, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention<
            num_heads = 4, kv_num_heads = 2, do_rotary = 1>(
            qkv, , , "past_key_values.0.key", "past_key_values.0.value", last, total, cosines, sines)
          logits = MatMul(y, head)
        }}""",
    {
        "words": (VOCABULARY, WIDTH),
        "w": (WIDTH, 128),
        "head": (WIDTH, VOCABULARY),
        "one": integers(1),
        "step": np.array(1),
    }
    | dict.fromkeys(("cosines", "sines"), np.cos(np.arange(2048, dtype=np.float32)).reshape(256, 8)),
)


def write_recipe(folder, case, settings="", dims="{batch: {max: 16}, seq: {max: 128}, past: {max: 255}}"):
    onnx.save(case.model(), folder / "decoder.onnx")
    own = f"model: decoder.onnx, task: generate, dims: {dims}"
    text = f"{{{own}, {settings}}}"
    if "encoder_hidden_states" in case.text:
        onnx.save(ENCODER.model(), folder / "encoder.onnx")
        text = f"{{entries: {{decoder: {{{own}}}, encoder: {{model: encoder.onnx}}}}, {settings}}}"
    (folder / "decoder.yaml").write_text(text)
    return folder / "decoder.yaml"


class Generating:
    """A built decoder with its reference."""

    def __init__(self, folder, case, settings="", tolerance=1e-4):
        recipe = write_recipe(folder, case, settings)
        own, *others = load_recipe(recipe).entries
        self.path, self.tolerance = buildsys.build(recipe, folder / "decoder.bundle", lock=False), tolerance
        self.model = open_bundle(self.path, emulate=is_emulated(own.targets[0].arch))
        encoder = next(((each.model, each.interface) for each in others), None)
        self.reference = ReferenceDecoder(own.model, own.interface, encoder)

    def check(self, *continuations):
        for each in continuations:
            assert each.events[-1].finish == "length", each.events[-1]
            actual, expected = listed_logits(each, self.reference.logits(each.prompt, each.tokens, each.source))
            np.testing.assert_allclose(actual, expected, rtol=0, atol=self.tolerance * np.abs(expected).max())


def prompt_of(length, seed=0):
    return np.random.default_rng((seed, length)).integers(0, POISON, length).tolist()


def continued(engine, prompts, sources=None, **options):
    """All at once. An option that is a list has a value for each prompt."""
    started, options = [], {"max_tokens": 3, "top_logprobs": MOST_LOGPROBS} | options
    with engine._changed:  # The engine's thread takes no step until all are queued.
        for n, prompt in enumerate(prompts):
            events, source = queue.SimpleQueue(), sources and np.array(sources[n])
            own = {name: each[n] if isinstance(each, list) else each for name, each in options.items()}
            engine.submit(prompt, events.put, source=source, **own)
            started.append((Continuation(prompt, source, []), events))
    for continuation, events in started:
        while not (continuation.events and continuation.events[-1].finish):
            continuation.events.append(events.get(timeout=300))
    return [each for each, _ in started]
