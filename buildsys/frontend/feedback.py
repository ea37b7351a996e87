"""Pairs outputs with the inputs that they become, as the recipe's `state` says."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from buildsys.errors import BuildError
from buildsys.recipe.suggestions import suggest


def pair_state(patterns: Mapping[str, str], outputs: Collection[str], inputs: Collection[str]) -> dict[str, str]:
    """Each `*` in an input's pattern stands for what the output's matched."""
    pairs: dict[str, str] = {}
    for source, destination in patterns.items():
        if source.count("*") != destination.count("*"):
            raise BuildError(f"state: '{source}' and '{destination}' must have the same number of stars")
        pattern = re.compile("(.*?)".join(map(re.escape, source.split("*"))), re.DOTALL)
        matches = [match for name in outputs if (match := pattern.fullmatch(name))]
        if not matches:
            raise BuildError(f"state: '{source}' matches no output of the model{suggest(source, outputs)}")
        for match in matches:
            name = "".join(a + b for a, b in zip(destination.split("*"), (*match.groups(), ""), strict=True))
            if name not in inputs:
                raise BuildError(f"state: the model has no input '{name}' for '{match[0]}'{suggest(name, inputs)}")
            if match[0] in pairs or name in pairs.values():
                raise BuildError(f"state: '{match[0]}' or '{name}' is paired twice")
            pairs[match[0]] = name
    return pairs
