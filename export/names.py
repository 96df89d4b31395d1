"""What torch's ops and dtypes are called in our graphs."""

import functools
import math
import operator
import os
from typing import Any

import torch
from torch._ops import OpOverload

from delegate.ops import OPS
from delegate.schema.dtypes import DType
from delegate.schema.errors import UnsupportedError

aten = torch.ops.aten
TORCH_FOLDER = torch.__path__[0] + os.sep

NUMBER_OPS: dict[Any, str] = {
    aten.sym_size.int: "sym_size.int",
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.floordiv: "floordiv",
    operator.mod: "mod",
    operator.neg: "neg",
    operator.truediv: "truediv",
    operator.pow: "pow",
    operator.eq: "eq",
    operator.ne: "ne",
    operator.lt: "lt",
    operator.le: "le",
    operator.gt: "gt",
    operator.ge: "ge",
    torch.sym_min: "sym_min",
    torch.sym_max: "sym_max",
    torch.sym_not: "sym_not",
    torch.sym_ite: "sym_ite",
    torch.sym_float: "sym_float",
    torch.sym_int: "sym_int",
    math.trunc: "trunc",
    math.floor: "floor",
    math.ceil: "ceil",
}

# Our graphs have value semantics, so these ops are the identity.
IDENTITIES = {aten.detach.default, aten.lift_fresh.default, aten.lift_fresh_copy.default}
# These only inform torch's tracer.
ANNOTATIONS = {
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
}


@functools.cache
def op_name(op: OpOverload) -> str:
    """The name in a file; a view op goes by its `_copy` variant, as in ExecuTorch."""
    if op.namespace == "aten" and op.is_view:
        variant = f"aten.{op.overloadpacket.__name__}_copy.{op._overloadname}"
        if variant in OPS:
            return variant
    return str(op)


def is_native(op: object) -> bool:
    """Whether a node can go into a graph without being decomposed or made functional."""
    if op in NUMBER_OPS or op in IDENTITIES or op in ANNOTATIONS or op is operator.getitem:
        return True
    return isinstance(op, OpOverload) and not op._schema.is_mutable and op_name(op) in OPS


def dtype_of(dtype: torch.dtype) -> DType:
    try:
        return DType(str(dtype).removeprefix("torch."))
    except ValueError:
        raise UnsupportedError(f"the dtype {dtype} is not supported") from None
