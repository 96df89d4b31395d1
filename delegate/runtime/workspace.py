"""The GPU memory and the shaders of one plan, which grow together when a call needs more."""

from __future__ import annotations

from collections.abc import Collection

from delegate.compiler.ir.expressions import Storage
from delegate.compiler.ir.plan import Plan
from delegate.ops.ir.sizes import highest
from delegate.runtime.backends.interface import OutOfMemory
from delegate.runtime.constants import compute_constants
from delegate.runtime.linker import Linker
from delegate.runtime.memory import Allocation, Pool
from delegate.runtime.shared import Shared
from delegate.runtime.transfer import Transfer


class Workspace:
    def __init__(self, plan: Plan, shared: Shared, used: Collection[Storage]) -> None:
        self._shared = shared
        self.first_segment = plan.segments[0]
        self.planning_values = plan.trace.tracing.planning_values
        self.lasting = lasting = [s for s in used if s.is_lasting]
        # The pool comes first: it refuses a method that cannot fit, before anything is computed.
        self.pool = Pool(shared.device, plan, sum(highest(s.nbytes) for s in lasting))
        try:
            self._load(plan)
        except OutOfMemory:
            self.pool.shrink()
            with self.pool.needs_reported():
                self._load(plan)
        self.linker = Linker(
            shared.device,
            self.__getitem__,
            lambda s: self._parts.get(s, 1),
            shared.device.caps.specialise,
        )
        self._transfers: list[Transfer] = []

    def _load(self, plan: Plan) -> None:
        compute_constants(plan, self._shared, set(self.lasting))
        self._parts = {s: len(self._shared.persistent[s].buffers) for s in self.lasting}

    def __getitem__(self, storage: Storage) -> Allocation:
        is_pooled = storage in self.pool.slot_of
        return self.pool[storage] if is_pooled else self._shared.persistent[storage]

    def transfer(self, up_bytes: int, down_bytes: int) -> Transfer:
        self._transfers.append(
            Transfer(self._shared.device.gpu, self._shared.stamps, up_bytes, down_bytes)
        )
        return self._transfers[-1]

    def distinct_needs(self, storages: list[Storage]) -> list[Storage]:
        """Drops storages with the same slot and size, so that a resize checks each pair once."""
        part, slot_of = self._shared.device.caps.binding_bytes, self.pool.slot_of
        needs = {
            s if highest(s.nbytes) > part else (slot_of[s], s.nbytes): s
            for s in storages
            if s in slot_of
        }
        return list(needs.values())

    def make_room(self, nbytes: dict[Storage, int]) -> None:
        pool, part = self.pool, self._shared.device.caps.binding_bytes
        has_room = False
        for storage, needed in nbytes.items():
            slot = pool.slot_of[storage]
            if needed > pool.slots[slot].nbytes:
                if not has_room:
                    has_room = True
                    pool.check_growth(nbytes)
                for transfer in self._transfers:
                    transfer.forget()
                self.linker.forget_buffers()
                with pool.needs_reported(nbytes):
                    pool.grow(slot, needed)
            if needed > part * self._parts.get(storage, 1):
                self.linker.forget_shaders()
                self._parts[storage] = -(-needed // part)

    def shrink(self) -> None:
        """Gives up the memory that was allocated ahead. Only for the start of a call."""
        for transfer in self._transfers:
            transfer.close()
        self.linker.forget_buffers()
        self.pool.shrink()

    def close(self) -> None:
        for transfer in self._transfers:
            transfer.close()
        self.linker.close()
        self.pool.close()
