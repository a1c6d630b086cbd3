"""The array namespace that an op's `forward` receives as `xp`, and its NumPy implementation."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, TypeVar

import numpy as np

from locograd._backends.pool import BufferPool
from locograd._backends.row_versions import drop_idle_versions, with_rows
from locograd._base.chunks import Shape

Array: TypeAlias = Any  # an array of the namespace in use
Key = TypeVar("Key")


class Namespace:
    """NumPy's functions, with `empty` and `zeros` served from a pool, and a few that a GPU does in its own way."""

    on_device = False
    module: Any = np
    gemm: Any = staticmethod(np.matmul)  # for stacks of matrices of one dtype

    def __init__(self, pool: BufferPool) -> None:
        self.pool = pool
        self.empty = pool.empty

    def zeros(self, shape: Shape, dtype: Any) -> Array:
        result = self.empty(shape, dtype)
        result.fill(0)
        return result

    def contiguous(self, array: Array) -> Array:
        """`array` in C order, aligned; copied only if it is not."""
        return array if array.flags.c_contiguous and array.flags.aligned else self.copy_of(array)

    def copy_of(self, array: Array) -> Array:
        result = self.empty(array.shape, array.dtype)
        result[...] = array
        return result

    def with_rows(self, array: Array, rows: Array, values: Array) -> Array:
        """A copy of a matrix in which the distinct `rows` are `values`."""
        return with_rows(array, rows, values)

    def release_idle_memory(self) -> None:
        self.pool.clear()
        drop_idle_versions()

    def combine_at(self, function: str, totals: Array, indices: Array, values: Array) -> None:
        """``np.add.at`` or the like, which is fast only on vectors whose dtypes are NumPy's own objects.

        Unpickled ones are not.
        """
        getattr(np, function).at(*(x.view(np.dtype(x.dtype.type)) for x in (totals, indices, values)))

    def multiply_scaled(self, x: Array, y: Array, out: Array) -> Array:
        """The product of numbers held as a mantissa and an exponent, side by side on a last axis."""
        mantissa, carry = self.frexp(x[..., 0] * y[..., 0])
        out[..., 1] = x[..., 1] + y[..., 1] + carry
        out[..., 0] = mantissa
        return out

    def refuse(self, bad: Array, values: Array, error_for: Callable[[Any], Exception]) -> None:
        """Raise the error for the first of `values` that is `bad`. A GPU does so later, to save a wait."""
        if bad.any():
            raise error_for(values[bad][0])

    def fetch(self, arrays: Mapping[Key, Array]) -> dict[Key, Array]:
        """Copy `arrays` to the host, where they are already unless this is a GPU."""
        return dict(arrays)

    def keep_all(self, arrays: dict[Key, Array]) -> dict[Key, Array]:
        """For chunks that outlast their task. A GPU keeps them where they are, but may spill them."""
        return arrays

    def computing(self) -> AbstractContextManager[None]:
        """What a thread computes in."""
        return nullcontext()

    def run(self, call: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Call an op's `forward`, or a kernel; a GPU may have its own way to the same result."""
        return call(self, *operands)

    def stopwatch(self) -> Callable[[], float]:
        """A function that gives the seconds of work since now."""
        began = time.perf_counter()
        return lambda: time.perf_counter() - began

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.module, name)
        setattr(self, name, value)
        return value


HOST = Namespace(BufferPool(limit=256 << 20))
