"""Errors, in the form of OpenAI's API."""

import json
import logging
import re
import traceback
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from delegate.schema.errors import DelegateError, InputError, UnsupportedError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_FIELDS = {"json_schema": "response_format", "tokens": "prompt", "truncate_dim": "dimensions"}

_log = logging.getLogger("delegate.serve")


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status)


def bad_field(name: str, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, f"{name}: {problem}", name, code)


def client_left() -> ApiError:
    return ApiError(499, "the client has left")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):  # from the router
        return ApiError(error.status_code, error.detail)
    if isinstance(error, InputError | UnsupportedError):
        named = re.match(r"(\w+): ", str(error))
        return ApiError(400, str(error), _FIELDS.get(named[1], named[1]) if named else None)
    return server_error(error)


def server_error(error: BaseException) -> ApiError:
    """Logs the error. Its message may quote a request, so that is written with escapes."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("%s%s: %a", frames, type(error).__name__, str(error)[:1000])
    return ApiError(500, str(error) if isinstance(error, DelegateError) else "the server failed")


def json_response(content: Any, status: int = 200) -> Response:
    """Starlette's own fails on half of a surrogate pair, which an error may quote."""
    return Response(to_json(content), status, _HEADERS.get(status), "application/json")


to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
