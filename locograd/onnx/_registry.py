"""The registry of ONNX operators. Each is a function whose parameters are the operator's inputs and attributes.

Positional parameters take the inputs, and parameters take the attributes of their name, so one function serves the
opsets before and after an attribute became an input. An attribute without a parameter is unsupported, never ignored.
A few parameters, such as `padding_idx`, are no attributes of ONNX, whose checker refuses them. `_pytorch` sets those.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from locograd import _functions
from locograd._base.dtypes import DType
from locograd._base.errors import FormatError
from locograd.onnx._types import DTYPES

# A tensor, an array that the client knows, or a list of those. NumPy's functions take the first two alike.
Value: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

LARGEST_FOLDED = 256  # elements of a value that the client works out though no shape needs it
_LARGEST_FOR_SHAPES = 1 << 27


@dataclass(frozen=True)
class Context:
    """Describes one call of an operator. A function receives it if it has a parameter `context`."""

    opset: int
    outputs: tuple[str, ...]  # an output that is not wanted has no name
    inputs: tuple[Value, ...]  # before any was made a tensor
    training: bool
    floats: Mapping[DType, DType]  # what `Module.astype` has made of the file's dtype
    for_a_shape: bool

    def wants(self, output: int) -> bool:
        return any(self.outputs[output : output + 1])

    def dtype(self, code: int) -> DType:
        return self.floats.get(DTYPES[code], DTYPES[code])

    def namespace_for(self, size: int) -> Any:
        """NumPy if a new array of `size` elements is small or a shape needs it; otherwise locograd, which is lazy."""
        if self.for_a_shape and size > _LARGEST_FOR_SHAPES:
            raise FormatError(f"a shape is worked out from {size:,} values, and the limit is {_LARGEST_FOR_SHAPES:,}")
        return np if self.for_a_shape or size <= LARGEST_FOLDED else _functions


@dataclass(frozen=True)
class Operator:
    """An entry of the registry; see `operator`."""

    function: Callable[..., Any]
    inputs: tuple[str, ...]
    variadic: bool
    attributes: frozenset[str]
    static: frozenset[str]
    folds: bool
    since: int

    def is_static(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] in self.static


OPERATORS: dict[str, Operator] = {}


def operator(
    name: str, static: str = "", *, folds: bool = True, since: int = 1, passes_to: Callable[..., Any] = lambda: None
) -> Callable[[Function], Function]:
    """Registers a function as the operator `name`, for opsets from `since` on.

    The inputs named in `static` must be known on the client, and arrive as Python numbers or lists. If the
    function `folds`, it is given NumPy arrays when all of its inputs are known; otherwise always tensors.
    With `passes_to`, its ``**options`` take that other function's keyword-only parameters as attributes too.
    """

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        inputs = tuple(p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD)
        keywords = [*parameters, *inspect.signature(passes_to).parameters.values()]
        attributes = frozenset([*inputs, *(p.name for p in keywords if p.kind == p.KEYWORD_ONLY)])
        variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        OPERATORS[name] = Operator(function, inputs, variadic, attributes, frozenset(static.split()), folds, since)
        return function

    return register


def scalar(value: Any) -> Any:
    """A static input of one element, which exporters give with or without an axis."""
    return np.asarray(value).item()
