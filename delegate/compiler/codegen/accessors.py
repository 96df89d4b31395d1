"""Generates a port's `load_*` or `store_*`: its indexing, and the pointwise work fused into it."""

from __future__ import annotations

from dataclasses import replace

from delegate.compiler.codegen.writer import ShaderWriter
from delegate.compiler.ir import expressions
from delegate.compiler.ir.expressions import Apply, FusedExpr, Load, Produced, Uniform
from delegate.compiler.ir.plan import Port
from delegate.ops.ir.kernel import vector_type, wgsl_type
from delegate.ops.ir.layout import Runs
from delegate.ops.ir.primitives import Require
from delegate.ops.ir.sizes import Size, divides, product
from delegate.schema.dtypes import DType
from delegate.shaders.render import render

_LANES = 4


def accessor(writer: ShaderWriter, name: str, port: Port) -> str:
    dtype, is_vector = port.access.tensor.dtype, port.access.vector is not None
    kind = vector_type(dtype) if is_vector else wgsl_type(dtype)
    if port.access.packed:
        return _packed(writer, name, port)
    function = _Function(writer, port)
    if port.target is not None:
        function.store(port.target)
        return _text(f"store_{name}", [*_coordinates(port), f"value: {kind}"], None, function.lines)
    result = function.load()
    if port.access.staged:
        return _staged(name, function, kind, result)
    given = [*_coordinates(port), *[f"value: {kind}"] * function.takes_value]
    return _text(f"load_{name}", given, kind, [*function.lines, f"return {result};"])


def _coordinates(port: Port) -> list[str]:
    return [f"i{dim}: u32" for dim in range(len(port.shape))]


def _is_power_of_two(size: Size) -> bool:
    return isinstance(size, int) and size.bit_count() == 1 and size > 0


def _staged(name: str, function: _Function, kind: str, result: str) -> str:
    fetched = f"Fetched_{name}"
    fields = function.fields or {"i0": "u32"}  # WGSL forbids an empty struct
    declared = ", ".join(f"{value}: {type_}" for value, type_ in fields.items())
    fetch = [*function.lines, f"return {fetched}({', '.join(fields)});"]
    finish = [f"let {value} = fetched.{value};" for value in fields]
    given = [f"fetched: {fetched}", *[f"value: {kind}"] * function.takes_value]
    finish += [*function.deferred_lines, f"return {result};"]
    return "\n".join(
        [
            f"struct {fetched} {{ {declared} }}",
            _text(f"fetch_{name}", _coordinates(function.port), fetched, fetch),
            _text(f"finish_{name}", given, kind, finish),
        ]
    )


def _packed(writer: ShaderWriter, name: str, port: Port) -> str:
    """A subgroup matrix operand's load: aligned float16 as it is, or else from vec4 loads."""
    assert port.expr is not None and port.access.vector is not None
    axis, is_half = port.access.vector, port.access.packed == "f16"
    function = _Function(writer, replace(port, access=replace(port.access, staged=False)), 8)
    if is_half and function.can_copy_halves(port.expr):
        return _staged(name, function, "vec4u", function.halves(port.expr))
    fours = accessor(writer, f"{name}_4", replace(port, access=replace(port.access, packed="")))
    rounds = is_half and not expressions.is_half(port.expr)
    writer.watches_range |= rounds
    extent = writer.size(port.shape[axis]) if function.ragged else None
    options = {"rank": len(port.shape), "axis": axis, "half": is_half, "rounds": rounds}
    return f"{fours}\n{render('parts/packed', name=name, extent=extent, **options)}"


def _text(name: str, parameters: list[str], result: str | None, lines: list[str]) -> str:
    head = f"fn {name}({', '.join(parameters)}){f' -> {result}' if result else ''} {{"
    return "\n  ".join([head, *lines]) + "\n}"


