"""The bodies of requests for text, as OpenAI's, Cohere's and Jina's clients send them."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from buildsys_runtime.serving.calls import Refusal

MOST_TEXTS, MOST_CHOICES = 2048, 128
# Fields that would change the answer, with the values that do not. Other unknown fields are ignored.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "logit_bias": ({},),
    "suffix": ("",),
    "best_of": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "function_call": ("none", "auto"),
    # Clients of vLLM and llama.cpp send these.
    "add_generation_prompt": (True,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),  # in a chat
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "use_beam_search": (False,),
    **dict.fromkeys(("repeat_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "stop_token_ids"), ([],)),
    **dict.fromkeys(("chat_template", "grammar", "json_schema", "prompt_logprobs", "structured_outputs"), ()),
    **dict.fromkeys(("guided_choice", "guided_grammar", "guided_json", "guided_regex"), ()),
}


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)
    model: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            param = str(first["loc"][0]) if first["loc"] else None
            raise Refusal(400, "invalid", f"{param or 'the body'}: {first['msg']}", param) from None
        for name, value in (body.model_extra or {}).items():
            if name in _UNSUPPORTED and value is not None and value not in _UNSUPPORTED[name]:
                raise Refusal(400, "invalid", f"this server does not support {name}", name)
        return body


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class Generating(Body):
    """The runtime checks the ranges of what it is given."""

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: Any = None
    ignore_eos: bool | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class Completion(Generating):
    prompt: str | list[Any]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool | None = None


class Chat(Generating):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: int | None = None


class Embeddings(Body):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    truncate: bool | None = None


class Rerank(Body):
    query: str
    documents: Annotated[list[Any], Field(max_length=MOST_TEXTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool | None = None
    truncate: bool | None = None


def one_or_many(given: str | list[Any], param: str, most: int) -> list[Any]:
    """OpenAI takes a text, a list of token ids, or a list of either."""
    many = given if isinstance(given, list) and not (given and isinstance(given[0], int)) else [given]
    if not 0 < len(many) <= most:
        raise Refusal(400, "invalid", f"{param} has {len(many)} items, but must have from 1 to {most}", param)
    if not all(isinstance(each, str) or (isinstance(each, list) and _are_ids(each)) for each in many):
        raise Refusal(400, "invalid", f"{param} must be text, token ids, or a list of either", param)
    return many


def _are_ids(items: list[Any]) -> bool:
    return set(map(type, items)) <= {int}
