"""A program's plans for one set of browser features, as the data that the player follows.

`player/format.d.ts` describes that data.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from delegate.compiler.codegen.shader import Shader
from delegate.compiler.ir.expressions import Load, Storage
from delegate.compiler.ir.plan import Dispatch, Plan
from delegate.compiler.ir.schedule import LoopStep
from delegate.compiler.ir.trace import Trace
from delegate.compiler.passes.liveness import batches, constants_to_make, planned_slots
from delegate.compiler.passes.rewrite import Canonical
from delegate.compiler.pipeline import make_plan
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.sizes import Condition, Expr, Real, all_of, any_of, negate, select
from delegate.ops.ir.tensor import Tensor
from delegate.schema.dtypes import DType
from delegate.schema.errors import UnsupportedError
from delegate.web.inputs import CallCheck, bind_inputs, obstacles
from delegate.web.numbers import Numbers, spelled
from delegate.web.shaders import shaders_by_size
from delegate.web.weights import Weights

Data: TypeAlias = dict[str, Any]

_TRUTHS = ("eq", "lt", "le", "and", "not")


class Tier:
    def __init__(self, traces: Mapping[str, Trace], caps: Caps, weights: Weights) -> None:
        self.caps = caps
        self.failures: list[str] = []
        self._weights = weights
        self._shaders: dict[tuple[str, tuple[str, ...]], int] = {}
        self._blocks: list[Data] = []
        self._block_numbers: dict[object, int] = {}
        self._slots: dict[Storage, int] = {}
        constants: Canonical = {}
        plans = {name: make_plan(trace, caps, constants) for name, trace in traces.items()}
        found = [f"{name}: {why}" for name, plan in plans.items() for why in obstacles(plan)]
        if found:
            raise UnsupportedError(f"a browser cannot run this: {'; '.join(dict.fromkeys(found))}")
        self._setup = self._setup_routines(list(plans.values()))
        self._methods = [self._method(name, plan) for name, plan in plans.items()]

    @property
    def features(self) -> list[str]:
        """The optional features that the shaders need."""
        return ["shader-f16"] * any("enable f16;" in code for code, _ in self._shaders)

    @property
    def data(self) -> Data:
        return {
            "partBytes": self.caps.binding_bytes,
            "shaders": [{"code": c, "bindings": b} for c, b in self._shaders],
            "failures": self.failures,
            "blocks": self._blocks,
            "setup": self._setup,
            "methods": self._methods,
        }

    def shader(self, shader: Shader) -> int:
        return self._shaders.setdefault((shader.code, shader.bindings), len(self._shaders))

    def block(self, storage: Storage) -> int:
        """The number of the storage's memory block. Calls never overlap, so methods share slots."""
        key = self._slots.get(storage, storage.key)
        if key not in self._block_numbers:
            self._block_numbers[key] = len(self._blocks)
            is_slot = storage in self._slots
            self._blocks.append(
                {
                    "kind": "slot" if is_slot else "state" if storage.role == "state" else "fixed",
                    "bytes": 0 if is_slot else storage.nbytes,
                    "offset": self._weights.offset(storage),
                }
            )
        return self._block_numbers[key]

    def __contains__(self, storage: object) -> bool:
        """Whether a weight or a constant has its block already."""
        return isinstance(storage, Storage) and storage.key in self._block_numbers

    def _setup_routines(self, plans: Sequence[Plan]) -> list[Data]:
        """Computes the constants in batches, and frees each source weight after its last batch."""
        dispatches: list[Dispatch] = []
        kept: set[int] = set()
        for plan in plans:
            lasting = [s for s in _used(plan) if s.is_lasting]
            making, _ = constants_to_make(plan, lasting, self)
            dispatches += making
            for dispatch in making:
                for storage in dispatch.reads + dispatch.writes:
                    self.block(storage)
            kept.update(map(self.block, lasting))
        last_use = {self.block(s): d for d in dispatches for s in d.reads + d.writes}
        routines = []
        for batch in batches(dispatches):
            routine = _Routine(self, (), specialise=False)
            for dispatch in batch:
                routine.add(dispatch)
            done = [block for block, d in last_use.items() if d in batch and block not in kept]
            routines.append(routine.data([], []) | {"frees": done})
        return routines

    def _method(self, name: str, plan: Plan) -> Data:
        slots, _ = planned_slots(plan)
        self._slots = {storage: slot for slot, members in enumerate(slots) for storage in members}
        routine = _Routine(self, plan.trace.tracing.planning_values, specialise=True)
        routine.checks += bind_inputs(plan, routine.numbers)
        used = _used(plan)
        inputs = []
        for (label, value), storage in zip(plan.trace.inputs, plan.segments[0].uploads):
            block = routine.need(storage, True) if storage in used else None
            inputs.append({"name": label, "block": block} | _input(label, value))
        for segment in plan.segments:
            for dispatch in segment.dispatches:
                routine.add(dispatch)
        outputs = [routine.output(value, load) for value, load in plan.segments[-1].results]
        return routine.data(inputs, outputs) | {"name": name, "hasState": bool(plan.trace.states)}


