"""Differentiable linear algebra, spelled and batched as in NumPy and the array API standard.

Leading axes are a stack of matrices and may be chunked. Products, `qr`, `svd`, `lstsq`, `cholesky`, `solve_triangular`
and what is built on them work on large chunked matrices too. The others gather each matrix into one chunk.
"""

from locograd._ops.linalg.stacks import LinAlgError
from locograd.linalg._decompositions import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from locograd.linalg._iterative import cg
from locograd.linalg._norms import cond, det, matrix_norm, matrix_rank, norm, slogdet, vector_norm
from locograd.linalg._products import (
    cross,
    diagonal,
    matmul,
    matrix_power,
    matrix_transpose,
    multi_dot,
    outer,
    tensordot,
    trace,
    vecdot,
)
from locograd.linalg._solves import inv, lstsq, pinv, solve, solve_triangular, tensorinv, tensorsolve

__all__ = [
    "LinAlgError",
    "cg",
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]
