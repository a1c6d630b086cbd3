"""What a forward pass may change besides the parameters, so that a failed step can be undone."""

import copy
from collections.abc import Sequence

from locograd._tensor import Tensor
from locograd.metrics import Metric
from locograd.nn import Module


class Snapshot:
    def __init__(self, model: Module, metrics: Sequence[Metric]) -> None:
        owners = [(module, module._buffer_names) for module in model.modules() if module._buffer_names]
        self._values = [
            (owner, name, value if isinstance(value, Tensor) else copy.copy(value), getattr(value, "_node", None))
            for owner, names in [*owners, *((metric, vars(metric)) for metric in metrics)]
            for name in names
            for value in [getattr(owner, name)]
        ]

    def restore(self) -> None:
        for owner, name, value, node in self._values:
            vars(owner)[name] = value
            if node is not None:
                value._node = node
