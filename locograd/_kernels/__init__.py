"""Compiled CPU kernels. numba is imported only when one first runs."""

from locograd._kernels.chain import Chain, Link, can_compile
from locograd._kernels.special import special_kernel

__all__ = ["Chain", "Link", "can_compile", "special_kernel"]
