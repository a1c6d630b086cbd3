"""Ops with several results, like XLA's tuples: one `Bundle` node, and a `Member` node for each result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from locograd._base.dtypes import FLOAT64
from locograd._graph.node import Node
from locograd._graph.op import Op, trait
from locograd._graph.signature import Signature, Spec

# A bundle has no value. Floats can be tracked, and two of them are not mistaken for a loss.
BUNDLE_SPEC = Spec.of((2,), FLOAT64)


def has_custom_rule(part: object) -> bool:
    """Whether an op, or a traced function, holds a `custom_vjp`. Its rule need not be linear, as when it clips."""
    return getattr(part, "has_custom_rule", False)


class ScanBuilder:
    """The base of a bundle's `build` that may stand for a scan, or for its gradient."""

    @property
    def is_long_scan(self) -> bool:
        raise NotImplementedError


@dataclass(frozen=True)
class Leading:
    """The builder that gives its first inputs."""

    count: int
    shown_as: str

    def __call__(self, *inputs: Node) -> Sequence[Node]:
        return inputs[: self.count]


@dataclass(frozen=True)
class Bundle(Op):
    """The results of ``build(*inputs)``, a pure function that the planner expands. Equal builders give equal graphs.

    A subclass's `backward` takes a mapping from its members to their gradients.
    """

    build: Callable[..., Sequence[Node]]

    @trait
    def is_long_scan(self) -> bool:
        return isinstance(self.build, ScanBuilder) and self.build.is_long_scan

    @trait
    def has_custom_rule(self) -> bool:
        return has_custom_rule(self.build)

    def signature(self, *inputs: Spec) -> Signature:
        return Signature(
            tuple((None,) * spec.ndim for spec in inputs), (None,), BUNDLE_SPEC.shape, BUNDLE_SPEC.dtype, locales=()
        )


@dataclass(frozen=True)
class Member(Op):
    """One result of a `Bundle`. Plans contain neither."""

    position: int
    spec: Spec

    def signature(self, bundle: Spec) -> Signature:
        return Signature.for_spec(self.spec, (None,))