class _Routine:
    """Builds the data of one submit: a method, or a batch of the work at load."""

    def __init__(self, tier: Tier, planning_values: Sequence[float], specialise: bool) -> None:
        self._tier, self._planning_values, self._specialise = tier, planning_values, specialise
        self.numbers = Numbers()
        self.checks: list[CallCheck] = []
        self._needs: dict[tuple[int, int], None] = {}
        self._parameters: dict[tuple[Any, ...], int] = {}
        self._dispatches: list[Data] = []
        self._loops: dict[LoopStep, Data] = {}

    def need(self, storage: Storage, when: Condition) -> int:
        block = self._tier.block(storage)
        self._needs[block, self.numbers.row(select(when, storage.nbytes, 0))] = None
        return block

    def add(self, dispatch: Dispatch) -> None:
        tier, numbers = self._tier, self.numbers
        served: Condition = False
        start = len(self._dispatches)
        for shader, suffices in shaders_by_size(
            dispatch, tier.caps, self._planning_values, tier.failures, self._specialise
        ):
            when, served = all_of(dispatch.when, negate(served), suffices), suffices
            words = tuple(map(numbers.word, shader.parameters))
            self._dispatches.append(
                {
                    "shader": tier.shader(shader),
                    "groups": numbers.row(select(when, dispatch.launch.groups, 0)),
                    "buffers": [(tier.block(s), part) for s, part, _ in shader.buffers],
                    "parameters": self._parameters.setdefault(words, len(self._parameters)),
                }
            )
        if dispatch.loop is not None:
            loop = {"start": start, "count": numbers.row(dispatch.loop.count)}
            self._loops.setdefault(dispatch.loop, loop)["stop"] = len(self._dispatches)
        for storage in dispatch.writes:
            self.need(storage, dispatch.when)
        message = "{}: its tensors do not fit in a browser's {} bindings of {} MiB"
        values = dispatch.source, tier.caps.storage_bindings, tier.caps.binding_bytes >> 20
        fits = any_of(negate(dispatch.when), served)
        if fits is False:
            raise UnsupportedError(message.format(*values))
        self.checks.append(CallCheck(fits, message, values, UnsupportedError))

    def output(self, value: Any, load: Load | None) -> Data:
        if isinstance(value, Tensor) and load is not None and load.storage is not None:
            shape = [*map(self.numbers.row, value.shape)]
            block = self._tier.block(load.storage)
            return {"dtype": str(value.dtype), "shape": shape, "block": block}
        if value is None or isinstance(value, bool | str | DType):
            return {"fixed": str(value) if isinstance(value, DType) else value}
        if isinstance(value, int | float | Expr | Real):
            is_truth = isinstance(value, Expr) and value.op in _TRUTHS
            return {"number": self.numbers.row(value), "isTruth": is_truth}
        if isinstance(value, tuple):
            return {"items": [self.output(item, None) for item in value]}
        raise UnsupportedError(f"a browser cannot return the value {value!r:.80}")

    def data(self, inputs: list[Data], outputs: list[Data]) -> Data:
        checks: dict[int, Data] = {}
        for holds, message, values, error in self.checks:
            if holds is not True and (row := self.numbers.row(holds)) not in checks:
                pieces = self.numbers.message(message, values)
                checks[row] = {"holds": row, "error": error.__name__, "message": pieces}
        return {
            "inputs": inputs,
            "numbers": self.numbers.rows,
            "checks": list(checks.values()),
            "needs": list(self._needs),
            "parameters": list(self._parameters),
            "dispatches": self._dispatches,
            "loops": list(self._loops.values()),
            "outputs": outputs,
        }


def _used(plan: Plan) -> dict[Storage, None]:
    """What a call's dispatches touch and what it returns, in order."""
    used = [s for segment in plan.segments for d in segment.dispatches for s in d.reads + d.writes]
    used += [load.storage for _, load in plan.segments[-1].results if load and load.storage]
    return dict.fromkeys(used)


def _input(name: str, value: Any) -> Data:
    if isinstance(value, Tensor):
        return {"dtype": str(value.dtype), "rank": value.rank}
    if isinstance(value, Expr | Real):
        return {"dtype": "int64" if isinstance(value, Expr) else "float64", "rank": None}
    if isinstance(value, int | float):
        return {"fixedNumber": spelled(value)}
    if value is None or isinstance(value, str):
        return {"fixed": value}
    raise UnsupportedError(f"a browser cannot pass {value!r:.80} for input '{name}'")
