"""How far one result is from another."""

import math
from typing import Any

import numpy as np
import torch

MASK_MAGNITUDE = 1e30  # stand-ins for infinity would hide every error beside them


def relative_error(found: Any, expected: Any, least_magnitude: float = 0.0) -> float:
    """The largest difference, as a share of the largest magnitude of `expected`.

    It is infinite if shapes, integers, NaNs or infinities differ. `found` is an array or a number.
    """
    expected = torch.as_tensor(expected, dtype=torch.double if type(expected) is float else None)
    expected = expected.detach().cpu().resolve_conj()
    if np.shape(found) != tuple(expected.shape):
        return math.inf
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if np.array_equal(found, expected.numpy()) else math.inf
    wanted = expected.to(torch.cdouble if expected.is_complex() else torch.double).numpy()
    found, finite = np.asarray(found).astype(wanted.dtype), np.isfinite(wanted)
    if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    magnitudes = np.abs(wanted[finite])
    scale = magnitudes[magnitudes < MASK_MAGNITUDE].max(initial=least_magnitude) or 1.0
    shares = np.abs(found[finite] - wanted[finite]) / np.maximum(magnitudes, scale)
    return math.inf if np.isnan(shares).any() else float(shares.max(initial=0))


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
