"""Serves bundles on a Ray cluster that is already running. Its nodes are sent the runtime and the bundles."""

from __future__ import annotations

import logging
import shutil
import signal
import socket
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import buildsys_runtime
from buildsys_runtime.compile import find_library
from buildsys_runtime.contents import sha256_of, signature
from buildsys_runtime.serving.compatibility import check_successor
from buildsys_runtime.serving.nodes import has_proxy_at
from buildsys_runtime.serving.options import RAY_PREFIX, ServeOptions, Server, address, keeps_state, routes_of
from buildsys_runtime.serving.watching import Watcher

from buildsys.bundle.reader import matching_targets, read_checksums, watch
from buildsys.errors import BuildError
from buildsys.serving.repository import read_servable
from buildsys.system.scratch import temporary_folder

# A Serve application has one route. These answer for the server as a whole, while any model is there.
_SHARED_APPLICATIONS = {"buildsys": "/v2", "buildsys.metrics": "/metrics"}
_ACCELERATORS = {"cuda": "GPU", "ascend": "NPU", "vulkan": "GPU"}  # Ray's resources, in the runtime's order of choice
_MOST_RUNNING = 1024  # Ray lets this many more than --queue into a replica, whose own bound then holds.


@contextmanager
def serving(bundles: Mapping[str, Path], options: ServeOptions, cluster: str, replicas: int | None) -> Iterator[Server]:
    """Yields once every replica is ready. On leaving, the models are removed and the cluster goes on."""
    watchers = {name: Watcher(name, partial(signature, path)) for name, path in bundles.items()}
    models = [_Model(name, path, options) for name, path in bundles.items()]
    # OpenAI's routes name the model in the body, so the bundles with a task share an application.
    routes: dict[str, list[str]] = {}
    for model in models:
        routes.setdefault("/v1" if "task" in model.first else f"/v2/models/{model.name}", []).append(model.name)
    applications = {RAY_PREFIX + names[0]: (route, names) for route, names in routes.items()}
    with _connected(cluster) as ray, ExitStack() as stack:
        from buildsys_runtime.serving.replica import Shelf
        from ray import serve

        nodes = [node for node in ray.nodes() if node["Alive"]]
        families = {model.name: model.families for model in models}
        resources, replicas = _placement(options.threads or 1, replicas, families.values(), nodes)
        was_running = _start_serve(options)
        if taken := applications.keys() & serve.status().applications.keys():
            raise BuildError(f"the cluster already has the Serve application {min(taken)}: delete it, or give --name")
        stack.callback(_remove, applications, was_running)
        # Replicas that start later get the bundles from it, as long as this process lives.
        shelf = _on_node(ray.get_runtime_context().get_node_id(), Shelf).remote()
        for model in models:
            model.shelve(shelf)
        handles = _deploy(applications, families, shelf, options, resources, replicas)
        runs = {name: handle.describe.remote(name).result() for name, handle in handles.items()}
        for model in models:
            stack.enter_context(watchers[model.name].calling(partial(model.shelve, shelf, handles[model.name])))
        url, count = f"http://{address(options.host, options.port)}", f"{replicas} replica{'s' * (replicas > 1)}"
        facts = [(m.name, f"{runs[m.name]}, in {count}, at {routes_of(m.name, m.first)}") for m in models]
        facts += [("HTTP", f"{url} on each of their nodes"), ("metrics", f"{url}/metrics")]
        yield Server(facts, partial(_wait_while_deployed, applications))


class _Model:
    def __init__(self, name: str, bundle: Path, options: ServeOptions) -> None:
        self.name, self._bundle, self._options, self._sha256 = name, bundle, options, ""
        self.first = self._live = read_servable(bundle, name, options.target, options.entry)
        self.families = [target.partition(":")[0] for target in matching_targets(self.first, options.target)]
        if keeps_state(self.first):
            raise BuildError(
                f"{bundle} keeps state between runs, and Ray sends each request to any replica: "
                "serve it without --ray, or give a decoder `task: generate`"
            )
        if bundle.is_dir():
            raise BuildError(f"--ray sends the bundle's file to the cluster, and {bundle} is a folder")

    def shelve(self, shelf: Any, handle: Any = None) -> str | None:
        """Offers the bundle to the replicas, which watch the shelf."""
        import ray

        check_unchanged = watch(self._bundle)
        manifest = read_servable(self._bundle, self.name, self._options.target, self._options.entry)
        check_successor(self.first, self._live, manifest)
        read_checksums(self._bundle)
        content = self._bundle.read_bytes()
        check_unchanged()
        if (sha256 := sha256_of(content)) == self._sha256:
            return None
        stored = [ray.put(content)]
        # One replica tries it first, since the device may be on another machine, and those that start later need it.
        if handle and (refusal := handle.take_up.remote(self.name, stored).result()):
            raise BuildError(refusal)
        ray.get(shelf.put.remote(self.name, sha256, stored))
        self._live, self._sha256 = manifest, sha256
        return sha256


def _on_node(node: str, actor_or_task: Any) -> Any:
    import ray

    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=strategy)(actor_or_task)


