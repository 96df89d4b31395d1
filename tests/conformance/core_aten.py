"""Tells whether PyTorch decomposes a call into Core ATen, by decomposing it as it runs."""

import functools

import torch
from torch._decomp import core_aten_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_WIDE = (torch.float64, torch.complex32, torch.complex64, torch.complex128)
# Export leaves none of these in a graph.
_REMOVED = {aten.detach, aten.lift_fresh, aten.lift_fresh_copy, aten.copy_, aten.resize_}


class Census(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.is_core = True  # Core ATen ops alone, with no float64 or complex value
        self.is_random = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            result = _rules().get(op, op.decompose)(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = op(*args, **kwargs)
        dtypes = [getattr(x, "dtype", None) for x in pytree.tree_leaves((args, kwargs, result))]
        self.is_core &= _is_core(op) and not any(dtype in _WIDE for dtype in dtypes)
        self.is_random |= torch.Tag.nondeterministic_seeded in op.tags
        return result


def census(function, inputs):
    """This takes a tenth of the time of `run_decompositions`, whose table it uses."""
    with torch.no_grad(), enable_python_dispatcher(), Census() as found:
        try:
            function(*inputs)
        except Exception:  # torch's own rule fails
            found.is_core = False
    return found


@functools.cache
def _rules():
    return core_aten_decompositions().materialize()


@functools.cache
def _is_core(op):
    if op.overloadpacket in _REMOVED:
        return True
    functional = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
    return torch.Tag.core in getattr(functional, op._overloadname, op).tags
