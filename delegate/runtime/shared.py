"""What the methods of one program have in common on a device."""

from __future__ import annotations

from collections.abc import Collection
from random import Random

from delegate.compiler.passes.rewrite import Canonical
from delegate.runtime.devices import Device
from delegate.runtime.in_flight import InFlightQueue
from delegate.runtime.memory import PersistentMemory
from delegate.runtime.stamps import Stamps
from delegate.runtime.tensors import BufferCache


class Shared:
    def __init__(self, device: Device, custom_ops: Collection[str]) -> None:
        self.device = device
        self.custom_ops = custom_ops
        self.persistent = PersistentMemory(device)
        self.constants: Canonical = {}
        self.seeds = Random()
        self.stamps = Stamps(device.gpu)
        self.in_flight = InFlightQueue(device.gpu)
        self.buffer_cache = BufferCache()

    def close(self) -> None:
        self.in_flight.close()
        self.buffer_cache.close()
        self.persistent.close()
        self.stamps.close()
