"""Serves bundles with Triton, from a repository that lasts as long as the server."""

from __future__ import annotations

import ctypes
import http.client
import ipaddress
import secrets
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from buildsys_runtime import load
from buildsys_runtime.contents import sha256_of, signature
from buildsys_runtime.serving.compatibility import check_successor
from buildsys_runtime.serving.options import DRAIN_SECONDS, ServeOptions, Server, address, keeps_state
from buildsys_runtime.serving.watching import Watcher

from buildsys.bundle.reader import watch
from buildsys.errors import BuildError
from buildsys.serving.repository import add_version, deployed_bundles, read_servable
from buildsys.serving.triton_config import IDLE_SECONDS, batch_limit, parameter, scheduling
from buildsys.serving.triton_program import find_tritonserver
from buildsys.system.scratch import temporary_folder

_SET_PARENT_DEATH_SIGNAL = 1
_SECONDS_TO_LOAD = 300
_NO_BOUND = 0  # on Triton's own queue, which the backend empties into one that it bounds and measures
# These let a client reach the host's memory and files, or change the server.
_LOCAL_APIS = "shared-memory,model-repository,trace,logging"


@contextmanager
def serving(
    bundles: Mapping[str, Path], options: ServeOptions, replicas: int, grpc_port: int | None, metrics_port: int | None
) -> Iterator[Server]:
    """Yields once every model is ready. On leaving, requests in flight finish."""
    watchers = {name: Watcher(name, partial(signature, path)) for name, path in bundles.items()}
    ports = {"http": options.port, "grpc": grpc_port or options.port + 1, "metrics": metrics_port or options.port + 2}
    host = _claimable_host(options.host, ports)
    own_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    with temporary_folder() as repository, ExitStack() as stack:
        models = [_Model(path, Path(repository, name), options, replicas) for name, path in bundles.items()]
        program = find_tritonserver()
        command = [str(program), f"--model-repository={repository}", *_flags(program, host, ports, options)]
        if not any(model.target.startswith("cuda") for model in models):
            command += ["--pinned-memory-pool-byte-size=0", "--allow-gpu-metrics=false"]
        # In a session of its own, it gets one signal from here and not a second from the terminal.
        process = subprocess.Popen(command, start_new_session=True, preexec_fn=_end_with_parent)
        try:
            _wait_until_ready(process, own_host, ports)
            is_ready = partial(_answers, own_host, ports["http"])
            for name, model in zip(bundles, models, strict=True):
                stack.enter_context(watchers[name].calling(partial(model.take_up, is_ready, process)))
            facts = [
                *((name, model.about) for name, model in zip(bundles, models, strict=True)),
                ("HTTP", f"http://{address(host, ports['http'])}, in Triton"),
                ("gRPC", address(host, ports["grpc"])),
                ("metrics", f"http://{address(host, ports['metrics'])}/metrics"),
            ]
            yield Server(facts, lambda: f"tritonserver ended with status {process.wait()}")
        finally:
            process.terminate()
            try:
                process.wait(DRAIN_SECONDS + 5)
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                process.kill()
                process.wait()


class _Model:
    """A model's folder in the repository, which Triton polls."""

    def __init__(self, bundle: Path, folder: Path, options: ServeOptions, replicas: int) -> None:
        self._bundle, self._folder, self._options = bundle, folder, options
        self._first = self._live = manifest = read_servable(bundle, folder.name, options.target, options.entry)
        self.target, device = self._try_loading(options.target)
        self._version = add_version(bundle, folder, self.target, self._config(replicas), options.entry)
        self._sha256 = sha256_of(deployed_bundles(folder)[self._version])
        rows, reason = batch_limit(manifest)
        batching = f"batches of up to {rows} rows" if rows else f"no batches: {reason}"
        if keeps_state(manifest):
            batching = f"{replicas} sequences at once, each idle for at most {IDLE_SECONDS} s"
        elif manifest.get("task") == "generate":
            batching = "streams tokens"
        self.about = f"{self.target} on {device}, at /v2/models/{folder.name}; {batching}"

    def take_up(self, is_ready: Callable[[str], bool], process: subprocess.Popen[bytes]) -> str | None:
        check_unchanged, name = watch(self._bundle), self._folder.name
        if (sha256 := sha256_of(self._bundle)) == self._sha256:
            return None
        manifest = read_servable(self._bundle, name, self.target, self._options.entry)
        check_successor(self._first, self._live, manifest)
        self._try_loading(self.target)
        check_unchanged()
        version = add_version(self._bundle, self._folder, self.target, entry=self._options.entry, force=True)
        deadline = time.monotonic() + _SECONDS_TO_LOAD
        while not is_ready(f"/v2/models/{name}/versions/{version}/ready"):
            if process.poll() is not None or time.monotonic() > deadline:
                raise BuildError("Triton did not load it; its log is above")
            time.sleep(0.05)
        for number, bundle in deployed_bundles(self._folder).items():
            if number < version:
                shutil.rmtree(bundle.parent)
        self._live, self._sha256 = manifest, sha256
        return sha256

    def _try_loading(self, target: str | None) -> tuple[str, str]:
        """Here, where the reason for a failure is at hand. Returns the target and the device."""
        with load(self._bundle, target, device=self._options.device, threads=self._options.threads) as model:
            return model.target, model.device

    def _config(self, replicas: int) -> str:
        options = self._options
        place = f"kind: KIND_GPU gpus: [{options.device}]" if self.target.startswith("cuda") else "kind: KIND_CPU"
        given = {"device": options.device, "threads": options.threads, "max_request_bytes": options.request_bytes}
        given["max_waiting"] = options.queue
        numbers = {key: value for key, value in given.items() if value} | dict(options.limits)
        lines = [scheduling(self._first, _NO_BOUND), f"instance_group {{ count: {replicas} {place} }}"]
        return "\n".join([*lines, *(parameter(key, int(value)) for key, value in numbers.items())])


def _flags(program: Path, host: str, ports: dict[str, int], options: ServeOptions) -> Iterator[str]:
    yield from ("--log-info=false", "--disable-auto-complete-config", f"--exit-timeout-secs={DRAIN_SECONDS}")
    yield from ("--model-control-mode=poll", "--repository-poll-secs=1")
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
