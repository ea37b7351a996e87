"""/v1/completions and /v1/chat/completions."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from starlette.responses import Response

from buildsys_runtime.library import Error
from buildsys_runtime.serving.bodies import MOST_CHOICES, Chat, Completion, Generating, one_or_many
from buildsys_runtime.serving.calls import Call, Refusal, json_response, to_json
from buildsys_runtime.text.answers import Answer, Piece
from buildsys_runtime.text.generator import Prompt, Sampling

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send

    from buildsys_runtime.engine import Event

_LEAST_LOGPROB = -9999.0  # OpenAI's, since JSON has no infinity.
_SEED_STRIDE = 0x9E3779B97F4A7C15  # Between a request's choices. With 1, the seeds 1 and 2 would share most of theirs.


async def completions(call: Call) -> Response:
    body = await call.compute(lambda: Completion.parse(call.body))
    reply = _CompletionReply(call, body)
    if body.echo and body.logprobs is not None:
        raise Refusal(400, "invalid", "this server gives no logprobs for the prompt, which echo asks for", "echo")
    prompts = one_or_many(body.prompt, "prompt", MOST_CHOICES // (body.n or 1))
    await reply.start(prompts, {"top_logprobs": body.logprobs})
    if body.echo:
        texts = [each if isinstance(each, str) else reply.text_of(each) for each in prompts]
        reply.echoes = dict(enumerate(text for text in texts for _ in range(body.n or 1)))
    return await reply.response()


async def chat(call: Call) -> Response:
    body = await call.compute(lambda: Chat.parse(call.body))
    reply = _ChatReply(call, body)
    await reply.start([body.messages], {"top_logprobs": body.top_logprobs})
    return await reply.response()


class _Reply:
    """The choices of one request. A subclass gives them the form of its route."""

    prefix: str
    objects: tuple[str, str]  # of a whole reply, and of a chunk

    def __init__(self, call: Call, body: Completion | Chat) -> None:
        self._call, self._body = call, body
        self._version = call.use(body.model, "generate")
        self._generator = self._version.model.generator()
        self._events: asyncio.Queue[tuple[int, float, Event]] = asyncio.Queue()
        self._answers: list[Answer] = []
        self._prompt_tokens = 0
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": call.name}

    def choice(self, index: int, pieces: Sequence[Piece]) -> dict[str, Any]:
        raise NotImplementedError

    def opening(self, index: int) -> list[dict[str, Any]]:
        """What a stream has before a choice's first token."""
        return []

    def text_of(self, ids: list[int]) -> str:
        tokenizer = self._generator.tokenizer
        return tokenizer.decode(ids, with_special=True) if tokenizer else ""

    async def start(self, prompts: Sequence[Prompt], own: Sampling) -> None:
        """Every choice is queued before anything is sent, so that a refusal has its own status."""
        body, loop = self._body, asyncio.get_running_loop()
        shared = {
            name: getattr(body, name) for name in Generating.model_fields.keys() & Sampling.__annotations__.keys()
        }
        sampling = cast(Sampling, shared | {"temperature": 1.0 if body.temperature is None else body.temperature}) | own
        if body.max_completion_tokens is not None:
            sampling["max_tokens"] = body.max_completion_tokens

        def hand_on(index: int, event: Event) -> None:
            with suppress(RuntimeError):  # The server has stopped.
                loop.call_soon_threadsafe(self._events.put_nowait, (index, time.perf_counter(), event))

        for ids, continues in await self._call.compute(lambda: list(map(self._generator.encode, prompts))):
            self._prompt_tokens += len(ids)
            for number in range(body.n or 1):
                seed = None if body.seed is None else (body.seed + number * _SEED_STRIDE) % 2**64
                on_event = partial(hand_on, len(self._answers))
                self._answers.append(self._generator.start(ids, continues, on_event, sampling | {"seed": seed}))
                self._call.cleanup.callback(self._answers[-1].cancel)
        self._call.metrics.tokens.labels(self._call.name, "prompt").inc(self._prompt_tokens)

    async def response(self) -> Response:
        if self._body.stream:
            return _EventStream(self._chunks())
        pieces: list[list[Piece]] = [[] for _ in self._answers]
        async for index, piece in self._pieces():
            pieces[index].append(piece)
        choices = [self.choice(index, each) for index, each in enumerate(pieces)]
        return json_response({**self._head, "object": self.objects[0], "choices": choices, "usage": self._usage()})

    async def _pieces(self) -> AsyncIterator[tuple[int, Piece]]:
        metrics, name = self._call.metrics, self._call.name
        first, between = metrics.first_token.labels(name), metrics.between_tokens.labels(name)
        generated, open_count = metrics.tokens.labels(name, "generated"), len(self._answers)
        latest: dict[int, float] = {}
        while open_count:
            index, when, event = await self._events.get()
            if (answer := self._answers[index]).finish_reason:  # It met a stop string before the engine heard of it.
                continue
            piece = answer.take(event)
            (between if index in latest else first).observe(when - latest.get(index, self._call.start))
            latest[index], open_count = when, open_count - bool(piece.finish_reason)
            generated.inc()
            self._version.count_step()
            yield index, piece

    async def _chunks(self) -> AsyncIterator[object]:
        head = {**self._head, "object": self.objects[1]}
        with_usage = self._body.stream_options and self._body.stream_options.include_usage
        try:
            async for index, piece in self._pieces():
                choice, is_first = self.choice(index, [piece]), len(self._answers[index].tokens) == 1
                if piece.text or piece.finish_reason or choice["logprobs"] or is_first:
                    for each in (*self.opening(index), choice) if is_first else (choice,):
                        yield {**head, "choices": [each]} | ({"usage": None} if with_usage else {})
        except Error as error:
            yield self._call.failed(error).for_openai()
            return
        if with_usage:
            yield {**head, "choices": [], "usage": self._usage()}

    def _usage(self) -> dict[str, int]:
        prompt, completion = self._prompt_tokens, sum(len(answer.tokens) for answer in self._answers)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _scored(self, event: Event) -> list[tuple[bytes, float]]:
        """The chosen token, and then the likeliest."""
        tokenizer = self._generator.tokenizer
        return [
            (tokenizer.bytes_of(token) if tokenizer else b"token_id:%d" % token, max(_LEAST_LOGPROB, logprob))
            for token, logprob in ((event.token or 0, event.logprob), *event.top)
        ]


