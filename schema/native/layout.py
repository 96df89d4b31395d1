"""Puts the parts of one of our files in order, with their alignment and the checksum."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

from delegate.schema.binary.container import ALIGNMENT, pack_program
from delegate.schema.binary.flat import PTE, Table
from delegate.schema.content import Bytes, chunks
from delegate.schema.native.record import CHECKSUM_KEY


def lay_out(
    plans: Sequence[Table], graphs: Sequence[Bytes], named: Mapping[str, Bytes]
) -> Iterator[bytes | memoryview]:
    """The file's pieces. `named` is in the file's order, with any 32 bytes for the checksum."""
    contents = [*graphs, *named.values()]
    segments, end = [], 0
    for content in contents:
        segments.append(PTE.Segment(end + -end % ALIGNMENT, len(content)))
        end = segments[-1].offset + len(content)
    indices = {key: index for index, key in enumerate(named, len(graphs))}
    program = PTE.Program(
        plans=plans,
        segments=segments,
        constants=PTE.Offsets(),
        named_data=[PTE.Named(*item) for item in indices.items()],
    )

    head = pack_program(program, end)
    yield head
    digest, written = hashlib.sha256(head), 0
    for index, (segment, content) in enumerate(zip(segments, contents)):
        digest.update(padding := bytes(segment.offset - written))
        yield padding
        for piece in [digest.digest()] if index == indices[CHECKSUM_KEY] else chunks(content):
            if index < indices[CHECKSUM_KEY]:
                digest.update(piece)
            yield piece
        written = segment.offset + segment.size
