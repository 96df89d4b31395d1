"""GPU memory for storages: the pool that a method's tensors share, and what outlasts a call."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from delegate.compiler.ir.expressions import Storage
from delegate.compiler.ir.plan import Plan
from delegate.compiler.passes.liveness import planned_slots
from delegate.runtime.backends.interface import Buffer, Copy, OutOfMemory
from delegate.runtime.devices import Device
from delegate.schema.content import Bytes
from delegate.schema.errors import DeviceError, UnsupportedError
from delegate.schema.limits import MAX_BYTES

_PADDING = 64  # the last vector of a tensor may reach past its end
_MOST_PLANNED_BYTES = 4 << 30
_GROWTH = 1.5
_MOST_OF_HOST_MEMORY = 0.75


def check_room(device: Device, nbytes: int) -> None:
    """Refuses too much memory. A software adapter grants any amount, and is then killed."""
    if nbytes > MAX_BYTES:
        raise UnsupportedError(
            f"the method needs {nbytes:,} bytes, past the limit of {MAX_BYTES:,}"
        )
    if device.gpu.adapter.kind == "CPU" and hasattr(os, "sysconf"):
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if nbytes > installed * _MOST_OF_HOST_MEMORY:
            raise DeviceError(
                f"the method needs {nbytes:,} bytes of memory, and {device.name} shares "
                f"{installed:,} with the host"
            )


class Allocation:
    """Memory of any size, in as many buffers as the binding limit makes it take."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self.device = device
        self.nbytes = max(_PADDING, -(-nbytes // _PADDING) * _PADDING)
        self.buffers = [device.gpu.buffer(size) for _, size in self._parts(self.nbytes)]

    def _parts(self, nbytes: int) -> Iterator[tuple[int, int]]:
        part = self.device.caps.binding_bytes
        return ((start, min(part, nbytes - start)) for start in range(0, nbytes, part))

    def pieces(self, nbytes: int) -> Iterator[tuple[Buffer, int, int]]:
        """The buffer, start and copyable size of each part of the first `nbytes`."""
        for buffer, (start, size) in zip(self.buffers, self._parts(nbytes)):
            yield buffer, start, size + -size % 4

    def write(self, data: Bytes) -> None:
        for buffer, start, size in self.pieces(len(data)):
            self.device.gpu.write(buffer, data[start : start + size])

    def copies_to(self, target: Allocation) -> list[Copy]:
        pairs = zip(self.pieces(self.nbytes), target.buffers)
        return [(source, 0, buffer, 0, size) for (source, _, size), buffer in pairs]

    def destroy(self) -> None:
        for buffer in self.buffers:
            buffer.destroy()


class PersistentMemory:
    """The memory of the weights, constants and states, which a program's methods share."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._allocations: dict[object, Allocation] = {}
        self._states: list[Storage] = []
        self.position: int | None = None  # of the recurrent states, once a call has moved them

    def __contains__(self, storage: object) -> bool:
        return isinstance(storage, Storage) and storage.key in self._allocations

    def __getitem__(self, storage: Storage) -> Allocation:
        """Allocates, and fills from the file, on first use."""
        if storage not in self:
            assert isinstance(storage.nbytes, int)
            memory = Allocation(self.device, storage.nbytes)
            if storage.data is not None:
                memory.write(storage.data[: storage.nbytes])
            if storage.role == "state":
                self._states.append(storage)
            self._allocations[storage.key] = memory
        return self._allocations[storage.key]

    @property
    def nbytes(self) -> int:
        return sum(memory.nbytes for memory in self._allocations.values())

    def drop(self, storage: Storage) -> None:
        if storage in self:
            self._allocations.pop(storage.key).destroy()

    def reset_states(self) -> None:
        self.position = None
        for state in self._states:
            assert isinstance(state.nbytes, int)
            data = memoryview(bytes(state.nbytes)) if state.data is None else state.data
            self[state].write(data[: state.nbytes])

    @contextmanager
    def states_restored(self) -> Iterator[None]:
        """Saves the states, and restores them when the context ends."""
        gpu = self.device.gpu
        pairs = [
            (self[state], Allocation(self.device, self[state].nbytes)) for state in self._states
        ]
        gpu.submit(
            gpu.record([c for state, saved in pairs for c in state.copies_to(saved)], [], [])
        )
        position = self.position
        try:
            yield
        finally:
            self.position = position
            copies = [c for state, saved in pairs for c in saved.copies_to(state)]
            gpu.submit(gpu.record(copies, [], []))

    def close(self) -> None:
        self._states.clear()
        while self._allocations:
            self._allocations.popitem()[1].destroy()


class Pool:
    """A method's transient tensors, allocated for the largest shapes that are declared.

    Where no maximum is declared, or the device has no room for it, a slot grows when a call needs
    it to.
    """

    def __init__(self, device: Device, plan: Plan, persistent_bytes: int) -> None:
        self.device = device
        slots, nbytes = planned_slots(plan)
        self.slot_of = {storage: slot for slot, members in enumerate(slots) for storage in members}
        self._least = [max(s.nbytes if isinstance(s.nbytes, int) else 0 for s in m) for m in slots]
        sizes = [max(nbytes[s] for s in members) for members in slots]
        if sum(nbytes[members[0]] for members in slots) > _MOST_PLANNED_BYTES:
            sizes = self._least
        self._persistent_bytes = persistent_bytes
        check_room(device, persistent_bytes + sum(sizes))
        self.slots: list[Allocation] = []
        try:
            self.slots.extend(Allocation(device, size) for size in sizes)
        except OutOfMemory:
            self.shrink()

    def shrink(self) -> None:
        """Keeps room only for the tensors of a fixed size. What the slots hold is lost."""
        self.close()
        with self.needs_reported():
            self.slots.extend(Allocation(self.device, size) for size in self._least)

    @contextmanager
    def needs_reported(self, nbytes: Mapping[Storage, int] | None = None) -> Iterator[None]:
        """If memory runs out, says how much the method needs with the sizes `nbytes`."""
        try:
            yield
        except OutOfMemory as error:
            needed = list(self._least)
            for storage, size in (nbytes or {}).items():
                needed[self.slot_of[storage]] = max(needed[self.slot_of[storage]], size)
            if nbytes is None:
                self.close()
            weights, activations = self._persistent_bytes, sum(needed)
            raise OutOfMemory(
                f"{self.device.name} has too little memory free: the method needs "
                f"{(weights + activations) / 1e6:,.1f} MB, of which {weights / 1e6:,.1f} are "
                f"weights and state ({error})"
            ) from None

    def __getitem__(self, storage: Storage) -> Allocation:
        return self.slots[self.slot_of[storage]]

    @property
    def nbytes(self) -> int:
        return sum(memory.nbytes for memory in self.slots)

    def check_growth(self, nbytes: dict[Storage, int]) -> None:
        growth: dict[int, int] = {}
        for storage, needed in nbytes.items():
            slot = self.slot_of[storage]
            if (lacking := needed - self.slots[slot].nbytes) > 0:
                growth[slot] = max(growth.get(slot, 0), lacking)
        check_room(self.device, self._persistent_bytes + self.nbytes + sum(growth.values()))

    def grow(self, slot: int, nbytes: int) -> None:
        old, gpu = self.slots[slot], self.device.gpu
        try:
            new = Allocation(self.device, max(nbytes, int(old.nbytes * _GROWTH)))
        except OutOfMemory:
            new = Allocation(self.device, nbytes)
        # The slot may hold a result of an earlier segment of this call.
        gpu.submit(gpu.record(old.copies_to(new), [], []))
        self.slots[slot] = new
        old.destroy()

    def close(self) -> None:
        while self.slots:
            self.slots.pop().destroy()
