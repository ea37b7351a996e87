"""Times the generation engine on a GPU, with decoders that transformers defines and random weights.

`--steps` times one decoding step at each batch size, against the time that reading the weights and the cache takes.
`--requests` serves that many requests at once, against the limit that the memory and the tensor cores set for them.
"""

from __future__ import annotations

import gc
import queue
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import buildsys_runtime
import click
import numpy as np
import torch
import transformers
import yaml
from buildsys_runtime.engine import MOST_LOGPROBS, Engine, Event
from filelock import FileLock

from bench import ROOT
from bench.gpu import PRECISIONS, run_command
from bench.method import checked_error, cosine_of
from buildsys.ir.weight_formats import WEIGHT_FORMATS, WeightFormat
from buildsys.passes.tensor.weight_rounding import rounded
from buildsys.tuning.devices import turn_at_the_device

_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    name: kind(**dict(zip(_NAMES, sizes, strict=True)), head_dim=depth, vocab_size=words, tie_word_embeddings=is_tied)
    for name, kind, sizes, depth, words, is_tied in (
        ("qwen3-0.6b", transformers.Qwen3Config, (1024, 3072, 28, 16, 8), 128, 151936, True),
        ("qwen2.5-1.5b", transformers.Qwen2Config, (1536, 8960, 28, 12, 2), 128, 151936, True),
        ("llama-3.2-1b", transformers.LlamaConfig, (2048, 8192, 16, 32, 8), 64, 128256, True),
        ("llama-3.1-8b", transformers.LlamaConfig, (4096, 14336, 32, 32, 8), 128, 128256, False),
    )
}
# With the usual 0.02, random layers this wide amplify fp8's rounding until no output can be checked.
SHAPES["llama-3.1-8b"].initializer_range = 0.01
HALF_FILES = ("llama-3.1-8b",)  # In float32 it would take 32 GB.
# The makers' figures: bytes a second, and operations a second in dense fp16.
CARDS = {"H100": (3.35e12, 989e12), "H200": (4.8e12, 989e12)}
CACHED_TOKENS, TIMED_STEPS, MOST_SEQUENCES = 512, 24, 1024

Request = tuple[list[int], int]  # a prompt, and how many tokens to add


class Exported(torch.nn.Module):
    """With a mask, positions and the cache as inputs, as Optimum gives a decoder."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ids, mask, positions, *past = tensors
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        arguments = {"attention_mask": mask, "position_ids": positions, "past_key_values": cache}
        logits = self.model(ids, **arguments, use_cache=True, logits_to_keep=1).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    def export(self, path: Path) -> None:
        config, tokens = self.model.config, {0: "batch", 1: "seq"}
        names = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
        past = (torch.zeros(2, config.num_key_value_heads, 5, config.head_dim, dtype=self.model.dtype) for _ in names)
        example = (torch.full((2, 3), 100), torch.ones(2, 8).long(), torch.arange(5, 8).repeat(2, 1), *past)
        program = torch.onnx.export(
            self.eval(),
            tuple(each.cuda() for each in example),
            input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{x}" for x in names)],
            output_names=["logits", *(f"present.{x}" for x in names)],
            dynamic_shapes=(
                (tokens, {0: "batch", 1: "past + seq"}, tokens, *({0: "batch", 2: "past"} for _ in names)),
            ),
            verbose=False,
        )
        # The exporter leaves transposed weights as views, which NumPy would write one element at a time.
        for value in program.model.graph.initializers.values():
            if isinstance(view := value.const_value.raw, np.ndarray) and not view.flags.c_contiguous:
                copy = torch.from_numpy(view).cuda().contiguous().cpu().numpy()
                value.const_value = type(value.const_value)(copy, name=value.name)
        program.save(path, external_data=True)


@dataclass(frozen=True)
class Limits:
    """The least seconds that the card needs for a decoder's work. Weight-only formats count as fp16."""

    config: Any
    bandwidth: float
    operations: float
    operand_bytes: int  # of the GEMMs
    cache_bytes: int

    @property
    def layer_weights(self) -> int:
        c = self.config
        columns = 2 * (c.num_attention_heads + c.num_key_value_heads) * c.head_dim + 3 * c.intermediate_size
        return int(c.num_hidden_layers * c.hidden_size * columns)

    @property
    def head_weights(self) -> int:
        return int(self.config.vocab_size * self.config.hidden_size)

    def reading_cache(self, tokens: int) -> float:
        c = self.config
        elements = 2 * tokens * c.num_hidden_layers * c.num_key_value_heads * c.head_dim
        return float(elements * self.cache_bytes / self.bandwidth)

    def step(self, batch: int) -> float:
        weights = self.operand_bytes * (self.layer_weights + self.head_weights)
        return weights / self.bandwidth + self.reading_cache(batch * CACHED_TOKENS)

    def serving(self, requests: Sequence[Request]) -> dict[str, float]:
        """Reading the weights is left out: with this many rows, the GEMMs' arithmetic hides it."""
        c, lengths = self.config, [(len(prompt), new) for prompt, new in requests]
        gemms = sum((given + new - 1) * self.layer_weights + new * self.head_weights for given, new in lengths)
        attention = sum(given**2 for given, _ in lengths) * c.num_hidden_layers * c.num_attention_heads * c.head_dim
        return {
            "GEMMs": self.operand_bytes * gemms / self.operations,  # fp8 has twice the rate
            "the prompts' attention": 2 * attention / self.operations,
            "reading the cache": self.reading_cache(sum(sum(range(given + 1, given + new)) for given, new in lengths)),
        }


