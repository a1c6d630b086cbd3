"""Model parallelism: sharding a module's parameters across locales, and pinning modules to locales."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from locograd._backends.cuda import on_host
from locograd._base.chunks import Chunks, as_chunks
from locograd._base.errors import ArgumentError, ShapeError
from locograd._graph import Node, Spec
from locograd._ops.layout import detach, skip_aliases, with_layout
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._tensor.evaluation import from_array
from locograd._tensor.tensor import Tensor

Placement = tuple[str, ...] | None

_LISTED = 20


def shard(parameters: Mapping[str, Tensor], layouts: Mapping[str, Any]) -> None:
    """Rechunk the parameters whose names match a key of `layouts`. On an error, nothing changes."""
    if not isinstance(layouts, Mapping) or not all(isinstance(pattern, str) for pattern in layouts):
        raise ArgumentError(f"shard takes a dict from parameters' names, or globs, to chunks; not {layouts!r}")
    chosen: dict[Tensor, Chunks] = {}
    for pattern, chunks in layouts.items():
        names = [name for name in parameters if name == pattern or fnmatchcase(name, pattern)]
        if not names:
            listed = ", ".join(list(parameters)[:_LISTED]) + ", ..." * (len(parameters) > _LISTED)
            raise ArgumentError(f"shard: {pattern!r} matches no parameter. There are: {listed or 'none'}")
        for name in names:
            parameter = parameters[name]
            try:
                chosen[parameter] = as_chunks(chunks, parameter.shape, parameter.dtype)
            except (ShapeError, IndexError) as error:
                raise ShapeError(f"shard: {name}, of shape {parameter.shape}, cannot be chunked so: {error}") from None
    for parameter, splits in chosen.items():
        _lay_out(parameter, splits, parameter._node.spec.locales)


def pin(tensors: Iterable[Tensor], placement: Placement) -> None:
    for tensor in tensors:
        _lay_out(tensor, tensor.chunks, placement)


def _lay_out(tensor: Tensor, chunks: Chunks, placement: Placement) -> None:
    spec = Spec.of(tensor.shape, tensor.dtype, chunks, placement)
    if spec is not tensor._node.spec:
        tensor._point_at(_rechunk(detach(tensor._node), spec))
        tensor.grad = tensor.grad


def _rechunk(node: Node, spec: Spec) -> Node:
    value = skip_aliases(node).payload
    if isinstance(value, DistributedArray) and len(arrays := value.arrays or {}) == 1:
        return from_array(on_host(next(iter(arrays.values()))), spec)  # or each locale would be sent all of it
    return with_layout(node, spec.chunks, spec.locales)


def placement_of(attributes: Mapping[str, Any], fallback: Placement) -> Placement:
    """The locales that a module runs on: those that its own state is pinned to, if they all agree."""
    placements = {
        value._node.spec.locales for value in attributes.values() if isinstance(value, Tensor) and value._is_state
    }
    pinned = placements - {None}
    return fallback if not placements else pinned.pop() if len(pinned) == 1 else None


def move_inputs(value: Any, placement: Placement) -> Any:
    """Move the tensors in a module's arguments to its locales. Otherwise larger inputs would draw the weights away."""
    if isinstance(value, Tensor):
        return (
            value
            if value._node.spec.locales == placement
            else Tensor(with_layout(value._node, value.chunks, placement))
        )
    if type(value) in (tuple, list):
        return type(value)(move_inputs(item, placement) for item in value)
    if type(value) is dict:
        return {name: move_inputs(item, placement) for name, item in value.items()}
    return value
