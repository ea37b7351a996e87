"""`buildsys serve`: the runtime's, with Triton and Ray."""

from __future__ import annotations

from typing import Any

import click
from buildsys_runtime.commands import serve
from buildsys_runtime.serving import server

from buildsys.errors import BuildError
from buildsys.serving import ray_cluster, triton_server
from buildsys.serving.repository import read_servable


@click.command("serve", help=serve.command.help, context_settings={"show_default": True})
@serve.serve_options
@click.option("--triton/--no-triton", default=None, help="[default: Triton, unless there is a task or an API key]")
@click.option("--grpc-port", type=serve.PORT, metavar="N", help="Triton's.  [default: the port plus 1]")
@click.option("--metrics-port", type=serve.PORT, metavar="N", help="Triton's.  [default: the port plus 2]")
@click.option("--ray", "cluster", metavar="ADDRESS", help="Run on this Ray cluster.")
@click.option(
    "--replicas", type=click.IntRange(1, 4096), metavar="N", help="[default: 1, or one for each Ray node or device]"
)
def command(
    triton: bool | None,
    grpc_port: int | None,
    metrics_port: int | None,
    cluster: str | None,
    replicas: int | None,
    **flags: Any,
) -> None:
    bundles, options = serve.read_flags(**flags)
    manifests = {name: read_servable(path, name, options.target, options.entry) for name, path in bundles.items()}
    if triton is None:
        triton = cluster is None and not options.api_key and not any("task" in each for each in manifests.values())
    if cluster is not None:
        _refuse("is for Triton, and cannot go with --ray", triton=triton, device=options.device)
        _refuse("is for Triton, and cannot go with --ray", grpc_port=grpc_port, metrics_port=metrics_port)
        starting = ray_cluster.serving(bundles, options, cluster, replicas)
    elif triton:
        _refuse("cannot go with Triton, which checks none", api_key=options.api_key)
        starting = triton_server.serving(bundles, options, replicas or 1, grpc_port, metrics_port)
    else:
        _refuse("needs --triton", grpc_port=grpc_port, metrics_port=metrics_port)
        _refuse(
            "needs --triton or --ray: one process already batches every request", replicas=replicas not in (None, 1)
        )
        starting = server.serving(bundles, options)
    serve.serve_until_stopped(starting, bundles, options)


def _refuse(reason: str, **flags: object) -> None:
    for name in filter(flags.get, flags):
        raise BuildError(f"--{name.replace('_', '-')} {reason}")
