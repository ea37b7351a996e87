"""Flags that several commands share."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, TypeAlias

import click

from buildsys_runtime.model import Limits

Decorator: TypeAlias = Callable[[Callable[..., None]], Callable[..., None]]


class Bound(click.FloatRange):
    """Click's own range lets NaN through, which no comparison ever passes."""

    name = "number"
    is_limit = True

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = float(super().convert(value, param, ctx))
        if math.isnan(number) or (math.isinf(number) and not self.is_limit):
            self.fail(f"{value} is not a number{' of seconds' * (self.name == 'seconds')}.", param, ctx)
        return number


class Seconds(Bound):
    name = "seconds"

    def __init__(self, is_limit: bool = False) -> None:
        """A limit on work that ends by itself may be infinite."""
        super().__init__(min=0)
        self.is_limit = is_limit


def together(*flags: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, flag: flag(inner), reversed(flags), command)


def take_limits(flags: dict[str, Any]) -> dict[str, Any]:
    """Removes those of `limit_options`, and returns the ones that were given."""
    return {name: value for name in Limits.__annotations__ if (value := flags.pop(name, None)) is not None}


_COUNT = click.IntRange(1, 2**31 - 1)
_ABOUT_INPUT = "With state, several run in order and the last is timed.  [default: generated]"

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
entry_option = click.option("--entry", metavar="NAME", help="Which entry point.  [default: the first]")
api_key_option = click.option(
    "--api-key", envvar="BUILDSYS_API_KEY", show_envvar=True, metavar="KEY", help="A bearer token."
)
texts_option = click.option("--texts", "texts_file", type=Path, metavar="FILE", help="For a task: a text on each line.")
load_options = together(
    click.option("--target", metavar="T", help="A target or its family.  [default: the best that fits]"),
    click.option("--device", type=click.IntRange(0, 1023), default=0, metavar="N", help="Which of its devices."),
    click.option("--threads", type=click.IntRange(1, 1024), metavar="N", help="On a CPU.  [default: every core]"),
)
input_options = together(
    click.option("-i", "--input", "input_files", type=Path, multiple=True, metavar="IN.npz", help=_ABOUT_INPUT),
    click.option("--dim", "dims", multiple=True, metavar="NAME=SIZE", help="Generate at this size."),
    entry_option,
)
limit_options = together(
    click.option("--cache-tokens", type=_COUNT, metavar="N", help="The KV cache's size.  [default: by free memory]"),
    click.option("--max-running", type=_COUNT, metavar="N", help="Sequences that generate at once."),
    click.option("--step-tokens", type=_COUNT, metavar="N", help="The most tokens in one run."),
    click.option("--share-prefixes/--no-share-prefixes", default=None, help="Between prompts.  [default: shared]"),
)
