"""Scalars are shared by value, so every op has to read an integer from a Double, or refuse it."""

import math

import pytest
import torch

from delegate import FormatError
from delegate.compiler.frontend.tracer import trace
from delegate.ops import OPS
from delegate.ops.ir.arguments import _signature
from delegate.schema.dtypes import DType
from delegate.schema.graph import Input, Method, Node, NumberInfo, Ref, TensorInfo

X, SIZE, Y = Ref(0), Ref(1), Ref(2)


def traced(name, args, shape):
    values = [TensorInfo(DType.FLOAT32, (2, 3)), NumberInfo(), TensorInfo(DType.FLOAT32, shape)]
    nodes = [Node("sym_size.int", (X, 0), (SIZE,)), Node(name, (X, *args), (Y,))]
    return trace(Method("forward", values, nodes, [Input("x", X)], [Y])).outputs[0]


def test_whole_doubles_are_integers_and_integers_are_floats():
    assert traced("aten.view_copy.default", [(3.0, -1.0)], (3, 2)).shape == (3, 2)
    assert traced("aten.slice_copy.Tensor", [1.0, -(2.0**63), 2.0, 1.0], (2, 2)).shape == (2, 2)
    assert traced("aten.layer_norm.default", [(3,), None, None, 1], (2, 3)).shape == (2, 3)


@pytest.mark.parametrize("value", [0.5, math.nan, math.inf, -math.inf, 2.0**63, -(2.0**64)])
def test_other_doubles_are_refused_by_name(value):
    with pytest.raises(FormatError, match=r"aten.view_copy.default: argument 'size'") as error:
        traced("aten.view_copy.default", [(3, value)], (3, 2))
    assert repr(value) in str(error.value)


def test_a_symbolic_index_works_and_a_symbolic_dim_is_refused():
    assert traced("aten.select_copy.int", [1, SIZE], (2,)).shape == (2,)
    with pytest.raises(FormatError, match=r"select_copy.int: argument 'dim' must be fixed"):
        traced("aten.select_copy.int", [SIZE, 0], (2,))


def test_every_integer_argument_of_aten_is_read_as_one():
    lax = []
    for name, op in OPS.items():
        namespace, base, overload, *_ = [*name.split("."), "", ""]
        known = getattr(getattr(torch.ops.aten, base, None), overload, None)
        if namespace != "aten" or known is None or not known._schema.returns:
            continue
        parameters = _signature(op.function)[0]
        for position, argument in enumerate(known._schema.arguments):
            kind = parameters[position].kind if position < len(parameters) else None
            kind = kind and (kind.items or kind)
            if "int" in str(argument.real_type) and (not kind or kind.classes & {object, float}):
                lax.append((name, argument.name))
    assert not lax
