"""Detects layers that only a plain list or dict holds, which would be neither trained, saved nor put in eval mode."""

import inspect
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakValueDictionary

from locograd._base.errors import UnsupportedTypeError
from locograd.nn._parameter import Parameter

_PLAIN = (tuple, list, dict, set, frozenset, deque)
_SEARCHED: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by id, since a module may define equality


def refuse_unregistered(
    tree: Sequence[tuple[str, Any]], base: type, *, each_step: bool = False, state: bool = True
) -> None:
    """Raise if a plain container in these modules holds another that follows the mode, or `state` that they lack.

    `base` is the class `Module`. A module may keep a vocabulary or a growing history. So a walk that may be made at
    `each_step` searches everything only the first time, and then just the containers that start or end with a layer.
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
        for layer in _layers_in(container, base, registered):
            if harm := _harm(layer, base, registered, state):
                raise UnsupportedTypeError(
                    f"{f'{path}.{name}' if path else name} is a plain {type(container).__name__}, so the "
                    f"{type(layer).__name__} in it would {harm}; use nn.ModuleList, nn.ModuleDict or "
                    "nn.ParameterList. To leave it out on purpose, hold it in a types.SimpleNamespace"
                )
    if searches_all and state:
        _SEARCHED[id(root)] = root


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


def _layers_in(container: Any, base: type, registered: set[int]) -> Iterator[Any]:
    pending, seen = [container], {id(container)}
    while pending:
        items = pending.pop()
        items = items.values() if isinstance(items, dict) else items
        if kinds := {kind for kind in set(map(type, items)) if issubclass(kind, (*_PLAIN, Parameter, base))}:
            for item in items:
                if type(item) in kinds and id(item) not in seen and id(item) not in registered:
                    seen.add(id(item))
                    if isinstance(item, (Parameter, base)):
                        yield item
                        pending.append([] if isinstance(item, Parameter) else vars(item))
                    else:
                        pending.append(item)


def _harm(layer: Any, base: type, registered: set[int], state: bool) -> str | None:
    """What would go wrong if this layer, apart from those within it, stayed unregistered. None if nothing."""
    tensors = [layer] if isinstance(layer, Parameter) else [*layer.parameters(False), *layer.buffers(False)]
    if state and any(id(tensor) not in registered for tensor in tensors):
        return "be neither trained nor saved"
    return "not follow train() and eval()" if _reads_mode(type(layer), base) else None


def _reads_mode(kind: type, base: type) -> bool:
    """Whether a class reads `training`, as dropout does. An activation or a loss is harmless in a list."""
    own = (parent for parent in kind.__mro__ if parent not in (base, object))
    methods = (inspect.unwrap(value) for parent in own for value in vars(parent).values() if inspect.isfunction(value))
    return any("training" in method.__code__.co_names for method in methods if inspect.isfunction(method))
