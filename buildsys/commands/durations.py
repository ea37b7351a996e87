"""The type of a flag that gives a time."""

from __future__ import annotations

import math
from typing import Any

import click


class Seconds(click.FloatRange):
    """Click's own range lets NaN through, and no deadline of NaN is ever reached."""

    name = "seconds"

    def __init__(self, is_limit: bool = False) -> None:
        """A limit on work that ends by itself may be infinite."""
        super().__init__(min=0)
        self.is_limit = is_limit

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        seconds = float(super().convert(value, param, ctx))
        if math.isnan(seconds) or (math.isinf(seconds) and not self.is_limit):
            self.fail(f"{value} is not a number of seconds.", param, ctx)
        return seconds
