"""Expression nodes of which equal ones are the same object, so that comparing and hashing a large DAG costs nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

Item = TypeVar("Item")

_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Interned(type):
    """Metaclass for frozen dataclasses with `eq=False`. Every field is passed, by position."""

    def __call__(cls, *fields: Any) -> Any:
        # As a key, a float would confuse 0.0 with -0.0 and never find a NaN.
        key = (cls, *(field.hex() if isinstance(field, float) else field for field in fields))
        found = _instances.get(key)
        return found if found is not None else _instances.setdefault(key, super().__call__(*fields))


def postorder(roots: Iterable[Item], children: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """Each item under `roots` once, after its children, without recursion."""
    seen: set[Item] = set()
    order: list[Item] = []
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, expanded = stack.pop()
        if expanded:
            order.append(item)
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            stack.extend((child, False) for child in reversed(list(children(item))))
    return order
