"""The outer layer of .pte, .ptd and VH00 files: headers, segments and named data."""

import math
import struct
from collections.abc import Sequence

from delegate.schema.binary.flat import PTD, PTE, VK, Table
from delegate.schema.content import Bytes, are_equal, read
from delegate.schema.dtypes import DType
from delegate.schema.errors import FormatError, MissingData
from delegate.schema.limits import Budget, cut, pick
from delegate.schema.recognise import HEAD_BYTES, explain_failed_download, is_data_file

# After a magic word and its own length, each header holds what its comment lists.
_PTE_HEADER = struct.Struct("<4sIQQQ")  # at byte 8: flatbuffer size, segment base, segment size
_PTD_HEADER = struct.Struct("<4sIQQQ")  # at byte 8: flatbuffer offset and size, segment base
_VK_HEADER = struct.Struct("<4x4sHIIIQ")  # flatbuffer offset and size, data offset and size
ALIGNMENT = 128  # of the segments that we write
NAMED = 2**64 - 1  # the offset of a VK00 constant that is found by its key

SCALAR_TYPES = {
    0: DType.UINT8,
    1: DType.INT8,
    2: DType.INT16,
    3: DType.INT32,
    4: DType.INT64,
    5: DType.FLOAT16,
    6: DType.FLOAT32,
    7: DType.FLOAT64,
    11: DType.BOOL,
    15: DType.BFLOAT16,
}
VK_DATATYPES = {
    0: DType.BOOL,
    1: DType.UINT8,
    2: DType.INT8,
    3: DType.INT32,
    4: DType.FLOAT16,
    5: DType.FLOAT32,
    6: DType.FLOAT64,
    7: DType.INT64,
}


def byte_size(dtype: DType, shape: Sequence[int]) -> int:
    return (math.prod(shape) * dtype.bits + 7) // 8


class Weights:
    """Finds stored bytes. Equal ranges come back as one object, so they are uploaded once."""

    def __init__(self, data_files: Sequence[Bytes]) -> None:
        self._named: dict[str, list[Bytes]] = {}  # a key's bytes in each file that has it
        self._agreed: set[tuple[int, int]] = set()
        self._comparable = sum(map(len, data_files))  # bytes; only overlapping segments exceed it
        self._ranges: dict[tuple[int, int, int], tuple[Bytes, Bytes]] = {}
        for number, content in enumerate(data_files):
            try:
                self._add_data_file(content)
            except FormatError as error:
                raise FormatError(f"data file {number}: {error}") from None

    def _add_data_file(self, content: Bytes) -> None:
        head = bytes(read(content[:HEAD_BYTES]))
        if not is_data_file(head):
            other = f"this is not a .ptd file: it starts with {head[:12]!r}"
            raise FormatError(explain_failed_download(head) or other)
        magic, _, offset, size, base = _PTD_HEADER.unpack(
            read(cut(content, 8, _PTD_HEADER.size, "the header"))
        )
        if magic != b"FH01":
            raise FormatError(f"expected the header FH01 at byte 8, found {magic!r}")
        root = PTD.decode(cut(content, 0, offset + size, "the flatbuffer"))
        for key, store in _by_key(root, read_segments(root, content, base)).items():
            self._named.setdefault(key, []).append(store)

    def add_own(self, program: Table, segments: list[Bytes]) -> None:
        """Adds the .pte's own named data, which takes precedence over any data file's."""
        self._named.update((key, [store]) for key, store in _by_key(program, segments).items())

    def by_key(self, key: str, size: int) -> Bytes:
        if key not in self._named:
            raise MissingData(f"the weights {key[:80]!r} are in a .ptd file that was not given")
        store, *others = self._named[key]
        # Keys are often parameters' names, which every fine-tuning of a model shares.
        for other in (other for other in others if (id(store), id(other)) not in self._agreed):
            self._comparable -= len(other)
            if self._comparable < 0 or not are_equal(store, other):
                raise FormatError(
                    f"two .ptd files have different weights for {key[:80]!r}: "
                    "name only this program's own, as data=[...] or --data"
                )
            self._agreed.add((id(store), id(other)))
        return self.within(store, 0, size)

    def within(self, store: Bytes, offset: int, size: int) -> Bytes:
        place = (id(store), offset, size)
        if place not in self._ranges:  # holding the store keeps its id from being reused
            self._ranges[place] = store, cut(store, offset, size, "a constant")
        return self._ranges[place][1]


def _by_key(root: Table, segments: list[Bytes]) -> dict[str, Bytes]:
    return {entry.key: pick(segments, entry.segment, "segment") for entry in root.named_data}


