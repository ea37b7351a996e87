"""Fills Jinja templates from Block IR."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from buildsys.ir.block import Ability, Kernel
from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import Expr, Symbol
from buildsys.targets.printer import Printer


@cache
def templates_folder() -> Path:
    """Inside the package once it is installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "templates" if (package / "templates").is_dir() else package.parent / "templates"


def read_headers(folder: str) -> dict[str, str]:
    """File name -> text, for each file in a folder of `templates/`."""
    return {
        path.name: path.read_text("utf-8") for path in sorted((templates_folder() / folder).iterdir()) if path.is_file()
    }


def render_kernel(kernel: Kernel, printer: Printer) -> str:
    """Besides the fields of the kernel's record, a template may use:

    - `kernel`, and its `name`, `operand_type`, `extents` and `tile`;
    - `prelude`: the `Arguments` structure, `index_t` and its helpers; `functions`: the hooks or the task;
    - `sizes`: declarations that a function needs before it substitutes an index.

    An index is substituted as an expression of the target's language, and a `DType` as the type that stores it.
    """
    printer.derived = kernel.derived
    return (
        _environment()
        .get_template(kernel.record.file)
        .render(
            Ability=Ability,
            printer=printer,
            kernel=kernel,
            **{key: getattr(kernel, key) for key in ("name", "operand_type", "extents", "tile")},
            prelude=printer.prelude(kernel),
            functions="\n\n".join(printer.function(function, kernel) for function in kernel.functions),
            sizes=" ".join(printer.size_declarations(kernel.sizes)),
            **vars(kernel.record),
        )
    )


@jinja2.pass_context
def _as_source(context: jinja2.runtime.Context, value: Any) -> Any:
    if isinstance(value, Expr):
        return value.name if isinstance(value, Symbol) else f"({context['printer'].index(value)})"
    if isinstance(value, DType):
        return context["printer"].stored_type(value)
    return str(value).lower() if isinstance(value, bool) else value


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(templates_folder()),
        undefined=jinja2.StrictUndefined,
        finalize=_as_source,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
