"""One use of an operator, as its implementation sees it, and the table of implementations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from buildsys.frontend.builder import Builder
from buildsys.frontend.refusal import Refusal, expect
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import Index


@dataclass(frozen=True)
class TensorList:
    """ONNX's sequence. Its length is known when the model is built, so it leaves no trace in the IR."""

    items: tuple[Value, ...]


@dataclass(frozen=True)
class StackedList:
    """A sequence whose length is known only during the run. Its items have one shape, and are the rows of a tensor."""

    rows: Value


@dataclass(frozen=True)
class JoinedList:
    """A sequence whose items differ in their `lengths` along one axis, and are concatenated along it."""

    joined: Value
    axis: int
    lengths: Value


@dataclass(frozen=True)
class Appended:
    """What one iteration of a loop has added to the end of a sequence, of which it can see nothing else."""

    state: int  # which of the loop's carried values it is
    items: tuple[Value, ...] = ()


# None is an operand that was left out, or an empty optional.
Operand: TypeAlias = "Value | TensorList | StackedList | JoinedList | Appended | None"


@dataclass
class Call:
    """`attributes` holds the defaults of this opset too. The node is refused if one that it gives is not read."""

    operator: str
    opset: int
    operands: list[Operand]
    attributes: dict[str, Any]
    wanted: list[bool]  # for each output
    sees_sequences: bool = False  # whether it or one of its subgraphs reads any
    read: set[str] = field(default_factory=set)

    def __getitem__(self, position: int) -> Value:
        value = self.optional(position)
        if value is None:
            raise Refusal(f"input {position} is missing")
        return value

    def optional(self, position: int) -> Value | None:
        operand = self.operands[position] if position < len(self.operands) else None
        if not isinstance(operand, Value | None):
            raise Refusal(f"input {position} is a sequence, not a tensor")
        return operand

    @property
    def values(self) -> list[Value]:
        return [self[position] for position in range(len(self.operands))]

    def wants(self, position: int) -> bool:
        return position < len(self.wanted) and self.wanted[position]

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return self.attributes.get(name, default)

    def need(self, name: str) -> Any:
        expect(name in self.attributes, f"the attribute {name} is missing")
        return self.get(name)

    def choice(self, name: str, *choices: Any) -> Any:
        """The first of `choices` is the default."""
        value = self.get(name, choices[0])
        expect(value in choices, f"{name}={value!r} is not supported")
        return value

    def accept(self, *names: str) -> None:
        """For attributes that cannot change the result of inference."""
        self.read.update(names)

    def axis(self, rank: int, default: int = 0) -> int:
        return normal_axis(self.get("axis", default), rank)

    def integers(self, graph: Builder, name: str, position: int, signed: bool = False) -> list[Index] | None:
        """A list that is an attribute in older opsets and an input in newer ones."""
        value, attribute = self.optional(position), self.get(name)
        if value is not None:
            return graph.integers(value, name, signed)
        return [attribute] if isinstance(attribute, int) else attribute

    def fixed_integers(self, graph: Builder, name: str, position: int) -> list[int] | None:
        value = self.optional(position)
        found = self.integers(graph, name, position) if value is None else graph.known_integers(value, name)
        numbers = [number for number in found or () if isinstance(number, int)]
        expect(len(numbers) == len(found or ()), f"{name} must not depend on the dimensions")
        return None if found is None else numbers

    def axes(self, graph: Builder, position: int, rank: int) -> list[int] | None:
        found = self.fixed_integers(graph, "axes", position)
        return None if found is None else [normal_axis(axis, rank) for axis in found]


def tensor(operand: Operand) -> Value:
    if not isinstance(operand, Value):
        raise Refusal("a sequence or an empty optional cannot depend on what is unknown when the model is built")
    return operand


def normal_axis(axis: int, rank: int) -> int:
    expect(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


Implementation: TypeAlias = "Callable[[Builder, Call], Operand | Sequence[Operand]]"
Function = TypeVar("Function", bound=Implementation)


@dataclass(frozen=True)
class Operator:
    implementation: Implementation
    low_bit: bool  # whether it knows what to do with 8-bit floats and 4-bit types


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, low_bit: bool = False) -> Callable[[Function], Function]:
    """Registers an implementation. Outside ONNX's own domain, a name is `domain.Operator`."""

    def register(function: Function) -> Function:
        for name in names:
            OPERATORS[name] = Operator(function, low_bit)
        return function

    return register