class _Function:
    """Builds one load or store. A value is a list of WGSL names: one per lane, or one for all."""

    def __init__(self, writer: ShaderWriter, port: Port, lanes: int = _LANES) -> None:
        self.lanes = lanes
        self.writer = writer
        self.port = port
        self.axis = port.access.vector
        self.lines: list[str] = []
        self.values: dict[int, list[str]] = {}
        self._uniform: dict[int, bool] = {}
        self.names: dict[str, str] = {}
        self.extent: Size = self.lanes if self.axis is None else port.shape[self.axis]
        self.ragged = not divides(self.lanes, self.extent)
        # Lanes past the end may hold anything, unless a check would look at them.
        self.may_overread = port.expr is None or not expressions.can_fail(port.expr)
        # A staged load has two halves. `fetch_*` runs `lines`, and returns `fields` in a struct.
        # `finish_*` runs `deferred_lines`: all that uses the loaded values. A gather needs a loaded
        # index for its address, so it defers nothing.
        has_gather = port.expr and any(
            isinstance(t, Load) and t.gathers for t in expressions.walk(port.expr)
        )
        self.defers = port.access.staged and not has_gather
        self.deferred_lines: list[str] = []
        self.deferred: set[str] = set()
        self.fields: dict[str, str] = {}
        # Whether it applies an epilogue. A load, or its `finish_*`, then gets the kernel's value.
        self.takes_value = False

    def load(self) -> str:
        assert self.port.expr is not None
        lanes, dtype = self._value(self.port.expr), self.port.access.tensor.dtype
        if self.axis is None:
            return lanes[0]
        self.defers = self.port.access.staged
        lanes = [self._pass_on(lane, wgsl_type(dtype)) for lane in self._spread(lanes)]
        for lane in (1, 2, 3) if self.ragged else ():
            padding = self.writer.literal(self.port.access.padding, dtype)
            inside = self._pass_on(self._let(self._inside(lane)), "bool")
            lanes[lane] = f"select({padding}, {lanes[lane]}, {inside})"
        return f"{vector_type(dtype)}({', '.join(lanes)})"

    def store(self, target: Load) -> None:
        assert target.storage is not None
        lanes = self._value(self.port.expr or Produced(target.dtype))
        if target.is_rounded and not (self.port.expr and expressions.is_half(self.port.expr)):
            self._watch_range(lanes)
        binding = self.writer.binding(target)
        binding.update = self.port.access.update
        # A last vector may spill into the padding behind the storage, but nowhere else.
        spills_safely = self.extent == target.storage.count
        owns_words = target.dtype.bits >= 8 and self._is_aligned(target)
        if owns_words and (not self.ragged or spills_safely):
            binding.vector = True
            value = f"{vector_type(target.dtype)}({', '.join(self._spread(lanes))})"
            self.lines.append(f"put4_{binding.number}({self._offset(target, None)}, {value});")
            return
        binding.scalar = True
        for lane, value in enumerate(lanes if self.axis is None else self._spread(lanes)):
            put = f"put_{binding.number}({self._offset(target, lane)}, {value});"
            self.lines.append(f"if ({self._inside(lane)}) {{ {put} }}" if self.ragged else put)

    def can_copy_halves(self, expr: FusedExpr) -> bool:
        """Whether the lanes are 16 aligned bytes of float16, or else padding for all of them."""
        if isinstance(expr, Load):
            is_half = expr.storage is not None and expr.element is DType.FLOAT16
            return is_half and not self.ragged and self._is_aligned(expr)
        if not isinstance(expr, Apply) or not expressions.is_half(expr):
            return False
        conditions = expr.children[2:]
        return self.can_copy_halves(expr.children[0]) and all(map(self._is_uniform, conditions))

    def halves(self, expr: FusedExpr) -> str:
        """Fetches eight float16 values as a vec4u, and returns the WGSL for them in `finish_*`."""
        if isinstance(expr, Load):
            binding = self.writer.binding(expr)
            binding.readable = binding.packed = True
            words = self._let(f"fetch8_{binding.number}({self._offset(expr, None)})")
            self.fields[words] = "vec4u"
            return words
        words = self.halves(expr.children[0])
        if not (conditions := [self._value(child)[0] for child in expr.children[2:]]):
            return words
        self.fields[inside := self._let(" & ".join(conditions))] = "bool"
        return f"select(vec4u(), {words}, {inside})"

    def _watch_range(self, lanes: list[str]) -> None:
        self.writer.watches_range = True
        for lane, value in enumerate(lanes):  # lanes past the end may hold anything
            is_inside = not (self.ragged and lane)
            value = value if is_inside else f"select(0.0, {value}, {self._inside(lane)})"
            self.lines.append(f"watch_range({value});")

    def _inside(self, lane: int) -> str:
        return f"i{self.axis} + {lane}u < {self.writer.size(self.extent)}"

    def _let(self, code: str, deferred: bool = False) -> str:
        if code not in self.names:
            name = self.names[code] = f"t{len(self.names)}"
            is_deferred = deferred and self.defers
            (self.deferred_lines if is_deferred else self.lines).append(f"let {name} = {code};")
            self.deferred.update([name] * is_deferred)
        return self.names[code]

    def _pass_on(self, name: str, type_: str) -> str:
        """Passes a value from `fetch_*` to `finish_*`, as a field of their struct."""
        if self.defers and name in self.names.values() and name not in self.deferred:
            self.fields[name] = type_
        return name

    def _value(self, expr: FusedExpr) -> list[str]:
        if id(expr) not in self.values:
            match expr:
                case Uniform():
                    lanes = [self.writer.literal(expr.value, expr.dtype)]
                case Produced():
                    lanes = ["value"] if self.axis is None else [f"value[{n}]" for n in range(4)]
                    self.takes_value = True
                    self.deferred.update(lanes * self.defers)
                case Apply():
                    lanes = self._apply(expr)
                case Load():
                    lanes = self._load(expr)
            self.values[id(expr)] = lanes
        return self.values[id(expr)]

    def _apply(self, expr: Apply) -> list[str]:
        numbers = [child for child in expr.children if isinstance(child, Uniform)]
        if len(numbers) == len(expr.children):
            args = [[self.writer.literal(x.value, x.dtype, hidden=True)] for x in numbers]
        else:
            args = [self._value(child) for child in expr.children]
        lanes = list(zip(*map(self._spread, args)))[: max(map(len, args))]
        if isinstance(expr.primitive, Require):
            code = self.writer.failure_code(expr)
            for value, valid in lanes:
                found = "vec2u()"
                if expr.dtype is DType.INT64:
                    found = value
                elif expr.dtype.is_integer:
                    found = f"bitcast<vec2u>(vec2i({value}, {value} >> 31u))"
                self.lines.append(f"if (!{valid}) {{ failure = vec4u({found}, {code}, 0u); }}")
            return args[0]
        function = self.writer.function(expr)
        deferred = any(name in self.deferred for names in args for name in names)
        for child, names in zip(expr.children, args) if deferred else ():
            for name in names:
                self._pass_on(name, wgsl_type(child.dtype))
        return [self._let(f"{function}({', '.join(lane)})", deferred) for lane in lanes]

    def _load(self, load: Load) -> list[str]:
        lanes = range(1 if self._is_uniform(load) else self.lanes)
        if load.storage is None:
            return [self._let(f"i32({self._offset(load, lane)})") for lane in lanes]
        binding = self.writer.binding(load)
        binding.readable = True
        if len(lanes) > 1 and self._is_aligned(load) and (not self.ragged or self.may_overread):
            binding.vector = True
            vector = self._load_vector(load, binding.number)
            return [self._let(f"{vector}[{lane}]", deferred=True) for lane in lanes]
        binding.scalar = True
        if self.defers and self.axis is None and load.element.bits < 32:
            return [self._load_from_word(load, binding.number)]
        values = (self._let(f"get_{binding.number}({self._offset(load, n)})") for n in lanes)
        return [self._let(self._pass_on(v, wgsl_type(load.dtype)), deferred=True) for v in values]

    def _load_from_word(self, load: Load, number: int) -> str:
        """Decodes in `finish_*`, or the fetch would wait for its own load."""
        index, bits = self._offset(load, 0), load.element.bits
        word = self._pass_on(self._let(f"word_{number}({index})"), "u32")
        shift = self._pass_on(self._let(f"({index}) % {32 // bits}u * {bits}u"), "u32")
        return self._let(f"decode_{number}({word} >> {shift})", deferred=True)

    def _load_vector(self, load: Load, number: int) -> str:
        index, shift = self._offset(load, None), ""
        if load.element.bits == 4:  # a word holds two vectors
            shift = " >> " + self._pass_on(self._let(f"{index} % 2u * 16u"), "u32")
            index = f"{index} / 2u"
        words = self._pass_on(self._let(f"fetch_{number}({index})"), f"Unit_{number}")
        return self._let(f"unpack4_{number}({words}{shift})", deferred=True)

    def _is_uniform(self, expr: FusedExpr) -> bool:
        """Whether all lanes have one value."""
        if id(expr) not in self._uniform:
            runs = (
                expr.layout.dims[self.axis]
                if isinstance(expr, Load) and self.axis is not None
                else ()
            )
            is_still = all(stride == 0 for _, stride in runs) or (
                runs[-1][1] == 0 and divides(self.lanes, runs[-1][0])
            )
            self._uniform[id(expr)] = is_still and all(map(self._is_uniform, expr.children))
        return self._uniform[id(expr)] and not (
            isinstance(expr, Produced) and self.axis is not None
        )

    def _is_aligned(self, load: Load) -> bool:
        """Whether the lanes are one aligned vector in memory."""
        if self.axis is None or load.element.bits > 32 or not load.layout.dims[self.axis]:
            return False
        *outer, (size, stride) = load.layout.dims[self.axis]
        others = [*outer, *(run for _, runs in load.gathers for run in runs)]
        others += [run for d, runs in enumerate(load.layout.dims) if d != self.axis for run in runs]
        return (
            stride == 1
            and (not outer or divides(self.lanes, size))
            and all(divides(self.lanes, n) for n in (load.layout.offset, *(s for _, s in others)))
            and all(map(self._is_uniform, load.children))
        )

    def _offset(self, load: Load, lane: int | None) -> str:
        """WGSL for a lane's offset in elements, or with `lane=None` the vector's in vectors."""
        unit = self.lanes if lane is None else 1
        parts: list[str] = []
        step = ""
        for dim, runs in enumerate(load.layout.dims):
            coordinate = f"i{dim}"
            if dim == self.axis and runs:
                size, stride = runs[-1]
                if lane is None:
                    coordinate, runs = (
                        f"(i{dim} / {self.lanes}u)",
                        (*runs[:-1], (size // self.lanes, self.lanes)),
                    )
                elif lane and divides(self.lanes, size):  # the lanes stay within one run
                    step = f" + {self.writer.size(stride * lane)}"
                elif lane:
                    last = self.writer.size(self.extent - 1)
                    coordinate = self._let(f"min(i{dim} + {lane}u, {last})")
            parts += self._addends(coordinate, runs, unit)
        for index, runs in load.gathers:
            parts += self._addends(
                f"u32({self._spread(self._value(index))[lane or 0]})", runs, unit
            )
        if load.layout.offset != 0 or not parts:
            parts.append(self.writer.size(load.layout.offset // unit))
        return self._let(" + ".join(parts)) + step

    def _addends(self, coordinate: str, runs: Runs, unit: int) -> list[str]:
        size, addends = self.writer.size, []
        for position, (count, stride) in enumerate(runs):
            if stride == 0:
                continue
            index = coordinate
            inner = product(n for n, _ in runs[position + 1 :])
            if inner != 1:
                index = f"{index} / {size(inner)}"
            if position and self.writer.specialise and _is_power_of_two(count):
                index = f"(({index}) & {count - 1}u)"  # Dawn would make three instructions of %
            elif position:
                index = f"{index} % {size(count)}"
            addends.append(index if stride == unit else f"{index} * {size(stride // unit)}")
        return addends

    def _spread(self, lanes: list[str]) -> list[str]:
        return lanes * (self.lanes // len(lanes))
