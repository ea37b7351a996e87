"""How an operator says that it cannot be imported. The importer adds the node's name."""

from __future__ import annotations

from buildsys.errors import BuildError


class Refusal(Exception):
    """The node is malformed, or uses something that is not implemented."""


class NeedsConstant(Refusal):
    """An operand that must be known when the model is built is computed from the model's `inputs`."""

    def __init__(self, message: str, inputs: frozenset[str]) -> None:
        super().__init__(message)
        self.inputs = inputs


class UnsupportedModel(BuildError):
    """Lists every refused node. Making constants of `needed_inputs` may mend some of them."""

    def __init__(self, refusals: list[tuple[str, Exception]], shape_inputs: list[str]) -> None:
        lines = [f"  {place}: {reason}" for place, reason in refusals]
        count = "1 node" if len(lines) == 1 else f"{len(lines)} nodes"
        super().__init__("\n".join([f"{count} of the model cannot be built:", *lines]))
        self.refusals = refusals
        self.reasons = [reason for _, reason in refusals]
        self.needed_inputs = frozenset().union(*(r.inputs for r in self.reasons if isinstance(r, NeedsConstant)))
        self.needed_inputs = self.needed_inputs or frozenset(shape_inputs)


def expect(condition: object, message: str) -> None:
    if not condition:
        raise Refusal(message)
