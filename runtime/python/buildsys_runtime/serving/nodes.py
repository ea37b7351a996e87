"""What `buildsys serve --ray` must find out on a node of the cluster, rather than where the command runs."""

from __future__ import annotations

import http.client
import socket
import struct
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from pathlib import Path

from buildsys_runtime.library import Error
from buildsys_runtime.model import devices

_LISTENING = "0A"


def device_number(families: Collection[str], gpus: Sequence[str]) -> int:
    """The device for a bundle with targets of those families, in a replica that Ray has given `gpus`.

    Ray hides the other devices from CUDA and from ACL, so there the replica's own is 0. Vulkan still lists them all.
    """
    if "vulkan" not in families or not gpus:
        return 0
    usable = (family for family, found in devices().items() if family in families and isinstance(found, list))
    if next(usable, None) != "vulkan":
        return 0
    if not gpus[0].isdecimal():
        raise Error(f"Ray calls this replica's GPU {gpus[0]}, and Vulkan needs its number: list GPUs to Ray by number")
    return int(gpus[0])


def has_proxy_at(host: str, port: int) -> bool:
    """Whether Serve's proxy is bound to just that address. One on 0.0.0.0 would also answer at 127.0.0.1."""
    with suppress(OSError, http.client.HTTPException):
        for family, *_, (address, *_) in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
            if _is_bound(family, str(address), port):
                with closing(http.client.HTTPConnection(str(address), port, timeout=30)) as link:
                    link.request("GET", "/-/healthz")
                    return link.getresponse().status in (200, 503)  # It is not healthy until it has its routes.
    return False


def _is_bound(family: int, address: str, port: int) -> bool:
    words = struct.iter_unpack("I", socket.inet_pton(family, address))
    wanted = "".join(f"{word:08X}" for (word,) in words) + f":{port:04X}"
    table = Path("/proc/net/tcp6" if family == socket.AF_INET6 else "/proc/net/tcp").read_text()
    return any(row[1] == wanted and row[3] == _LISTENING for row in map(str.split, table.splitlines()))
