"""Loads and runs buildsys bundles: `load("net.bundle").run({"x": array})`."""

from buildsys_runtime.library import Error, Status
from buildsys_runtime.model import Context, DeviceArray, Model, TensorInfo, devices, load

__all__ = ["Context", "DeviceArray", "Error", "Model", "Status", "TensorInfo", "devices", "load"]
__version__ = "0.1.0"
