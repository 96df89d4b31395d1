"""A loaded or freshly exported program."""

from __future__ import annotations

import operator
import os
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from numbers import Integral
from random import Random
from typing import Any

from delegate import state as states
from delegate import trees
from delegate.compiler.frontend.tracer import trace
from delegate.compiler.ir.trace import Trace
from delegate.runtime import devices, fallback, forks
from delegate.runtime.executor import Executor
from delegate.runtime.half_precision import make_executor
from delegate.runtime.inputs import as_array
from delegate.runtime.io_binding import OnGpu
from delegate.runtime.profile import Profile
from delegate.runtime.shared import Shared
from delegate.runtime.tensors import GpuTensor, dtype_of
from delegate.schema.atomic import write_atomically
from delegate.schema.content import Bytes, check_unchanged, chunks, read
from delegate.schema.errors import (
    DelegateError,
    DeviceError,
    InputError,
    host_memory_reported,
    out_of_host_memory,
)
from delegate.schema.examples import EXAMPLES
from delegate.schema.graph import Method
from delegate.schema.native.checkpoint import Checkpoint
from delegate.schema.reader import read_methods

_KEPT_SELECTIONS = 8  # executors for `outputs=`; each has GPU memory of its own
_RANDOM_STATE_VERSION = 3  # of `Random.setstate`, which also takes every earlier one


