"""A model's output that is a sequence is one or more tensors of its bundle, whose names end in brackets."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

PART = re.compile(r"(.*)\[(item \d+|items|lengths|joined on (\d+))\]", re.DOTALL)


def with_lists(outputs: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, array in outputs.items():
        if not (part := PART.fullmatch(name)):
            found[name] = array
        elif part[3]:
            found[part[1]] = np.split(array, np.cumsum(outputs[f"{part[1]}[lengths]"]), int(part[3]))[:-1]
        elif part[2] != "lengths":
            found.setdefault(part[1], []).extend(array if part[2] == "items" else [array])
    return found
