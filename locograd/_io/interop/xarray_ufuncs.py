"""Calls the function of `xarray.apply_ufunc` on tensors. It is recorded on placeholders, so it can load nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from locograd._autodiff.custom import with_loops_noted
from locograd._autodiff.guards import call_user_function
from locograd._autodiff.tracing import trace
from locograd._base.errors import GradientError, UnsupportedTypeError
from locograd._functions.arranging.operands import as_tensor
from locograd._graph import Node
from locograd._tensor.tensor import Tensor, node_of
from locograd._transforms.vectorizing import vmap


def recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which raises if it asks for the values of the tensors that it is given."""

    def call(*arguments: Any) -> Any:
        nodes, results = [x._node for x in arguments if isinstance(x, Tensor)], []

        def on_placeholders(*placeholders: Node) -> list[Node]:
            own = map(Tensor, placeholders)
            result = call_user_function(function, *(next(own) if isinstance(x, Tensor) else x for x in arguments))
            results.append(result)
            return [node_of(each) for each in (result if isinstance(result, tuple) else [result])]

        try:
            traced = trace(on_placeholders, [node.spec for node in nodes])
        except (GradientError, UnsupportedTypeError) as error:
            raise UnsupportedTypeError(
                f"apply_ufunc: the function cannot be recorded on tensors ({error}). Write it with functions that "
                "locograd has, or as an lg.NumPyOp; if no gradient is needed, call lg.to_xarray first"
            ) from error
        tensors = tuple(map(Tensor, with_loops_noted(traced.body, [*nodes, *traced.captured])))
        return tensors if isinstance(results[0], tuple) else tensors[0]

    return call


def vectorized(function: Callable[..., Any], core_ndims: Sequence[int], dtypes: Sequence[Any] | None) -> Any:
    """Like `numpy.vectorize`: `function` sees only the last `core_ndims` axes of its arguments."""

    def call(*arguments: Any) -> Any:
        loops = [np.ndim(x) - core for x, core in zip(arguments, core_ndims, strict=True)]
        if not any(loops):
            result = function(*arguments)
            results = result if isinstance(result, tuple) else (result,)
            if dtypes is not None:
                results = tuple(as_tensor(x).astype(dtype) for x, dtype in zip(results, dtypes, strict=True))
            return results if isinstance(result, tuple) else results[0]
        leading = {i: as_tensor(x) for i, x in enumerate(arguments) if loops[i] == max(loops)}
        mapped = {i: x for i, x in leading.items() if len(x) != 1} or leading
        shared = [leading[i][0] if i in leading else x for i, x in enumerate(arguments) if i not in mapped]

        def on_rows(*rows: Tensor) -> Any:
            sources = iter(shared), iter(rows)
            return call(*(next(sources[i in mapped]) for i in range(len(arguments))))

        return vmap(on_rows)(*mapped.values())

    return call
