"""`python -m bench.sealed_ray COMMAND` runs it beside a two-node Ray cluster that can reach only loopback.

The command finds the cluster's address in BUILDSYS_TEST_RAY. Ray, left alone, asks cloud metadata services where it is
and reports its use. Both are prevented here before it starts, and the network namespace holds if Ray finds a new way.
"""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

ADDRESS_VARIABLE = "BUILDSYS_TEST_RAY"
# With process ids of its own, nothing of Ray outlives the command.
UNSHARE = ("unshare", "--user", "--map-root-user", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def refusal() -> str | None:
    """Why this machine gives no such namespace, if it does not."""
    if not shutil.which("unshare"):
        return "there is no `unshare` command"
    process = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True, check=False)
    return process.stderr.strip() or "`unshare` failed" if process.returncode else None


def _seal(home: Path) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Ray was not started: the namespace has an interface other than loopback")
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    socket.sethostname("localhost")  # Its name then needs no name server.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # read in place of the cloud lookup
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("RAY_")]:
        del os.environ[name]
    os.environ |= {
        # Ray kills a proxy that is slow to answer, as it is on a small machine that runs other tests too.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
        "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),  # It outlasts HOME.
        "HOME": str(home),
        "ORT_DISABLE_TELEMETRY": "1",  # ONNX Runtime, which gives the reference answers, has a report of its own.
        "HF_HUB_OFFLINE": "1",
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # Even then it sends one report. With no URL, that fails before any socket.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Nodes take 127.0.0.1, and look up no route to a public address.
    }


def _attempts_to_leave() -> int:
    """The kernel counts every packet and connection for which it had no route."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    six = Path("/proc/net/snmp6")
    found = re.findall(r"Ip6OutNoRoutes\s+(\d+)", six.read_text()) if six.exists() else []
    return sum(map(int, (counts[names.index("OutNoRoutes")], *found)))


def _run_inside(command: list[str]) -> int:
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        _seal(Path(home))
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 300 << 20}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        cluster.add_node(**node)
        status = subprocess.run(command, env=os.environ | {ADDRESS_VARIABLE: cluster.address}, check=False).returncode
        cluster.shutdown()
    attempts = _attempts_to_leave()
    print(f"Attempts to reach an address outside the namespace: {attempts}")
    return status or bool(attempts)


def main(command: list[str]) -> None:
    if os.getpid() == 1 and command[:1] == ["--inside"]:
        sys.exit(_run_inside(command[1:]))
    if reason := refusal():
        sys.exit(f"Ray was not started, because it cannot be sealed off here: {reason}")
    os.execvp(UNSHARE[0], [*UNSHARE, sys.executable, "-m", "bench.sealed_ray", "--inside", *command])


if __name__ == "__main__":
    main(sys.argv[1:])
