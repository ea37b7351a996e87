"""Flags that several commands share."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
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


def load_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags that it passes on to `open_bundle`."""
    flags = (
        click.option("--target", metavar="T", help="A target or its family.  [default: the best that fits]"),
        click.option("--device", type=click.IntRange(0, 1023), default=0, metavar="N", help="Which of its devices."),
        click.option("--threads", type=click.IntRange(1, 1024), metavar="N", help="On a CPU.  [default: every core]"),
    )
    for flag in reversed(flags):
        command = flag(command)
    return command


def input_options(command: Callable[..., None]) -> Callable[..., None]:
    about = "With state, several run in order and the last is timed.  [default: generated]"
    flags = (
        click.option("-i", "--input", "input_files", type=Path, multiple=True, metavar="IN.npz", help=about),
        click.option("--dim", "dims", multiple=True, metavar="NAME=SIZE", help="Generate at this size."),
        click.option("--entry", metavar="NAME", help="Which entry point.  [default: the first]"),
    )
    for flag in reversed(flags):
        command = flag(command)
    return command
