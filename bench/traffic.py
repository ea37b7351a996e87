"""Concurrent `tritonclient` clients that check every answer, and mix bad requests in with the good."""

from __future__ import annotations

import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

from bench.servers import HOST, Server

CLIENTS = 16
Arrays = Mapping[str, np.ndarray]


class Client:
    """`way` is "binary" or "json" over HTTP, or "grpc"."""

    def __init__(self, server: Server, way: str = "binary") -> None:
        self.way = way
        if way == "grpc":
            self.api, self.inner = tritonclient.grpc, tritonclient.grpc.InferenceServerClient(f"{HOST}:{server.grpc}")
        else:
            self.api = tritonclient.http
            self.inner = tritonclient.http.InferenceServerClient(f"{HOST}:{server.http}", network_timeout=120)

    def infer(self, model: str, inputs: Arrays, outputs: Sequence[str], **options: Any) -> tuple[Arrays, str]:
        """The outputs, and the version that gave them."""
        form = {} if self.way == "grpc" else {"binary_data": self.way == "binary"}
        given = [
            self.api.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
                array, **form
            )
            for name, array in inputs.items()
        ]
        wanted = [self.api.InferRequestedOutput(name, **form) for name in outputs]
        result = self.inner.infer(model, given, outputs=wanted, **options)
        response = result.get_response()
        version = response.model_version if self.way == "grpc" else response["model_version"]
        # The client gives an empty tensor the type float64, whatever the response says.
        heads = {name: result.get_output(name) for name in outputs}
        types = {name: head.datatype if self.way == "grpc" else head["datatype"] for name, head in heads.items()}
        return {name: result.as_numpy(name).astype(triton_to_np_dtype(types[name])) for name in outputs}, version

    def close(self) -> None:
        self.inner.close()


def stream_tokens(server: Server, model: str, prompt: Sequence[int], copies: int = 1, **settings: Any) -> Iterator[int]:
    """From a decoupled model in Triton, over gRPC. Closing it cancels the rest."""
    types = {bool: np.bool_, int: np.int64, float: np.float32}
    arrays = {name: np.array([value], types[type(value)]) for name, value in settings.items()}
    inputs = [
        tritonclient.grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in (arrays | {"input_ids": np.array(list(prompt), np.int64)}).items()
    ]
    responses: SimpleQueue[Any] = SimpleQueue()
    with tritonclient.grpc.InferenceServerClient(f"{HOST}:{server.grpc}") as client:
        client.start_stream(lambda result, error: responses.put(error or result))
        try:
            for _ in range(copies):
                client.async_stream_infer(model, inputs)
            while copies:
                if isinstance(response := responses.get(timeout=120), Exception):
                    raise response
                yield int(response.as_numpy("token")[0])
                copies -= bool(response.as_numpy("finish_reason")[0])
        finally:
            client.stop_stream(cancel_requests=bool(copies))


@dataclass
class Traffic:
    model: str
    good: Sequence[tuple[Arrays, Arrays]]  # inputs and the outputs that they must give
    bad: Sequence[tuple[Arrays, str]]  # inputs and words that their refusal must hold
    versions: Counter[str] = field(default_factory=Counter)  # of the right answers
    refusals: int = 0
    faults: list[str] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def answers(self) -> int:
        with self._lock:
            return self.versions.total()

    def run(self, server: Server, ways: Sequence[str], until: Callable[[], bool]) -> None:
        """A tenth of the requests are bad. It ends early after many faults."""

        def send(number: int) -> None:
            choices = random.Random(f"{number} {self.answers}")
            with closing(Client(server, ways[number % len(ways)])) as client:
                while not until() and len(self.faults) < 1000:
                    if self.bad and choices.random() < 0.1:
                        self._send_bad(client, *choices.choice(self.bad))
                    else:
                        self._send_good(client, *choices.choice(self.good))

        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(send, range(CLIENTS)))

    def _send_good(self, client: Client, inputs: Arrays, expected: Arrays) -> None:
        try:
            outputs, version = client.infer(self.model, inputs, list(expected))
        except InferenceServerException as error:
            self.faults.append(f"a good request failed: {error}")
            return
        for name, wanted in expected.items():
            got = outputs[name]
            if got.shape != wanted.shape or not np.abs(got - wanted).max() <= 1e-4 * np.abs(wanted).max():
                self.faults.append(f"a wrong answer for {name} {wanted.shape} over {client.way}")
                return
        with self._lock:
            self.versions[version] += 1

    def _send_bad(self, client: Client, inputs: Arrays, cause: str) -> None:
        try:
            client.infer(self.model, inputs, list(self.good[0][1]))
            self.faults.append(f"a request was answered that should have failed with '{cause}'")
        except InferenceServerException as error:
            if error.status() not in ("400", "StatusCode.INVALID_ARGUMENT") or cause not in error.message():
                self.faults.append(f"expected a refusal with '{cause}', not {error}")
                return
            with self._lock:
                self.refusals += 1
