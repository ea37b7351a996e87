"""Follows the tutorial, and the CI job of docs/operations.md, as they are printed."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from buildsys_runtime.contents import sha256_of

from bench.servers import HOST, Server, free_ports, wait_until
from tests.project.conftest import ROOT
from tests.project.test_docs import FENCED, TUTORIAL, blocks

PROGRAMS = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))


def run(folder, *command):
    environment = os.environ | {"PATH": PROGRAMS}
    process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, (command, process.stdout + process.stderr)
    return process.stdout


def three_ports():
    while True:
        (first,) = free_ports(1)
        with suppress(OSError), socket.create_server((HOST, first + 1)), socket.create_server((HOST, first + 2)):
            return first, first + 1, first + 2


def test_the_tutorial_works(tmp_path):
    """The tests' environment stands in for the one that it installs, and free ports for its own."""
    ports, bundle = three_ports(), tmp_path / "build" / "minilm.bundle"
    text = re.sub(r"\b800([02])\b", lambda match: str(ports[int(match[1])]), TUTORIAL.read_text())
    text = re.sub(r"python3 -m venv .*\npip install .*\nmkdir .*\n", "", text)
    printed, server, served = "", None, []
    with ExitStack() as stack:
        for _, language, block in FENCED.findall(text):
            if language == "yaml":
                (tmp_path / "minilm.yaml").write_text(block)
            elif block.startswith("buildsys serve"):
                command = ["env", "-C", tmp_path, f"PATH={PROGRAMS}", *block.split()]
                server = stack.enter_context(Server(command, ports).once_it_prints("Serving minilm"))
            elif language != "text":
                printed += run(tmp_path, *(("bash", "-e") if language == "sh" else (sys.executable,)), "-c", block)
            if server and served[-1:] != [sha256 := sha256_of(bundle)]:
                served.append(sha256)
                wait_until(lambda: server.metric("bundle_info", sha256=served[-1]), "the rebuilt bundle")  # noqa: B023
    assert served == [sha256_of(tmp_path / f"{name}.bundle") for name in ("old", "new", "old")]
    for words in ("cpu: matches", "[0.176 0.039 0.078]", '"data":[0.17', "Within the bounds", "p99", "same as 1"):
        assert words in printed, words


def test_the_ci_job_passes_a_harmless_change_and_fails_a_harmful_one(project, cli):
    def judge(status):
        cli("lock", "net.yaml")
        for line in commands:
            printed = cli(*line.partition(" > ")[0].split()[1:], status=status * line.startswith("buildsys diff"))
        return json.loads(printed)["failures"]

    # No test may assert on a time.
    job = re.sub(r"--max-slowdown \S+", "--max-slowdown inf --seconds 0", blocks(ROOT / "docs/operations.md", "sh")[0])
    checkout, *commands = job.splitlines()
    git = "git -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false"
    cli("lock", "net.yaml")
    merged = f"git init && git add . && {git} commit -m Model && git update-ref refs/remotes/origin/main HEAD"
    run(project.folder, "bash", "-c", f"{merged} && {checkout}")
    project.configure("dims: {batch: {typical: 3}}")
    assert judge(status=0) == []
    project.shift_weights()
    assert "has the cosine" in judge(status=1)[0]
