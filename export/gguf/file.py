"""A GGUF file's metadata and tensors, through the `gguf` package."""

import math
import os
import re
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from delegate.export.lazy import LazyWeight, Source, row_chunks
from delegate.export.quantization.blocks import Blocks
from delegate.ops.kernels.matmul.block_types import BLOCK_TYPES
from delegate.schema.errors import FormatError, InputError, UnsupportedError
from delegate.schema.recognise import HEAD_BYTES, explain_failed_download

try:
    import gguf
except ModuleNotFoundError:
    _ADVICE = "reading a GGUF file needs the gguf package: install it with `pip install gguf`"
    raise ModuleNotFoundError(_ADVICE, name="gguf") from None

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_LONGEST_ARRAY = 1 << 22  # the largest vocabularies have an eighth as many merges
_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf", re.DOTALL)


class Stored(NamedTuple):
    """A tensor as the file holds it."""

    type_name: str
    shape: tuple[int, ...]
    data: Tensor  # bytes [..., bytes of a row]

    def weight(self, order: Tensor | None = None) -> LazyWeight:
        """With its rows in that order, if they are shuffled."""
        if self.type_name in BLOCK_TYPES and len(self.shape) > 1:
            blocks = Blocks(self.type_name, self.data, order)
            return LazyWeight(Source(self.shape, blocks.values, blocks=blocks))
        if self.type_name in BLOCK_TYPES:
            values = Blocks(self.type_name, self.data[None]).values(slice(None))[0]
        else:
            values = self.data.view(_FLOAT_TYPES[self.type_name])
        rows = torch.arange(len(values)) if order is None else order
        return LazyWeight(Source(self.shape, lambda some: values[rows[some]].float()))

    def halves(self) -> list["Stored"]:
        """Of each expert's rows."""
        parts = self.data.chunk(2, 1)
        return [Stored(self.type_name, (*x.shape[:2], self.shape[2]), x) for x in parts]

    def is_finite(self) -> bool:
        if self.type_name in BLOCK_TYPES:
            return Blocks(self.type_name, self.data).is_finite()
        values = self.data.view(_FLOAT_TYPES[self.type_name])
        return all(part.isfinite().all() for part in row_chunks(values))


class GgufFile:
    """One file, or the first of those that llama-gguf-split made together with the others."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.metadata, self.tensors = _read(path)
        if self.metadata.get("split.count", 1) not in (0, 1):
            if not (first := _PART.fullmatch(path)):
                raise InputError(f"{path} is part of a model: name the part ...-00001-of-N.gguf")
            for number in range(2, int(first[2]) + 1):
                self.tensors |= _read(f"{first[1]}-{number:05}-of-{first[2]}.gguf")[1]
        known = [*BLOCK_TYPES, *_FLOAT_TYPES]
        others = {x.type_name: name for name, x in self.tensors.items() if x.type_name not in known}
        if others:
            found = ", ".join(f"{kind} (as in {name})" for kind, name in others.items())
            raise UnsupportedError(
                f"{path} has tensors of the type {found}; the supported types are "
                f"{', '.join(known)}, which make up files such as Q4_K_M and Q8_0"
            )
        for name, stored in self.tensors.items():
            if not stored.is_finite():
                raise self.damaged(f"{name} has values that are not finite")
        # Some files join the experts' gate and up matrices, and others do not.
        for name, stored in list(self.tensors.items()):
            if name.endswith(".ffn_gate_up_exps.weight") and len(stored.shape) == 3:
                del self.tensors[name]
                names = (name.replace("gate_up", part) for part in ("gate", "up"))
                self.tensors.update(zip(names, stored.halves()))

    def damaged(self, problem: str) -> FormatError:
        return FormatError(f"{self.path} is damaged: {problem}")


class _Reader(gguf.GGUFReader):
    """The package's reader misses a file's end, and makes a slow `memmap` of each token."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        kind = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        if (end := int(offset) + kind.itemsize * int(count)) > len(self.data):
            raise EOFError(f"it has {len(self.data):,} bytes, and should have at least {end:,}")
        return np.frombuffer(self.data.base, kind, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        is_array = int(raw_type) == gguf.GGUFValueType.ARRAY
        if is_array and (length := self._get(orig_offs + 4, np.uint64)[0]) > _LONGEST_ARRAY:
            raise ValueError(f"an array in its metadata has {length:,} items")
        return super()._get_field_parts(orig_offs, raw_type)


def _read(path: str) -> tuple[dict[str, Any], dict[str, Stored]]:
    try:
        with open(path, "rb") as file:
            head = file.read(HEAD_BYTES)
    except OSError as error:
        raise InputError(f"model: cannot read {os.fspath(path)!r}: {error.strerror}") from None
    if head[:4] != b"GGUF":
        cause = explain_failed_download(head) or f"it starts with {head[:12]!r}"
        raise FormatError(f"{path} is not a GGUF file: {cause}")
    try:
        with warnings.catch_warnings(), np.errstate(over="raise"):
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            reader = _Reader(path)
            if reader.byte_order != "I":
                raise UnsupportedError(f"{path} is for machines of the other byte order")
            metadata = {name: field.contents() for name, field in reader.fields.items()}
            _check_places(reader)
            return metadata, {tensor.name: _stored(tensor) for tensor in reader.tensors}
    except EOFError as error:
        raise FormatError(f"{path} is cut short or damaged: {error}") from None
    except (ValueError, LookupError, ArithmeticError, TypeError, RuntimeError) as error:
        raise FormatError(f"{path} is damaged, or of a newer kind of GGUF: {error}") from None


def _check_places(reader: Any) -> None:
    end = 0
    for tensor in sorted(reader.tensors, key=lambda tensor: tensor.data_offset):
        if tensor.data_offset < end or tensor.data_offset % int(reader.alignment):
            raise ValueError(f"the data of {tensor.name} overlaps another's, or is not aligned")
        end = tensor.data_offset + tensor.n_bytes


def _stored(tensor: Any) -> Stored:
    shape = tuple(map(int, reversed(tensor.shape)))
    if not shape or not math.prod(shape):
        raise ValueError(f"{tensor.name} has the shape {list(shape)}")
    return Stored(tensor.tensor_type.name, shape, torch.from_numpy(tensor.data.view(np.uint8)))
