"""What buildsys needs of the host."""

import sys

from buildsys.errors import BuildError


def require_linux() -> None:
    """Call it before importing the compiler, parts of which other systems cannot import."""
    if not sys.platform.startswith("linux"):
        raise BuildError(f"buildsys runs only on Linux, not on {sys.platform}: use WSL 2 or a container")
