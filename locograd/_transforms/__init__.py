"""Functions that take functions, as in JAX (`grad`, `jvp`, `jit`, `scan`) and Dask (`map_blocks`), and `Op`.

Start at `derivatives.py`. These handle users' arguments; the graphs that they record are in `_autodiff`.
"""

from locograd._transforms.block_maps import map_blocks, map_overlap
from locograd._transforms.control_flow import checkpoint, scan
from locograd._transforms.derivatives import GradientTape, grad, jvp, value_and_grad
from locograd._transforms.jitting.function import jit
from locograd._transforms.user_op import Op

__all__ = [
    "GradientTape",
    "Op",
    "checkpoint",
    "grad",
    "jit",
    "jvp",
    "map_blocks",
    "map_overlap",
    "scan",
    "value_and_grad",
]
