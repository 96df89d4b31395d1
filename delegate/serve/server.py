"""Runs the app on uvicorn, and ends it gracefully."""

import asyncio
import ipaddress
import socket
from collections.abc import Collection, Mapping

import uvicorn

from delegate.serve import limits
from delegate.serve.app import make_app
from delegate.serve.models import Model

_POLL_SECONDS = 0.1


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or tokens would go in bursts
    return listener


def is_local(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class Server(uvicorn.Server):
    def __init__(
        self,
        models: Mapping[str, Model],
        listener: socket.socket,
        api_key: str | None = None,
        origins: Collection[str] = (),
    ) -> None:
        app = make_app(models, api_key, origins, is_local(listener))
        # A client's connections must outlast its own timeout and a load balancer's, or it may send
        # a request down one that is being closed.
        settings = uvicorn.Config(
            app, ws="none", lifespan="off", log_level="error", timeout_keep_alive=75
        )
        super().__init__(settings)
        self._models, self._listener = models, listener

    def serve_until_stopped(self) -> None:
        self.run([self._listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.create_task(self._drop_stalled_clients())
        await super().shutdown(sockets)
        dropping.cancel()

    async def _drop_stalled_clients(self) -> None:
        """uvicorn waits for every response to be read. This waits only for them to be made."""
        idle = 0.0
        while idle < limits.FLUSH_SECONDS and not self.force_exit:
            await asyncio.sleep(_POLL_SECONDS)
            is_busy = any(model.places.taken for model in self._models.values())
            idle = 0.0 if is_busy else idle + _POLL_SECONDS
        for connection in list(self.server_state.connections):
            connection.transport.abort()
