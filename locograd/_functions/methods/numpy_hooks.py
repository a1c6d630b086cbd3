"""NumPy's `__array_ufunc__` and `__array_function__`: ``np.exp(t)`` stays lazy and differentiable, or raises."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import wraps
from inspect import unwrap
from typing import Any

import numpy as np

from locograd._base.errors import UnsupportedTypeError
from locograd._base.scipy_callers import is_called_by_optimizer
from locograd._functions import nan_reductions, reductions, shifting
from locograd._functions.arranging.searching import nonzero
from locograd._functions.dispatch.registry import NUMPY_FUNCTIONS, SCIPY_UFUNCS
from locograd._functions.dispatch.torch_keywords import TORCH_KEYWORDS, parameters_of, translate_keywords
from locograd._tensor.tensor import Tensor, node_of

NUMPY_FUNCTIONS[np.lib.stride_tricks.sliding_window_view] = unwrap(shifting.sliding_window_view)
# These read only shapes and dtypes, so NumPy's own can answer from arrays that hold no data.
_QUERIES = frozenset({np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj})
# By these, `scipy.optimize` takes in what the function that it minimises gives.
_CONVERSIONS = frozenset({np.atleast_1d, np.atleast_2d})
_UFUNC_MODULES = ("scipy.special", "scipy.special._ufuncs", "numpy._core.umath")
_UFUNC_METHODS: dict[tuple[np.ufunc, str], Callable[..., Tensor]] = {
    (np.add, "reduce"): reductions.sum,
    (np.multiply, "reduce"): reductions.prod,
    (np.maximum, "reduce"): reductions.max,
    (np.minimum, "reduce"): reductions.min,
    (np.fmax, "reduce"): nan_reductions.nanmax,
    (np.fmin, "reduce"): nan_reductions.nanmin,
    (np.logical_and, "reduce"): reductions.all,
    (np.logical_or, "reduce"): reductions.any,
    (np.logaddexp, "reduce"): reductions.logsumexp,
    (np.add, "accumulate"): reductions.cumsum,
    (np.multiply, "accumulate"): reductions.cumprod,
}
# Keywords that change nothing, for the functions whose defaults NumPy does not publish.
_IDLE: dict[str, Any] = {"out": None, "dtype": None, "where": True, "casting": "same_kind", "order": "K", "subok": True}


def _namesake(ufunc: np.ufunc) -> Callable[..., Any] | None:
    """Ours for SciPy's ufuncs and the one behind ``ndarray.clip``. A user's own may mean anything by such a name."""
    name = ufunc.__name__
    if not any(getattr(sys.modules.get(module), name, None) is ufunc for module in _UFUNC_MODULES):
        return None
    return SCIPY_UFUNCS.get(name) or NUMPY_FUNCTIONS.get(vars(np).get(name))


def array_ufunc_hook(_: Any, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
    if any(hasattr(operand, "dims") for operand in inputs):
        return NotImplemented  # xarray unwraps its objects and calls again
    name = ufunc.__name__
    call = name + f".{method}" * (method != "__call__")
    if reduction := _UFUNC_METHODS.get((ufunc, method)):
        return _call(call, unwrap(reduction), inputs, {"axis": 0, **options}, {})
    function = NUMPY_FUNCTIONS.get(ufunc) or _namesake(ufunc)
    if function is None or method not in ("__call__", "outer"):
        raise _unsupported(call)
    if method == "outer":
        first, second = (Tensor(node_of(operand)) for operand in inputs)
        inputs = (first.reshape(first.shape + (1,) * second.ndim), second)
    return _call(call, function, inputs, options, {})


def array_function_hook(_: Any, function: Any, types: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if function in _QUERIES:
        return function(*map(_without_data, arguments), **{key: _without_data(x) for key, x in options.items()})
    if function in _CONVERSIONS and is_called_by_optimizer():
        return function(*map(np.asarray, arguments))
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    if function is np.where and len(arguments) == 1:
        return nonzero(*arguments)
    if function not in NUMPY_FUNCTIONS:
        raise _unsupported(name)
    return _call(name, NUMPY_FUNCTIONS[function], arguments, options, parameters_of(function))


def as_ndarray_method(public: Any) -> Callable[..., Tensor]:
    """A method that calls a function, and also takes ndarray's arguments that change nothing, such as ``out=None``."""
    function, name, takes = unwrap(public), public.__name__, parameters_of(unwrap(public))
    keywords = takes.keys() & {"axis", "keepdims"}
    most = sum(parameter.kind <= parameter.POSITIONAL_OR_KEYWORD for parameter in takes.values())

    @wraps(function, assigned=())  # for its signature
    def method(*arguments: Any, **options: Any) -> Any:
        if options and not TORCH_KEYWORDS.isdisjoint(options):
            options = translate_keywords(name, options, takes)
        if len(arguments) <= most and options.keys() <= keywords:
            return function(*arguments, **options)
        return _call(name, function, arguments, options, parameters_of(getattr(np, name)))

    method.__doc__ = f"Call `locograd.{name}` on this tensor."
    return method


def _without_data(value: Any) -> Any:
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if isinstance(value, Tensor) else value


def _call(
    call: str,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    numpys: Mapping[str, inspect.Parameter],
) -> Any:
    """Calls `function` with arguments meant for NumPy's parameters `numpys`. Those that it lacks must be defaults."""
    ours = parameters_of(function)
    kinds = [parameter.kind for parameter in ours.values()]
    most = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    if inspect.Parameter.VAR_POSITIONAL not in kinds and most < len(arguments) <= len(numpys):
        arguments, options = arguments[:most], dict(list(zip(numpys, arguments, strict=False))[most:], **options)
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
