"""Starts `delegate serve` on localhost, and calls it as clients do."""

import contextlib
import http.client
import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit


@contextlib.contextmanager
def serving(file: Path, sequences: int, *flags: str | Path) -> Iterator[tuple[int, int]]:
    """Gives the server's port and its process id."""
    command = [sys.executable, "-m", "delegate", "serve", file, "--port", "0", *flags]
    command += ["--max-sequences", str(sequences)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        try:
            for line in server.stderr:
                print(line, end="", flush=True)
                if line.startswith("Serving at "):
                    threading.Thread(target=sys.stderr.writelines, args=[server.stderr]).start()
                    yield urlsplit(line.split()[-1]).port or 0, server.pid
                    return
            raise RuntimeError("the server did not start")
        finally:
            server.terminate()
            server.wait()


def connect(port: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port, timeout=300)


def complete(connection: http.client.HTTPConnection, body: Any) -> http.client.HTTPResponse:
    connection.request("POST", "/v1/completions", body if type(body) is str else json.dumps(body))
    return connection.getresponse()


def events(response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line[len("data: ") :])
