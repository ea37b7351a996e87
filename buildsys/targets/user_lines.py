"""Makes a compiler's messages about a recipe's own template name that file and its lines.

The source calls the template by its hash, so that a bundle does not depend on where the file lies.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream

from buildsys.errors import BuildError
from buildsys.ir.sandbox import Sandbox, blaming
from buildsys.ir.tensor import UserTemplate

_MARK = re.compile("\0([0-9]+)\0")


class _MarkLines(Extension):
    """Ends each line of the template's own text with its number."""

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for token in stream:
            if token.type == "data":
                *ended, rest = token.value.split("\n")
                marked = "".join(f"{line}\0{number}\0\n" for number, line in enumerate(ended, token.lineno))
                token = Token(token.lineno, token.type, marked + rest)
            yield token


def with_line_directives(text: str, template: UserTemplate, sandbox: Sandbox, names: Mapping[str, Any]) -> str:
    """`text` is what the template rendered from `names`."""
    sandbox.add_extension(_MarkLines)
    try:
        with blaming(template.name):
            marked = sandbox.from_string(template.text).render(names)
    except BuildError:
        marked = text
    if _MARK.sub("", marked) != text:  # The template looks into its own text.
        marked = text
    elif marked.rpartition("\n")[2]:
        marked += f"\0{len(template.text.splitlines())}\0"
    lines: list[str] = []
    counted = None
    for line in marked.split("\n"):
        mark = _MARK.search(line)
        number = int(mark[1]) if mark else counted or 1
        if number != counted and not (lines and lines[-1].endswith("\\")):
            lines.append(f'#line {number} "{_alias(template)}"')
            counted = number
        lines.append(_MARK.sub("", line))
        counted = (counted or 0) + 1
    return "\n".join(lines)


def with_file_names(message: str, templates: Iterable[UserTemplate]) -> str:
    for each in templates:
        message = message.replace(_alias(each), each.name)
    return message


def _alias(template: UserTemplate) -> str:
    return f"template-{template.sha256[:12]}"
