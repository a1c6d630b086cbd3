"""`Parameter`, the tensor that a module trains."""

from collections.abc import Iterable
from typing import Any

from locograd._base.dtypes import COMPLEX64, FLOAT32, INT64
from locograd._functions.arranging.queries import iscomplexobj
from locograd._functions.creation import tensor, zeros
from locograd._graph import Node
from locograd._ops.indexing.sparse_rows import sparse_rows, sparse_terms, zero_gradient
from locograd._tensor.placement import LocaleChoice
from locograd._tensor.state import STATE
from locograd._tensor.tensor import Tensor


class Parameter(Tensor):
    """A tensor that is trained and saved with the `Module` that it is assigned to.

    Unlike PyTorch's, it takes any array as `data`, and converts it to float32, or complex64, unless
    `dtype` is given.

    Parameters
    ----------
    chunks : optional
        How to shard it across the locales, in any form that Dask takes. One chunk is replicated on all of them.
    locale : Locale or list of Locale, optional
        Where to pin it.
    """

    __slots__ = ()

    def __init__(
        self,
        data: Any,
        requires_grad: bool = True,
        *,
        dtype: Any = None,
        chunks: Any = None,
        locale: LocaleChoice = None,
    ) -> None:
        if dtype is None:
            dtype = COMPLEX64 if iscomplexobj(data) else FLOAT32
        super().__init__(tensor(data, dtype, chunks=chunks, locale=locale, requires_grad=requires_grad).detach()._node)
        self.requires_grad, self._is_state = requires_grad, True
        if not requires_grad:
            self._point_at(self._node)  # the first step that uses it computes it for good
        STATE[id(self)] = self  # so that even an untrained one is fetched before its cluster closes


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    for parameter in parameters:
        parameter.grad = None if set_to_none or parameter.grad is None else _zeros_for(parameter.grad._node)


def _zeros_for(grad: Node) -> Tensor:
    if not sparse_terms(grad, scaled=True):
        return Tensor(zero_gradient(grad.spec))
    values, rows = zeros((0, grad.shape[1]), grad.dtype), zeros(0, INT64)
    return Tensor(sparse_rows(values._node, rows._node, grad.spec))
