"""Checks of pointwise ops at the values where GPUs go wrong, more strictly than `harness.check`."""

import math

import numpy as np
import torch
from harness import to_numpy

from delegate.export import export

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
# GPUs flush subnormal results to zero.
FLUSHED = 2e-38


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def edge_values(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if dtype.is_complex:
        return torch.complex(*all_pairs(torch.tensor([0.0, -0.0, -2.5, 300, math.nan]))).to(dtype)
    if dtype.is_floating_point:
        sizes = [0, 1e-30, 1e-8, 1e-3, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 21, 100, 6e4, 1e10, 3e38]
        values = [sign * size for size in [*sizes, math.inf, math.nan] for sign in (1, -1)]
        return torch.tensor(values, dtype=torch.float64).to(dtype)
    limits = torch.iinfo(dtype)
    sizes = [0, 1, 2, 3, 7, 31, 32, 63, 64, 100, 2**24 + 1, 2**31, 2**32, 3**25, 2**53 + 1, 7**22]
    values = {sign * size for size in sizes for sign in (1, -1)} | {limits.min, limits.max}
    return torch.tensor(sorted(v for v in values if limits.min <= v <= limits.max), dtype=dtype)


def all_pairs(a, b=None):
    b = a if b is None else b
    return a.repeat_interleave(len(b)), b.repeat(len(a))


def any_bits(dtype, count, seed=0):
    """Values with random bits, so of every magnitude."""
    data = np.random.default_rng(seed).integers(0, 256, count * dtype.itemsize, dtype=np.uint8)
    return torch.from_numpy(data).view(dtype)


def any_floats(count, seed=0):
    x = any_bits(torch.float32, count, seed)
    return torch.where(x.abs() < FLUSHED, 1.0, x)


def by_name(*names):
    """torch's functions of these names."""
    return {name: getattr(torch, name) for name in names}


class Together(torch.nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions
        self.eval()

    def forward(self, *inputs):
        return {name: function(*inputs) for name, function in self.functions.items()}


def exported(functions, *inputs, dynamic_shapes=None):
    """One program that applies every function to the inputs, and returns the results by name."""
    shapes = dynamic_shapes and (dynamic_shapes,)
    return export(Together(functions), inputs, dynamic_shapes=shapes, fallback=False)


def check_edges(functions, *inputs, rtol=0.0, atol=0.0, precise=False):
    """Results must be exact unless a tolerance is given. `precise` has PyTorch use float64."""
    with exported(functions, *inputs) as program:
        results = program(*map(to_numpy, inputs))
    wanted = Together(functions)(*inputs)
    if precise:
        wide = Together(functions)(*(x.double() for x in inputs))
        wanted = {name: wide[name].to(wanted[name].dtype) for name in wanted}
    faults = [_fault(name, results[name], wanted[name], inputs, rtol, atol) for name in functions]
    assert not any(faults), "\n".join(filter(None, faults))


def _fault(name, found, wanted, inputs, rtol, atol):
    is_float = wanted.is_floating_point() or wanted.is_complex()
    wanted = to_numpy(wanted.contiguous())
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return f"{name}: {found.dtype}{found.shape}, not {wanted.dtype}{wanted.shape}"
    close = found == wanted
    if is_float:
        with np.errstate(invalid="ignore"):
            found, wanted = found.astype(np.complex128), wanted.astype(np.complex128)
            close = np.isclose(found.real, wanted.real, rtol, atol, equal_nan=True)
            close &= np.isclose(found.imag, wanted.imag, rtol, atol, equal_nan=True)
    places = [tuple(place) for place in np.argwhere(~close)]
    return "".join(
        f"\n{name}{[x[at].item() for x in inputs if x.shape == found.shape]}: "
        f"{np.real_if_close(found[at])}, not {np.real_if_close(wanted[at])} ({len(places)} differ)"
        for at in places[:: len(places) // 3 + 1]
    )
