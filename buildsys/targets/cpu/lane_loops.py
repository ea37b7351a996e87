"""Rewrites lane loops into the forms that C compilers vectorise well."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from buildsys.ir import block
from buildsys.ir.block import Apply, Assign, Buffer, Define, Element, Expression, For, Statement, Variable
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import strides_of
from buildsys.ir.symbolic import Expr, substitute, symbols


def unguarded(loop: For) -> tuple[Expression, For] | None:
    """A test, and the loop for when it holds: without the guards that are the same in every lane."""
    is_uniform = _uniformity(loop)
    values = [each.value for each in loop.body if isinstance(each, Define | Assign)]
    guards = [each.guard for each in values if isinstance(each, Element) and each.guard and is_uniform(each.guard)]
    if not guards:
        return None
    # Padding other than zero is a select after the load.
    choices = (each.operands[0] for each in values if isinstance(each, Apply) and each.operation == "select")
    tests = list(dict.fromkeys((*guards, *filter(is_uniform, choices))))

    def simplified(statement: Statement) -> Statement:
        if isinstance(statement, Define | Assign):
            if isinstance(value := statement.value, Element) and value.guard in tests:
                return replace(statement, value=replace(value, guard=None))
            if isinstance(value, Apply) and value.operation == "select" and value.operands[0] in tests:
                return replace(statement, value=value.operands[1])
        return statement

    test = block.all_hold((), *tests)
    assert test is not None
    return test, replace(loop, body=tuple(map(simplified, loop.body)))


def padded_runs(loop: For) -> dict[Element, Element]:
    """Each guarded load of neighbouring elements whose guard is the same in every lane, and its first element."""
    is_uniform, found = _uniformity(loop), {}
    for each in (x.value for x in loop.body if isinstance(x, Define | Assign)):
        if not (isinstance(each, Element) and each.guard and is_uniform(each.guard)):
            continue
        if first := _first_of_run(replace(each, guard=None), loop):
            found[each] = first
    return found


def sources(loop: For) -> dict[Expression, Element]:
    """The variables that merely hold an element of memory."""
    found: dict[Expression, Element] = {}
    for statement in loop.body:
        if isinstance(statement, Define) and (element := _element(statement.value, found)):
            found[statement.variable] = element
    return found


def as_copy(loop: For) -> tuple[Element, Element] | None:
    """The first target and the first source, if all that the loop does is to move neighbouring elements."""
    if not loop.body or not isinstance(last := loop.body[-1], Assign) or not isinstance(last.target, Element):
        return None
    found = sources(loop)
    source = _element(last.value, found)
    if not source or len(found) != len(loop.body) - 1 or source.buffer.dtype is not last.target.buffer.dtype:
        return None
    target, source = _first_of_run(last.target, loop), _first_of_run(source, loop)
    is_plain = last.target.buffer.dtype is not DType.BOOL and isinstance(loop.count, int)
    return (target, source) if target and source and is_plain else None


def without_saturation(loop: For) -> tuple[For, Element, Buffer] | None:
    """If it ends by saturating whole cache lines to uint8: a loop that stops at the floats, the target, the floats."""
    if len(loop.body) < 2 or not isinstance(loop.count, int) or loop.count % 64:
        return None
    rounding, last = loop.body[-2:]
    if not isinstance(rounding, Define) or not isinstance(last, Assign) or last.value != rounding.variable:
        return None
    is_saturation = isinstance(value := rounding.value, Apply) and value.operation == "saturate"
    if not is_saturation or not isinstance(last.target, Element) or not (target := _first_of_run(last.target, loop)):
        return None
    assert isinstance(value, Apply)
    floats = Buffer("unrounded", DType.FLOAT32, "local", loop.count)
    return (
        replace(loop, body=(*loop.body[:-2], Assign(Element(floats, loop.symbol), value.operands[0]))),
        target,
        floats,
    )


def _uniformity(loop: For) -> Callable[[Expression], bool]:
    """Tells whether an expression is the same in every lane."""
    defined = {each.variable for each in block.parts(loop.body) if isinstance(each, Define)}
    return lambda test: (
        not any(
            loop.symbol in symbols(part) if isinstance(part, Expr) else isinstance(part, Element) or part in defined
            for part in block.parts(test)
        )
    )


def _first_of_run(element: Element, loop: For) -> Element | None:
    if element.guard or element.displacement or (strides_of(element.index, [loop.symbol]) or [()])[0] != (1,):
        return None
    return replace(element, index=substitute(element.index, {loop.symbol: 0}))


def _element(value: Expression, found: Mapping[Expression, Element]) -> Element | None:
    return value if isinstance(value, Element) else found.get(value) if isinstance(value, Variable) else None
