"""Turns away other web pages' requests, and those without the key, before their bodies are read."""

import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from delegate.serve.errors import ApiError


class Guard:
    def __init__(
        self, app: ASGIApp, api_key: str | None, origins: Collection[str], is_local: bool
    ) -> None:
        """`is_local` says that the server listens only on a loopback address."""
        self._app, self._origins, self._is_local = app, origins, is_local
        self._key = None if api_key is None else api_key.encode(errors="surrogateescape")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        origin, host = headers.get("origin"), headers.get("host", "localhost")
        # A page can point its own name at this machine. It then has the same origin as the server.
        is_own_host = _is_address_or_localhost(host)
        is_allowed = origin in self._origins or "*" in self._origins
        if not (origin is None or is_allowed or (is_own_host and origin == f"http://{host}")):
            message = "requests from web pages are refused; --allow-origin lets one in"
            return ApiError(403, message, code="origin_not_allowed")
        if path == "/health":
            return None
        if self._key is None:
            message = "without --api-key, call this server by its address or as localhost"
            is_refused = self._is_local and not is_own_host
            return ApiError(403, message, code="host_not_allowed") if is_refused else None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), self._key):
            return None
        return ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


def _is_address_or_localhost(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name) is not None
    except ValueError:
        return False
