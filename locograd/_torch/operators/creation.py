"""Operators that make, convert or overwrite tensors, and random draws."""

from functools import partial
from typing import Any

from locograd import _functions as lg
from locograd import random
from locograd._base.dtypes import FLOAT32, DType
from locograd._tensor.tensor import Tensor
from locograd._torch.operators.arithmetic import common_dtype
from locograd._torch.operators.registry import RULES, refuse, rule


@rule("alias clone contiguous lift_fresh_copy positive")
def _same(input: Tensor) -> Tensor:
    return input


@rule("detach")
def _detach(input: Tensor) -> Tensor:
    return input.detach(copy=True)


@rule("to type_as")
def _convert(input: Tensor, dtype: DType | None = None, other: Tensor | None = None, copy: bool = False) -> Any:
    return input.astype(other.dtype if other is not None else input.dtype if dtype is None else dtype)


@rule("copy")
def _copy(input: Tensor, src: Tensor) -> Any:
    return lg.broadcast_to(src.astype(input.dtype), input.shape)


@rule("fill zero")
def _fill(input: Tensor, value: Any = 0) -> Any:
    return _copy(input, lg.tensor(value, input.dtype))


@rule("full")
def _full(size: list[int], fill_value: Any, dtype: DType | None) -> Any:
    return lg.full(size, fill_value, common_dtype(fill_value) if dtype is None else dtype)


@rule("new_full")
def _new_full(input: Tensor, size: list[int], fill_value: Any, dtype: DType | None) -> Any:
    return lg.full(size, fill_value, input.dtype if dtype is None else dtype)


@rule("full_like")
def _full_like(input: Tensor, fill_value: Any, dtype: DType | None) -> Any:
    return lg.full_like(input, fill_value, dtype)


for _name, _value in {"zeros": 0.0, "empty": 0.0, "ones": 1.0}.items():
    RULES[_name] = partial(_full, fill_value=_value)
    RULES[f"new_{_name}"] = partial(_new_full, fill_value=_value)
    RULES[f"{_name}_like"] = partial(_full_like, fill_value=_value)


@rule("scalar_tensor")
def _scalar(s: Any, dtype: DType | None) -> Any:
    return lg.tensor(s, FLOAT32 if dtype is None else dtype)


@rule("arange")
def _arange(end: Any, dtype: DType | None, start: Any = 0, step: Any = 1) -> Any:
    return lg.arange(start, end, step).astype(common_dtype(start, end, step) if dtype is None else dtype)


@rule("linspace.default")
def _linspace(start: float, end: float, steps: int, dtype: DType | None) -> Any:
    return lg.linspace(start, end, steps).astype(FLOAT32 if dtype is None else dtype)


@rule("eye")
def _eye(n: int, dtype: DType | None, m: int | None = None) -> Any:
    return lg.eye(n, m, dtype=FLOAT32 if dtype is None else dtype)


def _draw(distribution: Any, size: list[int], dtype: DType | None) -> Any:
    return distribution(size=size).astype(FLOAT32 if dtype is None else dtype)


def _draw_like(distribution: Any, input: Tensor, dtype: DType | None) -> Any:
    return distribution(size=input.shape, chunks=input.chunks).astype(input.dtype if dtype is None else dtype)


def _uniform(**options: Any) -> Any:
    return random.uniform(dtype=FLOAT32, **options)  # a float64 might round up to one


for _name, _distribution in {"rand": _uniform, "randn": random.normal}.items():
    RULES[f"{_name}.default"] = partial(_draw, _distribution)
    RULES[f"{_name}_like.default"] = partial(_draw_like, _distribution)


@rule("bernoulli")
def _bernoulli(input: Tensor, generator: Any, p: Any = None) -> Any:
    refuse("a generator of its own", generator)
    return (random.uniform(size=input.shape, chunks=input.chunks) < (input if p is None else p)).astype(input.dtype)
