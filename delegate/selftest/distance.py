"""How far a result is from the expected one."""

import math
from typing import Any

import numpy as np

MASK_MAGNITUDE = 1e30  # stand-ins for infinity would hide every error beside them


def array_error(found: Any, expected: Any, least_magnitude: float = 0.0) -> float:
    """The largest difference, as a share of the largest magnitude of `expected`.

    It is infinite if shapes, integers, NaNs or infinities differ.
    """
    return _largest_share(found, np.asarray(expected), least_magnitude, by_element=False)


def element_error(found: Any, expected: Any) -> float:
    """As `array_error`, but each difference is a share of its own element, or of at least 1."""
    return _largest_share(found, np.asarray(expected), 1.0, by_element=True)


def _largest_share(found: Any, expected: Any, least: float, by_element: bool) -> float:
    if np.shape(found) != expected.shape:
        return math.inf
    if expected.dtype.kind in "biu":
        return 0.0 if np.array_equal(found, expected) else math.inf
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    found, wanted = np.asarray(found).astype(wide), expected.astype(wide)
    finite = np.isfinite(wanted)
    if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    magnitudes = np.abs(wanted[finite])
    scale = least if by_element else magnitudes[magnitudes < MASK_MAGNITUDE].max(initial=least)
    shares = np.abs(found[finite] - wanted[finite]) / np.maximum(magnitudes, scale or 1.0)
    return math.inf if np.isnan(shares).any() else float(shares.max(initial=0))
