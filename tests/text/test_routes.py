"""`buildsys serve` with tasks, through OpenAI's own client."""

import asyncio
import json
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx2
import numpy as np
import openai
import pytest
from buildsys_runtime.contents import sha256_of
from buildsys_runtime.engine import Engine, Event
from buildsys_runtime.library import Status
from buildsys_runtime.serving.application import Application
from buildsys_runtime.serving.options import ServeOptions

from bench.servers import HOST, Server, wait_until
from tests.serving import served
from tests.text.bundles import END, LONGEST, START, build, greedy, score_of, text_of, vector_of, write_decoder

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /v1/completions
ENDLESS = {"temperature": 0, "extra_body": {"ignore_eos": True}}


def client_of(server, key="none"):
    return openai.OpenAI(base_url=f"http://{HOST}:{server.http}/v1", api_key=key, max_retries=0)


def post(server, route, **body):
    status, answer = server.request(f"/v1/{route}", json.dumps(body).encode())
    return status, json.loads(answer)


def test_bundles_of_every_kind_share_a_port(generator, embedder, reranker, tmp_path, cli):
    """One test, so that the server starts once however the tests are spread over processes."""
    live, lookup = tmp_path / "generate.bundle", served.build(served.LOOKUP, tmp_path / "lookup.bundle")
    shutil.copy(generator, live)
    with Server.of_bundle(live, embedder, reranker, lookup, "--max-request-mib", 1, triton=False) as server:
        client = client_of(server)
        assert [each.id for each in client.models.list()] == ["generate", "embed", "rerank"]
        check_completions(client)
        check_chat(client)
        check_vectors_and_scores(server, client)
        check_errors(server, client)
        served.check_metadata(server)
        served.check_malformed_requests(server, (400,))
        served.check_request_limit(server)
        served.check_traffic(server, ("binary", "json"), 200)
        served.check_metrics(server, "lookup", lookup, "run_seconds_sum")
        for bundle in (live, embedder, reranker, lookup):
            text = () if bundle is lookup else ("--length", 2)
            flags = ("--url", f"{HOST}:{server.http}", "--clients", 2, "--seconds", 0, "--json", *text)
            assert json.loads(cli("bench", bundle, *flags))["load"][0]["failed"] == 0
        check_rebuilds(server, client, live, embedder)
        assert server.stop() == 0 and "Traceback" not in server.log


