"""Finding layers that only a plain list or dict holds, which would be neither trained, saved nor put in eval mode."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from locograd._base.errors import UnsupportedTypeError
from locograd.nn._parameter import Parameter

if TYPE_CHECKING:
    from locograd.nn._module import Module

_PLAIN = (tuple, list, dict, set, frozenset, deque)
_SEARCHED: WeakValueDictionary[int, Module] = WeakValueDictionary()  # by id, since a module may define equality


def refuse_unregistered(tree: Sequence[tuple[str, Module]], *, each_step: bool = False, state: bool = True) -> None:
    """Raise if a plain container in these modules holds another that follows the mode, or `state` that they lack.

    A module may keep a vocabulary or a growing history. So a walk that may be made at `each_step` searches
    everything only the first time, and then just the containers that start or end with a layer.
    """
    root = tree[0][1]
    searches_all = not each_step or id(root) not in _SEARCHED
    suspects = [
        (path, name, value)
        for path, module in tree
        for name, value in vars(module).items()
        if isinstance(value, _PLAIN) and (searches_all or _has_layer_at_an_end(value))
    ]
    owned = (own for _, module in tree for own in vars(module).values() if not isinstance(own, _PLAIN))
    registered = {id(root), *map(id, owned)} if suspects else set()
    for path, name, container in suspects:
        for layer in _layers_in(container, registered):
            if harm := _harm(layer, registered, state):
                raise UnsupportedTypeError(
                    f"{f'{path}.{name}' if path else name} is a plain {type(container).__name__}, so the "
                    f"{type(layer).__name__} in it would {harm}; use nn.ModuleList, nn.ModuleDict or "
                    "nn.ParameterList. To leave it out on purpose, hold it in a types.SimpleNamespace"
                )
    if searches_all and state:
        _SEARCHED[id(root)] = root


def _is_layer(kind: type) -> bool:
    return issubclass(kind, Parameter) or hasattr(kind, "_named_tensors")


def _has_layer_at_an_end(container: Any, depth: int = 3) -> bool:
    """A function counts, as it may stand before or after a layer."""
    items = container.values() if isinstance(container, dict) else container
    if not items:
        return False
    first = next(iter(items))
    for item in (first, first if isinstance(items, (set, frozenset)) else next(reversed(items))):
        if type(item) is int:  # most are a layer's sizes
            continue
        if callable(item) or isinstance(item, Parameter):
            return True
        if depth and isinstance(item, _PLAIN) and _has_layer_at_an_end(item, depth - 1):
            return True
    return False


def _layers_in(container: Any, registered: set[int]) -> Iterator[Any]:
    pending, seen = [container], {id(container)}
    while pending:
        items = pending.pop()
        items = items.values() if isinstance(items, dict) else items
        if kinds := {kind for kind in set(map(type, items)) if issubclass(kind, _PLAIN) or _is_layer(kind)}:
            for item in items:
                if type(item) in kinds and id(item) not in seen and id(item) not in registered:
                    seen.add(id(item))
                    if _is_layer(type(item)):
                        yield item
                        pending.append([] if isinstance(item, Parameter) else vars(item))
                    else:
                        pending.append(item)


def _harm(layer: Any, registered: set[int], state: bool) -> str | None:
    """What leaving out this layer, apart from those within it, would do."""
    tensors = [layer] if isinstance(layer, Parameter) else [*layer.parameters(False), *layer.buffers(False)]
    if state and any(id(tensor) not in registered for tensor in tensors):
        return "be neither trained nor saved"
    return "not follow train() and eval()" if _reads_mode(type(layer)) else None


def _reads_mode(kind: type) -> bool:
    """Dropout does. An activation or a loss does not, and so is harmless in a list."""
    own = (base for base in kind.__mro__[:-1] if "_named_tensors" not in vars(base))  # neither object nor Module
    methods = (inspect.unwrap(value) for base in own for value in vars(base).values() if inspect.isfunction(value))
    return any("training" in method.__code__.co_names for method in methods if inspect.isfunction(method))