class Program:
    """A model's methods, checked and ready to run. Make one with `load` or `export`.

    It may be called from several threads; the calls run one at a time.
    """

    def __init__(
        self,
        content: Bytes,
        data: Sequence[Bytes] = (),
        device: devices.Choice = None,
        custom_ops: Collection[str] = (),
        verify_weights: bool = False,
    ) -> None:
        self._content, self._data = content, data
        self._device_choice, self._custom_ops = device, custom_ops
        self._methods = read_methods(content, data, verify_weights=verify_weights)
        self._examples = self._methods.pop(EXAMPLES, None) if len(self._methods) > 1 else None
        self._traces: dict[str, Trace] = {name: trace(m) for name, m in self._methods.items()}
        self._executors: OrderedDict[tuple[str, tuple[int, ...] | None], Executor] = OrderedDict()
        self._derivations: dict[str, tuple[str, Callable[[Trace], Trace]]] = {}
        self._shared: Shared | None = None
        self._lock: Any = threading.RLock()  # never re-entered, but an RLock knows its owner
        self._closed = self._seeded = False
        self._changes = 0  # counts the calls and resets, any of which may change state
        self._trainers = {name for name, traced in self._traces.items() if states.trains(traced)}
        self._is_trained = False  # whether the weights differ from the file's
        self._before_call: Callable[[], None] | None = None

    @property
    def methods(self) -> list[str]:
        return list(self._methods)

    @property
    def fallback_ops(self) -> list[str]:
        """The ops that run in torch, on the host."""
        found = (item.node.name for name in self._methods for item in self._traces[name].fallbacks)
        return list(dict.fromkeys(found))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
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

    @host_memory_reported()
    def warm_up(
        self, inputs: Sequence[Any] | Mapping[str, Any] | None = None, method: str = "forward"
    ) -> None:
        """Uploads the weights and compiles ahead of time, leaving state and random ops as they are.

        With `inputs` it rehearses that call. Without, it compiles the shaders for every shape.
        """
        found = self._method(method)
        flat = None if inputs is None else trees.flat_inputs(found, inputs)
        with self._locked():
            executor, shared = self._executor(method), self._open()
            if flat is None:
                executor.compile_every_route()
                return
            seeds = shared.seeds.getstate()
            try:
                with shared.persistent.states_restored(), fallback.drawing_from(shared.seeds):
                    executor.run(flat)
            finally:
                shared.seeds.setstate(seeds)

    def to_gpu(self, array: Any, dtype: Any = None) -> GpuTensor:
        """Copies an array to this program's device. It converts to `dtype` as an input does."""
        values = as_array(array, None if dtype is None else dtype_of(dtype), "the array")
        with self._locked():
            shared = self._open()
            return shared.buffer_cache.filled(shared.device, values)

    @host_memory_reported()
    def state(self) -> dict[str, states.Array]:
        """Copies of all the tensors that calls can change, by name."""
        with self._locked():
            return states.with_aliases(self._state_locked(), self._methods.values())

    def save(self, path: str | os.PathLike[str], *, state: bool = False) -> None:
        """Writes the file. If that fails, whatever was at `path` is left whole.

        With `state`, that file starts from the present state, and from the same random numbers.
        """
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"save needs a path, not {type(path).__name__}")
        self._check_files()
        if not state:
            self._warn_if_trained("this file")
        write_atomically(path, self._pieces_with_state() if state else chunks(self._content))

    def reset(self) -> None:
        """Sets every mutable buffer back to its initial value."""
        with self._locked():
            self._reset_locked()

    def seed(self, seed: int) -> None:
        """Makes the random ops of the following calls repeatable."""
        with self._locked():
            seeds = self._open().seeds
            try:
                seeds.seed(operator.index(seed) if hasattr(seed, "__index__") else seed)
            except TypeError:
                raise InputError(f"the seed must be an integer, but it is {seed!r:.80}") from None
            self._seeded = True

    def close(self) -> None:
        """Frees the GPU memory. The program cannot be used afterwards, but its `GpuTensor`s can."""
        if self._lock._is_owned():  # a signal handler, over a call that still needs the memory
            self._closed = True
            return
        with self._locked():
            self._closed = True
            shared = self._shared
            if shared is None:
                return
            try:
                with suppress(DeviceError):  # a lost device has nothing to wait for
                    shared.device.gpu.finish()
                    shared.in_flight.report(wait=True, everyone=True)
            finally:
                while self._executors:
                    self._executors.popitem()[1].close()
                shared.close()
                self._shared = None
            with suppress(DeviceError):  # Dawn holds what was just freed until then
                shared.device.gpu.finish()

    def __enter__(self) -> Program:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the file does: mutable buffers start again from their initial values."""
        self._check_files()
        self._warn_if_trained("a copy")
        data = [bytes(read(content)) for content in self._data]
        device = self._device_choice if isinstance(self._device_choice, str | Integral) else None
        return _unpickled, (bytes(read(self._content)), data, device, self._custom_ops)

    def __repr__(self) -> str:
        return f"<delegate.Program {', '.join(self._methods)}{' (closed)' * self._closed}>"

    @contextmanager
    def _checking_before_calls(self, check: Callable[[], None]) -> Iterator[None]:
        """`check` may raise, to end a task of many calls."""
        self._before_call = check
        try:
            yield
        finally:
            self._before_call = None

    def _on(self, choice: devices.Choice) -> Program:
        """This program, or a fresh one from its file if it cannot run on that device."""
        self._check_open()
        if choice is None and self._shared is None:
            return self
        forks.check_process()
        current = self._shared.device if self._shared else devices.open_device(self._device_choice)
        if (choice is None or devices.open_device(choice).gpu is current.gpu) and (
            not current.gpu.is_lost()
        ):
            return self
        self._check_files()
        self._warn_if_trained("the program on the new device", stacklevel=4)
        choice = self._device_choice if choice is None else choice
        fresh = Program(self._content, self._data, choice, self._custom_ops)
        fresh._open()
        return fresh

    def _warn_if_trained(self, what: str, stacklevel: int = 3) -> None:
        if self._is_trained:
            warnings.warn(
                f"the weights have been trained, but {what} gets the initial ones; "
                "save(path, state=True) keeps the training",
                stacklevel=stacklevel,
            )

    def _state_locked(self) -> dict[str, states.Array]:
        self._check_files()
        if self._shared is not None:
            self._shared.in_flight.report(wait=True)
        memory = self._shared.persistent if self._shared else None
        return states.present_values(map(self._traces.__getitem__, self._methods), memory)

    @host_memory_reported()
    def _pieces_with_state(self) -> Iterable[bytes | memoryview]:
        is_random = any(states.may_draw(self._traces[name]) for name in self._methods)
        if not is_random and not any(method.states for method in self._methods.values()):
            return chunks(self._content)
        checkpoint = Checkpoint(self._content)
        with self._locked():
            values = self._state_locked()
            if is_random and self._shared is not None:
                checkpoint.set_random_state(self._shared.seeds.getstate()[1])
        checkpoint.set_values({name: states.as_bytes(array) for name, array in values.items()})
        return checkpoint.pieces()

    def _resume_random_stream(self, shared: Shared) -> None:
        if words := next(iter(self._methods.values())).random_state:
            shared.seeds.setstate((_RANDOM_STATE_VERSION, words, None))
            self._seeded = True

    def _locked(self) -> AbstractContextManager[object]:
        """The program's lock. The methods named `*_locked` need it held."""
        if self._shared is not None:  # before the lock, which a forked child may find held
            forks.check_process()
        if self._lock._is_owned():
            raise DelegateError(
                "the program cannot be used in the middle of its own call, as by a signal handler"
            )
        return self._lock

    def _check_open(self) -> None:
        if self._closed:
            raise DelegateError("the program is closed")

    def _check_files(self) -> None:
        """Call this before reading weights."""
        self._check_open()
        for content in (self._content, *self._data):
            check_unchanged(content)

    def _method(self, name: str) -> Method:
        if not isinstance(name, str) or name not in self._methods:
            raise InputError(f"there is no method {name!r}; there are {self.methods}")
        return self._methods[name]

    def _open(self) -> Shared:
        self._check_open()
        if self._shared is None:
            fallback.check_available(self.fallback_ops, self._custom_ops)
            device = devices.open_device(self._device_choice)
            self._shared = Shared(device, self._custom_ops)
            self._resume_random_stream(self._shared)
        return self._shared

    def _derived_method(self, name: str, base: str, derive: Callable[[Trace], Trace]) -> str:
        """Adds a private method, traced on top of `base`, unless one of that name exists."""
        if name not in self._traces:
            self._traces[name] = derive(self._traces[base])
            self._derivations[name] = base, derive
        return name

    def _executor(self, method: str, outputs: tuple[int, ...] | None = None) -> Executor:
        if self._closed or (method, outputs) not in self._executors:
            self._check_files()
            if outputs is not None:
                self._make_room_for_selection()
            this = weakref.proxy(self)  # a cycle would keep GPU memory until a collection
            self._executors[method, outputs] = make_executor(
                _selected(self._traces[method], outputs),
                self._open(),
                lambda: _selected(this._float32_trace(method), outputs),
            )
        self._executors.move_to_end((method, outputs))
        return self._executors[method, outputs]

    def _float32_trace(self, name: str) -> Trace:
        self._check_files()
        if name in self._derivations:
            base, derive = self._derivations[name]
            return derive(self._float32_trace(base))
        return trace(replace(self._methods[name], precision="fp32"))

    def _make_room_for_selection(self) -> None:
        """Frees the least recently used choice of outputs, and the weights packed for it alone."""
        selections = [key for key in self._executors if key[1] is not None]
        if len(selections) < _KEPT_SELECTIONS:
            return
        shared = self._open()
        shared.device.gpu.finish()
        oldest = self._executors.pop(selections[0])
        in_use = {s.key for executor in self._executors.values() for s in executor.lasting()}
        oldest.close()
        for storage in oldest.lasting():
            if storage.role != "state" and storage.key not in in_use:
                shared.persistent.drop(storage)

    def _run(
        self,
        inputs: Sequence[Any] | Mapping[str, Any],
        method: str,
        outputs: Sequence[int] | None = None,
        profile: Profile | None = None,
        on_gpu: OnGpu = False,
    ) -> list[Any]:
        found = self._method(method)
        if not isinstance(inputs, list | tuple):
            inputs = trees.flat_inputs(found, inputs)
        chosen = order = None
        if outputs is not None:  # every order of the same outputs shares one executor
            asked = trees.output_positions(found, outputs)
            order = sorted(range(len(asked)), key=asked.__getitem__)
            if sorted(asked) != list(range(len(found.outputs))):
                chosen = tuple(sorted(asked))
        with self._locked():
            return self._run_locked(inputs, method, chosen, profile, on_gpu, order)

    def _run_locked(
        self,
        inputs: Sequence[Any],
        name: str,
        outputs: tuple[int, ...] | None = None,
        profile: Profile | None = None,
        on_gpu: OnGpu = False,
        order: Sequence[int] | None = None,
    ) -> list[Any]:
        if self._before_call is not None:
            self._before_call()
        self._changes += 1
        try:
            executor = self._executor(name, outputs)
            with _repeatable(self._open().seeds) if self._seeded else nullcontext():
                results = executor.run(inputs, profile, on_gpu, order)
        except MemoryError as error:
            raise out_of_host_memory(error) from None
        self._is_trained |= name in self._trainers
        return results

    def _reset_locked(self) -> None:
        self._check_files()
        if self._shared is not None:
            self._changes += 1
            self._shared.in_flight.forget_state()
            self._shared.persistent.reset_states()
            self._resume_random_stream(self._shared)
            self._is_trained = False


def _selected(traced: Trace, outputs: tuple[int, ...] | None) -> Trace:
    if outputs is None:
        return traced
    return replace(traced, outputs=[traced.outputs[index] for index in outputs])


@contextmanager
def _repeatable(seeds: Random) -> Iterator[None]:
    """Ops on the host follow the seed too, and a call that fails draws nothing."""
    before = seeds.getstate()
    try:
        with fallback.drawing_from(seeds):
            yield
    except BaseException:
        seeds.setstate(before)
        raise


def _unpickled(content: bytes, data: list[bytes], *options: Any) -> Program:
    return Program(memoryview(content), [memoryview(item) for item in data], *options)
