"""Computing, persisting and explaining several tensors at once."""

from typing import Any

from locograd._evaluation import evaluate, persisted
from locograd._plan.explain import Explanation, explanation_of
from locograd._runtime.dispatch import prepare
from locograd._tensor import Tensor, node_of


def compute(*tensors: Tensor) -> tuple[Any, ...]:
    """The values of `tensors` as NumPy arrays, from one run, so that shared work is done once."""
    return tuple(evaluate([node_of(tensor) for tensor in tensors])[0])


def persist(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Equal tensors, computed in one run and held on their locales."""
    return tuple(map(Tensor, persisted([node_of(tensor) for tensor in tensors])))


def explain(*tensors: Tensor) -> Explanation:
    """How `tensors` would be computed on the current cluster. Nothing is computed.

    Returns
    -------
    Explanation
        Prints as a summary. Its fields are `stages`, `locales`, `tasks`, `bytes_moved` (between locales),
        `peak_memory` (an estimate for the fullest locale, in bytes) and `gathers` (the ops that need a cut
        axis in one chunk).
    """
    return explanation_of(prepare([node_of(tensor) for tensor in tensors])[0].plan)
