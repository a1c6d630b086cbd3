"""Compiled CPU kernels. numba is imported only when one first runs."""

from locograd._kernels.chain import Chain, ShiftedChain
from locograd._kernels.links import Link, can_compile, link_of
from locograd._kernels.patches import Patchwork, is_shift
from locograd._kernels.special import special_kernel

__all__ = ["Chain", "Link", "Patchwork", "ShiftedChain", "can_compile", "is_shift", "link_of", "special_kernel"]
