"""Methods that use everything a file can hold, and a way to compare methods."""

import dataclasses
import math

import numpy as np

from delegate.schema.dtypes import DType
from delegate.schema.graph import (
    Block,
    Input,
    Method,
    Node,
    NumberInfo,
    Ref,
    State,
    Symbol,
    TensorInfo,
    Tree,
)
from delegate.schema.native.writer import write_methods
from delegate.schema.reader import read_methods

F32 = DType.FLOAT32
LEAF = Tree("leaf")


def constant(array):
    return TensorInfo(DType(array.dtype.name), array.shape, memoryview(array.tobytes()))


def to_bytes(*methods):
    return b"".join(write_methods(methods))


def from_bytes(content, **options):
    return read_methods(memoryview(bytes(content)), **options)


def chain(*calls, dtype=F32):
    """A method that passes one tensor through each (name, *other arguments)."""
    values = [TensorInfo(dtype, (2, 3)) for _ in range(len(calls) + 1)]
    nodes = [Node(name, (Ref(i), *args), (Ref(i + 1),)) for i, (name, *args) in enumerate(calls)]
    return Method("forward", values, nodes, [Input("x", Ref(0))], [Ref(len(calls))])


def step_method():
    """A method that runs, for the files of each format version. `step_by_hand` has its results."""
    values = [
        TensorInfo(F32, (8, 3), sizes=("rows", 3)),
        constant(np.arange(6, dtype=np.float32).reshape(2, 3)),
        constant(np.array([1, -1], np.float32)),  # the state's initial value
        *[TensorInfo(F32, (8, 2))] * 2,
        *[TensorInfo(F32, (2,))] * 2,
        NumberInfo(),
        TensorInfo(DType.INT16, (8, 2)),
        NumberInfo("bool"),
        *[TensorInfo(F32, (2,))] * 5,
    ]
    x, weight, total, product, low, sums, new, rows, small, many, a, b, c, d, chosen = map(
        Ref, range(len(values))
    )
    negate = Block((a,), (Node("aten.neg.default", (a,), (b,)),), (b,))
    double = Block((c,), (Node("aten.mul.Scalar", (c, 2.0), (d,)),), (d,))
    nodes = [
        Node("aten.linear.default", (x, weight, None), (product,)),
        Node("aten.clamp.default", (product, 1.0, math.inf), (low,)),
        Node("aten.sum.dim_IntList", (low, (0,), False, None), (sums,), kernel_call=True),
        Node("aten.add.Tensor", (total, sums, 1), (new,)),
        Node("sym_size.int", (x, 0), (rows,)),
        Node("aten._to_copy.default", (low, DType.INT16, None, None, None, False, None), (small,)),
        Node("gt", (rows, 2), (many,)),
        Node("cond", (many, negate, double, (new,)), (chosen,)),
    ]
    return Method(
        "forward",
        values,
        nodes,
        [Input("x", x), Input("mode", "fast")],
        [chosen, small, rows],
        [State("total", total, new)],
        {"rows": Symbol(1, 8, 4)},
        [("ne", "rows", 7)],
        input_tree=Tree("tuple", (Tree("tuple", (LEAF,)), Tree("dict", (LEAF,), ("mode",)))),
        output_tree=Tree("dict", (LEAF, Tree("list", (LEAF, LEAF))), ("total", "rest")),
    )


def step_by_hand(total, x):
    """The new state, and the outputs of `step_method`."""
    low = np.maximum(x @ np.arange(6, dtype=np.float32).reshape(2, 3).T, 1)
    total = total + low.sum(0)
    return total, [-total if len(x) > 2 else 2 * total, low.astype(np.int16), len(x)]


def exotic_method():
    """Every dtype and every kind of argument, in a delegate and in a kernel call."""
    tensors = [
        TensorInfo(dtype, (2,), memoryview(bytes(range(dtype.bits // 4)))) for dtype in DType
    ]
    values = [
        TensorInfo(F32, (4, 5), sizes=(None, ("add", ("mul", 2, "n"), 1))),
        NumberInfo("int", "n"),
        NumberInfo("float"),
        *[TensorInfo(DType.COMPLEX64, ())] * 3,
        TensorInfo(DType.BFLOAT16, (3,)),  # a state of zeros
        constant(np.zeros((0, 3), np.float32)),
        *tensors,
    ]
    x, n, real, first, second, third, state, empty, *constants = map(Ref, range(len(values)))
    scalars = (None, True, 1, 1.0, -0.0, 0.0, 0, -(2**63), math.nan, -math.inf, "é", 1 - 2j)
    lists = ((), (1, 2), (0.5, math.inf), (True, False), (n, 3), (None, x), ((1,), (2.0, x)))
    args = (x, *scalars, *lists, DType.BFLOAT16, empty, tuple(constants))
    loop = Block((second,), (Node("body", (second, constants[0]), (second,)),), (second, 1))
    nodes = [
        Node("some.op.name", args, (first, real)),
        Node("other.op.name", (*args, real), (second,), kernel_call=True),
        Node("while_loop", (Block((), (), (False,)), loop, (first,), ()), (third,)),
        Node("update", (state, n), (state,)),
        Node("check", (third,), ()),
    ]
    return Method(
        "exotic",
        values,
        nodes,
        [Input("x", x), Input("n", n), Input("flag", None)],
        [x, third, constants[1], 2.5, None, "text", DType.INT8],
        [State("cache", state, state)],
        {"n": Symbol(0, None, 2)},
        [("or", ("not", ("lt", "n", 2)), ("eq", ("mod", "n", 2), 0))],
        mutated_inputs=1,
        output_tree=Tree(
            "record",
            (Tree("tuple", (LEAF,) * 6, tuple("uvwxyz"), "Named"), Tree("none")),
            ("a", "b"),
            "Result",
        ),
        precision="fp16",
    )


def canonical(method):
    """A form that does not depend on how values are numbered, and that tells 1 from 1.0."""
    numbers = {}

    def convert(item):
        if isinstance(item, Ref):
            info = method.values[item.id]
            if getattr(info, "data", None) is not None:
                return info.dtype, info.shape, bytes(info.data)
            return numbers.setdefault(item, len(numbers)), info
        if dataclasses.is_dataclass(item):
            fields = [field.name for field in dataclasses.fields(item) if field.name != "values"]
            return {name: convert(getattr(item, name)) for name in fields}
        return [convert(x) for x in item] if isinstance(item, list | tuple) else repr(item)

    return convert(method)
