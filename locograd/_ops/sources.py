"""The leaves of a graph: run-time inputs, constants and index ranges."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import INT64, DType
from locograd._graph import Node, Op, Place, Signature, Spec, apply
from locograd._graph.form import Form, form_of

_OBJECT = Spec.of((), np.dtype(object))


@dataclass(frozen=True)
class Input(Op):
    """A value supplied at run time, as the node's payload. The value is never part of a plan's key."""

    spec: Spec

    def signature(self) -> Signature:
        return Signature.for_spec(self.spec)


@dataclass(frozen=True)
class Constant(Op):
    """A value built into a plan. It is kept as bytes so that NaN equals NaN, and 0 differs from -0."""

    raw: bytes
    spec: Spec
    cheap = True

    def signature(self) -> Signature:
        return Signature((), (None,) * self.spec.ndim, self.spec.shape, self.spec.dtype)

    def forward(self, xp: Namespace) -> Array:
        return xp.asarray(np.frombuffer(self.raw, self.spec.dtype).reshape(self.spec.shape))


@dataclass(frozen=True)
class Iota(Op):
    """``arange(length)``."""

    length: int
    positional = cheap = True

    def signature(self) -> Signature:
        return Signature((), (0,), (self.length,), INT64)

    def forward(self, xp: Namespace, place: Place) -> Array:
        return xp.arange(*place.output[0], dtype=INT64)


def input_node(payload: Any, spec: Spec) -> Node:
    """A step records dozens of these, and none can fail, so they skip the search for the user's line."""
    return Node(_input_form(spec), (), False, -1, payload)


@lru_cache(maxsize=1 << 12)
def _input_form(spec: Spec) -> Form:
    return form_of(Input(spec), ())


def literal(value: Any, dtype: DType) -> Node:
    """A scalar or a short vector that is sent with each computation, so changing it needs no new plan."""
    array = np.array(value, dtype)
    return input_node(array, Spec.of(array.shape, dtype))


def object_input(payload: object) -> Node:
    """A picklable object that an op needs at run time, such as the location of a file."""
    return input_node(payload, _OBJECT)


def iota(length: int) -> Node:
    return apply(Iota(length))