def _start_serve(options: ServeOptions) -> bool:
    """Returns whether it was running already."""
    import ray
    from ray import serve

    before = serve.status()
    was_running = bool(before.proxies or before.applications)
    serve.start(http_options={"host": options.host, "port": options.port}, logging_config={"log_level": "WARNING"})
    if not (proxies := serve.status().proxies):
        raise BuildError("Ray Serve runs on that cluster with no HTTP proxy: restart it with one")
    # A cluster has one address for all its applications. Whoever came first chose it, and Ray's API does not tell it.
    node = min(proxies, key=lambda node: proxies[node] != "HEALTHY")
    if was_running and not ray.get(_on_node(node, has_proxy_at).remote(options.host, options.port)):
        raise BuildError(
            f"Ray Serve already listens on that cluster, and not at {address(options.host, options.port)}: "
            "give the --host and --port that it was started with"
        )
    return was_running


def _remove(applications: Collection[str], was_running: bool) -> None:
    from ray import exceptions, serve

    with suppress(exceptions.RayError):  # The cluster may be gone.
        for name in applications:
            serve.delete(name)
        if not any(each.startswith(RAY_PREFIX) for each in serve.status().applications):
            for name in _SHARED_APPLICATIONS:
                serve.delete(name)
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


def _accelerator(families: Collection[str], offered: Collection[str]) -> str | None:
    """The resource for the first family that the runtime would try, of those that the cluster can run."""
    wanted = [resource for family, resource in _ACCELERATORS.items() if family in families]
    if found := next((resource for resource in wanted if resource in offered), None):
        return found
    # Vulkan also runs on devices that Ray does not count.
    return None if "cpu" in families or "vulkan" in families else wanted[0]


def _placement(
    threads: int, asked: int | None, families: Iterable[Collection[str]], nodes: list[Any]
) -> tuple[dict[str, int], int]:
    """What each replica reserves, and how many there are. Ray would wait for ever for room that is not there."""
    offered = {kind for node in nodes for kind, count in node["Resources"].items() if count}
    accelerators = {kind: 1 for each in families if (kind := _accelerator(each, offered))}
    needs = {"CPU": threads} | accelerators
    room = [int(min(node["Resources"].get(kind, 0) // count for kind, count in needs.items())) for node in nodes]
    replicas = asked or max(1, sum(room if accelerators else map(bool, room)))
    # With --replicas the user may be counting on an autoscaler.
    if replicas > sum(room):
        wanted = " and ".join(f"{count} {kind}" for kind, count in needs.items())
        problem = f"the cluster has room for {sum(room)} replicas of {wanted}"
        if not asked:
            raise BuildError(f"{problem}; give --replicas to wait for it to grow")
        logging.getLogger("buildsys").info(f"Waiting for more nodes, since {problem}")
    return needs, replicas


def _deploy(
    applications: Mapping[str, tuple[str, list[str]]],
    families: Mapping[str, list[str]],
    shelf: Any,
    options: ServeOptions,
    resources: Mapping[str, int],
    replicas: int,
) -> dict[str, Any]:
    """Returns a handle for each model. The applications share what a replica reserves."""
    from buildsys_runtime.serving.replica import Front, Replica
    from ray import serve

    # Ray counts in ten-thousandths, and a share that was rounded up would not fit.
    shares = {kind: count * 10_000 // len(applications) / 10_000 for kind, count in resources.items()}
    replica = serve.deployment(
        Replica,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": shares.pop("CPU"), "num_gpus": shares.pop("GPU", 0), "resources": shares},
        max_ongoing_requests=options.queue + _MOST_RUNNING,
        max_queued_requests=options.queue,
        max_constructor_retry_count=2,
    )
    own, quiet = replace(options, threads=resources["CPU"]), {"enable_access_log": False}
    targets = [
        serve.RunTarget(replica.bind(shelf, {each: families[each] for each in names}, own), name, route, quiet)
        for name, (route, names) in applications.items()
    ]
    for name in _SHARED_APPLICATIONS.keys() - serve.status().applications.keys():
        front = serve.deployment(Front, ray_actor_options={"num_cpus": 0}).bind()
        targets.append(serve.RunTarget(front, name, _SHARED_APPLICATIONS[name], quiet))
    try:
        handles = serve.run_many(targets, wait_for_applications_running=False)
    except (RuntimeError, serve.exceptions.RayServeException) as error:
        raise BuildError(f"the replicas did not start: {error}") from error
    while not _have_started([target.name for target in targets], serve.status().applications):
        time.sleep(0.2)
    return {name: handle for (_, names), handle in zip(applications.values(), handles, strict=False) for name in names}


def _have_started(names: Collection[str], statuses: Mapping[str, Any]) -> bool:
    """Ray's own wait would not end where only some replicas fail, as for want of a device: it retries them for ever."""
    for name in names:
        if name not in statuses:
            raise BuildError(f"the Serve application {name} is gone from the cluster")
        reports = [each.message for each in statuses[name].deployments.values() if "failed to start" in each.message]
        if reports or statuses[name].status == "DEPLOY_FAILED":
            cause = (*reports, statuses[name].message)[0].strip().rpartition("\n")[2]  # the end of a traceback
            raise BuildError(f"the replicas did not start: {cause}")
    return all(statuses[name].status == "RUNNING" for name in names)


def _wait_while_deployed(applications: Collection[str]) -> str:
    from ray import exceptions, serve

    with suppress(exceptions.RayError):
        while serve.status().applications.keys() >= set(applications):
            time.sleep(2)
    return f"the Serve application {' or '.join(applications)} is gone from the cluster"