class _CompletionReply(_Reply):
    prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, call: Call, body: Completion) -> None:
        super().__init__(call, body)
        self.echoes: dict[int, str] = {}

    def choice(self, index: int, pieces: Sequence[Piece]) -> dict[str, Any]:
        text = self.echoes.pop(index, "") + "".join(piece.text for piece in pieces)
        logprobs = None if self._body.logprobs is None else self._logprobs(pieces)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": pieces[-1].finish_reason}

    def _logprobs(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        """As at OpenAI, the chosen token is always among those listed."""
        rows = [[(_token_text(token), logprob) for token, logprob in self._scored(each.event)] for each in pieces]
        return {
            "tokens": [row[0][0] for row in rows],
            "token_logprobs": [row[0][1] for row in rows],
            "top_logprobs": [dict(row[1:] + row[:1]) for row in rows],
            "text_offset": [each.offset for each in pieces],
        }


class _ChatReply(_Reply):
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def choice(self, index: int, pieces: Sequence[Piece]) -> dict[str, Any]:
        content = {"content": "".join(piece.text for piece in pieces)}
        message = {"delta": content} if self._body.stream else {"message": {"role": "assistant"} | content}
        logprobs = {"content": list(map(self._logprobs, pieces))} if self._body.logprobs else None
        return {"index": index, **message, "logprobs": logprobs, "finish_reason": pieces[-1].finish_reason}

    def opening(self, index: int) -> list[dict[str, Any]]:
        """It has no token, as at OpenAI, whose client would count that token's logprobs twice."""
        delta = {"role": "assistant", "content": ""}
        return [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}]

    def _logprobs(self, piece: Piece) -> dict[str, Any]:
        chosen, *top = (
            {"token": _token_text(token), "logprob": logprob, "bytes": list(token)}
            for token, logprob in self._scored(piece.event)
        )
        return chosen | {"top_logprobs": top}


def _token_text(token: bytes) -> str:
    """Part of a character is written as OpenAI's completions write it."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


class _EventStream(Response):
    """Starlette's streaming response would listen for the client's leaving, which the application does itself."""

    def __init__(self, chunks: AsyncIterator[object]) -> None:
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async for chunk in self._chunks:
            await send({"type": "http.response.body", "body": b"data: %s\n\n" % to_json(chunk), "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