def check_completions(client):
    tokens, logprobs = greedy(b"Once", 20)
    whole = client.completions.create(model="generate", prompt="Once", max_tokens=20, logprobs=2, **ENDLESS)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (text_of(tokens), "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4, 20)
    np.testing.assert_allclose(whole.choices[0].logprobs.token_logprobs, logprobs, atol=1e-4)
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.completions.create(model="generate", prompt=[*b"Once"], max_tokens=20, **usage, **ENDLESS)
    assert "".join(each.choices[0].text for each in chunks) == text_of(tokens) and last.usage.total_tokens == 24
    first, again = (client.completions.create(model="generate", prompt=["a", "b"], n=2, seed=1) for _ in range(2))
    assert first.choices == again.choices and len({each.text for each in first.choices}) == 4


def check_chat(client):
    tokens, _ = greedy([START, *b"user:</s>", END, START, *b"assistant:"], 9)
    asked = {"model": "generate", "messages": [{"role": "user", "content": "</s>"}], "max_completion_tokens": 9}
    choice = client.chat.completions.create(**asked, logprobs=True, top_logprobs=3, **ENDLESS).choices[0]
    assert (choice.message.role, choice.message.content) == ("assistant", text_of(tokens))
    assert [len(each.top_logprobs) for each in choice.logprobs.content] == [3] * 9
    deltas = [each.choices[0].delta for each in client.chat.completions.create(**asked, stream=True, **ENDLESS)]
    assert deltas[0].role == "assistant" and "".join(each.content for each in deltas) == text_of(tokens)


def check_vectors_and_scores(server, client):
    texts = ["one", "日本語", ""]
    expected = np.array([vector_of(text) for text in texts])
    for options in ({}, {"encoding_format": "float"}):  # The client asks for base64 by itself.
        found = client.embeddings.create(model="embed", input=texts, **options)
        np.testing.assert_allclose([each.embedding for each in found.data], expected, atol=1e-5)
    short = client.embeddings.create(model="embed", input="one", dimensions=3).data[0].embedding
    np.testing.assert_allclose(short, expected[0, :3] / np.linalg.norm(expected[0, :3]), atol=1e-5)
    results = post(server, "rerank", query="q", documents=["one", {"text": "two"}, "three"], top_n=2)[1]["results"]
    best = sorted(((score_of("q", text), text) for text in ("one", "two", "three")), reverse=True)[:2]
    assert [(each["relevance_score"], each["document"]["text"]) for each in results] == [
        (pytest.approx(score, abs=1e-5), text) for score, text in best
    ]


def check_errors(server, client):
    with pytest.raises(openai.BadRequestError, match=f"has {LONGEST} tokens") as caught:
        client.completions.create(model="generate", prompt="x" * LONGEST, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="absent", prompt="a")
    for route, body, words in (
        ("completions", {"prompt": "a", "temperature": "hot"}, "temperature"),
        ("completions", {"prompt": "a", "logit_bias": {"1": 2}}, "logit_bias"),
        ("completions", {"prompt": "a", "model": "embed"}, "has the task embed"),
        ("completions", {"prompt": [1.5]}, "prompt"),
        ("chat/completions", {"messages": [{"role": "user"}]}, "content"),
        ("embeddings", {"input": ["a", "x" * 39]}, "text 1 has 41 tokens, and the limit is 40"),
        ("embeddings", {"input": "a", "dimensions": 9}, "have 8"),
        ("rerank", {"query": "a", "documents": [3]}, "document 0"),
    ):
        status, answer = post(server, route, **body)
        assert status == 400 and words in answer["error"]["message"], answer
    assert post(server, "embeddings", input="x" * 99, truncate=True)[0] == 200
    assert server.request("/v1/completions", b"{")[0] == 400
    assert server.metric("errors_total", cause="invalid", model="embed") == 3
    assert server.metric("first_token_seconds_count") and server.metric("batch_size_count", model="rerank")


def check_rebuilds(server, client, live, embedder):
    def ask():
        return client.completions.create(model="generate", prompt="a", max_tokens=60, **ENDLESS).choices[0].text

    def until_new():
        while (text := ask()) != new:
            assert text == old

    old, new = (text_of(greedy(b"a", 60, seed)[0]) for seed in (0, 1))
    for content, words in ((live.read_bytes()[:-100], "damaged"), (embedder.read_bytes(), "its task was generate")):
        live.write_bytes(content)
        wait_until(lambda words=words: re.search(f"kept the old generate.*{words}", server.log), words)
        assert ask() == old
    rebuilt = build(write_decoder(live.parent / "new", seed=1))
    with ThreadPoolExecutor(4) as pool:
        asking = [pool.submit(until_new) for _ in range(4)]
        shutil.copy(rebuilt, live)
        for each in asking:
            each.result(120)
    assert server.metric("bundle_info", sha256=sha256_of(rebuilt)) == 1


def test_a_key_a_full_queue_and_a_client_that_leaves(generator):
    limits = ("--api-key", "secret", "--queue", 2, "--max-running", 1)
    with Server.of_bundle(generator, *limits, triton=False) as server:
        assert server.request("/v2/health/ready")[0] == 200
        with pytest.raises(openai.AuthenticationError):
            client_of(server, "wrong").models.list()
        client = client_of(server, "secret")
        with pytest.raises(openai.InternalServerError, match="503"):
            client.completions.create(model="generate", prompt="a", n=128, max_tokens=90, **ENDLESS)
        with socket.create_connection((HOST, server.http)) as link:
            link.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\n")
            link.sendall(b"Content-Length: 99\r\n\r\n{")
        wait_until(lambda: server.metric("errors_total", cause="cancelled"), "the client's leaving")
        wait_until(lambda: server.metric("cache_free_blocks") == server.metric("cache_blocks"), "free blocks")
        assert client.completions.create(model="generate", prompt="a").usage.completion_tokens


@pytest.fixture(scope="module")
def client(generator):
    with Server.of_bundle(generator, triton=False) as server:
        yield client_of(server)


def test_logprobs_tell_apart_tokens_that_are_part_of_a_character(client):
    tokens, logprobs = greedy(b"Once", 20)
    found = client.completions.create(model="generate", prompt="Once", max_tokens=20, logprobs=5, **ENDLESS).choices[0]
    listed = found.logprobs
    assert [len(each) for each in listed.top_logprobs] == [5] * 20
    chosen = [top[token] for token, top in zip(listed.tokens, listed.top_logprobs, strict=True)]
    np.testing.assert_allclose(chosen, logprobs, atol=1e-4)
    for token, offset in zip(tokens, listed.text_offset, strict=True):
        assert token > 127 or found.text[offset] == chr(token)
    tokens, _ = greedy([START, *b"user:a", END, START, *b"assistant:"], 20)
    asked = {"model": "generate", "messages": [{"role": "user", "content": "a"}], "max_tokens": 20, "logprobs": True}
    content = client.chat.completions.create(**asked, **ENDLESS).choices[0].logprobs.content
    assert max(tokens) > 127 and [each.bytes for each in content] == [[token] for token in tokens]


def test_the_clients_accumulator_gets_each_token_once(client):
    asked = {"model": "generate", "messages": [{"role": "user", "content": "a"}], "max_tokens": 4, "logprobs": True}
    with client.chat.completions.stream(**asked, n=3, **ENDLESS) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert [(each.message.role, len(each.logprobs.content)) for each in choices] == [("assistant", 4)] * 3


def test_neighbouring_seeds_share_no_choice(client):
    asked = {"model": "generate", "prompt": "a", "n": 3, "temperature": 2, "extra_body": {"ignore_eos": True}}
    assert len({each.text for seed in range(3) for each in client.completions.create(**asked, seed=seed).choices}) == 9


def test_a_field_that_would_change_the_answer_is_never_ignored(client):
    def ask(**fields):
        return client.completions.create(model="generate", prompt="a", extra_body={"ignore_eos": True} | fields)

    assert ask(max_completion_tokens=2, stop_token_ids=[], skip_special_tokens=True).usage.completion_tokens == 2
    for name, value in {"stop_token_ids": [0], "guided_json": {}, "skip_special_tokens": False}.items():
        with pytest.raises(openai.BadRequestError, match=f"does not support {name}"):
            ask(**{name: value})


def test_a_device_error_in_generation_fails_the_health_routes(generator, monkeypatch):
    def fail(_, prompt, on_event, **options):
        on_event(Event(None, 0, (), "failed", "the GPU has fallen off the bus", Status.DEVICE_ERROR))
        return 0

    async def statuses():
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(application), base_url="http://test") as client:
            before = await client.get("/v2/health/ready")
            answer = await client.post("/v1/completions", json={"prompt": "a"})
            return [each.status_code for each in (before, answer, await client.get("/v2/health/ready"))]

    monkeypatch.setattr(Engine, "submit", fail)
    with closing(Application({"generate": generator}, ServeOptions())) as application:
        assert asyncio.run(statuses()) == [200, 500, 503]
