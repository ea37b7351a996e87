"""Checks the Triton backend on a GPU, with tensors in host memory and in CUDA shared memory. It needs CuPy."""

from __future__ import annotations

import base64
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx.numpy_helper
import onnx.parser
from cupy.cuda import runtime as cuda

import buildsys
from bench.method import checked_error
from bench.servers import Server
from buildsys.serving.repository import add_version

MODEL = """<ir_version: 10, opset_import: ["" : 20]> lookup (int64[batch, seq] ids) => (float[batch, seq, 64] y) {
  rows = Gather(table, ids)
  y = MatMul(rows, w)
}"""
WORDS, WIDTH, CLIENTS, ROUNDS, SLOT = 100, 64, 16, 25, 1 << 16
_random = np.random.default_rng(0)
WEIGHTS = {"table": _random.standard_normal((WORDS, WIDTH), "f"), "w": _random.standard_normal((WIDTH, WIDTH), "f")}
CONFIGS = {
    "alone": "max_batch_size: 0",
    "batched": "instance_group { count: 2 } dynamic_batching { max_queue_delay_microseconds: 3000 }",
}


def share_memory(server: Server) -> int:
    address = cuda.malloc(CLIENTS * 2 * SLOT)
    handle = {"b64": base64.b64encode(cuda.ipcGetMemHandle(address)).decode()}
    region = {"raw_handle": handle, "device_id": 0, "byte_size": CLIENTS * 2 * SLOT}
    status, answer = server.request("/v2/cudasharedmemory/region/gpu/register", json.dumps(region).encode())
    if status != 200:
        raise RuntimeError(answer)
    return address


def place(offset: int, size: int) -> dict[str, Any]:
    return {
        "parameters": {"shared_memory_region": "gpu", "shared_memory_offset": offset, "shared_memory_byte_size": size}
    }


def infer(server: Server, model: str, address: int, client: int, ids: np.ndarray) -> np.ndarray:
    """The clients' numbers cover each pairing of input and output, on the host or the GPU, aligned or not."""
    y, offset = np.empty((*ids.shape, WIDTH), np.float32), client * 2 * SLOT + (3 if client & 4 else 0)
    given, wanted = {"name": "ids", "datatype": "INT64", "shape": ids.shape}, {"name": "y"}
    if client & 1:
        given["data"] = ids.ravel().tolist()
    else:
        cuda.memcpy(address + offset, ids.ctypes.data, ids.nbytes, cuda.memcpyHostToDevice)
        cuda.deviceSynchronize()
        given |= place(offset, ids.nbytes)
    if not client & 2:
        wanted |= place(offset + SLOT, y.nbytes)
    body = json.dumps({"inputs": [given], "outputs": [wanted]}).encode()
    status, answer = server.request(f"/v2/models/{model}/infer", body)
    if status != 200:
        raise LookupError(f"{status} {answer.decode()}")
    if client & 2:
        return np.reshape(json.loads(answer)["outputs"][0]["data"], y.shape)
    cuda.memcpy(y.ctypes.data, address + offset + SLOT, y.nbytes, cuda.memcpyDeviceToHost)
    return y


def send(server: Server, model: str, address: int, client: int) -> float:
    """The largest error. One request of each client has an index out of range."""
    random, worst = np.random.default_rng(client), 0.0
    for turn in range(ROUNDS):
        ids = random.integers(0, WORDS, (random.integers(1, 4), random.choice((5, 17))))
        if turn != client:
            expected = WEIGHTS["table"][ids] @ WEIGHTS["w"]
            worst = max(worst, checked_error(infer(server, model, address, client, ids), expected, 1e-4))
            continue
        try:
            infer(server, model, address, client, ids + WORDS)
        except LookupError as error:
            if str(error).startswith("400") and "out of range" in str(error):
                continue
        raise ValueError("an index out of range was not refused as one")
    return worst


def build(folder: Path, target: str) -> Path:
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in WEIGHTS.items())
    onnx.save(model, folder / "lookup.onnx")
    dims = "{batch: {min: 1, max: 64}, seq: {min: 1, max: 64}}"
    (folder / "lookup.yaml").write_text(f"model: lookup.onnx\ndims: {dims}\ntarget: {target}")
    return buildsys.build(folder / "lookup.yaml", folder / "lookup.bundle")


@click.command(help=__doc__)
@click.option("--target", default="cuda:sm_90a", show_default=True)
def main(target: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        bundle, repository = build(Path(name), target), Path(name, "models")
        for model, config in CONFIGS.items():
            add_version(bundle, repository / model, None, config)
        with Server.of_repository(repository) as server, ThreadPoolExecutor(CLIENTS) as pool:
            print(*(line for line in server.log.splitlines() if " runs " in line or line[:1] == "E"), sep="\n")
            address = share_memory(server)
            for model in CONFIGS:
                worst = max(pool.map(partial(send, server, model, address), range(CLIENTS)))
                counts = json.loads(server.request(f"/v2/models/{model}/stats")[1])["model_stats"][0]
                good, bad = (counts["inference_stats"][outcome]["count"] for outcome in ("success", "fail"))
                print(f"{model}: {good} answers in {counts['execution_count']} runs, {bad} refusals, error {worst:.1e}")
        with Server.of_bundle(bundle) as server:
            print(server.log.strip(), f"\nserve: error {send(server, 'lookup', share_memory(server), 0):.1e}")


if __name__ == "__main__":
    main()
