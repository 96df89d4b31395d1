"""Decides how the parameters, buffers and constants of a set of methods are stored."""

import functools
from collections.abc import Hashable, Iterable, Iterator
from typing import Literal

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from delegate.export.names import dtype_of
from delegate.export.quantization.rounding import GROUP, Quantized, quantize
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
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), lazy_signs


def constant(tensor: torch.Tensor) -> TensorInfo:
    dtype = dtype_of(tensor.dtype)
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    data = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
    return TensorInfo(dtype, tuple(tensor.shape), data.data)


class Packed:
    """A quantized matrix [outputs, inputs] in the layouts that the ops take."""

    def __init__(self, quantized: Quantized, bits: int) -> None:
        self.bits, self.scales = bits, quantized.scales
        self.group_size = quantized.levels.shape[1] // self.scales.shape[1]
        self.levels = quantized.nibbles() if bits == 4 else quantized.levels

    @functools.cached_property
    def scales_by_group(self) -> torch.Tensor:
        """[groups, outputs rounded up to a multiple of 4]"""
        return torch.nn.functional.pad(self.scales.t(), (0, -len(self.scales) % 4)).contiguous()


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
            self._halves[key] = constant(tensor.half()) if fits else None
        return self._halves[key]

    def packed(self, weight: torch.Tensor, importance: torch.Tensor | None = None) -> Packed | None:
        """A layer's weight [outputs, inputs] quantized, where that is asked for and possible."""
        if self._quantization is None or weight.dim() != 2 or weight.numel() < _SMALLEST_QUANTIZED:
            return None
        key = identity(weight)
        if key not in self._packed:
            bits = 4 if self._quantization == "int4" and weight.shape[1] % GROUP == 0 else 8
            fits = weight.dtype in _QUANTIZABLE and bool(weight.isfinite().all())
            self._packed[key] = Packed(quantize(weight, bits, importance), bits) if fits else None
        return self._packed[key]

    def adopted(self, levels: torch.Tensor, scales: torch.Tensor | None, bits: int) -> Packed:
        """A weight that is quantized already, as it is. Without scales, they are all 1."""
        key = identity(levels), None if scales is None else identity(scales)
        scales = torch.ones(len(levels), 1) if scales is None else scales.detach().cpu()
        if bits == 8 or scales.dtype != torch.half:
            scales = scales.float()
        quantized = Quantized(levels.detach().cpu(), scales.reshape(len(levels), -1))
        packed = self._packed[key] = self._packed.get(key) or Packed(quantized, bits)
        return packed

    def _add_state(self, name: str, tensor: torch.Tensor) -> None:
        if name in self._state_names.values():  # another module's buffer of the same name
            name = f"{name}#{len(self._state_names)}"
        self._state_names.setdefault(identity(tensor), name)
