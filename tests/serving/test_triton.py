"""The backend, `deploy` and `serve`, in the real Triton server."""

import json
import os
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import shared_memory

from bench import ROOT
from bench.servers import Server, wait_until
from bench.traffic import Client
from buildsys.bundle.reader import read_sources
from buildsys.cache.jobs import run_jobs
from buildsys.emulators.cuda import build_emulator
from buildsys.serving.repository import add_version
from buildsys.serving.triton_config import parameter
from tests.serving import served
from tests.serving.served import CENTRED, LOOKUP, ODD, build, lookup_inputs, lookup_traffic
from tests.support import assert_close

WAYS = ("binary", "grpc", "json")
# Triton waits for this many rows, so which requests it hands over together does not depend on timing.
FULL_BATCHES = "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 60000000 }"


def statistics(server, model):
    return json.loads(server.request(f"/v2/models/{model}/stats")[1])["model_stats"][0]


def send_together(server, model, requests, outputs):
    """Each request's outputs, or its error."""

    def send(inputs):
        with closing(Client(server)) as client:
            try:
                return client.infer(model, inputs, outputs)[0]
            except Exception as error:
                return error

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(send, requests))


def test_serve_answers_many_clients_and_ends_cleanly(lookup):
    with Server.of_bundle(lookup, "--replicas", 2, "--max-request-mib", 1) as server:
        assert "1.0 MiB a request" in server.log and "up to 24 rows" in server.log
        served.check_metadata(server)
        served.check_malformed_requests(server, (400, 500))  # Triton's own JSON parser reports with 500.
        served.check_request_limit(server)
        served.check_traffic(server, WAYS, 800)
        served.check_metrics(server, "lookup", lookup, "run_seconds_sum")
        assert re.search(rb'nv_inference_request_success\{model="lookup".*\} \d\d\d', server.request("/metrics")[1])
        for port in (server.http, server.grpc, server.metrics):  # One that listened everywhere would hold this too.
            socket.create_server(("127.0.0.2", port)).close()
        (triton,) = server.children()
        repository = re.search(r"repository=([^\0]+)", Path(f"/proc/{triton}/cmdline").read_text())[1]
        os.truncate(Path(repository, "lookup", "1", "model.bundle"), 0)  # as `cp` begins
        served.check_traffic(server, WAYS, 100)
        assert server.stop() == 0 and not Path(f"/proc/{triton}").exists() and not Path(repository).exists()


