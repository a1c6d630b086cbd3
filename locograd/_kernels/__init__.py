"""The compiled kernels that a plan can call in place of its ops' own `forward`.

`fusion` describes a group of fused ops, which `cpu` and `cuda` each compile. The planner sees only the callables of
`fused_kernel` and `handwritten`, so start there. They import `cpu`, and with it numba, when one first runs.
"""

from locograd._kernels import cache as cache  # importing it notes when the sources were read
from locograd._kernels.fused_kernel import FusedKernel, ShiftedKernel
from locograd._kernels.fusion.fused_op import can_compile, to_fused_op
from locograd._kernels.fusion.patches import PatchedArray
from locograd._kernels.gathered import Gathered
from locograd._kernels.handwritten import handwritten_kernel, preload_kernels, reads_shards
from locograd._kernels.splits import MOST_THREADS

__all__ = [
    "MOST_THREADS",
    "FusedKernel",
    "Gathered",
    "PatchedArray",
    "ShiftedKernel",
    "can_compile",
    "handwritten_kernel",
    "preload_kernels",
    "reads_shards",
    "to_fused_op",
]
