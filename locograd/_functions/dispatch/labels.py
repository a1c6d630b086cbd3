"""Rules for calling a function on xarray's objects: how the arguments are aligned, and which labels the result has."""

import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from locograd._base.chunks import Shape, as_axes, as_axis
from locograd._base.errors import ShapeError
from locograd._functions.dispatch.torch_keywords import TORCH_KEYWORDS, parameters_of, translate_keywords
from locograd._graph.node import from_one_line
from locograd._tensor.labels import BY_POSITION, align_to, is_dataset, is_labelled, labels_along, with_most_dims
from locograd._tensor.tensor import Tensor, shape_of

Function = TypeVar("Function", bound=Callable[..., Any])
# Calls a function with arguments of which some are labelled.
Rule: TypeAlias = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def labelled_among(values: Iterable[Any]) -> list[Any]:
    """Those of `values` that are labelled, and those in lists of arrays, as `stack` takes."""
    found = []
    for value in values:
        if type(value) is Tensor:
            continue
        if is_labelled(value):
            found.append(value)
        elif isinstance(value, (list, tuple)) and any(hasattr(kind, "dims") for kind in set(map(type, value))):
            found += filter(is_labelled, value)
    return found


def labelled_like(model: Any, value: Any) -> Any:
    return model.copy(data=value, deep=False) if is_labelled(model) else value


def without_dims(model: Any, dims: Sequence[Any], value: Tensor, keepdims: bool = False) -> Any:
    """`value`, with the labels that `model` has along its other dimensions."""
    return model.reduce(lambda *_, **__: value, dim=dims, keepdims=keepdims)


def _align_for_broadcast(name: str, value: Any, model: Any) -> Any:
    """`align_to`, with an axis of length one for each dimension that it lacks."""
    value = align_to(name, value, model)
    if not is_labelled(value) or not value.dims or value.dims == model.dims:
        return value
    return value.data[tuple(slice(None) if dim in value.dims else None for dim in model.dims)]


def _widens(plain: Shape, labelled: Shape) -> bool:
    return len(plain) > len(labelled) or any(m == 1 != n for n, m in zip(plain[::-1], labelled[::-1], strict=False))


# The rules. A result without dimensions has no labels to keep, and so is a tensor.


def broadcasting(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Aligns and broadcasts as xarray's arithmetic does."""
    xarray, given = sys.modules["xarray"], [*arguments, *options.values()]
    places = [place for place, value in enumerate(given) if is_labelled(value)]

    def on_data(*arrays: Any) -> Any:
        values = list((dict(enumerate(given)) | dict(zip(places, arrays, strict=True))).values())
        return function(*values[: len(arguments)], **dict(zip(options, values[len(arguments) :], strict=True)))

    if not any(is_dataset(given[place]) or given[place].dims for place in places):
        return function(*arguments, **options)
    if not any(is_dataset(given[place]) for place in places):
        shape = tuple({dim: n for place in places for dim, n in given[place].sizes.items()}.values())
        if any(_widens(shape_of(value), shape) for value in given if isinstance(value, Tensor | np.ndarray | list)):
            return _aligned_call(function, arguments, options)[0]  # what it adds has no labels
    join = xarray.get_options()["arithmetic_join"]
    return xarray.apply_ufunc(on_data, *(given[place] for place in places), join=join, dask="allowed")


def _aligned_call(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
    name, model = function.__name__, with_most_dims([*arguments, *options.values()])
    laid = {key: _align_for_broadcast(name, value, model) for key, value in options.items()}
    return function(*(_align_for_broadcast(name, value, model) for value in arguments), **laid), model


def same_shape(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Arguments are aligned by name and must have the same labels, which a result of their shape keeps."""
    result, model = _aligned_call(function, arguments, options)
    return labelled_like(model, result) if result.ndim and result.shape == getattr(model, "shape", None) else result


def paired(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The arrays among the positional arguments must have the same labels. The result has none."""
    model = with_most_dims(arguments)
    return function(*(_align_for_broadcast(function.__name__, value, model) for value in arguments), **options)


def reduction(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Like `same_shape`, for a function with `axis` and `keepdims`. The result keeps the labels of the other axes."""
    call = inspect.signature(function).bind(*arguments, **options)
    given = call.arguments
    array, axis = next(iter(given.values())), given.get("axis")
    if is_labelled(array) and np.asarray(axis).dtype.kind == "U":
        given["axis"] = array.get_axis_num(axis)
    result, model = _aligned_call(function, call.args, call.kwargs)
    if not result.ndim or not is_labelled(array):
        return result
    axes, keepdims = as_axes(given.get("axis"), model.ndim), given.get("keepdims", False)
    return without_dims(model, [model.dims[i] for i in axes], result.squeeze(axes) if keepdims else result, keepdims)


def concatenation(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Aligns a list of arrays, whose labels may differ along the axis that grows. The result has none."""
    call = inspect.signature(function).bind(*arguments, **options)
    name, key = function.__name__, next(iter(call.arguments))
    arrays = call.arguments[key]
    if isinstance(arrays, list | tuple) and (model := with_most_dims(arrays)) is not None and not is_dataset(model):
        axis = {
            "concatenate": call.arguments.get("axis", 0),
            "hstack": int(model.ndim > 1) if model.ndim else None,
            "vstack": 0 if model.ndim > 1 else None,
        }.get(name)
        free = None if axis is None else model.dims[as_axis(axis, model.ndim)]
        call.arguments[key] = [align_to(name, array, model, free) for array in arrays]
    return function(*call.args, **call.kwargs)


def positional(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The function says which axes meet, so nothing is moved; but labels that disagree are refused."""
    check_agreement(function.__name__, [*arguments, *options.values()])
    return function(*arguments, **options)


def check_agreement(name: str, values: Iterable[Any]) -> None:
    seen: dict[tuple[Any, int], Any] = {}
    for value in labelled_among(values):
        for dim in value.sizes:
            index = labels_along(value, dim)
            if index is not None and not seen.setdefault((dim, len(index)), index).equals(index):
                raise ShapeError(
                    f"{name} pairs elements by position, but the arrays' labels along {dim!r} differ; put them in "
                    f"one order with xr.align, {BY_POSITION}"
                )


def by_label(rule: Rule, *, one_line: bool = True) -> Callable[[Function], Function]:
    """Makes a function of tensors follow `rule` when it is given labelled arrays, and take `dim` for its `axis`.

    With `one_line`, the user's line is searched for once, and not for each op. That is wrong if it calls users' code.
    """

    def decorate(function: Function) -> Function:
        takes = parameters_of(function)

        @wraps(function)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            if options and "axis" in takes and not TORCH_KEYWORDS.isdisjoint(options):
                options = translate_keywords(function.__name__, options, takes)
            if "xarray" in sys.modules and labelled_among((*arguments, *options.values())):
                return rule(function, arguments, options)
            return from_one_line(function, *arguments, **options) if one_line else function(*arguments, **options)

        return cast(Function, wrapper)

    return decorate
