"""Methods of one call with random arguments of the right kinds. They reach every op, which
damaged copies of a few files do not."""

from delegate.compiler.codegen.shader import write_shader
from delegate.compiler.frontend.tracer import trace
from delegate.compiler.pipeline import make_plan
from delegate.ops import OPS
from delegate.ops.ir import arguments
from delegate.ops.ir.caps import Caps
from delegate.ops.ir.primitives import Stored
from delegate.ops.ir.sizes import highest
from delegate.ops.ir.tensor import Tensor
from delegate.ops.ir.tracing import Tracing, recording
from delegate.schema.dtypes import DType
from delegate.schema.graph import Input, Method, Node, NumberInfo, Ref, Symbol, TensorInfo

LARGE = [2**16, 2**24, 2**31 - 1, 2**31, 2**62, -(2**31), -(2**63)]
FLOATS = [0.0, 0.5, 1.0, 2.0, -1.0, 1e-30, 1e30, 1e300, float("inf"), float("nan")]
WORDS = ["", "none", "sum", "mean", "floor", "tanh", "reflect", "constant", "same", "{0.x}"]


class Call:
    def __init__(self, random):
        self.random, self.values = random, []
        self.name = random.choice(sorted(OPS))
        self.shape = self._shape()
        self.dtype = random.choice([DType.FLOAT32] * 20 + list(DType))
        parameters = arguments._signature(OPS[self.name].function)[0]
        self.args = tuple(self._argument(parameter.kind) for parameter in parameters)

    def _shape(self):
        sizes = [1, 2, 2, 4, 4, 4] * 4 + [0, 3, 32, 2**14, 2**24]
        return tuple(self.random.choices(sizes, k=self.random.choice([0, 1, 2, 2, 3, 4, 4, 5])))

    def _argument(self, kind):
        random = self.random
        if kind is None or object in kind.classes:
            return None
        known = [c for c in (Tensor, int, float, bool, str, DType, type(None)) if c in kind.classes]
        chosen = random.choice(known + [tuple] * bool(kind.items))
        if chosen is tuple:
            count = random.choice([0, 1, 1, 2, 2, 2, 3, 4])
            return tuple(self._argument(kind.items) for _ in range(count))
        if chosen is Tensor:
            shape = random.choice([self.shape, self.shape, self.shape[-1:], self._shape()])
            dtype = random.choice([self.dtype] * 4 + [DType.INT64, DType.BOOL])
            self.values.append(TensorInfo(dtype, shape))
            return Ref(len(self.values) - 1)
        integers = [0, 1, 1, 1, 2, 2, 4, -1] * 5 + [3, -2, -9, *LARGE]
        options = {int: integers, float: FLOATS, bool: [False, True], str: WORDS, DType: [*DType]}
        return random.choice(options.get(chosen, [None]))

    def method(self):
        """Declares the results that the op gives, so that they pass the check."""
        given, tracing = list(self.values), Tracing()
        tracing.seed = tracing.new_symbol(0, 2**31 - 1, 0)
        with recording(tracing):
            inputs = [
                Tensor(Stored("input", "", i), (), v.shape, v.dtype) for i, v in enumerate(given)
            ]
            op = OPS[self.name]
            returned = arguments.call(op.function, self.args, lambda r: inputs[r.id], self.dtype)
        results = returned if isinstance(returned, tuple | list) else [returned]
        results = [] if returned is None else results[: len(results) - len(op.mutates)]
        made = [
            TensorInfo(r.dtype, tuple(map(highest, r.shape)))
            if isinstance(r, Tensor)
            else NumberInfo()
            for r in results
        ]
        outputs = [Ref(len(given) + index) for index in range(len(made))]
        named = [Input(f"x{index}", Ref(index)) for index in range(len(given))]
        if given and given[0].shape and self.random.random() < 0.3:
            first = given[0]
            given[0] = TensorInfo(first.dtype, first.shape, sizes=("n", *first.shape[1:]))
            symbols = {"n": Symbol(0, first.shape[0], first.shape[0])}
        else:
            symbols = {}
        node = Node(self.name, self.args, tuple(outputs))
        return Method("forward", given + made, [node], named, outputs, symbols=symbols)

    def compile(self):
        plan = make_plan(trace(self.method()), Caps(), {})
        for dispatch in [*plan.at_load, *(d for s in plan.segments for d in s.dispatches)][:4]:
            write_shader(dispatch, lambda storage: 1, Caps(), [], True)

    def __str__(self):
        return f"{self.name}{self.args} of {[(str(v.dtype), v.shape) for v in self.values]}"
