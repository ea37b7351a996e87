"""`buildsys serve --ray`. Whatever needs a cluster is in on_ray.py, which runs only where Ray is sealed off."""

import subprocess
import sys

import pytest

from bench import ROOT, sealed_ray


def test_a_bundle_is_served_on_a_two_node_cluster():
    if reason := sealed_ray.refusal():
        pytest.skip(f"Ray runs only in a network namespace, and this machine gives none: {reason}")
    inner = (sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "tests/serving/on_ray.py")
    command = (sys.executable, "-m", "bench.sealed_ray", *inner)
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0 and "1 passed" in process.stdout, process.stdout[-6000:] + process.stderr[-3000:]
    assert "Attempts to reach an address outside the namespace: 0" in process.stdout