def read_segments(root: Table, content: Bytes, base: int) -> list[Bytes]:
    if root.version != 0:
        raise FormatError(f"the container's version is {root.version}, not 0: upgrade delegate")
    if not base and any(segment.size for segment in root.segments):
        raise FormatError("the file lists segments, but no header says where they start")
    return [
        cut(content, base + segment.offset, segment.size, f"segment {index}")
        if segment.size
        else content[:0]
        for index, segment in enumerate(root.segments)
    ]


def read_graph(blob: Bytes) -> tuple[Table, Bytes]:
    """A VK00 graph and its inline constants, from a blob with or without the VH00 header."""
    if read(blob[4:8]) != b"VH00":
        return VK.decode(blob), blob[:0]
    _, length, offset, size, data_offset, data_size = _VK_HEADER.unpack(
        read(cut(blob, 0, _VK_HEADER.size, "the VH00 header"))
    )
    if not _VK_HEADER.size <= length <= offset or data_offset < offset + size:
        raise FormatError("the VH00 header is damaged: the parts that it lists overlap")
    graph = VK.decode(cut(blob, offset, size, "the VK00 flatbuffer"))
    if not data_size:
        return graph, blob[data_offset:]
    return graph, cut(blob, data_offset, data_size, "the graph's data")


def pack_graph(graph: Table) -> bytes:
    """A blob with the VH00 header and no inline constants."""
    flatbuffer = VK.encode(graph)
    start = _VK_HEADER.size + 2
    end = start + len(flatbuffer) + -len(flatbuffer) % 16
    header = _VK_HEADER.pack(b"VH00", _VK_HEADER.size, start, len(flatbuffer), end, 0)
    return (header.ljust(start, b"\0") + flatbuffer).ljust(end, b"\0")


def pack_program(program: Table, segment_size: int) -> bytes:
    """A .pte file up to its segments. The header goes inside the flatbuffer."""
    flatbuffer = PTE.encode(program)
    root = int.from_bytes(flatbuffer[:4], "little") + _PTE_HEADER.size
    size = len(flatbuffer) + _PTE_HEADER.size
    base = size + -size % ALIGNMENT
    header = _PTE_HEADER.pack(b"eh00", _PTE_HEADER.size, size, base, segment_size)
    parts = (root.to_bytes(4, "little"), flatbuffer[4:8], header, flatbuffer[8:])
    return b"".join(parts).ljust(base, b"\0")


class Container:
    """An opened .pte file."""

    def __init__(self, content: Bytes, weights: Weights) -> None:
        self.content = content
        self.weights = weights
        size, self.segment_base = len(content), 0
        if read(content[8:12]) == b"eh00":
            size, self.segment_base = struct.unpack("<QQ", read(cut(content, 16, 16, "the header")))
            if 0 < self.segment_base < size:
                raise FormatError("the header is damaged: the segments start inside the flatbuffer")
        self.program = PTE.decode(cut(content, 0, size, "the program"))
        self.segments = read_segments(self.program, content, self.segment_base)
        self.named: dict[str, int] = {e.key: e.segment for e in self.program.named_data}
        weights.add_own(self.program, self.segments)
        self._graphs: dict[Table, tuple[Table, Bytes]] = {}
        self._graph_bytes = Budget(len(content))  # segments may overlap

    def graph(self, delegate: Table) -> tuple[Table, Bytes]:
        place = delegate.blob
        if place is None or place.in_segment not in (0, 1):
            raise FormatError("the delegate does not say where its graph is")
        if place not in self._graphs:
            if place.in_segment:
                blob = pick(self.segments, place.position, "segment")
            else:
                blob = pick(self.program.blobs, place.position, "delegate blob").data
            self._graph_bytes.spend(len(blob))
            self._graphs[place] = read_graph(blob or self.content[:0])
        return self._graphs[place]

    def tensor_bytes(self, tensor: Table, size: int) -> Bytes | None:
        """The stored bytes of a constant, or of a mutable buffer's initial value."""
        program, extra = self.program, tensor.extra
        if extra is not None and extra.external == 1:
            return self.weights.by_key(extra.name, size)
        if not tensor.buffer:
            return None
        if tensor.allocation is not None:
            part = extra.mutable_segment if extra else 0
            table = pick(program.mutable_data, part, "mutable data segment")
        elif program.constants is not None and program.constants.offsets:
            table = program.constants
        else:
            buffer = pick(program.constant_buffers, tensor.buffer, "constant buffer").data
            return self.weights.within(buffer or self.content[:0], 0, size)
        segment = pick(self.segments, table.segment, "segment")
        return self.weights.within(segment, pick(table.offsets, tensor.buffer, "constant"), size)
