"""The models that the servers' tests use, and what both servers must do alike."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx
import pytest
from buildsys_runtime.contents import sha256_of

import buildsys
from bench.traffic import Client, Traffic
from buildsys.bundle.writer import write_bundle
from buildsys.frontend import import_model
from buildsys.frontend.reference import Reference
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import Interface, TargetOptions
from tests.compiler.encoders import Encoder, batch_of
from tests.support import Case, assert_close

LOOKUP = Case(
    """(int64[batch, seq] ids, float[batch, seq, 1] gain) => (float[batch, seq, 8] y, float[batch, 1, 8] pooled) {
         rows = Gather(table, ids)
         scaled = Mul(rows, gain)
         y = MatMul(scaled, w)
         pooled = ReduceMax(y, one)
       }""",
    {"table": (50, 4), "w": (4, 8), "one": np.array([1])},
    ({"batch": 1, "seq": 3}, {"batch": 24, "seq": 2000}),
    integers_below=50,
)
CENTRED = Case(
    "(float[n, 4] x) => (float[n, 4] y) { m = ReduceMean(x, zero)  y = Sub(x, m) }",
    {"zero": np.array([0])},
    ({"n": 8},),
)
# A scalar each way, a Boolean, and a shape that depends on data.
ODD = Case(
    """(float[n] x, float limit) => (int64[1, m] places, bool[n] above, float total) {
         above = Greater(x, limit)
         places = NonZero(above)
         total = ReduceSum<keepdims=0>(x)
       }""",
    shapes=({"n": 8},),
)
# As ONNX Runtime's quantiser writes a linear layer, and then as its optimiser does.
QUANTISED = Case(
    """(float[n, 3, 32] x) => (float[n, 3, 32] y) {
         q, scale, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, zero)
         both = Mul(scale, positive)  wide = Cast<to = 1>(sums)  h = Mul(wide, both)  flat = Reshape(h, rows)
         z = com.microsoft.DynamicQuantizeMatMul(flat, w, positive)  shape = Shape(x)  y = Reshape(z, shape)
       }""",
    {"w": np.random.default_rng(0).integers(-63, 64, (32, 32), np.int8), "positive": (32,), "rows": np.array([-1, 32])},
    ({"n": 8},),
)
COUNTER = Case(
    """(float[1, 2] x, float[1, 2] past) => (float[1, 2] y, float[1, 2] present) {
         present = Add(past, x)
         y = Neg(present)
       }"""
)


def build_with_state(path):
    graph = import_model(COUNTER.model(), Interface(state={"present": "past"}))
    write_bundle(path, [compile_graph(graph, TargetOptions())])
    return path


def build_with_entries(path):
    """The first entry point may be batched, and the second may not."""
    cases = {"lookup": LOOKUP, "centred": CENTRED}
    write_bundle(path, [replace(case.build().executable, entry=name) for name, case in cases.items()])
    return path


def build_encoder(folder):
    """A padded encoder whose outputs are of rank 3 and of rank 1, and requests with what each must give."""
    encoder = Encoder(folder, "window", "scored")
    write_bundle(folder / "encoder.bundle", [compile_graph(encoder.graph, TargetOptions())])
    requests = [batch_of(*each) for each in ((9,), (4, 4), (12,), ("110", "111"), (1,), (290,))]
    return folder / "encoder.bundle", [(inputs, encoder.expected(inputs)) for inputs in requests]


def build_quantised(folder, settings=""):
    """Also requests of very different sizes, each with what it must give."""
    onnx.save(QUANTISED.model(), folder / "quantised.onnx")
    (recipe := folder / "quantised.yaml").write_text(f"{{model: quantised.onnx, dims: {{n: {{max: 8}}}}, {settings}}}")
    reference, random = Reference(folder / "quantised.onnx", Interface()), np.random.default_rng(0)
    requests = [
        {"x": random.standard_normal((rows, 3, 32), np.float32) * 9**n} for n, rows in enumerate((1, 2, 1, 2, 2))
    ]
    return buildsys.build(recipe, folder / "quantised.bundle", lock=False), [(x, reference.run(x)) for x in requests]


def build(case, path, **options):
    built = case.build(**options)
    shutil.copy(built.path, path)
    return path


def lookup_inputs(batch, seq):
    random = np.random.default_rng([batch, seq])
    return {"ids": random.integers(0, 50, (batch, seq)), "gain": random.standard_normal((batch, seq, 1), np.float32)}


def lookup_traffic():
    good = [lookup_inputs(batch, seq) for batch in (1, 2, 3, 7) for seq in (1, 5, 33)]
    shared = lookup_inputs(2, 5)  # These share a batch with good requests, and fail only when it runs.
    bad = [
        (shared | {"ids": np.full((2, 5), 50)}, "out of range"),
        (shared | {"ids": np.full((2, 5), -(2**40))}, "out of range"),
        (shared | {"ids": shared["ids"].astype(np.int32)}, "INT64"),
        (shared | {"gain": shared["gain"][:, :4]}, "seq"),
        (lookup_inputs(1, 2001), "2000"),
        (lookup_inputs(25, 1), "24"),
        ({"ids": shared["ids"]}, "gain"),
    ]
    return Traffic("lookup", [(inputs, LOOKUP.expected(inputs)) for inputs in good], bad)


def check_traffic(server, ways, requests):
    traffic = lookup_traffic()
    traffic.run(server, ways, lambda: traffic.answers >= requests)
    assert not traffic.faults
    assert traffic.answers >= requests and traffic.refusals


def check_metadata(server):
    with closing(Client(server)) as client:
        assert client.inner.is_server_live() and client.inner.is_server_ready()
        assert client.inner.is_model_ready("lookup") and client.inner.is_model_ready("lookup", "1")
        assert not client.inner.is_model_ready("absent") and not client.inner.is_model_ready("lookup", "2")
        assert "binary_tensor_data" in client.inner.get_server_metadata()["extensions"]
        metadata = client.inner.get_model_metadata("lookup")
        assert metadata["inputs"][0] == {"name": "ids", "datatype": "INT64", "shape": [-1, -1]}
        assert metadata["outputs"][1] == {"name": "pooled", "datatype": "FP32", "shape": [-1, 1, 8]}
        inputs = lookup_inputs(2, 9)
        outputs = client.infer("lookup", inputs, ["pooled"], request_compression_algorithm="gzip")[0]
        assert_close(outputs, {"pooled": LOOKUP.expected(inputs)["pooled"]})


def check_malformed_requests(server, statuses):
    ids = {"name": "ids", "datatype": "INT64", "shape": [1, 2], "data": [[3, 4]]}
    gain = {"name": "gain", "datatype": "FP32", "shape": [1, 2, 1], "data": [1, 0.5]}
    changes = (
        {"data": [1]},
        {"data": [1, 2, 3]},
        {"data": ["1", "2"]},
        {"data": [1.5, 2]},
        {"data": [2**70, 2]},
        {"shape": [1, -2]},
        {"shape": [2]},
        {"shape": "wide"},
        {"name": "other"},
        {"datatype": "TEXT"},
        {"parameters": {"binary_data_size": 16}},
    )
    bodies = [{"inputs": [ids | change, gain]} for change in changes]
    bodies += [{}, {"inputs": []}, {"inputs": [ids, gain], "outputs": [{"name": "other"}]}]
    for body in (b"{", *(json.dumps(body).encode() for body in bodies)):
        status, answer = server.request("/v2/models/lookup/infer", body)
        assert status in statuses and json.loads(answer)["error"], (body, status, answer)
    good = json.dumps({"id": "café", "inputs": [ids, gain]}).encode()
    assert server.request("/v2/models/absent/infer", good)[0] in (400, 404)
    status, answer = server.request("/v2/models/lookup/infer", good)
    assert status == 200 and json.loads(answer)["id"] == "café"
    assert {output["name"] for output in json.loads(answer)["outputs"]} == {"y", "pooled"}


def check_metrics(server, model, bundle, *more):
    """Those that every server has, once it has answered some requests and refused others."""
    for name in ("request_seconds_count", "batch_size_sum", *more):
        assert server.metric(name, model=model) > 0, name
    assert server.metric("errors_total", model=model, cause="invalid") > 0
    assert server.metric("bundle_info", model=model, sha256=sha256_of(bundle)) > 0
    assert f'buildsys_queue_length{{model="{model}"'.encode() in server.request("/metrics")[1]


def check_request_limit(server):
    """For a server with a limit of 1 MiB."""
    with closing(Client(server)) as client, pytest.raises(Exception, match=r"\[4(00|13)\].*1048576"):
        client.infer("lookup", lookup_inputs(1, 100_000), ["y"])


def check_odd_interface(server, ways):
    x = np.array([3, -1, 2, 0.5], np.float32)
    for way in ways:
        with closing(Client(server, way)) as client:
            for limit in np.array([[1], [9]], np.float32):
                expected = ODD.expected({"x": x, "limit": limit.reshape(())})
                outputs = client.infer("odd", {"x": x, "limit": limit}, list(expected))[0]
                assert_close(outputs, expected | {"total": expected["total"].reshape(1)})
