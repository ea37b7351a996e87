"""Serves real language models on the CPU in fp32: their text, their speed, and a long run with bad clients.

FOLDER holds the exports of `recipes/export.py`, and gets the bundles and the peers' files.
"""

from __future__ import annotations

import http.client
import json
import random
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import click
import openai
from buildsys_runtime.timing.clients import Remote, Requests, Send
from buildsys_runtime.timing.load import measure

import buildsys
from bench.servers import HOST, Server, cpu_seconds, free_ports, resident_bytes, wait_until
from bench.text_peers import Peer
from tests.text import bundles

REPOSITORIES = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "flan_t5": "google/flan-t5-small",
}
_PREFIX = (
    "The lighthouse on the northern cape was built in 1871 of granite from a quarry nearby. Three keepers lived there, "
    "and a boat brought them bread, oil and letters on the first day of each month, if the sea allowed it. "
)
_QUESTIONS = (
    "When was the lighthouse built?",
    "Translate to German: The boat is late.",
    "Write a short story about a cat.",
    "What is 12 times 7? Explain.",
    "Who lived there, and why?",
    "Summarize: naïve café owners in 東京 sell bread 🥖.",
)
peers_option = click.option("--python", required=True, help="That of an environment with the peers.")
cpu_time_option = click.option(
    "--cpu-time", is_flag=True, help="For a busy machine: one thread each, timed by what its process uses."
)


def timed(pid: int, cpu_time: bool, work: Callable[..., object], *arguments: object) -> float:
    clock = partial(cpu_seconds, pid) if cpu_time else time.perf_counter
    start = clock()
    work(*arguments)
    return clock() - start


@click.group(help=__doc__)
@click.argument("folder", type=Path)
@click.pass_context
def main(context: click.Context, folder: Path) -> None:
    context.obj = folder


def bundle_of(folder: Path, name: str) -> Path:
    decoder = {"model": f"{name}.onnx", "task": "generate", "state": {"present.*": "past_key_values.*"}}
    decoder["tokenizer"] = {"hub": REPOSITORIES[name]}
    if (folder / f"{name}_encoder.onnx").exists():
        encoder = {"model": f"{name}_encoder.onnx", "dims": {"source": {"min": 1, "max": 512}}}
        decoder = {"entries": {"decoder": decoder | {"dims": encoder["dims"]}, "encoder": encoder}}
    (folder / f"{name}.yaml").write_text(json.dumps(decoder))
    return buildsys.build(folder / f"{name}.yaml", folder / f"{name}.bundle")


def _ask(server: Server, name: str, prompt: Any, count: int, streams: bool = False) -> str:
    client = openai.OpenAI(base_url=f"http://{HOST}:{server.http}/v1", api_key="none", max_retries=0)
    settings = {"model": name, "max_tokens": count, "temperature": 0, "stream": streams}
    if isinstance(prompt, list) and isinstance(prompt[0], dict):
        reply = client.chat.completions.create(messages=prompt, **settings)
        return "".join(each.choices[0].delta.content for each in reply) if streams else reply.choices[0].message.content
    reply = client.completions.create(prompt=prompt, **settings)
    return "".join(each.choices[0].text for each in reply) if streams else reply.choices[0].text


def _differing(server: Server, name: str, cases: list[tuple[Any, str]], clients: int, tokens: int) -> list[Any]:
    """Every third answer is streamed."""
    with ThreadPoolExecutor(clients) as pool:
        asked = [pool.submit(_ask, server, name, prompt, tokens, n % 3 == 0) for n, (prompt, _) in enumerate(cases)]
    pairs = [(each.result(), wanted) for each, (_, wanted) in zip(asked, cases, strict=True)]
    return [pair for pair in pairs if pair[0] != pair[1]]


@main.command()
@peers_option
@click.argument("names", nargs=-1, type=click.Choice(REPOSITORIES))
@click.option("--tokens", default=32, show_default=True, help="The most of each answer.")
@click.option("--recomputed", is_flag=True, help="Only in company, with a cache that runs out.")
@click.pass_obj
def text(folder: Path, python: str, names: tuple[str, ...], tokens: int, recomputed: bool) -> None:
    """Compares the greedy text that the `openai` client gets with transformers'."""
    modes = {"prefixes shared": (), "not shared": ("--no-share-prefixes",)} if not recomputed else {}
    wrong = 0
    for name in names or REPOSITORIES:
        prompts: list[Any] = [prefix + question for prefix in ("", _PREFIX) for question in _QUESTIONS]
        if name == "flan_t5" and recomputed:  # Its other answers are too short to fill a cache.
            prompts = [f"Translate to {each}: {_PREFIX}" for each in ("German", "French", "Romanian")]
        if name == "smollm2":
            prompts[1::2] = [[{"role": "user", "content": each}] for each in prompts[1::2]]
        with Peer(python) as peer:
            cases = list(zip(prompts, peer.call("greedy", REPOSITORIES[name], prompts, tokens), strict=True))
        bundle = bundle_of(folder, name)
        for mode, flags in (modes or {"a small cache": ("--cache-tokens", 640)}).items():
            with Server.of_bundle(bundle, *flags, triton=False) as server:
                for clients, chosen in ((1, cases), (33, (cases * 33)[:33]))[recomputed:]:
                    differing = _differing(server, name, chosen, clients, tokens)
                    wrong += len(differing)
                    facts = {each: int(server.metric(each)) for each in ("shared_tokens", "preemptions")}
                    print(f"{name}, {mode}, {clients} at once: {len(differing)} differ", facts, *differing[:2])
    raise SystemExit(bool(wrong))


def _one_request_each(send: Send, clients: int) -> None:
    point = measure(send, clients, 0)
    assert not point["failed"], point


