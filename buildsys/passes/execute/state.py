"""Gives the state its places. A tensor that is updated in place has one slot; any other has two, which take turns."""

from __future__ import annotations

from collections.abc import Iterator

from buildsys.ir.execute import Buffer, Place
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import Index
from buildsys.ir.tensor import TURN, State


def state_buffers(state: State, first_slot: int) -> Iterator[tuple[Value, Buffer]]:
    def placed(value: Value, place: Place, slot: Index, offset: Index = 0) -> tuple[Value, Buffer]:
        return value, Buffer(value.name, value.dtype, value.shape, place, offset, slot=slot)

    for each in state.tensors:
        if each.whole:
            yield placed(each.past, "past", first_slot)
            yield placed(each.written, "present", first_slot, each.past.size * each.past.dtype.bytes)
            yield placed(each.whole, "present", first_slot)
        elif each.is_aliased:
            yield placed(each.past, "past", first_slot)
            yield placed(each.written, "present", first_slot)
        else:
            yield placed(each.past, "past", first_slot + TURN)
            yield placed(each.written, "present", first_slot + 1 - TURN)
        first_slot += 1 if each.whole or each.is_aliased else 2
