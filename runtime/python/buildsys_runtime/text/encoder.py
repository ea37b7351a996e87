"""Embeds and reranks. Texts of like length share a run, whichever threads they come from."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from buildsys_runtime.arrays import Array, numpy_dtype
from buildsys_runtime.library import Error
from buildsys_runtime.text.checks import bad_input, checked_ids, checked_text

if TYPE_CHECKING:
    from buildsys_runtime.model import Context, Model
    from buildsys_runtime.text.tokenizer import Input, Tokenizer

# Tokens in one run. A CPU is fastest while a layer's activations stay in its cache.
_CPU_TOKENS, _DEVICE_TOKENS = 2048, 32768
_MOST_PADDING = 4  # A run's padded size, in budgets.
_TEXTS_AT_ONCE = 1024  # The device works on these while the next are tokenised.
_FIRST_TEXTS = 128  # A GPU waits for these.
_NO_TYPES = np.empty(0, np.int64)


class _Text(NamedTuple):
    ids: Array
    types: Array  # empty unless it is a pair


class _Part(NamedTuple):
    """Texts of one call that fit one run, longest first."""

    texts: list[_Text]
    places: list[int]  # in the call
    tokens: int
    result: Future[Array]

    @property
    def longest(self) -> int:
        return len(self.texts[0].ids)


class Pending:
    """The result of one call."""

    def __init__(self, empty: Array, finish: Callable[[Array], Array]) -> None:
        self.parts: list[_Part] = []
        self._empty, self._finish = empty, finish

    @property
    def tokens(self) -> int:
        return sum(part.tokens for part in self.parts)

    def result(self) -> Array:
        try:
            rows = np.concatenate([part.result.result() for part in self.parts] or [self._empty])
        finally:
            self.cancel()
        return self._finish(rows[np.argsort([place for part in self.parts for place in part.places])])

    def cancel(self) -> None:
        for part in self.parts:
            part.result.cancel()


class Encoder:
    """It never waits for company: a batch is whatever arrived during the run before it."""

    def __init__(self, model: Model, tokenizer: Tokenizer | None, step_tokens: int | None = None) -> None:
        interface = model.interface
        self._tokenizer, self._settings = tokenizer, interface["text"]
        self.max_length: int = self._settings["max_length"]
        self.on_run: Callable[[int, float], None] = lambda texts, seconds: None
        inputs = {info.name: info for info in model.inputs}
        self._inputs = {role: inputs[name] for role, name in self._settings["inputs"].items()}
        dims = interface["targets"][model.target]["dims"]
        rows, length = (dims.get(each, {"min": each, "max": each}) for each in self._inputs["ids"].shape)
        self._least_rows, self._least_length = rows["min"], length["min"]
        self._most_rows = rows["max"] if interface["batching"]["independent_rows"] else 1
        # Each text is then a request of its own, and padding would count in the ranges that it is quantised by.
        rows_input = interface["batching"].get("request_rows")
        self._apart = {rows_input: np.array(1, np.int64)} if rows_input else {}
        self._budget = step_tokens or (_CPU_TOKENS if model.target.startswith("cpu") else _DEVICE_TOKENS)
        self._output = model.outputs[0].name
        self._empty = np.empty((0, *interface["outputs"][0]["typical_shape"][1:]), np.float32)
        self._context, self._thread = model.context(), ThreadPoolExecutor(1)
        # A GPU would idle while the host prepares each run, so every other large one goes to a second context.
        self._second = None if model.target.startswith("cpu") else (model.context(), ThreadPoolExecutor(1))
        self._second_run: Future[None] | None = None
        self._waiting: SimpleQueue[_Part] = SimpleQueue()

    @property
    def width(self) -> int:
        return int(self._empty.shape[1])

    @property
    def waiting(self) -> int:
        return self._waiting.qsize()

    def embed(self, texts: Iterable[str] | Iterable[Sequence[int]], truncate: bool) -> Pending:
        given = _listed(texts, "texts")
        if given and not isinstance(given[0], str | bytes) and isinstance(given[0], Iterable):
            return self._submit([[_given_ids(each, number) for number, each in enumerate(given)]], "text", truncate)
        inputs = [self._prepared(text, f"text {number}", truncate) for number, text in enumerate(given)]
        return self._submit(self._encoded(inputs, truncate), "text", truncate)

    def rerank(self, query: str, documents: Iterable[str], truncate: bool) -> Pending:
        query = self._prepared(query, "the query", truncate)
        if truncate:  # It is tokenised again with each document.
            query = query[: 64 * self.max_length]
        given = enumerate(_listed(documents, "documents"))
        pairs = [(query, self._prepared(text, f"document {n}", truncate, is_first=False)) for n, text in given]
        return self._submit(self._encoded(pairs, truncate), "the query with document", truncate)

    def close(self) -> None:
        self._thread.shutdown()
        self._context.close()
        if self._second:
            self._second[1].shutdown()
            self._second[0].close()

    def _prepared(self, text: object, what: str, truncate: bool, is_first: bool = True) -> str:
        text = self._settings.get("prefix", "") * is_first + checked_text(text, what, truncate=truncate)
        return str(text.lower() if self._settings.get("lower_case") else text)

    def _encoded(self, inputs: Sequence[Input], truncate: bool) -> Iterator[list[_Text]]:
        if self._tokenizer is None:
            raise bad_input("the bundle has no tokenizer, so it takes only token ids")
        start = 0
        while start < len(inputs):
            # One long query would otherwise be tokenised with a thousand documents before the first is refused.
            count = 1 if _characters(inputs[start]) > 16 * self.max_length else _TEXTS_AT_ONCE
            count = min(count, _FIRST_TEXTS + 2 * start) if self._second else count
            encodings = self._tokenizer.encode(inputs[start : start + count], self.max_length * truncate)
            are_pairs = isinstance(inputs[0], tuple)
            yield [
                _Text(np.from_dlpack(each.ids_dlpack), np.from_dlpack(each.type_ids_dlpack) if are_pairs else _NO_TYPES)
                for each in encodings
            ]
            start += count

    def _submit(self, slices: Iterable[list[_Text]], noun: str, truncate: bool) -> Pending:
        pending, start = Pending(self._empty, _sigmoid if self._settings.get("sigmoid") else lambda rows: rows), 0
        try:
            for texts in slices:
                fitting = {n: self._fitted(text, noun, n, truncate) for n, text in enumerate(texts, start)}
                for part in self._parts(fitting):
                    pending.parts.append(part)
                    self._waiting.put(part)
                self._thread.submit(self._run_waiting)
                start += len(texts)
        except BaseException:
            pending.cancel()
            raise
        return pending

    def _fitted(self, text: _Text, noun: str, number: int, truncate: bool) -> _Text:
        if 0 < len(text.ids) <= self.max_length:
            return text
        if len(text.ids) and truncate:
            return _Text(text.ids[: self.max_length], text.types[: self.max_length])
        problem = f"{len(text.ids)} tokens, and the limit is {self.max_length}: shorten it, or ask for truncation"
        raise bad_input(f"{noun} {number} has {problem if len(text.ids) else 'no tokens'}")

    def _parts(self, texts: dict[int, _Text]) -> Iterator[_Part]:
        places: list[int] = []
        tokens = 0
        for place in sorted(texts, key=lambda place: -len(texts[place].ids)):
            length = len(texts[place].ids)
            if places and not self._fits(len(places) + 1, tokens + length, len(texts[places[0]].ids), length):
                yield _Part([texts[each] for each in places], places, tokens, Future())
                places, tokens = [], 0
            places.append(place)
            tokens += length
        if places:
            yield _Part([texts[each] for each in places], places, tokens, Future())

    def _fits(self, rows: int, tokens: int, longest: int, last: int) -> bool:
        may_pad = "mask" in self._inputs and not self._apart and rows * longest <= _MOST_PADDING * self._budget
        return rows <= self._most_rows and tokens <= self._budget and (may_pad or longest == last)

    def _run_waiting(self) -> None:
        batch: list[_Part] = []
        rows = tokens = 0
        arrived = [self._waiting.get() for _ in range(self._waiting.qsize())]
        for part in sorted(arrived, key=lambda part: -part.longest):
            if batch and not self._fits(rows + len(part.texts), tokens + part.tokens, batch[0].longest, part.longest):
                self._start(batch, tokens)
                batch, rows, tokens = [], 0, 0
            if part.result.set_running_or_notify_cancel():  # Otherwise its caller has gone.
                batch.append(part)
                rows, tokens = rows + len(part.texts), tokens + part.tokens
        if batch:
            self._start(batch, tokens)

    def _start(self, parts: Sequence[_Part], tokens: int) -> None:
        if self._second and 4 * tokens >= self._budget and (self._second_run is None or self._second_run.done()):
            self._second_run = self._second[1].submit(self._run, parts, self._second[0])
        else:
            self._run(parts, self._context)

    def _run(self, parts: Sequence[_Part], context: Context) -> None:
        """If a batch fails, each call's part runs alone, so that only the one at fault fails."""
        start, texts = time.perf_counter(), [text for part in parts for text in part.texts]
        try:
            rows = context.run(self._padded(texts) | self._apart)[self._output]
        except Exception as error:
            if len(parts) == 1:
                parts[0].result.set_exception(_with_largest_id(error, parts[0]))
            for part in parts if len(parts) > 1 else ():
                self._run([part], context)
            return
        self.on_run(len(texts), time.perf_counter() - start)
        for part in parts:
            part.result.set_result(rows[: len(part.texts)])
            rows = rows[len(part.texts) :]

    def _padded(self, texts: list[_Text]) -> dict[str, Array]:
        texts = texts + texts[-1:] * (self._least_rows - len(texts))
        lengths = np.array([len(text.ids) for text in texts])
        if lengths.min() < self._least_length and "mask" not in self._inputs:
            problem = f"the model takes at least {self._least_length} tokens, and has no mask that could hide padding"
            raise bad_input(problem)
        positions = np.arange(max(lengths.max(), self._least_length))
        mask = positions < lengths[:, None]
        arrays = {"mask": mask, "positions": positions * mask, "token_types": np.zeros(mask.shape, np.int64)}
        arrays["ids"] = np.full(mask.shape, self._settings.get("pad_token", 0))
        arrays["ids"][mask] = np.concatenate([text.ids for text in texts])
        if len(texts[0].types):
            arrays["token_types"][mask] = np.concatenate([text.types for text in texts])
        return {
            info.name: arrays[role].astype(numpy_dtype(info.dtype), copy=False) for role, info in self._inputs.items()
        }


def _with_largest_id(error: Exception, part: _Part) -> Exception:
    """Only the model knows its vocabulary, and its kernels report no more than that some index was out of range."""
    if not isinstance(error, Error) or "out of range" not in str(error):
        return error
    largest, place = max((int(text.ids.max()), place) for text, place in zip(part.texts, part.places, strict=True))
    return bad_input(f"{error}; the largest token id is {largest}, in text {place}")


def _listed(items: Any, noun: str) -> list[Any]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise bad_input(f"the {noun} must be a list, not {type(items).__name__}")
    return list(items)


def _characters(given: Input) -> int:
    return len(given if isinstance(given, str) else given[0])


def _given_ids(ids: object, number: int) -> _Text:
    return _Text(np.array(checked_ids(ids, f"text {number}"), np.int64), _NO_TYPES)


def _sigmoid(logits: Array) -> Array:
    scores: Array = np.exp(-np.logaddexp(0, -logits))
    return scores
