"""Reads a request's body within the limits, and checks its fields."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator
from typing import Any, NoReturn

from python_multipart.multipart import parse_options_header
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from delegate.serve import limits
from delegate.serve.errors import ApiError, bad_field

_KINDS: dict[type, str] = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    list: "an array",
    dict: "an object",
    bytes: "a file",
}
_MOST_PARTS = 32
_PARSED_AT_ONCE = 1 << 16  # bytes, between which other requests get their turn


class Fields:
    """A JSON object whose fields are taken one by one, so that any left over can be refused.

    A null counts as absent.
    """

    def __init__(self, given: Any, path: str = "") -> None:
        if not isinstance(given, dict):
            raise bad_field(path or "body", "expected an object", "invalid_type")
        self._left = {name: value for name, value in given.items() if value is not None}
        self._prefix = f"{path}." if path else ""

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        value = self._left.pop(name, None)
        if value is None:
            return default
        if type(value) not in kinds and not (type(value) is int and float in kinds):
            expected = " or ".join(_KINDS[kind] for kind in kinds)
            raise self.error(name, f"expected {expected}, found {value!r:.80}", "invalid_type")
        return value

    def need(self, name: str, *kinds: type) -> Any:
        if name not in self._left:
            raise self.error(name, "it is required", "missing_required_parameter")
        return self.take(name, *kinds)

    def number(self, name: str, kind: type, low: float, high: float, default: Any = None) -> Any:
        value = self.take(name, kind)
        if value is not None and not low <= value <= high:
            raise self.error(name, f"expected {low} to {high}, found {value!r:.80}")
        return default if value is None else value

    def one_of(self, name: str, *supported: Any, required: bool = False) -> Any:
        """The first is the default."""
        value = self.need(name, str) if required else self._left.pop(name, supported[0])
        if value not in supported:
            listed = ", ".join(map(json.dumps, supported))
            raise self.error(name, f"this server supports only {listed}", "unsupported_value")
        return value

    def inner(self, name: str, required: bool = False) -> Fields:
        given = self.need(name, dict) if required else self.take(name, dict, default={})
        return Fields(given, self._prefix + name)

    def each(self, name: str, items: list[Any], most: int = limits.MESSAGES) -> list[Fields]:
        if len(items) > most:
            raise self.error(name, f"expected up to {most} items, found {len(items)}")
        return [Fields(item, f"{self._prefix}{name}[{i}]") for i, item in enumerate(items)]

    def finish(self, *ignored: str) -> None:
        """Refuses the fields that are left, but for those that cannot change the answer."""
        for name in self._left.keys() - ignored:
            raise self.error(name[:80], "this server does not support it", "unsupported_parameter")

    def error(self, name: str, problem: str, code: str = "invalid_value") -> ApiError:
        return bad_field(self._prefix + name, problem, code)


async def read_json(request: Request) -> Fields:
    body = await _read(request, limits.JSON_BYTES)
    try:
        return Fields(json.loads(body, parse_constant=_refuse_constant))
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


async def read_form(request: Request) -> Fields:
    """A multipart form. The field `file` is bytes, and the others are text."""
    body = await _read(request, limits.AUDIO_BYTES)
    form, fields = await _parse_form(request, body), dict[str, Any]()
    try:
        for name, part in form.items():
            fields[name] = part if isinstance(part, str) else await part.read()
    finally:
        await form.close()
    return Fields({key: x if key == "file" else _text(key, x, body) for key, x in fields.items()})


async def until_disconnect(request: Request) -> None:
    """ASGI reports one when the client leaves, and also once the response is sent."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _read(request: Request, most_bytes: int) -> bytearray:
    declared, body = request.headers.get("content-length", "0"), bytearray()
    try:
        if int(declared) <= most_bytes:
            async with asyncio.timeout(limits.BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > most_bytes:
                        break
                else:
                    return body
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body did not arrive in {limits.BODY_SECONDS} seconds") from None
    raise ApiError(413, f"the body is over {most_bytes:,} bytes", code="request_too_large")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}")


async def _parse_form(request: Request, body: bytearray) -> FormData:
    """With the parser of `request.form()`, which itself would write recordings to disk."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise ApiError(400, "expected a body of multipart/form-data")
    if b"\r\n--%b--" % options[b"boundary"] not in body:  # the parser would take what is there
        raise ApiError(400, "the form is cut short")
    most = limits.AUDIO_BYTES
    parser = MultiPartParser(
        request.headers,
        _pieces(body),
        max_files=_MOST_PARTS,
        max_fields=_MOST_PARTS,
        max_part_size=most,
    )
    parser.spool_max_size = most
    try:
        return await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(400, f"the form is not valid: {error}") from None


async def _pieces(body: bytearray) -> AsyncGenerator[bytes, None]:
    for start in range(0, len(body), _PARSED_AT_ONCE):
        yield bytes(body[start : start + _PARSED_AT_ONCE])
        await asyncio.sleep(0)


def _text(name: str, part: str | bytes, body: bytearray) -> str:
    text = part if isinstance(part, str) else part.decode(errors="replace")
    if text.encode() not in body:  # Starlette reads anything else as Latin-1
        raise bad_field(name[:80], "expected text in UTF-8")
    return text
