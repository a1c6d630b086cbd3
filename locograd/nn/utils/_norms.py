"""The arithmetic of weight normalisation and of spectral normalisation, which both of PyTorch's interfaces share."""

from locograd import linalg, random
from locograd._base.chunks import as_axis
from locograd._base.dtypes import accumulator
from locograd._base.errors import ArgumentError
from locograd._functions.arranging.operands import conjugated, widened
from locograd._functions.elementwise import maximum
from locograd._functions.manipulation import moveaxis
from locograd._tensor.grad_mode import no_grad
from locograd._tensor.tensor import Tensor
from locograd.nn._module import Module
from locograd.nn._modules._convolution import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d


def norms(v: Tensor, dim: int) -> Tensor:
    """The norm of each slice along `dim`. As in PyTorch, a `dim` of -1 means one norm of the whole."""
    if dim == -1:
        return linalg.vector_norm(v)
    kept = as_axis(dim, v.ndim)
    return linalg.vector_norm(v, axis=tuple(axis for axis in range(v.ndim) if axis != kept), keepdims=True)


def with_norms(v: Tensor, g: Tensor, dim: int) -> Tensor:
    wide = widened(v)
    return (wide * (g / norms(wide, dim))).astype(v.dtype)


class PowerIteration:
    """Estimates the largest singular value of a weight, as a matrix with a row for each index along `dim`."""

    def __init__(self, module: Module, weight: Tensor, count: int, eps: float, dim: int | None) -> None:
        if count <= 0:
            raise ArgumentError(f"spectral_norm: n_power_iterations must be positive, not {count}")
        if dim is None:
            dim = int(isinstance(module, ConvTranspose1d | ConvTranspose2d | ConvTranspose3d) and weight.ndim > 1)
        self.count, self.eps, self.dim = count, eps, as_axis(dim, weight.ndim)

    def matrix(self, weight: Tensor) -> Tensor:
        return moveaxis(widened(weight), self.dim, 0).reshape(weight.shape[self.dim], -1)

    def unit(self, vector: Tensor) -> Tensor:
        return vector / maximum(linalg.vector_norm(vector), self.eps)

    def first_vectors(self, weight: Tensor) -> list[Tensor]:
        drawn = (random.normal(size=length, dtype="float32", chunks=-1) for length in self.matrix(weight).shape)
        return [self.unit(vector.astype(accumulator(weight.dtype))).astype(weight.dtype) for vector in drawn]

    def advance(self, weight: Tensor, u: Tensor, v: Tensor, count: int, *, u_first: bool) -> None:
        """Updates `u` and `v` in place. PyTorch's two interfaces differ in which they start with."""
        with no_grad():
            there = self.matrix(weight)
            back = conjugated(there.T)
            first, second = (u, v) if u_first else (v, u)
            to_first, to_second = (there, back) if u_first else (back, there)
            latest = second.astype(there.dtype)
            for _ in range(count):
                earlier = self.unit(to_first @ latest)
                latest = self.unit(to_second @ earlier)
            first.copy_(earlier)
            second.copy_(latest)

    def normalised(self, weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
        matrix = self.matrix(weight)
        largest = conjugated(u.astype(matrix.dtype)) @ (matrix @ v.astype(matrix.dtype))
        return (widened(weight) / largest).astype(weight.dtype)
