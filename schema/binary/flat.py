"""Reads and writes FlatBuffers by the .fbs files beside this one.

The flatbuffers package verifies nothing, so it only writes; reading is done here, with every
offset checked. A table is a named tuple whose `kind` is its name.
"""

import re
import struct
from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeAlias

from delegate.schema.content import Bytes, read
from delegate.schema.errors import FormatError
from delegate.schema.limits import MAX_NODES, MAX_VALUES, Budget

Table: TypeAlias = Any

# Each scalar type's code in `struct`, and its name in the flatbuffers package.
_SCALARS = {
    "bool": ("?", "Bool"),
    "byte": ("b", "Int8"),
    "ubyte": ("B", "Uint8"),
    "int": ("i", "Int32"),
    "uint": ("I", "Uint32"),
    "long": ("q", "Int64"),
    "ulong": ("Q", "Uint64"),
    "double": ("d", "Float64"),
}
_LENGTH_LIMITS = {"Call": MAX_NODES, "Instruction": MAX_NODES}
_MOST_BYTES = 2**31  # of a flatbuffer, whose offsets have 32 bits and a sign
_read_u32 = struct.Struct("<I").unpack_from
_read_i32 = struct.Struct("<i").unpack_from


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    type: str
    is_vector: bool
    default: Any
    slot: int  # a union's tag is in the slot before

    @property
    def is_scalar(self) -> bool:
        return self.type in _SCALARS and not self.is_vector


class Schema:
    """One .fbs file. Its tables are attributes: `schema.Int(3)`."""

    def __init__(self, file_name: str) -> None:
        text = re.sub(r"//.*", "", Path(__file__).with_name(file_name).read_text())
        self.identifier: bytes = re.findall(r'file_identifier "(\w+)"', text)[0].encode()
        self.root: str = re.findall(r"root_type (\w+)", text)[0]
        self.unions: dict[str, list[str]] = {
            name: re.findall(r"\w+", body)
            for name, body in re.findall(r"union (\w+) {([^}]*)}", text)
        }
        self.fields: dict[str, list[Field]] = {
            name: self._parse_fields(body)
            for name, body in re.findall(r"table (\w+) {([^}]*)}", text)
        }
        for name, fields in self.fields.items():
            names, defaults = [f.name for f in fields], [f.default for f in fields]
            table: Any = namedtuple(name, names, defaults=defaults)  # type: ignore[misc]
            table.kind = name  # type: ignore[attr-defined]
            setattr(self, name, table)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the schema has no table {name}")

    def _parse_fields(self, body: str) -> list[Field]:
        fields = []
        slot = -1
        for name, bracket, kind, given in re.findall(r"(\w+): (\[?)(\w+)\]?(?: = (\d+))?;", body):
            slot += 2 if kind in self.unions else 1
            default: Any = () if bracket else "" if kind == "string" else None
            if kind in _SCALARS and not bracket:
                default = {"bool": bool, "double": float}.get(kind, int)(given or 0)
            fields.append(Field(name, kind, bool(bracket), default, slot))
        return fields

    def decode(self, data: Bytes) -> Table:
        if (found := bytes(read(data[4:8]))) != self.identifier:
            raise FormatError(
                f"expected the identifier {self.identifier!r} at byte 4, found {found!r}"
            )
        content = read(data[:_MOST_BYTES])
        return _Decoder(self, content).table(self.root, _read_u32(content, 0)[0])

    def encode(self, root: Table) -> bytearray:
        encoder = _Encoder(self)
        encoder.builder.Finish(encoder.table(root), self.identifier)
        return bytearray(encoder.builder.Output())


@dataclass(slots=True)
class _Layout:
    """How to read all the tables that share a vtable, with one call of `struct`."""

    unpack: Callable[..., tuple[Any, ...]]
    defaults: tuple[Any, ...]
    arrange: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    # The field's index, the field, its offset in the table, and the index of its tag.
    pointers: list[tuple[int, Field, int, int]]
    table_type: Any


