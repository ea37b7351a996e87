"""The engine as a decoupled model, in the real Triton server."""

import json
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from buildsys_runtime.contents import sha256_of
from tritonclient.utils import InferenceServerException

from bench.servers import Server, wait_until
from bench.traffic import stream_tokens
from tests.serving import served
from tests.text.bundles import LONGEST, build, greedy, write_decoder


def test_tokens_stream_and_a_rebuilt_bundle_is_taken_up(generator, embedder, tmp_path):
    def ask(prompt=b"a", count=30):
        return list(stream_tokens(server, "generate", prompt, max_tokens=count, ignore_eos=True))

    def until_new():
        while (tokens := ask()) != new:
            assert tokens == old

    live, (old, new) = tmp_path / "generate.bundle", (greedy(b"a", 30, seed)[0] for seed in (0, 1))
    shutil.copy(generator, live)
    with Server.of_bundle(live, embedder, "--max-running", 2, "--queue", 8) as server:
        prompts = [b"a", b"Once upon a time", b"a shared prefix, longer than a block"] * 2
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(ask, prompts)) == [greedy(each, 30)[0] for each in prompts]
        check_server_sent_events(server)
        for prompt, words in (([1] * LONGEST, f"has {LONGEST} tokens"), ([9999], "9999"), ([2**40], "no token id")):
            with pytest.raises(InferenceServerException, match=words):
                ask(prompt)
        served.check_metrics(server, "generate", live, "first_token_seconds_count", "cache_blocks")
        assert server.metric("errors_total", cause="invalid") == 3

        rebuilt = build(write_decoder(tmp_path / "new", seed=1))
        with ThreadPoolExecutor(4) as pool:
            asking = [pool.submit(until_new) for _ in range(4)]
            shutil.copy(rebuilt, live)
            for each in asking:
                each.result(120)
        wait_until(lambda: server.metric("bundle_info", model="generate") == 1, "the old bundle to leave")
        assert server.metric("bundle_info", sha256=sha256_of(rebuilt)) == 1

        # Last, since Triton 2.51 may never unload a version once a gRPC stream of it was cancelled.
        with pytest.raises(InferenceServerException, match="8 requests are waiting"):
            list(stream_tokens(server, "generate", b"a", copies=200, ignore_eos=True))
        wait_until(lambda: server.metric("cache_free_blocks") == server.metric("cache_blocks"), "free blocks")
        wait_until(lambda: not server.metric("queue_length"), "an empty queue")
        assert server.metric("errors_total", cause="busy")
        os.kill(*server.children(), signal.SIGKILL)


def check_server_sent_events(server):
    body = json.dumps({"input_ids": [97], "max_tokens": 3, "ignore_eos": True}).encode()
    answer = server.request("/v2/models/generate/generate_stream", body)[1]
    events, (tokens, logprobs) = list(map(json.loads, re.findall(rb"data: (.*)", answer))), greedy(b"a", 3)
    assert [(each["token"], each["finish_reason"]) for each in events] == [
        *zip(tokens, ("", "", "length"), strict=True)
    ]
    np.testing.assert_allclose([each["logprob"] for each in events], logprobs, atol=1e-4)
