"""What the methods of one program have in common on a device."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property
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
        self.in_flight = InFlightQueue(device.gpu)
        self.buffer_cache = BufferCache()

    @cached_property
    def stamps(self) -> Stamps:
        """Made late, so that a file which is refused has allocated nothing."""
        return Stamps(self.device.gpu)

    def close(self) -> None:
        self.in_flight.close()
        self.buffer_cache.close()
        self.persistent.close()
        if "stamps" in vars(self):
            self.stamps.close()
