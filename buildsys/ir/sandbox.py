"""Jinja's sandbox, for the templates and shape rules that a recipe brings."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from buildsys.errors import BuildError
from buildsys.ir.extents import lifted, wrapped
from buildsys.ir.symbolic import Shape, ceil_divide, maximum, minimum, product

_LARGEST_REPEAT = 1 << 16


@dataclass(frozen=True)
class TensorView:
    """What a template knows of a tensor. It is printed as its pointer."""

    _shape: Shape
    dtype: str
    pointer: str = ""
    type: str = ""  # in the target's language

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(wrapped, self._shape))

    @property
    def size(self) -> Any:
        return wrapped(product(self._shape))

    def __str__(self) -> str:
        return self.pointer


class ModelText(str):
    """A string from the model. It compares like any other, but is printed as a literal and never as code."""


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def __init__(self, finalize: Callable[[Any], Any] | None = None) -> None:
        super().__init__(undefined=jinja2.StrictUndefined, finalize=finalize, trim_blocks=True, lstrip_blocks=True)
        self.globals = {"range": self.globals["range"], "namespace": self.globals["namespace"]}
        self.globals |= {"product": lifted(product), "ceil_divide": lifted(ceil_divide)}
        self.globals |= {"min": lifted(minimum), "max": lifted(maximum)}

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        counts = [each for each in (left, right) if isinstance(each, int)]
        repeats = operator == "*" and any(isinstance(each, str | list | tuple) for each in (left, right))
        if (repeats or operator == "**") and max(counts, default=0) > (_LARGEST_REPEAT if repeats else 64):
            raise jinja2.exceptions.SecurityError(f"an operand of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def as_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    def marked(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(marked, value))
        return ModelText(value) if isinstance(value, str) else value

    return {name: marked(value) for name, value in attributes.items()}


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Whatever goes wrong in a user's template is that template's fault."""
    try:
        yield
    except BuildError:
        raise
    except Exception as error:
        frames, line = error.__traceback__, getattr(error, "lineno", None)
        while frames:
            if template := frames.tb_frame.f_globals.get("__jinja_template__"):
                line = template.get_corresponding_lineno(frames.tb_lineno)
            frames = frames.tb_next
        raise BuildError(f"{place}{f':{line}' if line else ''}: {getattr(error, 'message', None) or error}") from None
