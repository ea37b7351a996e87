"""The options for `setup()` that compile the C library into `buildsys_runtime`, for both wheels that hold it."""

import runpy
from pathlib import Path

from setuptools import Distribution
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

COMPILE = runpy.run_path(str(Path(__file__).parent / "python" / "buildsys_runtime" / "compile.py"))
COMPILE["check_system"]()


class BuildWithLibrary(build_py):
    def run(self):
        super().run()
        if not self.editable_mode:  # A checkout compiles the library whenever its sources change.
            for name in COMPILE["LIBRARIES"]:
                COMPILE["compile_library"](Path(self.build_lib, "buildsys_runtime", name), ["-s"])


class NativeDistribution(Distribution):
    def has_ext_modules(self):
        return True


class WheelForAnyPython(bdist_wheel):
    """The library is loaded through ctypes, so it ties the wheel to a platform but not to a version of Python."""

    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


OPTIONS = {
    "distclass": NativeDistribution,
    "cmdclass": {"build_py": BuildWithLibrary, "bdist_wheel": WheelForAnyPython},
}
