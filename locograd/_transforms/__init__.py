"""Functions that take functions, as in JAX (`grad`, `vmap`, `jit`, `scan`) and Dask (`map_blocks`), and `Op`.

Start at `derivatives.py`. These handle users' arguments; the graphs that they record are in `_autodiff`.
"""

from locograd._transforms.block_maps import map_blocks, map_overlap
from locograd._transforms.conditions import cond, fixed_point, while_loop
from locograd._transforms.control_flow import checkpoint, scan
from locograd._transforms.custom_rules import custom_vjp
from locograd._transforms.derivatives import GradientTape, grad, jvp, stop_gradient, value_and_grad, vjp
from locograd._transforms.jacobians import hessian, jacfwd, jacrev
from locograd._transforms.jitting.function import jit
from locograd._transforms.numpy_op import NumPyOp
from locograd._transforms.user_op import Op
from locograd._transforms.vectorizing import vmap

__all__ = [
    "GradientTape",
    "NumPyOp",
    "Op",
    "checkpoint",
    "cond",
    "custom_vjp",
    "fixed_point",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "map_blocks",
    "map_overlap",
    "scan",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