@main.command()
@peers_option
@click.option("--llama-server", required=True, help="llama.cpp's program.")
@click.option("--rounds", default=3, show_default=True)
@cpu_time_option
@click.pass_obj
def speed(folder: Path, python: str, llama_server: str, rounds: int, cpu_time: bool) -> None:
    """Tokens a second of SmolLM2 for 1 and 16 clients: the best of interleaved rounds, prompts included."""
    name, gguf, genai = "smollm2", folder / "smollm2.gguf", folder / "smollm2_genai"
    length, count, threads = 32, 64, 1 if cpu_time else 2
    bundle, requests, best = bundle_of(folder, name), Requests("generate", (), length, count), Counter[Any]()
    for path, writer in ((gguf, "write_gguf"), (genai, "write_genai")):
        if not path.exists():
            with Peer(python) as peer:
                peer.call(writer, REPOSITORIES[name], path)
    ports = free_ports(3)
    flags = ("-m", gguf, "-t", threads, "--parallel", 16, "-c", 16 * 256, "--host", HOST, "--port", ports[0])
    with (
        Peer(python, threads) as peer,
        Server.of_bundle(bundle, "--threads", threads, triton=False) as ours,
        Server([llama_server, *flags], ports).once_it_prints("listening on") as llama,
    ):
        wait_until(lambda: llama.request("/health")[0] == 200, "llama.cpp's model")
        prompt = [6403, 1980, 253, 655, 28, 665, 436]
        (tokens,) = peer.call("genai_tokens", genai, [prompt], 16)
        echo = {"prompt": tokens, "echo": True, "max_tokens": 1, "temperature": 0}
        theirs = json.loads(ours.request("/v1/completions", json.dumps(echo).encode())[1])["choices"][0]["text"]
        answer = _ask(ours, name, prompt, 16)
        assert answer == _ask(llama, name, prompt, 16) and theirs.startswith(answer), "the three give different text"
        for _ in range(rounds):
            for clients in (1, 16):
                for title, server in (("buildsys", ours), ("llama.cpp", llama)):
                    send = Remote(f"{HOST}:{server.http}", name, None).text(requests)
                    seconds = timed(server.process.pid, cpu_time, _one_request_each, send, clients)
                    best[title, clients] = max(best[title, clients], clients * count / seconds)
                prompts = [requests.body()["prompt"] for _ in range(clients)]
                seconds = timed(peer.process.pid, cpu_time, peer.call, "genai_tokens", genai, prompts, count)
                best["onnxruntime-genai", clients] = max(best["onnxruntime-genai", clients], clients * count / seconds)
    for title in dict.fromkeys(title for title, _ in best):
        print(f"{title:18} {best[title, 1]:6.1f} {best[title, 16]:6.1f}   {best[title, 16] / best[title, 1]:.1f} times")


def _misbehave(server: Server, number: int) -> str:
    """A fifth of the requests are abandoned, malformed or too long."""
    choices, kind = random.Random(number), {0: "abandoned", 5: "malformed", 10: "too long"}.get(number % 15, "good")
    prompt = [7] * 32 * choices.randrange(2) + choices.choices(range(3, 250), k=choices.randint(1, 4))
    body = {"prompt": prompt, "max_tokens": choices.randint(1, 3), "stream": number % 2 == 0, "logprobs": 0}
    if kind == "abandoned":
        body |= {"max_tokens": 500, "ignore_eos": True}
    elif kind == "too long":
        body["prompt"] = "word " * 10_000
    data = json.dumps(body).encode()
    if kind == "malformed":
        data = choices.choice((data[:-9], b'{"prompt": [99999999]}', b'{"prompt": "a", "top_p": 7}', b"\xff"))
    with closing(http.client.HTTPConnection(HOST, server.http, 600)) as link:
        link.request("POST", "/v1/completions", data)
        if kind == "abandoned":  # in the queue, or after its first token
            link.getresponse().readline() if body["stream"] else time.sleep(choices.random() / 20)
            return kind
        response = link.getresponse()
        answer = response.read()
    is_right = response.status == 200 and b'"error"' not in answer[:20] if kind == "good" else response.status == 400
    return kind if is_right else f"FAULT: {kind} got {response.status} {answer[:80]!r}"


@main.command()
@click.argument("name", type=click.Choice([*REPOSITORIES, "tiny"]))
@click.option("--requests", default=10_000, show_default=True)
@click.pass_obj
def endure(folder: Path, name: str, requests: int) -> None:
    """Sends good and bad requests from 32 clients, and watches the server's memory and its cache's blocks."""
    kinds, memory = Counter[str](), []
    bundle = bundles.build(bundles.write_decoder(folder / name)) if name == "tiny" else bundle_of(folder, name)
    with Server.of_bundle(bundle, "--cache-tokens", 1024, triton=False) as server:
        for tenth in range(10):
            with ThreadPoolExecutor(32) as pool:
                numbers = range(requests * tenth // 10, requests * (tenth + 1) // 10)
                kinds.update(pool.map(lambda number: _misbehave(server, number), numbers))
            wait_until(lambda: server.metric("cache_free_blocks") == server.metric("cache_blocks"), "free blocks", 10)
            memory.append(resident_bytes(server.process.pid) / 2**20)
        print(dict(kinds), f"\nAll {server.metric('cache_blocks'):.0f} blocks were free after each tenth")
        print(f"{server.metric('errors_total', cause='cancelled'):.0f} were cancelled before their end")
        print("MiB resident after each tenth:", *(f"{each:.1f}" for each in memory))
        raise SystemExit("Traceback" in server.log or any("FAULT" in kind for kind in kinds))


if __name__ == "__main__":
    main()
