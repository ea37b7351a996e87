"""Turns an ONNX model and a YAML recipe into a bundle for inference servers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from buildsys.errors import BuildError
from buildsys.system.platform import require_linux

if TYPE_CHECKING:
    from buildsys.pipeline import build

__all__ = ["BuildError", "build"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Commands that only run or inspect a bundle should not pay for importing the compiler.
    if name == "build":
        require_linux()
        from buildsys.pipeline import build

        return build
    raise AttributeError(f"module 'buildsys' has no attribute {name!r}")