@pytest.fixture(scope="module")
def triton(lookup, encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    repository, centred = folder / "models", served.build_with_entries(folder / "entries.bundle")
    add_version(lookup, repository / "lookup", None)
    add_version(lookup, repository / "full", None, FULL_BATCHES)
    add_version(
        lookup,
        repository / "bounded",
        None,
        FULL_BATCHES.replace("60000000", "2000000 default_queue_policy { max_queue_size: 2 }"),
    )
    add_version(lookup, repository / "misconfigured", None, parameter("threads", "many"))
    add_version(encoder[0], repository / "encoder", None)
    add_version(build(ODD, folder / "odd.bundle"), repository / "odd", None)
    quantised, pairs = served.build_quantised(folder)
    add_version(quantised, repository / "quantised", None, FULL_BATCHES)
    counter = served.build_with_state(folder / "counter.bundle")
    add_version(counter, repository / "counter", None, "instance_group { count: 2 kind: KIND_CPU }")
    add_version(
        counter, repository / "interleaved", None, "sequence_batching { oldest { max_candidate_sequences: 2 } }"
    )
    add_version(centred, repository / "centred", None, entry="centred")
    add_version(centred, repository / "forced", None)
    ports = " ".join(
        f'{kind} {{ name: "{name}" data_type: TYPE_FP32 dims: 4 }}' for kind, name in (("input", "x"), ("output", "y"))
    )
    (repository / "forced" / "config.pbtxt").write_text(
        f'backend: "buildsys" {ports} {FULL_BATCHES} {parameter("entry", "centred")}'
    )
    on_cuda = build(LOOKUP, folder / "cuda.bundle", arch="cuda:sm_90a")
    (folder / "émulateur.so").write_bytes(build_emulator(read_sources(on_cuda, "cuda:sm_90a"), run_jobs))
    emulated = (
        f"{FULL_BATCHES} instance_group {{ kind: KIND_CPU }} {parameter('driver_library', folder / 'émulateur.so')}"
    )
    add_version(on_cuda, repository / "emulated", "cuda", emulated)
    with Server.of_repository(repository) as server:
        server.repository, server.quantised = repository, pairs
        yield server


def test_a_deployed_model_is_served_as_its_config_says(triton, lookup, encoder):
    """One test, so that the server starts once however the tests are spread over processes."""
    served.check_odd_interface(triton, WAYS)
    assert "the parameter threads is 'many'" in triton.log and "emulated_0_0 runs cuda:sm_90a on" in triton.log
    for model in ("full", "emulated"):
        requests_of_one_shape_run_as_one_and_a_bad_one_fails_alone(triton, model)
    rows_that_are_not_proved_independent_never_share_a_run(triton)
    unequal_lengths_share_runs_though_an_output_has_one_axis(triton, encoder[1])
    quantised_requests_of_as_many_rows_share_a_run(triton)
    each_sequence_has_its_own_state(triton)
    a_full_queue_turns_requests_away(triton)
    shared_memory_works_at_any_alignment(triton)
    a_new_version_goes_live_with_no_failed_request(triton, lookup)
    a_version_that_cannot_load_leaves_the_one_before_serving(triton)


def requests_of_one_shape_run_as_one_and_a_bad_one_fails_alone(triton, model):
    requests = [lookup_inputs(*shape) for shape in ((1, 5), (1, 6), (2, 5), (3, 5), (1, 6))]
    for inputs, outputs in zip(requests, send_together(triton, model, requests, ["y", "pooled"]), strict=True):
        assert_close(outputs, LOOKUP.expected(inputs))
    assert {each["batch_size"] for each in statistics(triton, model)["batch_stats"]} == {6, 2}
    requests[2]["ids"][1, 4] = 50
    results = send_together(triton, model, requests, ["y", "pooled"])
    assert re.search(r"\[400\].*out of range", str(results.pop(2)))
    for inputs, outputs in zip(requests[:2] + requests[3:], results, strict=True):
        assert_close(outputs, LOOKUP.expected(inputs))


def rows_that_are_not_proved_independent_never_share_a_run(triton):
    requests = [{"x": np.random.default_rng(seed).standard_normal((2, 4), np.float32)} for seed in range(4)]
    for model in ("centred", "forced"):
        for inputs, outputs in zip(requests, send_together(triton, model, requests, ["y"]), strict=True):
            assert_close(outputs, CENTRED.expected(inputs))


def unequal_lengths_share_runs_though_an_output_has_one_axis(triton, pairs):
    """The backend waits for no company, so clients ask until some have had it. No request alone has over two rows."""
    requests, expected = zip(*pairs, strict=True)
    bad = requests[0] | {"input_ids": requests[0]["input_ids"] + 50}

    def has_batched():
        *results, refusal = send_together(triton, "encoder", [*requests, bad], ["y", "score"])
        assert "out of range" in str(refusal)
        for outputs, wanted in zip(results, expected, strict=True):
            assert_close(outputs, wanted)
        return any(each["batch_size"] > 3 for each in statistics(triton, "encoder")["batch_stats"])

    wait_until(has_batched, "a batch of unequal lengths")


def quantised_requests_of_as_many_rows_share_a_run(triton):
    requests, expected = zip(*triton.quantised, strict=True)
    for outputs, wanted in zip(send_together(triton, "quantised", requests, ["y"]), expected, strict=True):
        assert_close(outputs, wanted)
    assert {each["batch_size"] for each in statistics(triton, "quantised")["batch_stats"]} == {2, 6}


def each_sequence_has_its_own_state(triton):
    def count(sequence):
        with closing(Client(triton, WAYS[sequence % 3])) as client:

            def add(width, **flags):
                x = np.full((1, width), sequence, np.float32)
                return -client.infer("counter", {"x": x}, ["y"], sequence_id=sequence, **flags)[0]["y"][0, 0] / sequence

            with pytest.raises(Exception, match="START"):
                add(2)
            first = add(2, sequence_start=True)
            with pytest.raises(Exception, match="shape"):
                add(3)
            return first, add(2), add(2, sequence_end=True)

    with ThreadPoolExecutor(6) as pool:  # More sequences than instances.
        assert list(pool.map(count, range(1, 7))) == [(1, 2, 3)] * 6
    assert "needs direct sequence_batching" in triton.log and triton.request("/v2/models/interleaved/ready")[0] != 200


def a_full_queue_turns_requests_away(triton):
    results = send_together(triton, "bounded", [lookup_inputs(1, 5)] * 6, ["y"])
    refused = [str(result) for result in results if isinstance(result, Exception)]
    assert 0 < len(refused) <= 4 and all(re.search(r"\[503\].*queue size", each) for each in refused)


def shared_memory_works_at_any_alignment(triton):
    inputs, key = lookup_inputs(2, 5), f"/buildsys-test-{triton.http}"
    expected, region = LOOKUP.expected(inputs)["y"], shared_memory.create_shared_memory_region("region", key, 4096)
    try:
        with closing(Client(triton)) as client:
            client.inner.register_system_shared_memory("region", key, 4096)
            for offset in (0, 3):
                shared_memory.set_shared_memory_region(region, [inputs["ids"]], offset)
                ids = client.api.InferInput("ids", [2, 5], "INT64").set_shared_memory("region", 80, offset)
                gain = client.api.InferInput("gain", [2, 5, 1], "FP32").set_data_from_numpy(inputs["gain"])
                y = client.api.InferRequestedOutput("y")
                y.set_shared_memory("region", expected.nbytes, 1024 * (offset + 1) // 2 + offset)
                client.inner.infer("lookup", [ids, gain], outputs=[y])
                got = shared_memory.get_contents_as_numpy(
                    region, np.float32, expected.shape, 1024 * (offset + 1) // 2 + offset
                )
                assert_close({"y": got.copy()}, {"y": expected})
                del got
    finally:
        shared_memory.destroy_shared_memory_region(region)


def a_new_version_goes_live_with_no_failed_request(triton, lookup):
    traffic, folder = lookup_traffic(), triton.repository / "lookup"
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(traffic.run, triton, WAYS, lambda: traffic.versions["2"] > 100 or bool(traffic.faults))
        try:
            wait_until(lambda: traffic.answers > 50, "the first version's answers")
            assert add_version(lookup, folder, "cpu") == 2  # The target changes the config too.
            running.result(120)
        except BaseException:
            traffic.faults.append("the test ended")
            raise
    assert not traffic.faults and traffic.versions.keys() == {"1", "2"}


def a_version_that_cannot_load_leaves_the_one_before_serving(triton):
    folder = triton.repository / "lookup"
    shutil.copytree(folder / "2", folder / "broken")
    os.truncate(folder / "broken" / "model.bundle", 1000)
    (folder / "broken").rename(folder / "3")
    wait_until(lambda: "failed to load 'lookup' version 3" in triton.log, "the failure")
    with closing(Client(triton)) as client:
        assert client.infer("lookup", lookup_inputs(1, 5), ["y"])[1] == "2"


def test_threads_are_divided_among_the_instances_of_every_gpu(tmp_path):
    """Triton takes no KIND_GPU group without a GPU, so the backend's function is called directly."""
    backend, program = ROOT / "runtime" / "triton", tmp_path / "divide_threads"
    sources = (Path(__file__).with_name("divide_threads.c"), backend / "json.c")
    includes = [f"-I{backend.parent / folder}" for folder in ("triton", "include", "src")]
    subprocess.run(
        ["cc", "-D_GNU_SOURCE", "-ffunction-sections", "-Wl,--gc-sections", *includes, *sources, "-o", program],
        check=True,
    )
    on_gpus, on_cpu = {"kind": "KIND_GPU", "count": 2, "gpus": [0, 1, 3]}, {"kind": "KIND_CPU", "count": 2, "gpus": []}
    for groups, threads in (([on_cpu], 24), ([on_gpus], 8), ([on_gpus, on_cpu], 6), ([on_gpus | {"count": 20}], 1)):
        assert int(subprocess.check_output([program, json.dumps({"instance_group": groups})])) == threads
