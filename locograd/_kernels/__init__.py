"""Compiled CPU kernels. numba is imported only when one first runs."""

from locograd._kernels.fused_kernel import FusedKernel, ShiftedKernel
from locograd._kernels.fusion.fused_op import FusedOp, can_compile, to_fused_op
from locograd._kernels.fusion.patches import PatchedArray, is_shift
from locograd._kernels.handwritten import handwritten_kernel

__all__ = [
    "FusedKernel",
    "FusedOp",
    "PatchedArray",
    "ShiftedKernel",
    "can_compile",
    "handwritten_kernel",
    "is_shift",
    "to_fused_op",
]
