"""What has been changed on a model since its run began, beside its tensors' values, for a checkpoint to keep."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from locograd._train.journal import is_plain
from locograd._train.run import Run
from locograd.nn import Module


class Adjustments:
    """Frozen weights, and plain attributes such as a dropout's `p`.

    Only what differs from the beginning is kept, so that an option edited in the script takes effect on resuming.
    """

    def __init__(self, run: Run) -> None:
        self._first = _values(run)

    def made_to(self, run: Run) -> dict[str, Any]:
        first = self._first
        return {key: value for key, value in _values(run).items() if key not in first or first[key] != value}

    @staticmethod
    def repeat(run: Run, made: Mapping[str, Any]) -> None:
        owners = dict(_owners(run))
        for key, value in made.items():
            owner, _, name = key.rpartition(":")
            if owner in owners:
                setattr(owners[owner], name, value)


def _owners(run: Run) -> Iterator[tuple[str, Any]]:
    for role in ("model", "loss"):
        if isinstance(root := getattr(run, role, None), Module):
            for name, owner in (*root.named_modules(), *root.named_parameters()):
                yield f"{role}.{name}", owner


def _values(run: Run) -> dict[str, Any]:
    return {
        f"{key}:{name}": value.item() if isinstance(value, np.generic) else value
        for key, owner in _owners(run)
        for name, value in (
            vars(owner) if isinstance(owner, Module) else {"requires_grad": owner.requires_grad}
        ).items()
        if is_plain(value) and not name.startswith("_")
    }
