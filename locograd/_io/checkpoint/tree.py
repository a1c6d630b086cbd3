"""Converts nested state to strict JSON and back.

Every JSON object is a tag with one key, such as ``{"tensor": name}``, so no value of the user's can pass for one.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from locograd._base.dtypes import as_dtype
from locograd._base.errors import ArgumentError, UnsupportedTypeError
from locograd._io.common.nesting import MAX_DEPTH, TOO_DEEP
from locograd._tensor.tensor import Tensor, node_of

Keys: TypeAlias = tuple[Any, ...]  # the path from the top of a state to one of its values

_LONG_LIST = 1024  # numbers, from which on a list is stored as an array


def label_of(keys: Keys) -> str:
    return "state" + "".join(f"[{key!r}]" for key in keys)


def encode_tree(value: Any, store: Callable[[Any, Keys], str], keys: Keys = ()) -> Any:
    """`value` as JSON data. `store` is called with each tensor or NumPy array, and returns its stored name."""
    if len(keys) > MAX_DEPTH:
        raise ArgumentError(f"the state cannot be saved: it contains itself, or {TOO_DEEP}")
    if isinstance(value, np.generic) and not isinstance(value, str):
        return {"scalar": [_storable_array(value, keys).dtype.name, encode_tree(value.item(), store, keys)]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, complex):
        return {"complex": [str(value.real), str(value.imag)]}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Tensor):
        return {"tensor": store(value, keys)}
    if isinstance(value, np.ndarray):
        return {"array": store(_storable_array(value, keys), keys)}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {"dict": {key: encode_tree(item, store, (*keys, key)) for key, item in value.items()}}
        return {
            "items": [[_encode_key(key, keys), encode_tree(item, store, (*keys, key))] for key, item in value.items()]
        }
    if isinstance(value, list) and (numbers := _as_numbers(value)) is not None:
        return {"list": store(numbers, keys)}
    if isinstance(value, list | tuple):
        items = [encode_tree(item, store, (*keys, index)) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if hasattr(value, "__array__") and hasattr(value, "shape") and not hasattr(value, "columns"):
        return {"tensor": store(Tensor(node_of(value)), keys)}
    advice = "save its state_dict()" if hasattr(value, "state_dict") else "checkpoints hold no pickle"
    raise UnsupportedTypeError(
        f"{label_of(keys)} is a {type(value).__name__}, which cannot be saved; {advice}. "
        "Use dicts, lists and tuples of tensors, arrays, numbers, strings and None"
    )


def decode_tree(value: Any, fetch: Callable[[str, str, Keys], Any], keys: Keys = ()) -> Any:
    """The inverse of `encode_tree`. ``fetch("tensor" or "array", name, keys)`` loads a stored array."""
    if isinstance(value, list):
        return [decode_tree(item, fetch, (*keys, index)) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    [(tag, content)] = value.items()
    match tag:
        case "dict":
            return {key: decode_tree(item, fetch, (*keys, key)) for key, item in content.items()}
        case "items":
            pairs = ((decode_tree(key, fetch), item) for key, item in content)
            return {key: decode_tree(item, fetch, (*keys, key)) for key, item in pairs}
        case "tuple":
            return tuple(decode_tree(content, fetch, keys))
        case "float":
            return float(content)
        case "complex":
            return complex(*map(float, content))
        case "scalar":
            return as_dtype(content[0]).type(decode_tree(content[1], fetch))
        case "tensor" | "array":
            return fetch(tag, content, keys)
        case "list":
            if (numbers := fetch("array", content, keys)).ndim != 1:
                raise ValueError(f"the list {content} has shape {numbers.shape}")
            return numbers.tolist()
    raise ValueError(f"unknown tag {tag!r}")


def _encode_key(key: Any, keys: Keys) -> Any:
    def refuse(*_: Any) -> str:
        raise UnsupportedTypeError(f"{label_of(keys)} has a tensor for a key; use a name or a number")

    return encode_tree(key, refuse, (*keys, key))


def _storable_array(array: Any, keys: Keys) -> Any:
    if isinstance(array, np.ma.MaskedArray):
        raise UnsupportedTypeError(f"{label_of(keys)} is a masked array; save its data and its mask apart")
    try:
        return array.astype(as_dtype(array.dtype), copy=False)
    except UnsupportedTypeError as error:
        raise UnsupportedTypeError(f"{label_of(keys)} cannot be saved: {error}") from None


def _as_numbers(items: list[Any]) -> Any:
    """A long list of Python floats, or of ints, as an array that gives the same list back."""
    if len(items) < _LONG_LIST or (kinds := set(map(type, items))) not in ({float}, {int}):
        return None
    try:
        return np.array(items, np.float64 if kinds == {float} else np.int64)
    except OverflowError:
        return None
