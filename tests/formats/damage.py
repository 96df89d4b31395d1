"""Ways to change a file: by its tables, or by its bytes."""

import contextlib
import hashlib
import json
from pathlib import Path

from delegate.schema import record
from delegate.schema.container import Container, Weights, pack_graph, pack_program, read_graph
from delegate.schema.errors import FormatError
from delegate.schema.flat import PTE

EXECUTORCH_FILES = Path(__file__).parents[1] / "executorch_files" / "files"
EDGE_VALUES = [0, 1, 2, 3, 4, 5, 8, 11, 127, 128, 255, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1]


def executorch_file(name):
    return (EXECUTORCH_FILES / f"{name}.pte").read_bytes()


def open_container(content):
    return Container(memoryview(content), Weights([]))


def first_blob(content):
    container = open_container(content)
    return bytes(container.segments[container.program.plans[0].delegates[0].blob.position])


def first_graph(content):
    return read_graph(memoryview(first_blob(content)))[0]


def edited(content, plan=None, graph=None, entries=None):
    """The file with its first plan, first graph or record changed by a function.

    A function returns the new table, or changes lists in place and returns nothing.
    """
    container = open_container(content)
    program, segments = container.program, [bytes(part) for part in container.segments]
    if graph:
        table = first_graph(content)
        segments[program.plans[0].delegates[0].blob.position] = pack_graph(graph(table) or table)
    if plan:
        program.plans[0] = plan(program.plans[0]) or program.plans[0]
    if entries:
        index = container.named[record.RECORD_KEY]
        parsed = json.loads(segments[index])
        entries(parsed)
        segments[index] = json.dumps(parsed).encode()
    places, end = [], 0
    for segment in segments:
        places.append(PTE.Segment(end, len(segment)))
        end += len(segment)
    return resealed(pack_program(program._replace(segments=places), end) + b"".join(segments))


def resealed(content):
    """With a checksum that holds, if the file has one, so that damage gets past it."""
    with contextlib.suppress(FormatError):
        container = open_container(content)
        if record.CHECKSUM_KEY in container.named:
            segment = container.program.segments[container.named[record.CHECKSUM_KEY]]
            end = container.segment_base + segment.offset
            return content[:end] + hashlib.sha256(content[:end]).digest() + content[end + 32 :]
    return content


def mutated(content, random):
    """With a few bytes, words or digits changed."""
    damaged = bytearray(content)
    for _ in range(random.choice([1, 1, 2, 4])):
        at = random.randrange(len(damaged) - 4)
        word = at - at % 4
        kind = random.randrange(4)
        if kind == 0:
            damaged[at] ^= 1 << random.randrange(8)
        elif kind == 1:
            damaged[word : word + 4] = random.choice(EDGE_VALUES).to_bytes(4, "little")
        elif kind == 2:
            damaged[word] = (damaged[word] + random.choice([-4, -1, 1, 4])) % 256
        else:
            source = random.randrange(len(damaged) // 4) * 4
            damaged[word : word + 4] = damaged[source : source + 4]
    return resealed(bytes(damaged))
