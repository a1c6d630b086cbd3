"""Ops that leave values unchanged: aliases, which control gradients, and changes of chunks or locales."""

from dataclasses import dataclass
from functools import lru_cache

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Chunks
from locograd._graph import Node, Op, Signature, Spec, apply
from locograd._graph.form import Form, form_of


@dataclass(frozen=True)
class Same(Op):
    """The identity. It is the base of ops that differ from it only in their gradient or in how plans treat them."""

    cheap = identity = True

    def signature(self, x: Spec) -> Signature:
        return Signature.for_spec(x, tuple(range(x.ndim)))

    def forward(self, xp: Namespace, x: Array, *others: Array) -> Array:
        return x

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        return (grad,)


@dataclass(frozen=True)
class Alias(Same):
    """A second node for a value, so that it can be tracked differently, as by `detach`. Plans drop it."""

    alias = True


@dataclass(frozen=True)
class AsGiven(Alias):
    """Marks a new tensor, such as zeros, so that displays show it as an input and not as the ops that make it."""


@dataclass(frozen=True)
class Rechunk(Op):
    """The same value in other chunks or on other locales. The planner adds the transfers."""

    chunks: Chunks
    locales: tuple[str, ...] | None
    identity = linear = True

    def signature(self, x: Spec) -> Signature:
        return Signature.for_spec(Spec.of(x.shape, x.dtype, self.chunks, self.locales), tuple(range(x.ndim)))

    def forward(self, xp: Namespace, x: Array) -> Array:
        return x

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        return (layout_like(grad, x.spec),)


def alias(x: Node, *, tracked: bool) -> Node:
    """It cannot fail, so it skips the search for the user's line."""
    return Node(_alias_form(x.spec), (x,), tracked, x.origin)


@lru_cache(maxsize=1 << 12)
def _alias_form(spec: Spec) -> Form:
    return form_of(Alias(), (spec,))


def as_given(x: Node) -> Node:
    return x if x.payload is not None else apply(AsGiven(), x)


def skip_aliases(x: Node) -> Node:
    """The node that has, or will give, the value of `x`."""
    while x.op.alias and x.cached is None:
        x = x.inputs[0]
    return x


def detach(x: Node) -> Node:
    return alias(x, tracked=False) if x.tracked else x


def with_layout(x: Node, chunks: Chunks, locales: tuple[str, ...] | None) -> Node:
    """`x` in these chunks, and pinned to these locales or to none."""
    if x.spec.chunks == chunks and x.spec.locales == locales:
        return x
    return apply(Rechunk(chunks, locales), x)


def layout_like(x: Node, spec: Spec) -> Node:
    return x if x.spec is spec else with_layout(x, spec.chunks, spec.locales)


def rechunk_axis(x: Node, axis: int, sizes: tuple[int, ...]) -> Node:
    chunks = x.spec.chunks
    return with_layout(x, (*chunks[:axis], sizes, *chunks[axis + 1 :]), x.spec.locales)


def unchunk_axis(x: Node, axis: int) -> Node:
    return rechunk_axis(x, axis, (x.shape[axis],))
