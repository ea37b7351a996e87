"""The record of a recipe's own template, which is the body of a task inside the target's generic launch shell."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from buildsys.errors import BuildError
from buildsys.ir.block import Allocate, Buffer, Dispatch, Function, Kernel, Record, Statement, Verbatim
from buildsys.ir.dtypes import DType
from buildsys.ir.extents import unwrapped
from buildsys.ir.sandbox import ModelText, Sandbox, TensorView, as_attributes, blaming
from buildsys.ir.symbolic import Expr, Symbol, coordinate
from buildsys.ir.target import TileRequest
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.passes.block.kernel import make_kernel
from buildsys.targets.printer import Printer
from buildsys.targets.user_lines import with_line_directives


@dataclass(frozen=True)
class CustomTemplate:
    family: str
    record: Record
    printer: Callable[[Kernel], Printer]
    most_threads: int = 1
    most_shared_floats: int = 0
    is_whole_core: bool = False  # whether the shell calls `run_core(task)` rather than `run_task`
    name: str = "custom"
    kind: Kind = "custom"

    def refusal(self, program: Program) -> str | None:
        assert program.custom
        has_one = self.family in program.custom.kernel.templates
        return None if has_one else f"its rule in `operators` has no template for {self.family}"

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        return [Schedule(self.name, {})]

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        return 0.0

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        assert program.custom
        kernel = replace(make_kernel(program, schedule, name, self.record, (), Dispatch(1)), index_type=DType.INT64)
        user, printer = program.custom.kernel, self.printer(kernel)
        source = user.templates[self.family]
        views = [
            TensorView(shape, str(each.dtype), printer.arguments_member + each.name, printer.stored_type(each.dtype))
            for each, shape in ((kernel.parameters[number], shape) for number, shape in program.custom.tensors)
        ]

        def as_source(value: Any) -> Any:
            if isinstance(extent := unwrapped(value), Expr):
                return f"({printer.index(extent)})"
            if isinstance(value, float | bool):
                return printer.number(value, DType.BOOL if isinstance(value, bool) else DType.FLOAT32)
            return json.dumps(value).replace("*/", "*\\057") if isinstance(value, ModelText) else value

        names = {"inputs": views[:-1], "output": views[-1], "output_number": user.output}
        names["attributes"] = as_attributes(user.attributes)
        with blaming(source.name):
            module = Sandbox(as_source).from_string(source.text).make_module(names)
        tasks: Any = unwrapped(getattr(module, "tasks", None))
        threads, floats = unwrapped((getattr(module, "threads", 1), getattr(module, "shared_floats", 0)))
        if type(tasks) is not int and not isinstance(tasks, Expr):
            raise BuildError(f"{source.name}: it must say how many tasks there are, as in {{% set tasks = 1 %}}")
        for key, value, low, high in (
            ("threads", threads, 1, self.most_threads),
            ("shared_floats", floats, 0, self.most_shared_floats),
        ):
            if type(value) is not int or not low <= value <= high:
                raise BuildError(f"{source.name}: {key} is {value}, but on {self.family} must be from {low} to {high}")
        task, thread = coordinate("task", tasks), Symbol("thread", 0, threads)
        text = with_line_directives(str(module), source, Sandbox(as_source), names)
        body: list[Statement] = [Allocate(Buffer("scratch", DType.FLOAT32, "shared", floats))] if floats else []
        body.append(Verbatim(text, program.sizes))
        function = Function(
            "run_task", (task, thread), (Buffer("shared", DType.UINT8, "shared", 4 * floats),), tuple(body)
        )
        if self.is_whole_core:
            function = Function("run_core", (task,), (), tuple(body))
        return replace(kernel, functions=(function,), dispatch=Dispatch(tasks, threads, 4 * floats))
