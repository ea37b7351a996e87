"""Chat messages into token ids, by the model's own template. It runs in Jinja's sandbox, as in transformers."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from buildsys_runtime.library import Error, Status
from buildsys_runtime.text.checks import MOST_CHARACTERS, bad_input, checked_text
from buildsys_runtime.text.tokenizer import Tokenizer

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        extensions: list[Any] = ["jinja2.ext.loopcontrols", _GenerationTag]
        sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        sandbox.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False} | style)
        functions = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = sandbox.from_string(source, {**special_tokens, **functions})
        except jinja2.TemplateError as error:
            raise Error(f"the bundle's chat template cannot be read: {error}", Status.INVALID_BUNDLE) from None

    def encode(self, messages: Sequence[object]) -> list[int]:
        """Up to where the assistant's answer starts."""
        checked = [_checked(message, f"message {number}") for number, message in enumerate(messages)]
        if (characters := sum(len(content) for _, content in checked)) > MOST_CHARACTERS:
            _refuse(f"the messages have {characters} characters, and the limit is {MOST_CHARACTERS}")
        escaped = [{"role": role, "content": self._tokenizer.escape(content)} for role, content in checked]
        try:
            rendered = self._template.render(messages=escaped, add_generation_prompt=True, tools=None, documents=None)
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, LookupError, RecursionError) as error:
            _refuse(f"the chat template cannot take these messages: {error}")
        return self._tokenizer.encode_template(rendered)


class _GenerationTag(jinja2.ext.Extension):
    """transformers marks with it what training learns from."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _checked(message: object, what: str) -> tuple[str, str]:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(message, Mapping) or not isinstance(role, str) or role not in ROLES:
        _refuse(f"{what} needs a role, one of {', '.join(ROLES)}")
    if message.get("tool_calls"):
        _refuse(f"{what} has tool calls, which are not supported")
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            _refuse(f"every part of {what} must have the type text")
        content = "\n".join(checked_text(part.get("text"), f"a part of {what}") for part in content)
    return ROLES[role], checked_text(content, f"the content of {what}")


def _refuse(message: str) -> NoReturn:
    raise bad_input(message)
