import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import Case

ROOT = Path(__file__).resolve().parents[2]
NETWORK = Case(
    """(float[batch, 24] x) => (float[batch, 32] y) {
         hidden = MatMul(x, first)
         active = Relu(hidden)
         scores = MatMul(active, second)
         y = Softmax(scores)
       }""",
    {"first": (24, 40), "second": (40, 32)},
    ({"batch": 3},),
)
# The smallest model that has a kernel, for tests that compile with an empty cache.
SCALE = Case("(float[batch, 4] x) => (float[batch, 4] y) { y = Mul(x, w) }", {"w": (4,)}, ({"batch": 3},))


class Project:
    """A folder with a model and its recipe."""

    def __init__(self, folder, case=NETWORK, settings=""):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.case = folder, case
        self.recipe, self.lock, self.bundle = folder / "net.yaml", folder / "net.lock", folder / "build" / "net.bundle"
        self.save_model(case.model())
        self.configure(settings)
        self.inputs = case.inputs(case.shapes[0])
        np.savez(folder / "in.npz", **self.inputs)

    def save_model(self, model):
        (self.folder / "net.data").unlink(missing_ok=True)
        onnx.save(model, self.folder / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)

    def change_one_weight(self):
        with (self.folder / "net.data").open("r+b") as file:
            file.write(np.float32(0.125).tobytes())

    def shift_weights(self):
        weights = (self.folder / "net.data").read_bytes()
        (self.folder / "net.data").write_bytes(weights[4:] + weights[:4])

    def configure(self, settings):
        self.recipe.write_text(f"model: net.onnx\n{settings}\n")

    def start(self, *arguments, prefix=(), **environment):
        """The command in a process of its own."""
        paths = os.pathsep.join(map(str, (ROOT, ROOT / "runtime" / "python")))
        environment = os.environ | {"PYTHONPATH": paths} | {name: str(value) for name, value in environment.items()}
        command = [*prefix, sys.executable, "-m", "buildsys", *map(str, arguments)]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=environment, start_new_session=True, **output)


def finish(process, status=0):
    printed = process.communicate()[0]
    assert process.returncode == status, printed
    return printed


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path / "café project")
    monkeypatch.chdir(project.folder)
    return project
