"""/v1/embeddings and /v1/audio/transcriptions, which pipelines answer."""

import asyncio
import base64
from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from delegate.serve import limits
from delegate.serve.bodies import Fields, until_disconnect
from delegate.serve.errors import client_left, json_response
from delegate.serve.models import Task


async def embed(request: Request, model: Task, name: str, fields: Fields) -> Response:
    given = fields.need("input", str, list)
    texts = [given] if isinstance(given, str) else given
    if not 0 < len(texts) <= limits.EMBEDDED_TEXTS:
        raise fields.error("input", f"expected 1 to {limits.EMBEDDED_TEXTS} texts")
    if not all(isinstance(text, str) and text for text in texts):
        raise fields.error("input", "expected texts that are not empty; token ids are not taken")
    is_base64 = fields.one_of("encoding_format", "float", "base64") == "base64"
    dimensions = fields.number("dimensions", int, 1, model.pipeline.dimensions)
    fields.finish("user")

    def answer() -> Response:
        vectors, tokens = model.pipeline.embed(
            texts,
            show_progress_bar=False,
            truncate_dim=dimensions,
            normalize_embeddings=dimensions is not None,
        )
        rows = [
            base64.b64encode(row.astype("<f4").tobytes()).decode() if is_base64 else row.tolist()
            for row in vectors
        ]
        data = [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(rows)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response({"object": "list", "data": data, "model": name, "usage": usage})

    response: Response = await _in_turn(request, model, answer)
    return response


async def transcribe(request: Request, model: Task, name: str, fields: Fields) -> Response:
    audio = fields.need("file", bytes)
    form = fields.one_of("response_format", "json", "text", "srt", "vtt")
    options: dict[str, Any] = {key: fields.take(key, str) or None for key in ("language", "prompt")}
    try:
        options["temperature"] = float(fields.take("temperature", str, default=0))
    except ValueError:
        raise fields.error("temperature", "expected a number", "invalid_type") from None
    fields.one_of("stream", "false")
    fields.finish()
    options["show_progress_bar"] = False
    if has_times := form in ("srt", "vtt"):
        options["return_timestamps"] = True
    result = await _in_turn(request, model, partial(model.pipeline, audio, **options))
    if form == "json":
        return json_response({"text": result["text"]})
    return PlainTextResponse(_subtitles(result["chunks"], form) if has_times else result["text"])


async def _in_turn(request: Request, model: Task, call: Callable[[], Any]) -> Any:
    """If the client leaves, the work ends before its next call of the model."""

    def check_client() -> None:
        if leaving.done():
            raise client_left()

    with model.places.held(1):
        leaving = asyncio.create_task(until_disconnect(request))
        turn = asyncio.create_task(model.turn.acquire())
        try:
            await asyncio.wait((turn, leaving), return_when=asyncio.FIRST_COMPLETED)
            check_client()
            with model.program._checking_before_calls(check_client):
                return await asyncio.to_thread(call)
        finally:
            leaving.cancel()
            if not turn.cancel():  # it had its turn
                model.turn.release()


def _subtitles(chunks: list[dict[str, Any]], form: str) -> str:
    def clock(seconds: float) -> str:
        minutes, rest = divmod(round(seconds * 1000), 60_000)
        mark = "," if form == "srt" else "."
        return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}{mark}{rest % 1000:03}"

    cues, end = ["WEBVTT\n"] * (form == "vtt"), 0.0
    for number, chunk in enumerate(chunks, 1):
        start, stop = chunk["timestamp"]  # None where the sound was cut off
        start = end if start is None else start
        end = start if stop is None else stop
        text = " ".join(chunk["text"].split()).replace("-->", "->")
        if form == "vtt":
            text = text.replace("&", "&amp;").replace("<", "&lt;")
        cues.append(f"{number}\n{clock(start)} --> {clock(end)}\n{text}\n")
    return "\n".join(cues)