def serve(engine: Engine, requests: Sequence[Request], **options: Any) -> tuple[float, list[tuple[float, Event]]]:
    """The seconds that all take, and the last request's events with their times."""
    finished, last = queue.SimpleQueue[Event](), list[tuple[float, Event]]()

    def on_event(event: Event) -> None:
        if event.finish:
            finished.put(event)

    def on_last(event: Event) -> None:
        last.append((time.perf_counter(), event))
        on_event(event)

    start = time.perf_counter()
    for number, (prompt, new) in enumerate(requests, 1):
        engine.submit(prompt, on_last if number == len(requests) else on_event, max_tokens=new, **options)
    for _ in requests:
        if (event := finished.get()).finish != "length":
            raise click.ClickException(f"a request ended with {event.finish}: {event.message}")
    return time.perf_counter() - start, last


def error_of(engine: Engine, module: Any, requests: Sequence[Request], tolerance: tuple[float, float]) -> str:
    """Of the last request's likeliest logits, against the module in float32."""
    events = [event for _, event in serve(engine, requests, top_logprobs=MOST_LOGPROBS)[1]]
    tokens = torch.tensor([[*requests[-1][0], *(each.token for each in events[:-1])]]).cuda()
    rows = module(tokens, logits_to_keep=len(events)).logits[0].double().cpu().numpy()
    pairs = [
        (logprob + np.logaddexp.reduce(row), row[token])
        for event, row in zip(events, rows, strict=True)
        for token, logprob in event.top
    ]
    actual, expected = zip(*pairs, strict=True)
    return f"error {checked_error(actual, expected, *tolerance):.1e}, cosine {cosine_of(actual, expected):.5f}"


def round_weights(module: Any, form: WeightFormat) -> None:
    """As the build does, so that the error is the kernels' own."""
    for layer in (each for each in module.modules() if isinstance(each, torch.nn.Linear)):
        matrix = rounded(layer.weight.cpu().numpy()[None], form)
        fields, scales = (torch.from_numpy(each[0]).to(layer.weight) for each in (matrix.fields, matrix.scales))
        zeros = form.zero_point if matrix.zeros is None else torch.from_numpy(matrix.zeros[0, ..., None]).to(fields)
        layer.weight.copy_(((fields.unflatten(1, (-1, form.block)) - zeros) * scales[..., None]).flatten(1))


def print_kernels(engine: Engine, requests: Sequence[Request], steps: int) -> None:
    """What each kernel adds to the last `steps`: from the end of the one before it to its own end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        serve(engine, requests)
    events = sorted((each.time_range.end, each.name) for each in profile.events() if each.device_type.name == "CUDA")
    events = [each for each in events if not each[1].startswith("Memcpy")]  # They run beside the kernels.
    ends = [number for number, (_, name) in enumerate(events) if name.startswith("custom")]  # the sampler
    times = defaultdict(list)
    for (before, _), (end, name) in pairwise(events[ends[-min(steps + 1, len(ends))] :]):
        times[name].append(end - before)
    for name, each in times.items():
        print(f"    {name:40} {len(each):6} x {statistics.median(each):8.2f} us, {sum(each) / 1e3:9.2f} ms in all")


def peer_seconds(module: Any, requests: Sequence[Request]) -> float:
    """transformers' own continuous batching in fp16, after a short request that warms it up."""
    settings = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0, max_new_tokens=512)
    with module.half().continuous_batching_context_manager(generation_config=settings) as manager:
        for batch in ([(requests[0][0][::-1], 4)], requests):
            start = time.perf_counter()
            for prompt, new in batch:
                manager.add_request(prompt, max_new_tokens=new)
            results = [manager.get_result(timeout=600) for _ in batch]
            seconds = time.perf_counter() - start
            assert sum(len(each.generated_tokens) for each in results) == sum(new for _, new in batch)
    return seconds


def seeded_module(shape: str) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(SHAPES[shape]).eval()


def build(shape: str, settings: dict[str, Any], folder: Path) -> Path:
    """Several processes may build from one export."""
    model, name = folder / f"{shape}.onnx", "-".join([shape, *re.findall(r"\w+", str(settings))])
    with FileLock(model.with_suffix(".busy")):
        if not model.exists():
            Exported(seeded_module(shape).to(torch.float16 if shape in HALF_FILES else torch.float32)).export(model)
            gc.collect()
            torch.cuda.empty_cache()
    content = {"model": model.name, "task": "generate", "dims": {"batch": {"max": MOST_SEQUENCES}}}
    (recipe := folder / f"{name}.yaml").write_text(yaml.safe_dump(content | settings))
    run_command("build", recipe, "-o", bundle := recipe.with_suffix(".bundle"))
    return bundle


