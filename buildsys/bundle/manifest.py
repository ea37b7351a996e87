"""`manifest.json`: what a bundle holds, for people and tools. The runtime follows the binary tables instead."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from buildsys.bundle.archive import StoredFile
from buildsys.ir.execute import Executable, Launch, Place, Plan
from buildsys.ir.symbolic import Expr, evaluate
from buildsys.ir.tensor import REQUEST_ROWS
from buildsys.passes.execute.calls import is_skipping, typical_call


def describe_interface(plan: Plan) -> dict[str, Any]:
    inputs = _tensors(plan, "input")
    optional = [each for each in inputs if each["name"] in plan.leeway.defaults]
    return {
        "inputs": [each for each in inputs if each not in optional],
        **({"optional_inputs": optional} if optional else {}),
        "outputs": _tensors(plan, "output"),
        "state": _tensors(plan, "past"),
        "state_limits": {symbol.name: symbol.high for symbol in plan.carried},
        "dims": {
            symbol.name: {"min": symbol.low, "max": symbol.high, "typical": typical}
            for symbol, typical in plan.input_dimensions.items()
        },
    }


def describe_batching(executables: Sequence[Executable]) -> dict[str, Any]:
    for executable in executables:
        if executable.batching.dimension is None:
            return {"independent_rows": False, "reason": executable.batching.reason}
    by_request = {"request_rows": REQUEST_ROWS} if REQUEST_ROWS in executables[0].plan.leeway.defaults else {}
    return {"independent_rows": True, "dim": executables[0].batching.dimension, **by_request}


def describe_target(executable: Executable, folder: str, weights: Mapping[int, StoredFile]) -> dict[str, Any]:
    plan = executable.plan
    nodes: dict[str, dict[str, None]] = {name: {} for name in executable.kernels}
    for launch in plan.launches:
        for call in launch.calls:
            nodes[call.kernel].update(dict.fromkeys(launch.nodes))
    return {
        "folder": folder,
        "precision": executable.precision,
        "stitch": executable.stitch,
        "toolchain": executable.toolchain,
        "flags": list(executable.flags),
        "dims": describe_interface(plan)["dims"],
        **({"padding": asdict(executable.lengthening)} if executable.lengthening else {}),
        "launches": sum(map(partial(_starts_a_kernel, plan), plan.launches)),
        "typical_arena_bytes": int(evaluate(plan.arena_bytes, plan.dimensions)),
        "weight_bytes": sum(file.bytes for file in set(weights.values())),
        "kernels": [
            {
                "name": name,
                "template": kernel.record.file,
                "schedule": executable.schedules.get(name, ""),
                "nodes": list(nodes[name]),
            }
            for name, kernel in executable.kernels.items()
        ],
        "steps": [
            {"group": launch.group, "kernels": [call.kernel for call in launch.calls], "nodes": list(launch.nodes)}
            for launch in plan.launches
        ],
        "modules": [{"file": module.file, "needs": list(module.needs)} for module in executable.modules],
        "weights": [{"name": plan.buffers[position].name, "file": file.name} for position, file in weights.items()],
    }


def _starts_a_kernel(plan: Plan, launch: Launch) -> bool:
    """At the typical shape, where a chain or a persistent kernel may do its work instead."""
    return not is_skipping(typical_call(plan, launch))


def _tensors(plan: Plan, place: Place) -> list[dict[str, Any]]:
    """Typical shapes are those of a context's first run."""
    sizes = {**plan.dimensions, **{symbol: symbol.low for symbol in plan.carried}}
    return [
        {
            "name": buffer.name,
            "dtype": buffer.dtype.value,
            "shape": [str(extent) if isinstance(extent, Expr) else int(extent) for extent in buffer.shape],
            "typical_shape": [int(evaluate(extent, sizes)) for extent in buffer.shape],
        }
        for buffer in plan.buffers
        if buffer.place == place
    ]
