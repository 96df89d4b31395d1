"""Holds the table of out variants against torch's own schemas."""

import pytest
import torch

from delegate.schema.dtypes import DType
from delegate.schema.executorch.kernels import functional_call

OPTIONS = ("dtype", "layout", "device", "pin_memory")


def parameters(op):
    return [(arg.name, str(arg.type)) for arg in op._schema.arguments if not arg.is_out]


def core_out_variants():
    """Each out variant of a Core ATen op, with that op."""
    qualified = [name for name in torch._C._dispatch_get_all_op_names() if name[:6] == "aten::"]
    for name in sorted({name[6:].partition(".")[0] for name in qualified}):
        packet = getattr(torch.ops.aten, name)
        overloads = [getattr(packet, overload) for overload in packet.overloads()]
        outs = [op for op in overloads if any(arg.is_out for arg in op._schema.arguments)]
        for op in overloads:
            plain = [item for item in parameters(op) if item[0] not in OPTIONS]
            if torch.Tag.core in op.tags and op not in outs:
                yield from ((out, op) for out in outs if parameters(out) in (parameters(op), plain))


def test_every_core_out_variant_becomes_its_op():
    pairs = list(core_out_variants())
    assert len(pairs) > 150
    known = {"dtype": DType.INT16, "layout": None, "device": None, "pin_memory": None}
    known["memory_format"] = None
    for out, op in pairs:
        given = tuple(2 if name == "dtype" else name for name, _ in parameters(out))
        expected = tuple(known.get(name, name) for name, _ in parameters(op))
        found = functional_call(out._schema.name, out._schema.overload_name, given, DType.INT16)
        assert found == (str(op), expected)


@pytest.mark.parametrize(
    ("overload", "name"),
    [("unary_out", "aten.max.default"), ("dim_max", "aten.max.dim"), ("out", "aten.max.other")],
)
def test_portable_kernels_outside_the_core(overload, name):
    assert functional_call("aten::max", overload, (), None) == (name, ())
