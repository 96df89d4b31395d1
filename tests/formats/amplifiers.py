"""Small files that ask for a great deal of memory or work, and what each refusal says."""

from formats.sample_methods import F32, chain, to_bytes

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
)

LARGEST = 2**31 - 1


def states():
    values = [TensorInfo(F32, (LARGEST,))] * 128
    kept = [State(f"s{index}", Ref(index), Ref(index)) for index in range(128)]
    return Method("forward", values, [], [], [], kept)


def outputs():
    calls = [("aten.full.default", ((LARGEST,), float(i)), (Ref(i),)) for i in range(128)]
    values = [TensorInfo(F32, (LARGEST,))] * 128
    return Method("forward", values, [Node(*call) for call in calls], [], [*map(Ref, range(128))])


def constants():
    """Each is computed at load, and read by a call."""
    method = Method("forward", [TensorInfo(F32, (1,))], [], [Input("x", Ref(0))], [])
    for index in range(128):
        made = [TensorInfo(F32, (LARGEST,))] * 3 + [TensorInfo(F32, ())]
        full, sums, product, total = (Ref(len(method.values) + n) for n in range(4))
        method.values += made
        method.nodes += [
            Node("aten.full.default", ((LARGEST,), float(index)), (full,)),
            Node("aten.cumsum.default", (full, 0, None), (sums,)),
            Node("aten.mul.Tensor", (sums, Ref(0)), (product,)),
            Node("aten.amax.default", (product, (0,), False), (total,)),
        ]
        method.outputs.append(total)
    return method


def pieces():
    values = [TensorInfo(F32, (LARGEST,)), TensorInfo(F32, (1,))]
    node = Node("aten.split_copy.Tensor", (Ref(0), 1, 0), (Ref(1),))
    return Method("forward", values, [node], [Input("x", Ref(0))], [Ref(1)])


def numbers(kind, steps, count):
    """`steps` maps the last number to calls, in which None is the call before."""
    values, nodes = [NumberInfo(kind)], []
    for _ in range(count):
        for name, *args in steps(Ref(len(values) - 1)):
            filled = tuple(Ref(len(values) - 1) if arg is None else arg for arg in args)
            nodes.append(Node(name, filled, (Ref(len(values)),)))
            values.append(NumberInfo(kind))
    return Method("forward", values, nodes, [Input("n", Ref(0))], [Ref(len(values) - 1)])


def guard(wrap, symbols=1, depth=25):
    names = [f"n{index}" for index in range(symbols)]
    formula = ("add", 1, *names)
    for _ in range(depth):
        formula = wrap(formula)
    method = chain(("aten.neg.default",))
    method.symbols = dict.fromkeys(names, Symbol(0, 9, 2))
    method.inputs += [Input(name, Ref(2 + index)) for index, name in enumerate(names)]
    method.values += [NumberInfo("int", name) for name in names]
    method.guards = [("lt", 0, formula)]
    return method


def constant_power():
    method, formula = chain(("aten.neg.default",)), 9
    for _ in range(25):
        formula = ("pow", formula, 8)
    method.guards = [formula]
    return method


def endless_loop():
    forever, same = Block((Ref(1),), (), (True,)), Block((Ref(1),), (), (Ref(1),))
    node = Node("while_loop", (forever, same, (Ref(0),), ()), (Ref(2),))
    return Method("forward", [TensorInfo(F32, (1,))] * 3, [node], [Input("x", Ref(0))], [Ref(2)])


def long_message():
    """Its refusal describes a size that is shallow in the file and vast when written out."""
    method = numbers("int", lambda n: [("add", n, 1), ("mod", None, n)], 60)
    method.values.append(TensorInfo(F32, (1,)))
    method.nodes.append(Node("aten.neg.default", (method.outputs[0],), (Ref(121),)))
    return method


# The method, its inputs, and the message.
AMPLIFIERS = {
    "states": (states, [], "past the limit"),
    "outputs": (outputs, [], "past the limit"),
    "constants": (constants, [[1.0]], "past the limit"),
    "split": (pieces, [], "too many"),
    "squares": (lambda: numbers("int", lambda n: [("mul", n, n)], 60), [3], "limit"),
    "powers": (lambda: numbers("int", lambda n: [("pow", n, 63)], 60), [3], "limit"),
    "floats": (lambda: numbers("float", lambda n: [("add", n, n)], 60), [1.0], "limit"),
    "deep floats": (lambda: numbers("float", lambda n: [("add", n, 1.0)], 3000), [1.0], "limit"),
    "formula": (lambda: guard(lambda f: ("pow", f, 8)), [], "limit"),
    "polynomial": (lambda: guard(lambda f: ("pow", f, 8), 40, 1), [], "limit"),
    "constant power": (constant_power, [], "limit"),
    "message": (long_message, [], "must be a tensor"),
    "endless loop": (endless_loop, [[1.0]], "never end"),
}


def amplifier(name):
    make, inputs, message = AMPLIFIERS[name]
    return to_bytes(make()), inputs, message
