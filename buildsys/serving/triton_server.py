"""Serves one bundle with Triton, from a repository that lasts as long as the server."""

from __future__ import annotations

import ctypes
import http.client
import ipaddress
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import buildsys_runtime

from buildsys.errors import BuildError
from buildsys.serving.options import ServeOptions, Server, address
from buildsys.serving.repository import add_version
from buildsys.serving.triton_config import batch_limit, parameter, scheduling
from buildsys.serving.triton_program import find_tritonserver
from buildsys.system.scratch import temporary_folder

_SET_PARENT_DEATH_SIGNAL = 1
_DRAIN_SECONDS = 30
# These let a client reach the host's memory and files, or change the server.
_LOCAL_APIS = "shared-memory,model-repository,trace,logging"


@contextmanager
def serving(options: ServeOptions, manifest: Mapping[str, Any]) -> Iterator[Server]:
    """Yields once the model is ready. On leaving, requests in flight finish."""
    with buildsys_runtime.load(options.bundle, options.target, device=options.device, threads=options.threads) as model:
        target, device = model.target, model.device
    rows, reason = batch_limit(manifest)
    ports = {
        "http": options.port,
        "grpc": options.grpc_port or options.port + 1,
        "metrics": options.metrics_port or options.port + 2,
    }
    host = _claimable_host(options.host, ports)
    program = find_tritonserver()
    with temporary_folder() as repository:
        add_version(
            options.bundle, Path(repository, options.name), target, _config(options, manifest, target), options.entry
        )
        command = [str(program), f"--model-repository={repository}", *_flags(program, host, ports, options)]
        if not target.startswith("cuda"):
            command += ["--pinned-memory-pool-byte-size=0", "--allow-gpu-metrics=false"]
        # In a session of its own, it gets one signal from here and not a second from the terminal.
        process = subprocess.Popen(command, start_new_session=True, preexec_fn=_end_with_parent)
        try:
            _wait_until_ready(process, host, ports)
            facts = {
                "runs": f"{target} on {device}, in Triton",
                "HTTP": f"http://{address(host, ports['http'])}/v2/models/{options.name}",
                "gRPC": address(host, ports["grpc"]),
                "metrics": f"http://{address(host, ports['metrics'])}/metrics",
                "batching": f"up to {rows} rows" if rows else f"off: {reason}",
            }
            yield Server(facts, lambda: f"tritonserver ended with status {process.wait()}")
        finally:
            process.terminate()
            try:
                process.wait(_DRAIN_SECONDS + 5)
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                process.kill()
                process.wait()


def _config(options: ServeOptions, manifest: Mapping[str, Any], target: str) -> str:
    place = f"kind: KIND_GPU gpus: [{options.device}]" if target.startswith("cuda") else "kind: KIND_CPU"
    parameters = {"device": options.device, "threads": options.threads, "max_request_bytes": options.request_bytes}
    lines = [scheduling(manifest, options.queue), f"instance_group {{ count: {options.replicas or 1} {place} }}"]
    return "\n".join([*lines, *(parameter(key, value) for key, value in parameters.items() if value)])


def _flags(program: Path, host: str, ports: dict[str, int], options: ServeOptions) -> Iterator[str]:
    yield from ("--log-info=false", "--disable-auto-complete-config", f"--exit-timeout-secs={_DRAIN_SECONDS}")
    for service, port in ports.items():
        yield f"--{service}-port={port}"
        if ":" not in host:
            yield f"--{service}-address={host}"
        else:
            yield f"--grpc-address=[{host}]" if service == "grpc" else f"--{service}-address=ipv6:{host}"
    if not ipaddress.ip_address(host).is_loopback:
        lock = f"{_LOCAL_APIS}:key={secrets.token_hex(16)}"
        yield from (f"--http-restricted-api={lock}", f"--grpc-restricted-protocol={lock}")
    usage = subprocess.run([program, "--help"], capture_output=True, check=False)
    if b"--http-max-input-size" in usage.stdout + usage.stderr:  # Newer servers have a limit of their own.
        yield f"--http-max-input-size={options.request_bytes}"


def _claimable_host(name: str, ports: dict[str, int]) -> str:
    """Triton's own report of a port in use is buried in its log, and another server there would pass for ready."""
    if len(set(ports.values())) < len(ports):
        raise BuildError(f"the ports for HTTP, gRPC and metrics must differ, and are {list(ports.values())}")
    try:
        family, *_, (host, *_) = min(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise BuildError(f"cannot listen on {name!r}: {error}") from error
    for service, port in ports.items():
        try:
            socket.create_server((host, port), family=family).close()
        except (OSError, OverflowError) as error:
            flag = "--port" if service == "http" else f"--{service}-port"
            raise BuildError(f"cannot listen on {address(str(host), port)} ({flag}): {error}") from error
    return str(host)


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)


def _wait_until_ready(process: subprocess.Popen[bytes], host: str, ports: dict[str, int]) -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    while process.poll() is None:
        if _answers(host, ports["http"], "/v2/health/ready") and _answers(host, ports["metrics"], "/metrics"):
            return
        time.sleep(0.05)
    raise BuildError(f"tritonserver ended with status {process.returncode} before it was ready; its log is above")


def _answers(host: str, port: int, path: str) -> bool:
    try:
        with closing(http.client.HTTPConnection(host, port, timeout=5)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
