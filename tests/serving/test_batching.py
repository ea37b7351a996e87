"""The parts of a Ray replica that need no Ray."""

import asyncio
import json
import threading

import buildsys_runtime
import numpy as np
import pytest
from buildsys_runtime.batching import Batcher
from buildsys_runtime.protocol import decode_request, encode_response

from buildsys.ir.dtypes import DType
from buildsys.ir.tensor import REQUEST_ROWS, Contract
from buildsys.passes.dump import Dump
from buildsys.passes.order import lower_to_tiles
from buildsys.passes.tensor.request_ranges import range_by_request
from buildsys.recipe.options import TargetOptions
from buildsys.running.opening import open_bundle
from buildsys.targets import find_target
from fuzz.devices import is_emulated
from tests.serving.served import CENTRED, LOOKUP, ODD, QUANTISED, build_quantised, build_with_entries, lookup_inputs
from tests.support import assert_close


def run_at_once(model, requests, monkeypatch):
    """The results, and the first input's shape in each run. All the requests wait before any runs."""
    batcher, gate, runs, run = Batcher(model), threading.Event(), [], buildsys_runtime.Context.run
    monkeypatch.setattr(
        buildsys_runtime.Context,
        "run",
        lambda self, inputs: runs.append(next(iter(inputs.values())).shape) or run(self, inputs),
    )
    batcher._thread.submit(gate.wait)

    async def send():
        tasks = [asyncio.create_task(batcher.run(inputs)) for inputs in requests]
        await asyncio.sleep(0)
        gate.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(send()), runs


def test_requests_of_one_shape_run_as_one_and_a_bad_one_fails_alone(lookup, monkeypatch):
    requests = [lookup_inputs(*shape) for shape in ((1, 5), (1, 6), (2, 5), (3, 5), (20, 5), (4, 6))]
    requests[2]["ids"][1, 4] = 50
    results, runs = run_at_once(buildsys_runtime.load(lookup), requests, monkeypatch)
    assert runs == [(6, 5), (1, 5), (5, 5), (2, 5), (3, 5), (5, 6), (20, 5)]
    assert "out of range" in str(results.pop(2))
    for inputs, outputs in zip(requests[:2] + requests[3:], results, strict=True):
        assert_close(outputs, LOOKUP.expected(inputs))


def test_unequal_lengths_share_a_run_unless_one_has_padding_of_its_own_or_adds_too_much(encoder, monkeypatch):
    requests, expected = zip(*encoder[1], strict=True)
    results, runs = run_at_once(buildsys_runtime.load(encoder[0]), requests, monkeypatch)
    assert runs == [(5, 12), (2, 3), (1, 290)]
    for outputs, wanted in zip(results, expected, strict=True):
        assert_close(outputs, wanted)


def test_rows_that_are_not_proved_independent_never_share_a_run(monkeypatch, tmp_path):
    model = buildsys_runtime.load(build_with_entries(tmp_path / "entries.bundle")).entry("centred")
    requests = [CENTRED.inputs({"n": rows}) for rows in (2, 3)]
    assert run_at_once(model, requests, monkeypatch)[1] == [(2, 4), (3, 4)]


def test_dynamic_quantisation_takes_its_ranges_for_each_request(monkeypatch, tmp_path, arch):
    bundle, pairs = build_quantised(tmp_path, f"target: '{arch}'")
    requests, expected = zip(*pairs, strict=True)
    with open_bundle(bundle, arch, emulate=is_emulated(arch)) as model:
        results, runs = run_at_once(model, requests, monkeypatch)
        assert [shape[0] for shape in runs] == [2, 6]
        monkeypatch.undo()
        for outputs, inputs, wanted in zip(results, requests, expected, strict=True):
            assert_close(outputs, wanted)
            assert_close(model.run(inputs), wanted)


def test_ranges_for_each_request_leave_the_gemms_in_int8():
    graph = range_by_request(QUANTISED.graph())
    tiles = lower_to_tiles(graph, find_target("cpu"), TargetOptions(), Dump(None, ""))
    assert REQUEST_ROWS in graph.leeway.defaults
    assert [node.operand_type for node in tiles.source.nodes if isinstance(node, Contract)] == [DType.INT8] * 2


def test_scalars_and_booleans_cross_the_protocol():
    model, x = ODD.build().load(), np.array([3, -1, 2], np.float32)
    limit = {"name": "limit", "datatype": "FP32", "shape": [1], "data": [0]}
    inputs = [{"name": "x", "datatype": "FP32", "shape": [3], "parameters": {"binary_data_size": 12}}, limit]
    header = json.dumps({"inputs": inputs}).encode()
    request = decode_request(model, header + x.tobytes(), str(len(header)))
    outputs = json.loads(encode_response("odd", request, model.run(request.inputs))[0])["outputs"]
    assert [(each["shape"], each["data"]) for each in outputs] == [
        ([1, 2], [0, 2]),
        ([3], [True, False, True]),
        ([1], [4]),
    ]
    for tail, length, cause in (
        (b"", None, "does not fit"),
        (bytes(13), len(header), "no input"),
        (b"", 999, "body has"),
    ):
        with pytest.raises(buildsys_runtime.Error, match=cause):
            decode_request(model, header + tail, length and str(length))
