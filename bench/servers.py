"""Starts the real servers on loopback, for the soak runs and the tests."""

from __future__ import annotations

import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

from bench import ROOT
from buildsys.serving.triton_program import find_tritonserver

HOST = "127.0.0.1"


def wait_until(condition: Callable[[], object], what: str, seconds: float = 180) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.05)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


class Server:
    def __init__(self, command: Sequence[object], ports: Sequence[int]) -> None:
        self.http, self.grpc, self.metrics = ports
        self._log = Path(tempfile.mkdtemp(), "log")
        paths = os.pathsep.join(filter(None, (str(ROOT), str(ROOT / "runtime" / "python"), os.getenv("PYTHONPATH"))))
        with self._log.open("w") as log:
            options = {"stdout": log, "stderr": log, "env": os.environ | {"PYTHONPATH": paths}}
            self.process = subprocess.Popen(list(map(str, command)), **options)

    @classmethod
    def of_bundle(
        cls, bundle: Path, *flags: object, ray: str | None = None, port: int | None = None, triton: bool = True
    ) -> Self:
        """`buildsys serve`. Further bundles go among the flags."""
        first, grpc, metrics = free_ports(3)
        where: Sequence[object] = ("--triton", "--grpc-port", grpc, "--metrics-port", metrics)
        if ray or not triton:
            where, metrics = ("--ray", ray) if ray else ("--no-triton",), port or first
        command = (sys.executable, "-m", "buildsys", "serve", bundle, "--port", port or first, *where, *flags)
        return cls(command, (port or first, grpc, metrics)).once_it_prints("Ctrl-C stops it")

    @classmethod
    def of_repository(cls, repository: Path) -> Self:
        """A user's own Triton, which watches a repository."""
        ports = free_ports(3)
        flags = [f"--model-repository={repository}", "--model-control-mode=poll", "--repository-poll-secs=1"]
        for service, port in zip(("http", "grpc", "metrics"), ports, strict=True):
            flags += [f"--{service}-address={HOST}", f"--{service}-port={port}"]
        return cls([find_tritonserver(), *flags, "--exit-on-error=false"], ports).once_it_prints("Started Metrics")

    def once_it_prints(self, text: str) -> Self:
        with suppress(TimeoutError):
            wait_until(lambda: text in self.log or self.process.poll() is not None, "the server", 480)
        if text not in self.log:
            with self:
                raise RuntimeError(f"the server did not start:\n{self.log}")
        return self

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def request(
        self, path: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> tuple[int, bytes]:
        """A POST if there is a body."""
        with closing(http.client.HTTPConnection(HOST, self.metrics if path == "/metrics" else self.http, 120)) as link:
            link.request("GET" if body is None else "POST", path, body, dict(headers or {}))
            response = link.getresponse()
            return response.status, response.read()

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have those labels."""
        families = text_string_to_metric_families(self.request("/metrics")[1].decode())
        samples = (each for family in families for each in family.samples if each.name == f"buildsys_{name}")
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def children(self) -> list[int]:
        return [
            int(pid) for pid in Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
        ]

    def stop(self) -> int:
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._log.unlink()
        self._log.parent.rmdir()


def ray_replicas(name: str) -> list[int]:
    """The process ids of a model's replicas. Only for the sealed cluster, where no other process can be seen."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.read_bytes().startswith(f"ray::ServeReplica:buildsys-{name}:".encode()):
                found.append(int(path.parent.name))
    return found
