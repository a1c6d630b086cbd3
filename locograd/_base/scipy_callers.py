"""Tells when SciPy is the caller. It has no protocol by which a tensor could give way to it, or take over from it."""

import sys
from types import FrameType


def _is_in(frame: FrameType | None, package: str) -> bool:
    return frame is not None and str(frame.f_globals.get("__name__")).startswith(package)


def is_called_by_optimizer() -> bool:
    """Whether `scipy.optimize`, which works on NumPy's arrays alone, called the function that asks."""
    return _is_in(sys._getframe(1).f_back, "scipy.optimize.")


def is_called_by_sparse_product(other: object) -> bool:
    """Whether ``sparse @ other`` called the function that asks, to see if `other` makes an array."""
    frame = sys._getframe(1).f_back
    while frame and _is_in(frame, "scipy.sparse._"):  # not its `linalg`, whose operators never give way
        if frame.f_code.co_name == "__matmul__":
            return any(value is other for value in frame.f_locals.values())  # and not an item of a list
        frame = frame.f_back
    return False
