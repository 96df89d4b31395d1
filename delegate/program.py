"""A loaded or freshly exported program."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from delegate import trees
from delegate.compiler.trace import Trace, trace
from delegate.runtime import devices, fallback
from delegate.runtime.profile import Profile
from delegate.schema.atomic import write_atomically
from delegate.schema.errors import DelegateError, InputError
from delegate.schema.graph import Method
from delegate.schema.reader import read_methods

if TYPE_CHECKING:
    from delegate.runtime.executor import Executor, Shared


class Program:
    """A model's methods, checked and ready to run. Make one with `load` or `export`.

    It may be called from several threads; the calls take turns.
    """

    def __init__(
        self,
        content: memoryview,
        data: Sequence[memoryview] = (),
        device: str | int | None = None,
        custom_ops: Collection[str] = (),
    ) -> None:
        self._content, self._data = content, data
        self._device_choice, self._custom_ops = device, custom_ops
        self._methods = read_methods(content, data)
        self._traces: dict[str, Trace] = {name: trace(m) for name, m in self._methods.items()}
        self._executors: dict[tuple[str, tuple[int, ...] | None], Executor] = {}
        self._shared: Shared | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._changes = 0  # counts the calls and resets, any of which may change state

    @property
    def methods(self) -> list[str]:
        return list(self._methods)

    @property
    def fallback_ops(self) -> list[str]:
        """The ops that run in torch, on the host."""
        found = (item.node.name for each in self._traces.values() for item in each.fallbacks)
        return list(dict.fromkeys(found))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs `forward` with the module's own arguments, and nests the results as it does."""
        method = self._method("forward")
        outputs = self._run(trees.flatten_call(method, args, kwargs), "forward")
        return trees.nest_results(method, outputs)

    def profile(
        self, inputs: Sequence[Any] | Mapping[str, Any], method: str = "forward"
    ) -> Profile:
        """Makes one call, and times each dispatch on the GPU."""
        profile = Profile()
        self._run(inputs, method, profile=profile)
        return profile

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file. If that fails, whatever was at `path` is left whole."""
        self._check_open()
        write_atomically(path, [self._content])

    def reset(self) -> None:
        """Sets every mutable buffer back to its initial value."""
        with self._lock:
            self._check_open()
            if self._shared is not None:
                devices.check_process()
                self._changes += 1
                self._shared.residents.reset_states()

    def seed(self, seed: int) -> None:
        """Makes the random ops of the following calls repeatable."""
        with self._lock:
            self._open().seeds.seed(seed)

    def close(self) -> None:
        """Frees the GPU memory. The program cannot be used afterwards."""
        with self._lock:
            self._closed = True
            if self._shared is not None:
                devices.check_process()
                self._shared.device.gpu.finish()
                while self._executors:
                    self._executors.popitem()[1].close()
                self._shared.residents.close()
                self._shared = None

    def __enter__(self) -> Program:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the file does: mutable buffers start again from their initial values."""
        self._check_open()
        data = [bytes(content) for content in self._data]
        return _unpickled, (bytes(self._content), data, self._device_choice, self._custom_ops)

    def __repr__(self) -> str:
        return f"<delegate.Program {', '.join(self._methods)}{' (closed)' * self._closed}>"

    def _check_open(self) -> None:
        if self._closed:
            raise DelegateError("the program is closed")

    def _method(self, name: str) -> Method:
        if name not in self._methods:
            raise InputError(f"there is no method {name!r}; there are {self.methods}")
        return self._methods[name]

    def _open(self) -> Shared:
        self._check_open()
        if self._shared is None:
            fallback.check_available(self.fallback_ops, self._custom_ops)
            device = devices.open_device(self._device_choice)
            from delegate.runtime.executor import Shared  # this imports wgpu, which takes a while

            self._shared = Shared(device, self._custom_ops)
        return self._shared

    def _executor(self, method: str, outputs: tuple[int, ...] | None = None) -> Executor:
        if (method, outputs) not in self._executors:
            traced = self._traces[method]
            if outputs is not None:
                traced = replace(traced, outputs=[traced.outputs[index] for index in outputs])
            self._executors[method, outputs] = self._open().executor(traced)
        return self._executors[method, outputs]

    def _run(
        self,
        inputs: Sequence[Any] | Mapping[str, Any],
        method: str,
        outputs: Sequence[int] | None = None,
        profile: Profile | None = None,
    ) -> list[Any]:
        found = self._method(method)
        if not isinstance(inputs, list | tuple):
            if not isinstance(inputs, Mapping):
                kind = type(inputs).__name__
                raise InputError(f"inputs must be a list or a dict of arrays, not one {kind}")
            inputs = trees.by_name(found, inputs)
        chosen = None if outputs is None else trees.output_positions(found, outputs)
        return self._run_traced(inputs, method, chosen, profile)

    def _run_traced(
        self,
        inputs: Sequence[Any],
        name: str,
        outputs: tuple[int, ...] | None = None,
        profile: Profile | None = None,
    ) -> list[Any]:
        if self._shared is not None:  # before the lock, which a forked child may find held
            devices.check_process()
        with self._lock:
            self._changes += 1
            return self._executor(name, outputs).run(inputs, profile)


def _unpickled(content: bytes, data: list[bytes], *options: Any) -> Program:
    return Program(memoryview(content), [memoryview(item) for item in data], *options)
