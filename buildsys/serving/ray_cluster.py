"""Serves one bundle on a Ray cluster that is already running. Its nodes are sent the runtime and the bundle."""

from __future__ import annotations

import logging
import shutil
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import buildsys_runtime
from buildsys_runtime.compile import find_library

from buildsys.bundle.reader import matching_targets, read_checksums, watch
from buildsys.errors import BuildError
from buildsys.serving.options import ServeOptions, Server, address, why_not_batched
from buildsys.system.scratch import temporary_folder

# Each model is an application of its own. One more answers for the server as a whole, while any of them is there.
_SHARED_APPLICATION, _MODEL_PREFIX = "buildsys", "buildsys-"
_REQUESTS_IN_A_REPLICA = 32


@contextmanager
def serving(options: ServeOptions, manifest: Mapping[str, Any], cluster: str) -> Iterator[Server]:
    """Yields once every replica is ready. On leaving, the model is removed and the cluster goes on."""
    for flag in ("grpc_port", "metrics_port", "device"):
        if getattr(options, flag):
            raise BuildError(f"--{flag.replace('_', '-')} is for Triton, and cannot go with --ray")
    if manifest.get("state"):
        raise BuildError(
            f"{options.bundle} keeps state between runs, and Ray sends each request to any replica: "
            "serve it without --ray, or build it without `state`"
        )
    if options.bundle.is_dir():
        raise BuildError(f"--ray sends the bundle's file to the cluster, and {options.bundle} is a folder")
    check_unchanged = watch(options.bundle)
    read_checksums(options.bundle)
    with _connected(cluster) as ray:
        from ray import serve

        resources, replicas = _placement(options, manifest, [node for node in ray.nodes() if node["Alive"]])
        was_running = serve.context._get_global_client(raise_if_no_controller_running=False) is not None
        serve.start(http_options={"host": options.host, "port": options.port}, logging_config={"log_level": "WARNING"})
        # A cluster has one address for all its applications, and whoever came first chose it.
        http = serve.context._get_global_client().http_config
        if (http.host, http.port) != (options.host, options.port):
            raise BuildError(f"Ray Serve already listens on that cluster: give --host {http.host} --port {http.port}")
        name = _MODEL_PREFIX + options.name
        if name in serve.status().applications:
            raise BuildError(f"the cluster already has the Serve application {name}: delete it, or give --name")
        # The object store keeps the bundle, for replicas that start later, as long as this process lives.
        fetch = partial(ray.get, ray.put(options.bundle.read_bytes()))
        try:
            check_unchanged()
            handle = _deploy(fetch, options, resources, replicas)
            facts = {
                "runs": f"{handle.describe.remote().result()}, in {replicas} replica{'s' * (replicas > 1)}",
                "HTTP": f"http://{address(options.host, options.port)}/v2/models/{options.name} on each of their nodes",
                "batching": f"off: {reason}" if (reason := why_not_batched(manifest)) else "on",
            }
            yield Server(facts, lambda: _wait_while_deployed(name))
        finally:
            with suppress(ray.exceptions.RayError):  # The cluster may be gone.
                serve.delete(name)
                if not any(each.startswith(_MODEL_PREFIX) for each in serve.status().applications):
                    serve.delete(_SHARED_APPLICATION)
                if not was_running and not serve.status().applications:
                    serve.shutdown()  # Its proxies would go on holding the port.


@contextmanager
def _connected(cluster: str) -> Iterator[Any]:
    _check_reachable(cluster)
    try:
        import ray
        import ray.serve
    except ImportError as error:
        raise BuildError(f"--ray needs the `serve` extra: pip install 'buildsys[serve]' ({error})") from error
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    with temporary_folder() as folder:
        package = Path(folder, "buildsys_runtime")
        shutil.copytree(Path(buildsys_runtime.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(find_library(), package)
        handler = signal.getsignal(signal.SIGTERM)
        try:
            environment = {"py_modules": [str(package)]}
            ray.init(cluster, runtime_env=environment, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise BuildError(f"cannot join the Ray cluster at {cluster}: {error}") from error
    signal.signal(signal.SIGTERM, handler)  # Ray's own would end the process with the model still deployed.
    try:
        yield ray
    finally:
        ray.shutdown()


def _check_reachable(cluster: str) -> None:
    """Given other words, such as `local` or none, Ray would start a cluster; given a dead address, it waits minutes."""
    if cluster == "auto":
        return
    try:
        parts = urlsplit(f"//{cluster}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise BuildError(f"--ray is {cluster!r}, but must be the HOST:PORT of a running cluster's head, or auto")
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise BuildError(f"no Ray cluster answers at {cluster}: {error}") from error


def _placement(options: ServeOptions, manifest: Mapping[str, Any], nodes: list[Any]) -> tuple[dict[str, int], int]:
    """What each replica reserves, and how many there are. Ray would wait for ever for room that is not there."""
    on_cuda = [name.startswith("cuda") for name in matching_targets(manifest, options.target)]
    gpus = all(on_cuda) or (any(on_cuda) and any(node["Resources"].get("GPU") for node in nodes))
    needs = {"CPU": options.threads or 1} | ({"GPU": 1} if gpus else {})
    room = [int(min(node["Resources"].get(kind, 0) // count for kind, count in needs.items())) for node in nodes]
    replicas = options.replicas or max(1, sum(map(bool, room)))
    # With --replicas the user may be counting on an autoscaler.
    if replicas > sum(room):
        wanted = " and ".join(f"{count} {kind}" for kind, count in needs.items())
        problem = f"the cluster has room for {sum(room)} replicas of {wanted}"
        if not options.replicas:
            raise BuildError(f"{problem}; give --replicas to wait for it to grow")
        logging.getLogger("buildsys").info(f"Waiting for more nodes, since {problem}")
    return {f"num_{kind.lower()}s": count for kind, count in needs.items()}, replicas


def _deploy(fetch: Callable[[], bytes], options: ServeOptions, resources: dict[str, int], replicas: int) -> Any:
    from buildsys_runtime.endpoints import ModelEndpoint, ServerEndpoint
    from ray import serve

    model = serve.deployment(
        ModelEndpoint,
        num_replicas=replicas,
        ray_actor_options=resources,
        max_ongoing_requests=_REQUESTS_IN_A_REPLICA,
        max_queued_requests=options.queue,
        max_constructor_retry_count=2,
    )
    loading = {"target": options.target, "threads": resources["num_cpus"]}
    bound = model.bind(fetch, options.name, options.request_bytes, options.entry, **loading)
    quiet = {"enable_access_log": False}
    targets = [serve.RunTarget(bound, _MODEL_PREFIX + options.name, f"/v2/models/{options.name}", quiet)]
    if _SHARED_APPLICATION not in serve.status().applications:
        shared = serve.deployment(ServerEndpoint, ray_actor_options={"num_cpus": 0}).bind()
        targets.append(serve.RunTarget(shared, _SHARED_APPLICATION, "/v2", quiet))
    try:
        return serve.run_many(targets)[0]
    except (RuntimeError, serve.exceptions.RayServeException) as error:
        application = serve.status().applications.get(targets[0].name)
        reports = [each.message for each in application.deployments.values()] if application else []
        cause = next(filter(None, reports), str(error)).strip().splitlines()[-1]  # the end of a traceback
        raise BuildError(f"the replicas did not start: {cause}") from error


def _wait_while_deployed(name: str) -> str:
    from ray import exceptions, serve

    with suppress(exceptions.RayError):
        while name in serve.status().applications:
            time.sleep(2)
    return f"the Serve application {name} is gone from the cluster"
