"""Calls a loader's `transform`, and refuses one that would skip the batch's tensors because of their type."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from locograd._base.errors import ArgumentError, UnsupportedTypeError
from locograd._tensor.tensor import Tensor


def apply_transform(transform: Callable[..., Any], batch: Sequence[Tensor]) -> tuple[Tensor, ...]:
    # An unchanged batch proves nothing: it may be meant, and a skipped call may lie between two that work. So the hook
    # sees each call of a PyTorch module, however it is wrapped. A program that has not imported PyTorch has none.
    torch = sys.modules.get("torch")
    with torch.nn.modules.module.register_module_forward_hook(partial(_check_call, torch)) if torch else nullcontext():
        transformed = transform(*batch)
    if transformed is None:
        raise ArgumentError("DataLoader: transform returned None; it must return the batch's tensors")
    return tuple(transformed) if isinstance(transformed, tuple | list) else (transformed,)


def _check_call(torch: Any, module: Any, inputs: Any, output: Any) -> None:
    """Raise if `module` gave back tensors that are not of its types, though PyTorch's tensors are."""
    if not (types := _transformed_types(module)):
        return

    def is_transformed(value: Any) -> bool:
        return any(isinstance(value, kind) if isinstance(kind, type) else kind(value) for kind in types)

    given, returned = list(_leaves(inputs)), set(map(id, _leaves(output)))
    tensors = [value for value in given if isinstance(value, Tensor)]
    is_skipped = tensors and returned.issuperset(map(id, tensors)) and not any(map(is_transformed, given))
    if is_skipped and is_transformed(torch.empty(0)):
        raise UnsupportedTypeError(
            f"DataLoader: the transform calls {type(module).__name__}, which acts on PyTorch's tensors but not on "
            "locograd's, and would leave the batch unchanged. Write it with locograd's functions instead"
        )


def _transformed_types(module: Any) -> Sequence[Any]:
    """The classes and predicates by which one of torchvision's v2 transforms picks inputs. It passes others through."""
    # Containers such as Compose only inherit the base class's `transform`, and hand everything on to their parts.
    has_own_transform = sum("transform" in vars(kind) for kind in type(module).__mro__) > 1
    if not has_own_transform or type(module).__name__ == "Identity":
        return ()
    types: Sequence[Any] = getattr(module, "types" if hasattr(module, "lambd") else "_transformed_types", ())
    return types


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value
