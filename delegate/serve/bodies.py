"""Reads a request's body within the limits, and checks its fields."""

from __future__ import annotations

import asyncio
import json
from typing import Any, NoReturn

from python_multipart.multipart import MultipartParser, parse_options_header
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
_MOST_PARTS = 64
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
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise ApiError(400, "expected a body of multipart/form-data")
    parts = await _Form().parse(body, options[b"boundary"])
    return Fields({key: bytes(x) if key == "file" else _text(key, x) for key, x in parts.items()})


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


class _Form:
    """Keeps each part's bytes. Starlette's own reader decodes a part that has no file name."""

    def __init__(self) -> None:
        self._parts: list[tuple[str, bytearray]] = []
        self._name, self._header, self._value = "", bytearray(), bytearray()
        self._has_ended = False

    async def parse(self, body: bytearray, boundary: bytes) -> dict[str, bytearray]:
        callbacks: Any = {
            "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
            "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
            "on_header_end": self._end_header,
            "on_headers_finished": self._begin_content,
            "on_part_data": lambda data, start, end: self._parts[-1][1].extend(data[start:end]),
            "on_end": self._end,
        }
        try:
            parser = MultipartParser(boundary, callbacks)
            for start in range(0, len(body), _PARSED_AT_ONCE):
                parser.write(bytes(body[start : start + _PARSED_AT_ONCE]))
                await asyncio.sleep(0)
        except ValueError as error:
            raise ApiError(400, f"the form is not valid: {error}") from None
        if not self._has_ended:
            raise ApiError(400, "the form is cut short")
        return dict(self._parts)

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            _, options = parse_options_header(bytes(self._value))
            self._name = options.get(b"name", b"").decode(errors="replace")
        self._header, self._value = bytearray(), bytearray()

    def _begin_content(self) -> None:
        if not self._name:
            raise ValueError("a part has no name")
        if len(self._parts) == _MOST_PARTS:
            raise ValueError(f"it has over {_MOST_PARTS} parts")
        self._parts.append((self._name, bytearray()))
        self._name = ""

    def _end(self) -> None:
        self._has_ended = True


def _text(name: str, part: bytearray) -> str:
    try:
        return part.decode()
    except UnicodeDecodeError:
        raise bad_field(name[:80], "expected text in UTF-8") from None
