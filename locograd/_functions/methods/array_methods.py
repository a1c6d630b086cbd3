"""The operators and NumPy-style methods of `Tensor`. They call the functions, so they are attached from here.

`Tensor` declares them again for type checkers.
"""

from collections.abc import Callable, Iterable
from inspect import isfunction, unwrap
from math import prod
from typing import Any

import numpy as np

from locograd._autodiff.guards import refuse_lost_gradient
from locograd._base.chunks import as_axis
from locograd._base.dtypes import INEXACT
from locograd._base.errors import ShapeError, UnsupportedTypeError
from locograd._functions import (
    elementwise,
    gather,
    indexing,
    manipulation,
    matrices,
    products,
    reductions,
    repeating,
    sorting,
)
from locograd._functions.methods.in_place import write
from locograd._functions.methods.numpy_hooks import array_function_hook, array_ufunc_hook, as_ndarray_method
from locograd._tensor.tensor import PASS_AS_ARGUMENT, Tensor
from locograd._tensor.views import IndexView


def _operators(public: Callable[[Any, Any], Tensor]) -> tuple[Callable[[Any, Any], Tensor], ...]:
    """An operator, its reflection and its in-place form."""
    function, name = unwrap(public), public.__name__

    def plain(self: Tensor, other: Any) -> Any:
        return function(self, other) if _is_operand(other) else NotImplemented

    def reflected(self: Tensor, other: Any) -> Any:
        return function(other, self) if _is_operand(other) else NotImplemented

    def in_place(self: Tensor, other: Any) -> Tensor:
        def new_value(old: Tensor) -> Any:
            result = function(old, other)
            if result.shape != self.shape:
                raise ShapeError(f"{name}: a result of shape {result.shape} does not fit in place in {self.shape}")
            if self.dtype not in INEXACT and not np.can_cast(result.dtype, self.dtype, "same_kind"):
                raise UnsupportedTypeError(f"{name}: a {result.dtype} result does not fit in place in {self.dtype}")
            return result

        # One element is a scalar in NumPy, so ``total = t[0]; total += t[1]`` leaves `t` as it is.
        is_scalar = not self.shape and self._view is not None and getattr(self._view.kind, "is_element", False)
        return write(self.copy() if is_scalar else self, new_value)

    return plain, reflected, in_place


def _is_operand(value: Any) -> bool:
    if isinstance(value, (Tensor, float, int, complex)):
        return True
    if getattr(value, "__array_ufunc__", True) is None:  # NumPy's sign that it has operators of its own
        return False
    # xarray's objects wrap tensors, so they must get the first say.
    return not hasattr(value, "dims") and value is not None and not isinstance(value, str)


def _unpack(arguments: tuple[Any, ...]) -> Any:
    """``f(2, 3)`` and ``f((2, 3))`` mean the same."""
    return arguments[0] if len(arguments) == 1 and not isinstance(arguments[0], int | np.integer) else arguments


_reshape, _sort = as_ndarray_method(manipulation.reshape), as_ndarray_method(sorting.sort)
_transpose: Callable[..., Tensor] = unwrap(manipulation.transpose)


