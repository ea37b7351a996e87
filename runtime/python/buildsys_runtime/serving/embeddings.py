"""/v1/embeddings and /v1/rerank."""

from __future__ import annotations

import asyncio
import base64
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
from starlette.responses import Response

from buildsys_runtime.arrays import Array
from buildsys_runtime.serving.bodies import MOST_TEXTS, Embeddings, Rerank, one_or_many
from buildsys_runtime.serving.calls import Call, Refusal, json_response
from buildsys_runtime.text.encoder import Pending

_FEW_TEXTS = 8


async def embeddings(call: Call) -> Response:
    body = await call.compute(lambda: Embeddings.parse(call.body))
    model = call.use(body.model, "embed").model
    encoder, texts = model.encoder("embed"), one_or_many(body.input, "input", MOST_TEXTS)
    if body.dimensions and body.dimensions > encoder.width:
        message = f"dimensions is {body.dimensions}, but the model's vectors have {encoder.width}"
        raise Refusal(400, "invalid", message, "dimensions")
    vectors, tokens = await _result(call, lambda: encoder.embed(texts, bool(body.truncate)))
    if body.dimensions and body.dimensions < encoder.width:
        vectors = vectors[:, : body.dimensions]
        if model.interface["text"]["normalize"]:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))

    def respond() -> Response:
        is_packed = body.encoding_format == "base64"
        rows = [base64.b64encode(row.tobytes()).decode() for row in vectors] if is_packed else vectors.tolist()
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response({"object": "list", "data": data, "model": call.name, "usage": usage})

    return respond() if len(vectors) <= _FEW_TEXTS else await asyncio.to_thread(respond)


async def rerank(call: Call) -> Response:
    body = await call.compute(lambda: Rerank.parse(call.body))
    encoder = call.use(body.model, "rerank").model.encoder("rerank")
    texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in body.documents]
    scores, tokens = await _result(call, lambda: encoder.rerank(body.query, texts, bool(body.truncate)))
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": texts[index]}} if body.return_documents is not False else {})
        for index in np.argsort(-scores, kind="stable")[: body.top_n].tolist()
    ]
    usage = {"total_tokens": tokens}
    return json_response({"id": uuid.uuid4().hex, "model": call.name, "results": results, "usage": usage})


async def _result(call: Call, submit: Callable[[], Pending]) -> tuple[Array, int]:
    pending = await call.compute(submit)
    call.cleanup.callback(pending.cancel)
    for part in pending.parts:
        await asyncio.wrap_future(part.result)
    call.metrics.tokens.labels(call.name, "prompt").inc(pending.tokens)
    if not np.isfinite(result := pending.result()).all():
        raise Refusal(500, "internal", "the model gave a NaN or an infinity, which JSON cannot hold")
    return result, pending.tokens
