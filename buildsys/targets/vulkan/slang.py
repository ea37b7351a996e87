"""Runs Slang's compiler library as a command: `slang.py LIBRARY OUTPUT ARGUMENT...`.

The `slangpy` package has the library but no command, and importing it would open a device.
"""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path


def main(library: str, output: str, *arguments: str) -> int:
    slang = ctypes.CDLL(library)
    for name in ("spCreateSession", "spCreateCompileRequest", "spGetCompileRequestCode"):
        getattr(slang, name).restype = ctypes.c_void_p
    slang.spGetDiagnosticOutput.restype = ctypes.c_char_p
    request = ctypes.c_void_p(slang.spCreateCompileRequest(ctypes.c_void_p(slang.spCreateSession(None))))
    words = (ctypes.c_char_p * len(arguments))(*(argument.encode() for argument in arguments))
    size = ctypes.c_size_t()
    failed = slang.spProcessCommandLineArguments(request, words, len(words)) < 0 or slang.spCompile(request) < 0
    code = None if failed else slang.spGetCompileRequestCode(request, ctypes.byref(size))
    if not code:
        print(slang.spGetDiagnosticOutput(request).decode(errors="replace"))
        return 1
    Path(output).write_bytes(ctypes.string_at(code, size.value))
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
