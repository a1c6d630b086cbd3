"""What the built-in layers share: their repr, and PyTorch's default initialisation."""

from typing import Any

from locograd import random
from locograd._base.dtypes import COMPLEXES, as_dtype
from locograd.nn._module import Module
from locograd.nn._parameter import Parameter


class Layer(Module):
    """A built-in module, whose repr lists its options."""

    def extra_repr(self) -> str:
        shown = (
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if isinstance(value, int | float | str | tuple) and name[0] != "_" and name not in ("training", "inplace")
        )
        return ", ".join(shown) + ", bias=False" * (vars(self).get("bias", True) is None)


def uniform_parameter(shape: tuple[int, ...], fan_in: int, dtype: Any = None) -> Parameter:
    """A weight or a bias, uniform within ``1 / sqrt(fan_in)`` of zero."""
    bound = fan_in**-0.5 if fan_in else 0.0
    values = random.uniform(-bound, bound, shape, dtype="float32", chunks=-1)
    if dtype is not None and as_dtype(dtype) in COMPLEXES:
        values = values + 1j * random.uniform(-bound, bound, shape, dtype="float32", chunks=-1)
    return Parameter(values, dtype=dtype)
