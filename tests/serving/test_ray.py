"""`buildsys serve --ray`. Whatever needs a cluster is in on_ray.py, which runs only where Ray is sealed off."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from buildsys_runtime import Error
from buildsys_runtime.serving import nodes

from bench import ROOT, sealed_ray
from buildsys import BuildError
from buildsys.serving.ray_cluster import _have_started, _placement


def test_a_bundle_is_served_on_a_two_node_cluster():
    if reason := sealed_ray.refusal():
        pytest.skip(f"Ray runs only in a network namespace, and this machine gives none: {reason}")
    inner = (sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "tests/serving/on_ray.py")
    command = (sys.executable, "-m", "bench.sealed_ray", *inner)
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0 and "1 passed" in process.stdout, process.stdout[-6000:] + process.stderr[-3000:]
    assert "Attempts to reach an address outside the namespace: 0" in process.stdout


@pytest.mark.parametrize(
    ("families", "offered", "reserved", "replicas"),
    [
        (["ascend"], {"NPU": 4}, {"NPU": 1}, 8),
        (["vulkan", "cpu"], {"GPU": 2}, {"GPU": 1}, 4),
        (["cuda", "ascend"], {"NPU": 1, "GPU": 0}, {"NPU": 1}, 2),
        (["cuda", "ascend", "cpu"], {}, {}, 2),
        (["vulkan"], {}, {}, 2),
        (["cpu"], {"GPU": 2}, {}, 2),
    ],
)
def test_each_replica_reserves_a_device_of_its_kind(families, offered, reserved, replicas):
    cluster = [{"Resources": {"CPU": 16} | offered}] * 2
    assert _placement(2, None, [families], cluster) == ({"CPU": 2} | reserved, replicas)


def test_a_cluster_with_no_npu_is_refused():
    with pytest.raises(BuildError, match="room for 0 replicas of 1 CPU and 1 NPU"):
        _placement(1, None, [["ascend"]], [{"Resources": {"CPU": 16, "GPU": 8}}])


def test_only_vulkan_is_given_the_number_of_its_gpu(monkeypatch):
    found = {"cuda": ["a GPU"], "ascend": "no CANN", "vulkan": ["a GPU"] * 4, "cpu": ["a CPU"]}
    monkeypatch.setattr(nodes, "devices", lambda: found)
    assert nodes.device_number(["cpu", "vulkan"], ["3"]) == 3
    assert nodes.device_number(["vulkan", "cuda"], ["3"]) == nodes.device_number(["vulkan"], []) == 0
    with pytest.raises(Error, match="Vulkan needs its number"):
        nodes.device_number(["vulkan"], ["GPU-5e1f"])
    found["cuda"] = "no driver"
    assert nodes.device_number(["vulkan", "cuda"], ["3"]) == 3
    found["vulkan"] = "no driver"
    assert nodes.device_number(["cpu", "vulkan"], ["3"]) == 0


def test_a_replica_that_ray_would_retry_for_ever_ends_the_wait():
    def statuses(status, message=""):
        return {"model": SimpleNamespace(status=status, message="", deployments={"": SimpleNamespace(message=message)})}

    assert _have_started(["model"], statuses("RUNNING")) and not _have_started(["model"], statuses("DEPLOYING"))
    report = "A replica failed to start with exception. Retrying. Error:\nTraceback\nthere is no Vulkan device 1\n"
    with pytest.raises(BuildError, match=r"did not start: there is no Vulkan device 1$"):
        _have_started(["model"], statuses("DEPLOYING", report))
