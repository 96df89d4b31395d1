"""The weights and initial states of every tier, as one stream of bytes that is cut into chunks."""

from collections.abc import Iterator

from delegate.compiler.ir.expressions import Storage
from delegate.ops.ir.sizes import highest
from delegate.schema.content import Bytes, is_zero, read

CHUNK_BYTES = 16 << 20  # some static hosts refuse files over 25 MiB


class Weights:
    def __init__(self) -> None:
        self._offsets: dict[tuple[int, int], int | None] = {}
        self._pieces: list[Bytes] = []
        self._nbytes = 0

    def offset(self, storage: Storage) -> int | None:
        """Where the storage's bytes lie in the stream; None if it starts as zeros."""
        if storage.data is None:
            return None
        key = id(storage.data), highest(storage.nbytes)
        if key not in self._offsets:
            data = storage.data[: key[1]]
            self._offsets[key] = None if is_zero(data) else self._append(data)
        return self._offsets[key]

    def chunks(self) -> Iterator[bytes]:
        chunk = bytearray()
        for rest in self._pieces:
            while rest:
                room = CHUNK_BYTES - len(chunk)
                chunk += read(rest[:room])
                rest = rest[room:]
                if len(chunk) == CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
        if chunk:
            yield bytes(chunk)

    def _append(self, data: Bytes) -> int:
        offset, padding = self._nbytes, -len(data) % 4  # WebGPU writes whole words
        self._pieces += [data, memoryview(bytes(padding))]
        self._nbytes += len(data) + padding
        return offset