class _ArrayMethods:
    """Only a namespace: its members are copied onto `Tensor`."""

    def reshape(self: Any, *shape: Any, **options: Any) -> Tensor:
        """The same elements in another shape, whose lengths may be given one by one. See `locograd.reshape`."""
        return _reshape(self, _unpack(shape), **options)

    def transpose(self: Any, *axes: Any) -> Tensor:
        """The axes reversed, or in the order given, together or one by one. See `locograd.transpose`."""
        return _transpose(self, _unpack(axes) if axes else None)

    def permute(self: Any, *axes: Any) -> Tensor:
        """The axes in the order given, as in PyTorch."""
        return _transpose(self, _unpack(axes))

    def expand(self: Any, *shape: Any) -> Tensor:
        """This tensor broadcast to `shape`, in which -1 keeps the length of an axis, as in PyTorch."""
        given = _unpack(shape)
        lengths = list(given) if isinstance(given, Iterable) else [given]
        axes = enumerate(lengths, self.ndim - len(lengths))
        return manipulation.broadcast_to(self, [self.shape[i] if n == -1 and i >= 0 else n for i, n in axes])

    def shrink(self: Any, *bounds: tuple[int, int]) -> Tensor:
        """The part within one half-open ``(start, stop)`` for each axis."""
        shape = self.shape
        if len(bounds) != len(shape) or not all(0 <= a <= b <= n for (a, b), n in zip(bounds, shape, strict=True)):
            raise ShapeError(f"shrink: bounds {bounds} do not give one (start, stop) within each axis of shape {shape}")
        return indexing.getitem(self, tuple(slice(*pair) for pair in bounds))

    def flatten(self: Any, start_dim: int | str = "C", end_dim: int = -1, *, order: str = "C") -> Any:
        """A copy as a vector, as in NumPy; or, given axes as in PyTorch, a view in which they are merged."""
        if isinstance(start_dim, str) and end_dim == -1:
            return self.ravel(order if start_dim == "C" else start_dim).copy()
        shape, start = self.shape, 0 if isinstance(start_dim, str) else start_dim
        first, last = (as_axis(axis, self.ndim or 1) for axis in (start, end_dim))
        if first > last:
            raise ShapeError(f"flatten: axis {start} comes after axis {end_dim} in shape {shape}")
        return self.reshape(*shape[:first], prod(shape[first : last + 1]), *shape[last + 1 :])

    def sort(self: Any, axis: int = -1, **options: Any) -> None:
        """Sort in place, as NumPy's method does. `locograd.sort` gives a new tensor."""
        write(self, lambda old: _sort(old, axis=axis, **options))

    def fill(self: Any, value: Any) -> None:
        """Set every element to `value`."""
        self[...] = value

    def copy_(self: Any, source: Any) -> Tensor:
        """Take the values of `source`, broadcast and cast; keep the shape, dtype, chunks and locales."""
        if isinstance(source, Tensor) and self.requires_grad and self.is_leaf:
            refuse_lost_gradient(source._node, "copying into a leaf", PASS_AS_ARGUMENT)
        return write(self, lambda _: source, reads=False)

    def __setitem__(self: Any, index: Any, value: Any) -> None:
        if not (self._was_written_by(value, IndexView) and value._view.kind.key is index):
            is_part = index is not Ellipsis and not (isinstance(index, slice) and index == slice(None))
            # A tensor may be the old element plus something, as in ``view[0] += 1``.
            write(self, lambda old: indexing.set_item(old, index, value), isinstance(value, Tensor), is_part)

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __round__(self, ndigits: int = 0) -> Tensor:
        return self.round(ndigits)

    T = property(transpose, doc="The axes reversed.")
    mT = property(lambda self: self.swapaxes(-1, -2), doc="The last two axes exchanged.")
    real, imag = property(unwrap(elementwise.real)), property(unwrap(elementwise.imag))

    __getitem__, __array_ufunc__, __array_function__ = indexing.getitem, array_ufunc_hook, array_function_hook
    __add__, __radd__, __iadd__ = _operators(elementwise.add)
    __sub__, __rsub__, __isub__ = _operators(elementwise.subtract)
    __mul__, __rmul__, __imul__ = _operators(elementwise.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(elementwise.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(elementwise.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(elementwise.remainder)
    __pow__, __rpow__, __ipow__ = _operators(elementwise.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(products.matmul)
    __and__, __rand__, __iand__ = _operators(elementwise.bitwise_and)
    __or__, __ror__, __ior__ = _operators(elementwise.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(elementwise.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(elementwise.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(elementwise.right_shift)
    __eq__, __ne__ = _operators(elementwise.equal)[0], _operators(elementwise.not_equal)[0]  # type: ignore[assignment]
    __lt__, __le__ = _operators(elementwise.less)[0], _operators(elementwise.less_equal)[0]
    __gt__, __ge__ = _operators(elementwise.greater)[0], _operators(elementwise.greater_equal)[0]
    __neg__, __pos__ = unwrap(elementwise.negative), unwrap(elementwise.positive)
    __abs__, __invert__ = unwrap(elementwise.absolute), unwrap(elementwise.invert)

    sum, prod, mean = map(as_ndarray_method, (reductions.sum, reductions.prod, reductions.mean))
    var, std, max, min = map(as_ndarray_method, (reductions.var, reductions.std, reductions.max, reductions.min))
    argmax, argmin, any = map(as_ndarray_method, (reductions.argmax, reductions.argmin, reductions.any))
    all, cumsum, cumprod = map(as_ndarray_method, (reductions.all, reductions.cumsum, reductions.cumprod))
    dot, trace, diagonal = map(as_ndarray_method, (products.dot, matrices.trace, matrices.diagonal))
    swapaxes, squeeze, ravel = map(as_ndarray_method, (manipulation.swapaxes, manipulation.squeeze, manipulation.ravel))
    copy, take, repeat = map(as_ndarray_method, (manipulation.copy, gather.take, repeating.repeat))
    argsort, searchsorted, clip = map(as_ndarray_method, (sorting.argsort, sorting.searchsorted, elementwise.clip))
    round, conj, conjugate = map(as_ndarray_method, (elementwise.round, elementwise.conj, elementwise.conjugate))


for _name, _member in vars(_ArrayMethods).items():
    if isfunction(_member) and "." in _member.__qualname__:  # it was made for this: `help` and pickle go by its name
        _member.__name__, _member.__qualname__ = _name, f"Tensor.{_name}"
    if isfunction(_member) or isinstance(_member, property):
        setattr(Tensor, _name, _member)
