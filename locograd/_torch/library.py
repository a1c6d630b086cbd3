"""Imports PyTorch, when a module is to be read."""

from typing import Any

from locograd._base.extras import require


def pytorch(module: str = "torch") -> Any:
    return require(module, "torch", "from_torch")


def is_tensor(value: Any) -> bool:
    return isinstance(value, pytorch().Tensor)


def tensors_in(tree: Any) -> list[Any]:
    return list(filter(is_tensor, pytorch("torch.utils._pytree").tree_leaves(tree)))


def map_tensors(function: Any, tree: Any) -> Any:
    return pytorch("torch.utils._pytree").tree_map_only(pytorch().Tensor, function, tree)