class _Decoder:
    def __init__(self, schema: Schema, content: memoryview) -> None:
        self.schema = schema
        self.content = content
        self.budget = Budget(len(content))
        self.layouts: dict[tuple[str, int], _Layout] = {}

    def table(self, kind: str, position: int) -> Table:
        try:
            vtable = position - _read_i32(self.content, position)[0]
            layout = self.layouts.get((kind, vtable)) or self._layout(kind, vtable)
            raw = layout.unpack(self.content, position) + layout.defaults
            items = list(layout.arrange(raw)[:-2])
            for index, field, offset, tag_index in layout.pointers:
                target = position + offset + items[index]
                if tag_index >= 0:
                    items[index] = self._union(field, raw[tag_index], offset and target)
                elif field.is_vector or field.type == "string":
                    items[index] = self._vector(field, target)
                else:
                    items[index] = self.table(field.type, target)
        except (struct.error, UnicodeDecodeError):
            raise FormatError(
                f"the {kind} table at byte {position} of the {self.schema.identifier.decode()} "
                f"flatbuffer ({len(self.content)} bytes) is truncated or damaged"
            ) from None
        return tuple.__new__(layout.table_type, items)

    def _union(self, field: Field, tag: int, position: int) -> Table:
        members = self.schema.unions[field.type]
        if not 0 < tag <= len(members):
            raise FormatError(
                f"the table at byte {position} has the unknown {field.type} tag {tag}"
            )
        if not position:
            if members[tag - 1] != "Null":
                raise struct.error
            return self.schema.Null()
        return self.table(members[tag - 1], position)

    def _vector(self, field: Field, position: int) -> Any:
        content = self.content
        length = _read_u32(content, position)[0]
        start = position + 4
        if start + length > len(content):
            raise struct.error
        if field.type == "ubyte":
            return content[start : start + length]
        if field.type == "string":
            self.budget.spend(length)
            return str(content[start : start + length], "utf-8")
        if field.type in _SCALARS:
            self.budget.spend(length)
            return struct.unpack_from(f"<{length}{_SCALARS[field.type][0]}", content, start)
        limit = _LENGTH_LIMITS.get(field.type, MAX_VALUES)
        if length > limit:
            raise FormatError(f"`{field.name}` has {length} entries, past the limit of {limit}")
        self.budget.spend(16 * length)
        offsets = struct.unpack_from(f"<{length}I", content, start)
        return [self.table(field.type, start + 4 * i + offset) for i, offset in enumerate(offsets)]

    def _layout(self, kind: str, vtable: int) -> _Layout:
        if vtable < 0:
            raise struct.error
        fields = self.schema.fields[kind]
        slots = fields[-1].slot + 1 if fields else 0
        size = struct.unpack_from("<H", self.content, vtable)[0]
        if size < 4 or size % 2 or vtable + size > len(self.content):
            raise struct.error
        offsets = struct.unpack_from(f"<{min(slots, size // 2 - 2)}H", self.content, vtable + 4)
        offsets += (0,) * (slots - len(offsets))

        codes = ["B"] * slots  # what is left at "B" is a union's tag
        defaults: list[Any] = [0] * slots
        for field in fields:
            codes[field.slot] = _SCALARS[field.type][0] if field.is_scalar else "I"
            defaults[field.slot] = 0 if field.type in self.schema.unions else field.default
        present = sorted((offset, slot) for slot, offset in enumerate(offsets) if offset)
        where = [len(present) + slot for slot in range(slots)]
        pattern, end = "<4x", 4
        for index, (offset, slot) in enumerate(present):
            if offset < end:
                raise struct.error
            pattern += f"{offset - end}x{codes[slot]}"
            end = offset + struct.calcsize("<" + codes[slot])
            where[slot] = index

        pointers = []
        for index, field in enumerate(fields):
            if field.type in self.schema.unions:
                pointers.append((index, field, offsets[field.slot], where[field.slot - 1]))
            elif offsets[field.slot] and not field.is_scalar:
                pointers.append((index, field, offsets[field.slot], -1))
        # Two spare items make `itemgetter` return a tuple, however few fields there are.
        arrange = itemgetter(*(where[field.slot] for field in fields), 0, 0)
        unpack = struct.Struct(pattern).unpack_from
        layout = _Layout(unpack, (*defaults, 0), arrange, pointers, getattr(self.schema, kind))
        self.layouts[kind, vtable] = layout
        return layout


class _Encoder:
    def __init__(self, schema: Schema) -> None:
        import flatbuffers  # loading a program does not need it

        self.schema = schema
        self.builder = flatbuffers.Builder(1 << 12)
        self.prepend = {
            kind: getattr(self.builder, f"Prepend{name}") for kind, (_, name) in _SCALARS.items()
        }

    def table(self, table: Table) -> int:
        builder = self.builder
        fields = self.schema.fields[table.kind]
        items = [
            item if item is None or field.is_scalar else self._pointee(field, item)
            for field, item in zip(fields, table)
        ]
        builder.StartObject(fields[-1].slot + 1 if fields else 0)
        for field, item, given in zip(fields, items, table):
            if field.is_scalar:
                if item != field.default or field.type == "double":  # -0.0 equals the default
                    self.prepend[field.type](item)
                    builder.Slot(field.slot)
            elif item is not None:
                builder.PrependUOffsetTRelativeSlot(field.slot, item, 0)
                if members := self.schema.unions.get(field.type):
                    builder.PrependUint8Slot(field.slot - 1, members.index(given.kind) + 1, 0)
        return int(builder.EndObject())

    def _pointee(self, field: Field, item: Any) -> int:
        builder = self.builder
        if field.type == "string":
            return int(builder.CreateString(item))
        if not field.is_vector:
            return self.table(item)
        if field.type in _SCALARS:
            width = struct.calcsize("<" + _SCALARS[field.type][0])
            prepend = self.prepend[field.type]
        else:
            item = [self.table(table) for table in item]
            width, prepend = 4, builder.PrependUOffsetTRelative
        builder.StartVector(width, len(item), width)
        for element in reversed(item):
            prepend(element)
        return int(builder.EndVector())


PTE = Schema("program.fbs")
PTD = Schema("data.fbs")
VK = Schema("vk00.fbs")
