"""Initialisers, like `torch.nn.init`. Each fills a tensor in place and returns it.

The distributions are PyTorch's, but the numbers come from `locograd.random.seed`, and there is no `generator`.
The values are lazy, and do not depend on the tensor's chunks.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from locograd import linalg, random
from locograd._base.dtypes import FLOATS
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions.arranging.queries import iscomplexobj
from locograd._functions.creation import eye
from locograd._functions.elementwise import clip, erf, exp, log1p, sign, sqrt, square
from locograd._tensor.grad_mode import no_grad
from locograd._tensor.tensor import Tensor
from locograd.nn._arguments import check_choice

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_T = TypeVar("_T", bound=Tensor)
_GAINS = {
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d", "sigmoid"), 1.0),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), 1.0),
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that makes up for what `nonlinearity` does to a variance; `param` is a leaky ReLU's slope."""
    check_choice("nonlinearity", nonlinearity, [*_GAINS, "leaky_relu"])
    return _GAINS.get(nonlinearity) or math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))


def constant_(tensor: _T, val: float) -> _T:
    """Fill with `val`."""
    return _fill(tensor, val)


def zeros_(tensor: _T) -> _T:
    """Fill with zeros."""
    return _fill(tensor, 0)


def ones_(tensor: _T) -> _T:
    """Fill with ones."""
    return _fill(tensor, 1)


def eye_(tensor: _T) -> _T:
    """Fill a matrix with the identity."""
    if tensor.ndim != 2:
        raise ShapeError(f"eye_: shape {tensor.shape} is not that of a matrix")
    return _fill(tensor, eye(tensor.shape[0], tensor.shape[1], dtype=tensor.dtype, chunks=tensor.chunks))


def uniform_(tensor: _T, a: float = 0.0, b: float = 1.0) -> _T:
    """Fill with values that are uniform over ``[a, b)``."""
    if a > b:
        raise ArgumentError(f"uniform_: a = {a} is above b = {b}")
    return _fill(tensor, _drawn_for(tensor, random.uniform, a, b))


def normal_(tensor: _T, mean: float = 0.0, std: float = 1.0) -> _T:
    """Fill with Gaussian values."""
    share = math.sqrt(0.5) if iscomplexobj(tensor) else 1  # of the deviation, for each part
    return _fill(tensor, _drawn_for(tensor, random.normal, mean, std * share))


def trunc_normal_(tensor: _T, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> _T:
    """Fill with Gaussian values, of which only those within ``[a, b]`` are drawn."""
    if a > b or std <= 0:
        raise ArgumentError(f"trunc_normal_: needs a <= b and a positive std, not a={a}, b={b}, std={std}")
    scale, inside = std * math.sqrt(2), 1 - 2.0**-50
    low, high = (min(max(math.erf((bound - mean) / scale), -inside), inside) for bound in (a, b))
    drawn = random.uniform(low, high, tensor.shape, chunks=_draw_options(tensor)["chunks"])
    return _fill(tensor, clip(_inverse_erf(drawn) * scale + mean, float(a), float(b)))


def xavier_uniform_(tensor: _T, gain: float = 1.0) -> _T:
    """Fill with uniform values of variance ``2 * gain**2 / (fan_in + fan_out)``."""
    bound = gain * math.sqrt(6 / sum(_fans(tensor)))
    return uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: _T, gain: float = 1.0) -> _T:
    """`xavier_uniform_` with Gaussian values."""
    return normal_(tensor, std=gain * math.sqrt(2 / sum(_fans(tensor))))


def kaiming_uniform_(tensor: _T, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> _T:
    """Fill with uniform values of variance ``calculate_gain(nonlinearity, a)**2`` over "fan_in" or "fan_out"."""
    bound = math.sqrt(3) * _kaiming_deviation(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(tensor: _T, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> _T:
    """`kaiming_uniform_` with Gaussian values."""
    return normal_(tensor, std=_kaiming_deviation(tensor, a, mode, nonlinearity))


def orthogonal_(tensor: _T, gain: float = 1.0) -> _T:
    """Fill with a random matrix, ``shape[0]`` by the rest, whose rows or columns are orthonormal, times `gain`."""
    _fans(tensor)
    if not tensor.size:
        return tensor
    rows, columns = tensor.shape[0], tensor.size // tensor.shape[0]
    vectors = random.normal(size=sorted((rows, columns)))
    for _ in range(2):  # Gram-Schmidt by Cholesky loses digits, which a second round gives back
        vectors = linalg.solve_triangular(linalg.cholesky(vectors @ vectors.T), vectors, lower=True)
    return _fill(tensor, (vectors.T if rows > columns else vectors).reshape(tensor.shape) * gain)


def _fill(tensor: _T, values: Any) -> _T:
    if not isinstance(tensor, Tensor):
        raise UnsupportedTypeError(f"an initialiser fills a tensor, not a {type(tensor).__name__}")
    with no_grad():
        return tensor.copy_(values)


def _drawn_for(tensor: Tensor, draw: Callable[..., Tensor], *parameters: float) -> Tensor:
    """As in PyTorch, the two parts of complex values are drawn alike."""
    if not isinstance(tensor, Tensor) or not iscomplexobj(tensor):
        return draw(*parameters, **_draw_options(tensor))
    real, imag = (draw(*parameters, **_draw_options(tensor.real)) for _ in range(2))
    return real + 1j * imag


def _draw_options(tensor: Tensor) -> dict[str, Any]:
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS:
        raise UnsupportedTypeError(f"random values fill a real floating-point tensor, not {tensor!r}")
    return {"size": tensor.shape, "dtype": tensor.dtype, "chunks": tensor.chunks}


def _fans(tensor: Tensor) -> tuple[int, int]:
    if tensor.ndim < 2:
        raise ShapeError(f"this initialiser needs a weight of two or more axes, not shape {tensor.shape}")
    window = math.prod(tensor.shape[2:])
    return max(tensor.shape[1] * window, 1), max(tensor.shape[0] * window, 1)


def _kaiming_deviation(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    check_choice("mode", mode, ("fan_in", "fan_out"))
    return calculate_gain(nonlinearity, slope) / math.sqrt(_fans(tensor)[mode == "fan_out"])


def _inverse_erf(y: Tensor) -> Tensor:
    """Winitzki's approximation, and two steps of Halley's method."""
    shape = 0.147
    logarithm = log1p(-square(y))
    middle = 2 / (math.pi * shape) + logarithm / 2
    x = sign(y) * sqrt(abs(sqrt(square(middle) - logarithm / shape) - middle))
    for _ in range(2):
        error = erf(x) - y
        x = x - error / (2 / math.sqrt(math.pi) * exp(-square(x)) + x * error)
    return x
