"""The operators and NumPy-style methods of a tensor. Each calls the function of its name."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from locograd._base.chunks import as_axis
from locograd._base.dtypes import FLOATS
from locograd._base.errors import ShapeError, UnsupportedTypeError

if TYPE_CHECKING:
    from locograd._tensor.tensor import Tensor

# The functions behind methods and operators, by name. `_functions` fills it: they are written with tensors.
FUNCTIONS: dict[str, Callable[..., Any]] = {}


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Any, /, *arguments: Any, **options: Any) -> Tensor:
        result: Tensor = FUNCTIONS[name](self, *arguments, **options)
        return result

    method.__name__, method.__doc__ = name, f"See `locograd.{name}`."
    return method


def _like_ndarray(name: str) -> Callable[..., Tensor]:
    """A method that also takes the arguments of ndarray's that change nothing, such as ``out=None``."""

    def method(self: Any, /, *arguments: Any, **options: Any) -> Tensor:
        result: Tensor = FUNCTIONS["numpy_method"](name, (self, *arguments), options)
        return result

    method.__name__, method.__doc__ = name, f"See `locograd.{name}`."
    return method


def _operators(name: str) -> tuple[Callable[[Any, Any], Tensor], ...]:
    """An operator, its reflection and its in-place form."""

    def plain(self: Any, other: Any) -> Any:
        return FUNCTIONS[name](self, other) if _is_operand(other) else NotImplemented

    def reflected(self: Any, other: Any) -> Any:
        return FUNCTIONS[name](other, self) if _is_operand(other) else NotImplemented

    def in_place(self: Any, other: Any) -> Any:
        def changed(old: Any) -> Any:
            result = FUNCTIONS[name](old, other)
            if result.shape != self.shape:
                raise ShapeError(f"{name}: a result of shape {result.shape} does not fit in place in {self.shape}")
            if self.dtype not in FLOATS and not np.can_cast(result.dtype, self.dtype, "same_kind"):
                raise UnsupportedTypeError(f"{name}: a {result.dtype} result does not fit in place in {self.dtype}")
            return result

        # One element is a scalar in NumPy, so ``total = t[0]; total += t[1]`` leaves `t` as it is.
        is_scalar = not self.shape and self._view is not None and getattr(self._view.way, "is_element", False)
        return (self.copy() if is_scalar else self)._change(changed)

    return plain, reflected, in_place


def _is_operand(value: Any) -> bool:
    if isinstance(value, (ArrayMethods, float, int)):
        return True
    if getattr(value, "__array_ufunc__", True) is None:  # NumPy's sign that it has operators of its own
        return False
    # xarray's objects wrap tensors, so they must get the first say.
    return not hasattr(value, "dims") and value is not None and not isinstance(value, str)


def _unpacked(arguments: tuple[Any, ...]) -> Any:
    """``f(2, 3)`` and ``f((2, 3))`` mean the same."""
    return arguments[0] if len(arguments) == 1 and not isinstance(arguments[0], int | np.integer) else arguments


class ArrayMethods:
    __slots__ = ()

    def reshape(self, *shape: Any, **options: Any) -> Tensor:
        """See `locograd.reshape`. The lengths may also be given one by one."""
        result: Tensor = FUNCTIONS["numpy_method"]("reshape", (self, _unpacked(shape)), options)
        return result

    def transpose(self, *axes: Any) -> Tensor:
        """See `locograd.transpose`. The axes may also be given one by one."""
        result: Tensor = FUNCTIONS["transpose"](self, _unpacked(axes) if axes else None)
        return result

    def permute(self, *axes: Any) -> Tensor:
        """The axes in the order given."""
        return self.transpose(_unpacked(axes))

    def expand(self, *shape: Any) -> Tensor:
        """Broadcast to `shape`, in which -1 keeps the length of an axis."""
        result: Tensor = FUNCTIONS["expand"](self, _unpacked(shape))
        return result

    def shrink(self, *bounds: tuple[int, int]) -> Tensor:
        """The part within one half-open ``(start, stop)`` for each axis."""
        result: Tensor = FUNCTIONS["shrink"](self, *bounds)
        return result

    def flatten(self: Any, start_dim: int | str = "C", end_dim: int = -1, *, order: str = "C") -> Tensor:
        """A copy as a vector, as in NumPy; or, given axes as in PyTorch, a view in which they are merged."""
        if isinstance(start_dim, str) and end_dim == -1:
            vector: Tensor = self.ravel(order if start_dim == "C" else start_dim).copy()
            return vector
        shape, start = self.shape, 0 if isinstance(start_dim, str) else start_dim
        first, last = (as_axis(axis, self.ndim or 1) for axis in (start, end_dim))
        if first > last:
            raise ShapeError(f"flatten: axis {start} comes after axis {end_dim} in shape {shape}")
        result: Tensor = self.reshape(*shape[:first], prod(shape[first : last + 1]), *shape[last + 1 :])
        return result

    def sort(self: Any, axis: int = -1, **options: Any) -> None:
        """Sort in place, as NumPy's method does. `locograd.sort` gives a new tensor."""
        self._change(lambda old: FUNCTIONS["numpy_method"]("sort", (old,), {"axis": axis, **options}))

    def fill(self: Any, value: Any) -> None:
        """Set every element to `value`."""
        self[...] = value

    @property
    def T(self: Any) -> Tensor:
        result: Tensor = self.transpose()
        return result

    @property
    def mT(self: Any) -> Tensor:
        result: Tensor = self.swapaxes(-1, -2)
        return result

    @property
    def real(self: Any) -> Tensor:
        result: Tensor = self[...]
        return result

    @property
    def imag(self) -> Tensor:
        result: Tensor = FUNCTIONS["imag"](self)
        return result

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __round__(self, ndigits: int = 0) -> Tensor:
        return self.round(ndigits)

    __getitem__ = _method("getitem")
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __eq__ = _operators("equal")[0]  # type: ignore[assignment]
    __ne__ = _operators("not_equal")[0]  # type: ignore[assignment]
    __lt__ = _operators("less")[0]
    __le__ = _operators("less_equal")[0]
    __gt__ = _operators("greater")[0]
    __ge__ = _operators("greater_equal")[0]
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("negative", "positive", "absolute", "invert"))
    sum, prod, mean, var, std = map(_like_ndarray, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin, any, all = map(_like_ndarray, ("max", "min", "argmax", "argmin", "any", "all"))
    cumsum, cumprod, dot, trace, diagonal = map(_like_ndarray, ("cumsum", "cumprod", "dot", "trace", "diagonal"))
    swapaxes, squeeze, ravel, copy = map(_like_ndarray, ("swapaxes", "squeeze", "ravel", "copy"))
    take, repeat, argsort, searchsorted = map(_like_ndarray, ("take", "repeat", "argsort", "searchsorted"))
    clip, round, conj, conjugate = map(_like_ndarray, ("clip", "round", "conjugate", "conjugate"))
