"""An op that stands for a formula of plainer ops, like StableHLO's composite. The planner puts those in its place.

A training step is recorded anew each time, and the client pays for each node, while the planner's work is cached.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from locograd._backends.namespace import Array, Namespace
from locograd._graph import Node, Op, Signature, Spec, recording
from locograd._graph.reference import evaluate_whole
from locograd._ops.sources import input_node


@dataclass(frozen=True)
class Composite(Op):
    """``formula(*inputs)``, a pure function that draws no random numbers. Equal formulas give equal graphs."""

    formula: Callable[..., Node]
    title: str

    @property
    def name(self) -> str:
        return self.title

    def signature(self, *inputs: Spec) -> Signature:
        with recording(track=False):
            result = self.formula(*(input_node(None, spec) for spec in inputs))
        unlabelled = tuple((None,) * spec.ndim for spec in inputs)
        return Signature.for_spec(result.spec, *unlabelled)

    def forward(self, xp: Namespace, *arrays: Array) -> Array:
        with recording(track=False):
            result = self.formula(*(input_node(array, Spec.of(array.shape, array.dtype)) for array in arrays))
        return evaluate_whole([result], attrgetter("payload"), xp)[0]

    def decomposed(self, *inputs: Node) -> Node:
        return self.formula(*inputs)
