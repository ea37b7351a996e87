"""Checks docs/serving with no container engine. It needs a package index, and the bundles in build/.

Each stage of a Dockerfile gets a folder for its root, and a fresh environment in place of its base image.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import venv
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import Any

import click
import jsonschema
import yaml

from bench import ROOT
from bench.servers import HOST, Server, free_ports, wait_until
from buildsys.serving.triton_program import find_tritonserver

FOLDER = ROOT / "docs" / "serving"
_IDS = {"datatype": "INT64", "shape": [1, 2], "data": [1, 1]}
_TENSORS = {"inputs": [{"name": name, **_IDS} for name in ("input_ids", "attention_mask", "token_type_ids")]}
_REQUESTS = {
    "Dockerfile": ("/v2/models/minilm/infer", _TENSORS),
    "runtime.Dockerfile": ("/v1/embeddings", {"input": "a text"}),
}


class Stage:
    def __init__(self, root: Path, image: str) -> None:
        self.root = self.folder = root
        root.mkdir()
        if image.startswith("python:"):
            venv.create(root / "usr", with_pip=True)
        programs = root / "usr" / "bin" if image.startswith("python:") else find_tritonserver().parent
        self.variables = {"PATH": f"{programs}:/usr/bin:/bin", "PYTHONPATH": ""}
        self.variables |= {"CC": "false"} if "slim" in image else {}

    def rooted(self, text: str) -> str:
        return re.sub(r"(?<![\w.])/(?=[a-z])", f"{self.root}/", text)

    def copy(self, origin: Path, sources: list[str], destination: str) -> None:
        place = self.folder / self.rooted(destination)
        for source in (origin / each.lstrip("/") for each in sources):
            if source.is_dir():
                shutil.copytree(source, place, ignore=shutil.ignore_patterns("build", "__pycache__", "*.egg-info"))
            else:
                place.mkdir(exist_ok=True)
                shutil.copy(source, place)


def build(dockerfile: Path, folder: Path) -> tuple[Stage, list[str]]:
    """The last stage, and its command."""
    stages: dict[str, Stage] = {}
    arguments: dict[str, str] = {}
    for word, rest in re.findall(r"^([A-Z]+) (.*)", dockerfile.read_text(), re.MULTILINE):
        if word == "CMD":
            return stages[[*stages][-1]], json.loads(rest)
        parts = shlex.split(rest := Template(rest).safe_substitute(arguments))
        flags = dict(each.split("=") for each in parts if each.startswith("--") and word == "COPY")
        if word == "FROM":
            stage = stages[parts[-1]] = Stage(folder / str(len(stages)), parts[0])
        elif word in ("ARG", "ENV"):
            (arguments if word == "ARG" else stage.variables).update([rest.split("=")])
        elif word == "WORKDIR":
            stage.folder = Path(stage.rooted(rest))
            stage.folder.mkdir()
        elif word == "COPY":
            stage.copy(stages[flags["--from"]].root if "--from" in flags else ROOT, parts[len(flags) : -1], parts[-1])
        elif word == "RUN":
            environment = os.environ | stage.variables | {"PIP_QUIET": "1"}
            subprocess.run(stage.rooted(rest), shell=True, cwd=stage.folder, env=environment, check=True)
        elif word not in ("USER", "EXPOSE"):
            raise NotImplementedError(word)
    raise ValueError(f"{dockerfile} has no CMD")


def check_image(dockerfile: Path, probes: list[str]) -> None:
    """The command runs as it is written, but on loopback and on free ports."""
    with tempfile.TemporaryDirectory() as folder:
        (stage, command), ports = build(dockerfile, Path(folder)), free_ports(3)
        command = [stage.rooted(each.replace("0.0.0.0", HOST).replace("8000", str(ports[0]))) for each in command]
        for service, port in zip(("http", "grpc", "metrics"), ports, strict=True):
            command += [f"--{service}-address={HOST}", f"--{service}-port={port}"] * (command[0] == "tritonserver")
        settings = (f"{name}={value}" for name, value in stage.variables.items())
        with Server(["env", "-C", stage.root, *settings, *command], ports) as server:

            def is_ready() -> bool:
                assert server.process.poll() is None, server.log
                with suppress(ConnectionError):
                    return all(server.request(path)[0] == 200 for path in probes)
                return False

            wait_until(is_ready, "the probes")
            path, body = _REQUESTS[dockerfile.name]
            status, answer = server.request(path, json.dumps(body).encode())
            assert status == 200 and server.stop() == 0, (answer, server.log)
    print(f"{dockerfile.name}: its steps ran, and its command passed the probes, answered and ended on SIGTERM")


def _closed(schema: Any) -> Any:
    """Kubernetes drops a field that it does not know, so a misspelling would pass."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: _closed(value) for key, value in schema.items()}
    return inner | (
        {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    )


@click.command(help=__doc__)
@click.option("--crd", type=click.File(), required=True, help="KServe's serving.kserve.io_inferenceservices.yaml.")
def main(crd: Any) -> None:
    service = yaml.safe_load((FOLDER / "kserve.yaml").read_text())
    versions = {each["name"]: each for each in yaml.safe_load(crd)["spec"]["versions"]}
    schema = versions[service["apiVersion"].partition("/")[2]]["schema"]["openAPIV3Schema"]
    jsonschema.Draft7Validator(_closed(schema)).validate(service)
    print("kserve.yaml fits the schema")
    (container,) = service["spec"]["predictor"]["containers"]
    for name in _REQUESTS:
        check_image(FOLDER / name, [container[each]["httpGet"]["path"] for each in ("readinessProbe", "livenessProbe")])


if __name__ == "__main__":
    main()
