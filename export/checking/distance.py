"""How far one result is from another."""

import math
from typing import Any

import torch

from delegate.selftest.distance import array_error


def relative_error(found: Any, expected: Any, least_magnitude: float = 0.0) -> float:
    """`array_error` from a result of torch's. `found` is an array or a number."""
    expected = torch.as_tensor(expected, dtype=torch.double if type(expected) is float else None)
    expected = expected.detach().cpu().resolve_conj()
    if expected.is_floating_point() or expected.is_complex():
        expected = expected.to(torch.cdouble if expected.is_complex() else torch.double)
    return array_error(found, expected.numpy(), least_magnitude)


def torch_error(found: Any, expected: Any, skip_nan: bool = False) -> float:
    """`relative_error` for any two leaves of torch's results. `skip_nan` ignores expected NaNs."""
    if not (isinstance(found, torch.Tensor) and isinstance(expected, torch.Tensor)):
        if isinstance(found, float) and isinstance(expected, float):
            return relative_error(found, expected)
        is_tensor = isinstance(found, torch.Tensor) or isinstance(expected, torch.Tensor)
        return math.inf if is_tensor or found != expected else 0.0
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return math.inf
    found, expected = (x.detach().to_dense().cpu() for x in (found, expected))
    if torch.equal(found, expected):
        return 0.0
    if found.is_floating_point() or found.is_complex():
        wide = torch.cdouble if found.is_complex() else torch.double
        found, expected = found.to(wide), expected.to(wide)
        found = torch.where(expected.isnan(), expected, found) if skip_nan else found
    return relative_error(found.numpy(force=True), expected)