@click.command(help=__doc__)
@click.argument("shape", type=click.Choice(list(SHAPES)))
@click.option("--steps", "batches", type=click.IntRange(1, MOST_SEQUENCES), multiple=True, help="A batch size.")
@click.option("--requests", "count", type=click.IntRange(0), default=0)
@click.option("--prompt", type=(int, int), default=(64, 1024), show_default=True, help="The fewest and most tokens.")
@click.option("--new", type=(int, int), default=(64, 512), show_default=True, help="The same for an answer.")
@click.option("--peer", type=click.IntRange(0), default=0, help="Give transformers this many of the requests.")
@click.option("--precision", type=yaml.safe_load, default="fp16", show_default=True, help="As in a recipe.")
@click.option("--target", default="cuda:sm_90a", show_default=True)
@click.option("--compiler", help="As in a recipe.")
@click.option("--cache-tokens", type=click.IntRange(0), default=0, help="By default it follows the free memory.")
@click.option("--launches", is_flag=True, help="Also print each kernel's time.")
@click.option("--folder", type=Path, default=ROOT / "build" / "bench", help="Keeps the model and its bundle.")
@torch.no_grad()
def main(
    shape: str,
    batches: tuple[int, ...],
    count: int,
    prompt: tuple[int, int],
    new: tuple[int, int],
    peer: int,
    precision: Any,
    target: str,
    compiler: str | None,
    cache_tokens: int,
    launches: bool,
    folder: Path,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    card, random = torch.cuda.get_device_name(), np.random.default_rng(0)
    keys = {"target": target, "precision": precision} | ({"compiler": compiler} if compiler else {})
    bundle = build(shape, keys, folder.resolve())
    settings = precision if isinstance(precision, dict) else {"default": precision}
    bandwidth, operations = next(rates for name, rates in CARDS.items() if name in card)
    operand_bytes, cache_bytes = (1 if settings.get(key) == "fp8" else 2 for key in ("default", "kv_cache"))
    limits = Limits(SHAPES[shape], bandwidth, operations, operand_bytes, cache_bytes)
    tolerance = PRECISIONS.get(settings.get("kv_cache", settings["default"]), (1e-2, 0.9999))

    def drawn(count: int, prompt: tuple[int, int], new: tuple[int, int]) -> list[Request]:
        lengths = zip(*(random.integers(*each, count, endpoint=True) for each in (prompt, new)), strict=True)
        return [(random.integers(0, limits.config.vocab_size, given).tolist(), int(more)) for given, more in lengths]

    with turn_at_the_device():
        module = seeded_module(shape)
        if "weights" in settings:
            round_weights(module, WEIGHT_FORMATS[settings["weights"]])
        print(f"{shape} on {card}, {target}, {precision}; transformers {transformers.__version__}")
        with Engine(buildsys_runtime.load(bundle, target), cache_tokens, max_waiting=count + MOST_SEQUENCES) as engine:
            for batch in batches:
                # All but the last start early, and go on for longer, so that the timed steps have the whole batch.
                early = (CACHED_TOKENS,) * 2, (TIMED_STEPS + 8 + batch // 4,) * 2
                rounds = [drawn(batch - 1, *early) + drawn(1, early[0], (TIMED_STEPS + 1,) * 2) for _ in range(5)]
                error = error_of(engine, module, rounds.pop(), tolerance)
                times = ([when for when, _ in serve(engine, each)[1]] for each in rounds[1:])
                step = statistics.median(after - before for each in times for before, after in pairwise(each))
                share = limits.step(batch) / step
                print(f"  batch {batch}: {step * 1e6:.0f} us a step, {share:.1%} of the bandwidth; {error}")
                if launches:
                    print_kernels(engine, drawn(batch, early[0], (64, 64)), 32)
            if count:
                print(" ", error_of(engine, module, drawn(min(count, 256), prompt, (16, 16)), tolerance))
                serve(engine, drawn(count, prompt, new))  # The first step of each batch size records a graph.
                requests, before = drawn(count, prompt, new), engine.statistics()
                seconds, after, parts = serve(engine, requests)[0], engine.statistics(), limits.serving(requests)
                report("buildsys", requests, seconds)
                print(f"  {after.steps - before.steps} steps, {after.preemptions - before.preemptions} preemptions")
                terms = " + ".join(f"{each:.2f} s for {name}" for name, each in parts.items())
                print(f"  the limit: {terms}. That is {sum(parts.values()) / seconds:.1%} of our time", flush=True)
                if launches:
                    print_kernels(engine, drawn(count, prompt, new), 10**6)
                if 0 < peer < count:
                    report("buildsys", few := drawn(peer, prompt, new), serve(engine, few)[0])
                    requests = few
        if count and peer:
            report("transformers", requests, peer_seconds(module, requests))


def report(contender: str, requests: Sequence[Request], seconds: float) -> None:
    rate = sum(new for _, new in requests) / seconds
    print(f"  {contender}: {len(requests)} requests in {seconds:.2f} s, {rate:,.0f} new tokens a second", flush=True)


if __name__ == "__main__":
    main()
