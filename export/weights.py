"""Decides how the parameters, buffers and constants of a set of methods are stored."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Literal

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from delegate.export.lazy import LazyWeight, address, row_chunks
from delegate.export.names import dtype_of
from delegate.export.quantization.packed import Packed as Packed
from delegate.export.quantization.packed import PackedBlocks, PackedRows
from delegate.export.quantization.rounding import GROUP
from delegate.export.spool import spooled
from delegate.schema.dtypes import FAINTEST_HALF
from delegate.schema.errors import InputError, UnsupportedError
from delegate.schema.graph import TensorInfo

_SMALLEST_HALVED = 256  # elements; below this a cast costs more than it saves
_SMALLEST_QUANTIZED = 1024  # elements
_QUANTIZABLE = (torch.float32, torch.float16, torch.bfloat16)


def stored_tensor(program: ExportedProgram, name: str) -> torch.Tensor:
    """A parameter, buffer or constant by its full name."""
    tensor = program.state_dict[name] if name in program.state_dict else program.constants[name]
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise UnsupportedError(f"{name}: only dense tensors can be stored")
    if tensor.is_meta:
        raise InputError(f"{name} is on the meta device and has no data: load the weights first")
    return tensor


def written_tensors(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """The buffers and parameters that a functional program updates, by name."""
    kinds = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    specs = program.graph_signature.output_specs
    names = [str(spec.target) for spec in specs if spec.kind in kinds]
    return {name: stored_tensor(program, name) for name in names}


def read_tensors(program: ExportedProgram) -> Iterator[tuple[fx.Node, str, torch.Tensor]]:
    """The placeholder, name and value of each parameter, buffer and constant that is used."""
    kinds = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs):
        if spec.kind in kinds and node.users:
            yield node, str(spec.target), stored_tensor(program, str(spec.target))


def identity(tensor: torch.Tensor) -> Hashable:
    """A key that is equal for tied weights."""
    lazy_signs = tensor.is_conj(), tensor.is_neg()
    return address(tensor), tensor.dtype, tensor.shape, tensor.stride(), lazy_signs


def constant(tensor: torch.Tensor, stored_as: torch.dtype | None = None) -> TensorInfo:
    if isinstance(tensor, LazyWeight):
        tensor = spooled(row_chunks(tensor), tensor.shape, stored_as or tensor.dtype)
    tensor = tensor.to(stored_as or tensor.dtype)
    dtype = dtype_of(tensor.dtype)
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    data = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
    return TensorInfo(dtype, tuple(tensor.shape), data.data)


class Weights:
    """What the methods of a file share: how each weight is stored, and which are state."""

    def __init__(
        self,
        programs: Iterable[ExportedProgram],
        precision: Literal["fp32", "fp16"],
        quantization: Literal["int8", "int4"] | None,
    ) -> None:
        self.precision = precision
        self._quantization = quantization
        self._packed: dict[Hashable, Packed | None] = {}
        self._spared: set[Hashable] = set()
        self._halves: dict[Hashable, TensorInfo | None] = {}
        self._state_names: dict[Hashable, str] = {}
        for program in programs:
            for name, tensor in written_tensors(program).items():
                self._add_state(name, tensor)

    def state_name(self, tensor: torch.Tensor) -> str | None:
        """A tensor's name as state, which all methods share; None if no method writes it."""
        return self._state_names.get(identity(tensor))

    def may_halve(self, tensor: torch.Tensor) -> bool:
        """Whether a parameter is of the kind that is stored as float16, if its values fit."""
        is_large = tensor.dim() >= 2 and tensor.numel() >= _SMALLEST_HALVED
        return self.precision == "fp16" and tensor.dtype == torch.float32 and is_large

    def halved(self, tensor: torch.Tensor) -> TensorInfo | None:
        """A parameter in float16, where that is asked for and loses little."""
        if not self.may_halve(tensor):
            return None
        key = identity(tensor)
        if key not in self._halves:
            low, high = torch.aminmax(tensor.detach())
            fits = FAINTEST_HALF <= torch.maximum(-low, high) <= torch.finfo(torch.half).max
            self._halves[key] = constant(tensor, torch.half) if fits else None
        return self._halves[key]

    def packed(self, weight: torch.Tensor, importance: torch.Tensor | None = None) -> Packed | None:
        """A layer's weight [outputs, inputs], or its experts', quantized: as a GGUF file has it,
        or else rounded, where that is asked for and possible."""
        key = identity(weight)
        if key not in self._packed:
            self._packed[key] = self._pack(weight, importance)
        return self._packed[key]

    def spare(self, weight: torch.Tensor) -> None:
        """Keeps `packed` from rounding this weight."""
        self._spared.add(identity(weight))

    def _pack(self, weight: torch.Tensor, importance: torch.Tensor | None) -> Packed | None:
        if isinstance(weight, LazyWeight) and weight.source.blocks:
            return PackedBlocks.kept(weight)
        if self._quantization is None or identity(weight) in self._spared:
            return None
        bits = 4 if self._quantization == "int4" else 8
        if weight.dim() == 3:
            return PackedBlocks.rounded(weight, bits, importance)
        if weight.dim() != 2 or weight.numel() < _SMALLEST_QUANTIZED:
            return None
        is_finite = (rows.isfinite().all() for rows in row_chunks(weight))
        if weight.dtype not in _QUANTIZABLE or not all(is_finite):
            return None
        return PackedRows.rounded(weight, 8 if weight.shape[1] % GROUP else bits, importance)

    def rounded(self, tensor: torch.Tensor) -> torch.Tensor:
        """A weight's values after quantization; the tensor itself if it was not quantized."""
        for matrix in (tensor, tensor.t()) if tensor.dim() == 2 else ():
            if isinstance(packed := self._packed.get(identity(matrix)), PackedRows):
                values = packed.dequantized().to(tensor)
                return values if matrix is tensor else values.t()
        return tensor

    def adopted(self, levels: torch.Tensor, scales: torch.Tensor | None, bits: int) -> Packed:
        """A weight that is quantized already, as it is. Without scales, they are all 1."""
        key = identity(levels), None if scales is None else identity(scales)
        scales = torch.ones(len(levels), 1) if scales is None else scales.detach().cpu()
        if bits == 8 or scales.dtype != torch.half:
            scales = scales.float()
        packed = self._packed[key] = self._packed.get(key) or PackedRows(
            [levels.detach().cpu()], scales.reshape(len(levels), -1), bits, levels.shape[1]
        )
        return packed

    def _add_state(self, name: str, tensor: torch.Tensor) -> None:
        if name in self._state_names.values():  # another module's buffer of the same name
            name = f"{name}#{len(self._state_names)}"
        self._state_names.setdefault(identity(tensor), name)
