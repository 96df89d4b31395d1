"""The values of one of ExecuTorch's plans, and the memory through which they alias each other."""

import dataclasses
import math
from collections import ChainMap
from typing import TypeAlias

import numpy as np

from delegate.schema.binary.container import Container, byte_size
from delegate.schema.binary.flat import Table
from delegate.schema.building import MethodBuilder, ValueTable
from delegate.schema.content import is_zero, read
from delegate.schema.errors import FormatError
from delegate.schema.executorch.kernels import scalar_type
from delegate.schema.graph import Argument, Ref, State, TensorInfo
from delegate.schema.limits import check_shape

Address: TypeAlias = tuple[int, int]  # arena, offset
_SHARED_ARENA = 2  # holds the buffers that methods share


class PlanValues(ValueTable):
    """Every write makes a new `Ref`. A view has no instruction, so reads go by address."""

    def __init__(self, builder: MethodBuilder, container: Container, plan: Table) -> None:
        super().__init__(builder, plan.values, in_graph=False)
        self.container = container
        self.plan = plan
        # What each value, and each address, was last given. A branch adds a map of its own.
        self.current: ChainMap[int | Address, Argument] = ChainMap()
        self.constants: dict[int, Ref] = {}
        self.states: dict[Address, Ref] = {}
        # Buffers with no name or initial value. If one is never updated, the file is damaged.
        self.doubtful: dict[Address, int] = {}
        self.declared: dict[Address, Table] = {}  # buffers with a name or an initial value
        for value in self.values:
            named = value.kind == "Tensor" and (value.buffer or (value.extra and value.extra.name))
            if named and (address := self._address(value)):
                self.declared.setdefault(address, value)

    def _address(self, value: Table) -> Address | None:
        if value.kind != "Tensor" or value.allocation is None or 0 in value.sizes:
            return None
        arena, low, high = value.allocation
        return arena, low + (high << 32)

    def address(self, index: int) -> Address | None:
        return self._address(self.at(index))

    def describe(self, index: int) -> TensorInfo | None:
        value = self.at(index)
        return self._describe(value) if value.kind == "Tensor" else None

    def _describe(self, tensor: Table) -> TensorInfo:
        check_shape(tensor.sizes)
        if tensor.storage_offset or tensor.dynamism not in (0, 1, 2):
            raise FormatError("a tensor's storage offset or shape dynamism is damaged")
        sizes = (None,) * len(tensor.sizes) if tensor.dynamism and tensor.sizes else None
        return TensorInfo(scalar_type(tensor.scalar_type), tensor.sizes, None, sizes)

    def tensor_info(self, index: int) -> TensorInfo:
        info = self.describe(index)
        if info is None:
            raise FormatError(f"value {index} should be a tensor, not {self.at(index).kind}")
        return info

    def _with_data(self, tensor: Table) -> TensorInfo:
        info = self._describe(tensor)
        data = self.container.tensor_bytes(tensor, byte_size(info.dtype, info.shape))
        order = list(tensor.dim_order)
        if data and order != list(range(len(info.shape))):
            if len(order) != len(info.shape) or sorted(order) != list(range(len(order))):
                raise FormatError(f"a constant of shape {list(info.shape)} has a damaged dim order")
            self.builder.budget.spend(len(data) // 16)
            flat = np.frombuffer(read(data), info.dtype.numpy)
            stored = flat.reshape([info.shape[d] for d in order])
            data = stored.transpose(np.argsort(order)).ravel().view(np.uint8).data
        if 0 in info.shape:
            data = memoryview(b"")
        return TensorInfo(info.dtype, info.shape, data)

    def has_content(self, index: int) -> bool:
        """Whether the value was supplied, written or stored in the file."""
        value = self.at(index)
        return index in self.current or (value.kind == "Tensor" and bool(value.buffer))

    def read_item(self, index: int, value: Table) -> Argument:
        address = self._address(value)
        if address is not None:
            info = self._describe(value)
            if self._holder(address) is None and index not in self.current:
                self._add_state(address, index)
            holder = self._holder(address)
            if self._can_view(holder, info):
                self.current[address] = self._view(holder, info)
                return self.current[address]
        if index in self.current:
            return self.current[index]
        if value.kind != "Tensor":
            return super().read_item(index, value)
        if index not in self.constants:
            info = self._with_data(value)
            if info.data is None or address is not None:
                raise FormatError(f"value {index} is read before it is written")
            self.constants[index] = self.builder.new(info)
        return self.constants[index]

    def write(self, index: int, new: Argument, in_place: bool = False) -> None:
        address = self.address(index)
        if address is not None:
            if address[0] == _SHARED_ARENA and self._holder(address) is None and in_place:
                self._add_state(address, index)  # another method may read it
            if in_place:
                self.doubtful.pop(address, None)
            self.current[address] = new
        self.current[index] = new

    def _holder(self, address: Address) -> Argument:
        return self.current.get(address, self.states.get(address))

    def _can_view(self, holder: Argument, info: TensorInfo) -> bool:
        held = self.builder.info(holder)
        return (
            isinstance(held, TensorInfo)
            and held.dtype is info.dtype
            and (
                held.shape == info.shape
                or (info.sizes is None and math.prod(held.shape) == math.prod(info.shape))
            )
        )

    def _view(self, holder: Argument, info: TensorInfo) -> Argument:
        if self.builder.tensor(holder).shape == info.shape:
            return holder
        view = TensorInfo(info.dtype, info.shape)
        return self.builder.call("aten.view_copy.default", (holder, info.shape), view)

    def _add_state(self, address: Address, index: int) -> None:
        arena, offset = address
        info = self._with_data(self.declared.get(address) or self.at(index))
        sizes = self.plan.arena_sizes
        if arena >= len(sizes) or offset + byte_size(info.dtype, info.shape) > sizes[arena]:
            raise FormatError(f"value {index} lies outside the memory that the plan sets aside")
        if info.data is not None and is_zero(info.data):
            info = dataclasses.replace(info, data=None)
        if address not in self.declared and arena != _SHARED_ARENA:
            self.doubtful[address] = index
        self.states[address] = self.builder.new(info)

    def finish_states(self) -> None:
        for index in self.doubtful.values():
            raise FormatError(f"value {index} is read before it is written")
        for address, state in self.states.items():
            info, holder = self.builder.tensor(state), self._holder(address)
            update = self._view(holder, info) if self._can_view(holder, info) else state
            assert isinstance(update, Ref)
            owner = "shared" if address[0] == _SHARED_ARENA else self.plan.name
            name = f"{owner}.buffer_{address[0]}_{address[1]}"
            self.builder.method.states.append(State(name, state, update))
