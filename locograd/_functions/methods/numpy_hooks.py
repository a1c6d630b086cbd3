"""``np.exp(t)`` and the like either stay lazy and differentiable, or raise."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from locograd._base.errors import UnsupportedTypeError
from locograd._functions.dispatch.registry import LIKE_NUMPY, registered
from locograd._functions.dispatch.torch_keywords import TORCH_KEYWORDS, translate_keywords
from locograd._tensor.methods import FUNCTIONS
from locograd._tensor.tensor import Tensor, node_of

# These read only shapes and dtypes, so NumPy's own can answer from stand-ins that hold no data.
_QUERIES = frozenset({"shape", "ndim", "size", "result_type", "can_cast", "iscomplexobj", "isrealobj"})
_OTHER_NAMES = {
    "amax": "max",
    "amin": "min",
    "around": "round",
    "degrees": "rad2deg",
    "radians": "deg2rad",
    "empty_like": "zeros_like",
    "lib.stride_tricks.sliding_window_view": "sliding_window_view",
}
_FOLDS = {
    "reduce": {
        "add": "sum",
        "multiply": "prod",
        "maximum": "max",
        "minimum": "min",
        "fmax": "nanmax",
        "fmin": "nanmin",
        "logical_and": "all",
        "logical_or": "any",
        "logaddexp": "logsumexp",
    },
    "accumulate": {"add": "cumsum", "multiply": "cumprod"},
}
# Keywords that change nothing, for the functions whose defaults NumPy does not publish.
_IDLE: dict[str, Any] = {"out": None, "dtype": None, "where": True, "casting": "same_kind", "order": "K", "subok": True}


@registered
def numpy_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if any(hasattr(operand, "dims") for operand in inputs):
        return NotImplemented  # xarray unwraps its objects and calls again
    name = ufunc.__name__
    call = name + f".{method}" * (method != "__call__")
    if name in _FOLDS.get(method, ()):
        return _called(call, FUNCTIONS[_FOLDS[method][name]], inputs, {"axis": 0, **options}, {})
    function = LIKE_NUMPY.get(_OTHER_NAMES.get(name, name))
    if function is None or method not in ("__call__", "outer"):
        raise _unsupported(call)
    if method == "outer":
        first, second = (Tensor(node_of(operand)) for operand in inputs)
        inputs = (first.reshape(first.shape + (1,) * second.ndim), second)
    return _called(call, function, inputs, options, {})


@registered
def numpy_function(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    if name in _QUERIES:
        return function(*map(_stand_in, arguments), **{key: _stand_in(value) for key, value in options.items()})
    ours = FUNCTIONS.get(name) if name.startswith("linalg.") else LIKE_NUMPY.get(_OTHER_NAMES.get(name, name))
    if ours is None or (name == "where" and len(arguments) == 1):
        raise _unsupported(name)
    return _called(name, ours, arguments, options, _parameters(function))


@registered
def numpy_method(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Code written for arrays passes their methods such arguments as ``out=None``."""
    if options and not TORCH_KEYWORDS.isdisjoint(options):
        options = translate_keywords(name, options, _parameters(FUNCTIONS[name]))
    if len(arguments) <= 2 and options.keys() <= {"axis", "keepdims"} <= _parameters(FUNCTIONS[name]).keys():
        return FUNCTIONS[name](*arguments, **options)
    return _called(name, FUNCTIONS[name], arguments, options, _parameters(getattr(np, name)))


def _stand_in(value: Any) -> Any:
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if isinstance(value, Tensor) else value


@cache
def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # written in C
        return {}


def _called(
    call: str,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    numpys: Mapping[str, inspect.Parameter],
) -> Any:
    """Calls `function` with NumPy's arguments. Those that it lacks must have their default values."""
    ours = _parameters(function)
    kinds = [parameter.kind for parameter in ours.values()]
    room = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    if inspect.Parameter.VAR_POSITIONAL not in kinds and room < len(arguments) <= len(numpys):
        arguments, options = arguments[:room], dict(list(zip(numpys, arguments, strict=False))[room:], **options)
    kept = {}
    for key, value in options.items():
        defaults = [*([numpys[key].default] if key in numpys else []), *([_IDLE[key]] if key in _IDLE else [])]
        is_default = any(value is default or (isinstance(value, str) and value == default) for default in defaults)
        if key in ours and value is not np._NoValue:
            kept[key] = value
        elif is_default:
            continue
        elif inspect.Parameter.VAR_KEYWORD in kinds and key not in numpys:
            kept[key] = value
        elif numpys and key not in numpys and key not in _IDLE and not _takes_any(numpys):
            raise UnsupportedTypeError(f"{call} takes no {key}; its arguments are {', '.join(list(ours)[1:])}")
        else:
            raise _unsupported(f"{call} with {key}")
    return function(*arguments, **kept)


def _takes_any(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters.values())


def _unsupported(call: str) -> UnsupportedTypeError:
    return UnsupportedTypeError(
        f"locograd has no differentiable np.{call}. To leave autograd and use NumPy's, call compute() first"
    )
