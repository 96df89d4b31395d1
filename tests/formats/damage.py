"""Ways to change a file: by its tables, or by its bytes."""

import contextlib
import hashlib
import json
import math
from pathlib import Path

from delegate.schema.binary.container import (
    Container,
    Weights,
    pack_graph,
    pack_program,
    read_graph,
)
from delegate.schema.binary.flat import PTE
from delegate.schema.errors import FormatError
from delegate.schema.native import record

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


def _altered(item, random):
    """A table, vector or scalar with one thing in it changed."""
    if isinstance(item, bool):
        return not item
    if isinstance(item, int):
        return random.choice([item + 1, item - 1, item * 2, -1, -5, 2**62, *EDGE_VALUES, *range(9)])
    if isinstance(item, float):
        return random.choice([0.0, -1.0, 0.5, 1e300, math.inf, math.nan])
    if not isinstance(item, tuple) or not item:
        return item
    items, at = list(item), random.randrange(len(item))
    if hasattr(item, "kind") or random.random() < 0.7:
        items[at] = _altered(items[at], random)
    else:
        items[at : at + 1] = random.choice([[], [items[at]] * 2])
    return item._make(items) if hasattr(item, "kind") else tuple(items)


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def _alter_record(entries, random):
    places = list(_places(entries["methods"]))
    (holder, key), (other, other_key) = random.choice(places), random.choice(places)
    copied = json.loads(json.dumps(other[other_key]))
    operator = random.choice(["floordiv", "mod", "pow", "mul", "min", "lt"])
    formula = [operator, holder[key], random.choice([-1, 0, 2, 2**62, copied])]
    holder[key] = random.choice([_altered(holder[key], random)] * 3 + [copied, formula, None])


def _rewired(content, random):
    """Still a sound flatbuffer, but with a value or a call changed."""

    def change(*tables):
        items = random.choice([items for items in tables if items] or [[None]])
        at = random.randrange(len(items))
        items[at] = random.choice(items) if random.random() < 0.25 else _altered(items[at], random)

    container = open_container(content)
    if record.RECORD_KEY in container.named and random.random() < 0.3:
        return edited(content, entries=lambda entries: _alter_record(entries, random))
    if container.program.plans[0].delegates and random.random() < 0.6:
        return edited(content, graph=lambda graph: change(graph.values, graph.chain))
    return edited(content, plan=lambda plan: change(plan.values, plan.chains[0].instructions))


def mutated(content, random):
    """With a table changed, or else a few bytes or words."""
    if random.random() < 0.6:
        # The file may be too damaged to decode already, or the new number too large for its field.
        with contextlib.suppress(Exception):
            return _rewired(content, random)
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
