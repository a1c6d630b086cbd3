"""Cholesky, QR, singular value and eigenvalue decompositions."""

from typing import Any, Literal, NamedTuple, overload

from locograd._base.dtypes import DType
from locograd._base.errors import ArgumentError
from locograd._graph import Node
from locograd._ops.linalg import eigen, triangular
from locograd._ops.linalg import qr as orthogonal
from locograd._ops.linalg import svd as singular
from locograd._ops.linalg.stacks import adjoint
from locograd._ops.movement.slicing import zero_pad
from locograd._tensor.tensor import Tensor
from locograd.linalg._operands import like_numpy, matrices, result


class QRResult(NamedTuple):
    """The result of `qr`: orthonormal columns, and an upper triangle."""

    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    """The result of `svd`: the left singular vectors as columns, the singular values, and the right ones as rows."""

    U: Tensor
    S: Tensor
    Vh: Tensor


class EigResult(NamedTuple):
    """The result of `eig` or `eigh`: the eigenvalues, and the eigenvectors as columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


@like_numpy
def cholesky(a: Any, /, *, upper: bool = False) -> Tensor:
    """The lower triangle `L` with ``L @ L.mT.conj() == a``, or with `upper` its conjugate transpose.

    Only that triangle of `a` is read. It stands for a Hermitian matrix, and the gradient is Hermitian, as in PyTorch.
    A large chunked matrix is factorised in blocks. Computing it raises `LinAlgError` if `a` is not positive definite.
    """
    dtype, matrix = matrices("cholesky", a, square=True)
    return result(adjoint(triangular.cholesky(adjoint(matrix))) if upper else triangular.cholesky(matrix), dtype)


@overload
def qr(a: Any, mode: Literal["reduced", "complete"] = "reduced") -> QRResult: ...
@overload
def qr(a: Any, mode: Literal["r"]) -> Tensor: ...
@like_numpy
def qr(a: Any, mode: str = "reduced") -> QRResult | Tensor:
    """Factorise ``a == Q @ R``, with orthonormal columns in `Q` and an upper triangle in `R`.

    The diagonal of `R` is never negative, which makes the factors of a matrix of full rank unique. NumPy's may
    differ in the signs of columns of `Q` and rows of `R`. The gradient needs the first `k` columns to be independent.

    Parameters
    ----------
    a : (..., m, n) array_like
        A tall one is factorised a chunk of rows at a time, so it may be larger than memory.
    mode : {"reduced", "complete", "r"}
        With ``k = min(m, n)``, `Q` has `k` columns; or `m` if "complete". "r" gives the `k` rows of `R` alone.

    Examples
    --------
    >>> q, r = lg.linalg.qr(lg.tensor([[3.0], [4.0]], chunks=1))
    >>> q.compute().round(6).tolist(), r.tolist()
    ([[0.6], [0.8]], [[5.0]])
    """
    if mode not in ("reduced", "complete", "r"):
        raise ArgumentError(f"qr: mode is 'reduced', 'complete' or 'r', not {mode!r}")
    dtype, matrix = matrices("qr", a)
    if mode == "r":
        return result(orthogonal.qr_triangle(matrix), dtype)
    q, r = orthogonal.qr(matrix)
    if mode == "complete":
        q, r = orthogonal.completed(q), zero_pad(r, r.ndim - 2, range(r.shape[-2]), (q.shape[-2],))
    return QRResult(result(q, dtype), result(r, dtype))


@overload
def svd(a: Any, full_matrices: bool = True, compute_uv: Literal[True] = True, hermitian: bool = False) -> SVDResult: ...
@overload
def svd(a: Any, full_matrices: bool = True, *, compute_uv: Literal[False], hermitian: bool = False) -> Tensor: ...
@like_numpy
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> SVDResult | Tensor:
    """The singular value decomposition, ``a == (U * S[..., None, :]) @ Vh`` for the thin `U` and `Vh`.

    The largest element of each of the shorter singular vectors is real and positive. Vectors whose singular values
    are equal have no derivative: a loss that uses them gets NaN.

    Parameters
    ----------
    a : (..., m, n) array_like
        A tall or wide one is reduced a chunk at a time, so it may be larger than memory.
    full_matrices : bool
        Whether `U` and `Vh` are square. If not, they have ``min(m, n)`` vectors each, which is what a large `a` needs.
    compute_uv : bool
        If false, give only `S`.
    hermitian : bool
        Has no effect: both triangles are read.

    Examples
    --------
    >>> u, s, vh = lg.linalg.svd(lg.ones((8, 2), chunks=(4, 2)), full_matrices=False)
    >>> u.chunks, s.compute().round(6).tolist()
    (((4, 4), (2,)), [4.0, 0.0])
    """
    dtype, matrix = matrices("svd", a)
    if not compute_uv:
        return result(singular.singular_values(matrix), dtype)
    u, s, v = singular.svd(matrix)
    if full_matrices:
        u, v = orthogonal.completed(u), orthogonal.completed(v)
    return SVDResult(result(u, dtype), result(s, dtype), result(adjoint(v), dtype))


@like_numpy
def svdvals(x: Any, /) -> Tensor:
    """The singular values, largest first. A tall or wide matrix is reduced a chunk at a time."""
    dtype, matrix = matrices("svdvals", x)
    return result(singular.singular_values(matrix), dtype)


def _from_triangle(name: str, a: Any, triangle: str) -> tuple[DType, Node]:
    if triangle not in ("L", "U", "l", "u"):
        raise ArgumentError(f"{name}: UPLO is 'L' or 'U', not {triangle!r}")
    dtype, matrix = matrices(name, a, square=True)
    return dtype, matrix if triangle.upper() == "L" else adjoint(matrix)


@like_numpy
def eigh(a: Any, UPLO: str = "L") -> EigResult:
    """The eigenvalues, smallest first, and the eigenvectors of a Hermitian or real symmetric matrix.

    Only the lower ("L") or upper ("U") triangle is read, and the gradient is Hermitian. The largest element of each
    vector is real and positive. Vectors whose eigenvalues are equal have no derivative: a loss that uses them gets NaN.

    Examples
    --------
    >>> lg.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]).eigenvalues.tolist()
    [1.0, 3.0]
    """
    dtype, matrix = _from_triangle("eigh", a, UPLO)
    return EigResult(*(result(part, dtype) for part in eigen.eig(matrix, hermitian=True)))


@like_numpy
def eigvalsh(a: Any, UPLO: str = "L") -> Tensor:
    """The eigenvalues that `eigh` gives."""
    dtype, matrix = _from_triangle("eigvalsh", a, UPLO)
    return result(eigen.eigenvalues(matrix, hermitian=True), dtype)


@like_numpy
def eig(a: Any) -> EigResult:
    """The eigenvalues and the right eigenvectors of a square matrix. Both are always complex.

    Each vector has length one, and its largest element is real and positive. The gradient needs independent vectors.
    """
    _, matrix = matrices("eig", a, square=True)
    return EigResult(*map(Tensor, eigen.eig(matrix, hermitian=False)))


@like_numpy
def eigvals(a: Any) -> Tensor:
    """The eigenvalues of a square matrix, in no particular order. They are always complex."""
    _, matrix = matrices("eigvals", a, square=True)
    return Tensor(eigen.eigenvalues(matrix, hermitian=False))
