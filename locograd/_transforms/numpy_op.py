"""`lg.NumPyOp`, which wraps outside code whose forward and backward both work on whole NumPy arrays.

A node has one value, so the results of a call are packed into one vector. What the forward saves may not pickle, so it
never travels: it stays in its process for as long as that vector does, and a backward that finds none makes it again.
"""

import hashlib
import re
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod
from typing import TYPE_CHECKING, Any, NoReturn

import cloudpickle
import numpy as np

from locograd._autodiff.branches import shielded
from locograd._backends.cuda import to_host
from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import COMPLEXES, INEXACT, complex_dtype
from locograd._base.errors import ArgumentError, GradientError, ShapeError, UnsupportedTypeError
from locograd._functions.dispatch.labels import check_agreement
from locograd._graph import Node, Place, Signature, Spec, apply
from locograd._ops.checksums import note_call
from locograd._ops.math.elementwise import conj
from locograd._tensor.host_arrays import copy_to_host
from locograd._tensor.tensor import Tensor, node_of
from locograd._transforms.user_op import _class_version, _pickle_parameters, _UserOp
from locograd._transforms.user_signature import parse_signature


class NumPyOp:
    """The base class for an outside solver and its adjoint. Both run on a worker, on whole NumPy arrays.

    ``signature`` labels the axes of the inputs and of the results, as that of an `Op` does, but there may be several
    results: ``"nn,n->n,"`` gives a vector and a scalar. The instance's attributes are its static parameters.

    ``forward(*inputs)`` gives ``(results, saved)``, where `results` is an array, or a tuple of several. `saved` is
    whatever the backward needs, such as a factorisation. It need not pickle. The forward must be a pure function,
    for it runs again if `saved` is not at hand, as after a lost worker.

    ``backward(saved, *grads)`` takes a gradient for each result, and gives an array or None for each input. It may
    overwrite `saved`, which serves one call. The op has first derivatives in reverse mode only. Complex gradients are
    as in PyTorch: the adjoint of ``a @ z`` is ``a.conj().T @ grad``.

    Examples
    --------
    >>> class Solve(lg.NumPyOp):
    ...     signature = "nn,n->n"
    ...
    ...     def forward(self, a, b):
    ...         inverse = np.linalg.inv(a)
    ...         x = inverse @ b
    ...         return x, (inverse, x)
    ...
    ...     def backward(self, saved, grad):
    ...         inverse, x = saved
    ...         adjoint = inverse.T @ grad
    ...         return -np.outer(adjoint, x), adjoint
    >>> lg.grad(lambda b: Solve()(np.diag([2.0, 4.0]), b).sum())(np.ones(2)).compute()
    array([0.5 , 0.25])
    """

    if TYPE_CHECKING:
        signature: Any
        forward: Any
        backward: Any

    def __call__(self, *inputs: Any) -> Any:
        op: Any = self  # it is pickled and versioned as an `Op` is
        kind, name = type(op), type(op).__name__
        for part in ("signature", "forward"):
            if not hasattr(self, part):
                raise ArgumentError(f"{name} has no {part}; see the documentation of lg.NumPyOp")
        check_agreement(name, inputs)
        nodes = [shielded(node_of(value)) for value in inputs]
        specs = [node.spec for node in nodes]
        text = self.signature(*specs) if callable(self.signature) else self.signature
        if not (parts := re.fullmatch(r"(.*->)([^=]*?)((?:\s+\w+=\w+)*)\s*", text)) or "combine=" in text:
            raise ArgumentError(f"{name}: {text!r} is no signature; one looks like 'nn,n->n,k k=3', with no combine")
        results = [parse_signature(name, parts[1] + labels.strip() + parts[3], specs) for labels in parts[2].split(",")]
        shapes = tuple(result.shape for result in results)
        record = _NumPyCall(kind, _class_version(kind), _pickle_parameters(op), text, results[0].dtype, shapes)
        tensors = [Tensor(node) for node in _unpack(apply(record, *nodes), shapes)]
        return tuple(tensors) if len(tensors) > 1 else tensors[0]


@dataclass
class _Saved:
    value: Any


_SAVED: weakref.WeakValueDictionary[Hashable, _Saved] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class _NumPyCall(_UserOp):
    """The packed results of a `NumPyOp`, which have `shapes`."""

    shapes: tuple[Shape, ...]

    def signature(self, *specs: Spec) -> Signature:
        return _on_whole_arrays(specs, self.shapes, self.dtype)

    def forward(self, xp: Namespace, place: Place, *chunks: Array) -> Array:
        inputs = [np.asarray(to_host(chunk)) for chunk in chunks]
        packed, saved = self._run_forward(inputs)
        note_call(self.name, self.sent_version, self.parameters, place, None if xp.on_device else [*inputs, packed])
        result = xp.asarray(packed)
        _SAVED[self._key(inputs)] = saved
        weakref.finalize(result, lambda _: None, saved)  # which holds `saved` until the result is freed
        return result

    def backward(self, grad: Node, out: Node, *inputs: Node) -> list[Node | None]:
        if not hasattr(self.kind, "backward"):
            raise GradientError(f"{self.name} has no backward; write one, or detach its inputs")
        dtype = complex_dtype(self.dtype) if any(x.dtype in COMPLEXES for x in inputs) else self.dtype
        record = _NumPyAdjoint(self.kind, self.version, self.parameters, self.labels, dtype, self.shapes)
        return [*_unpack(conj(apply(record, conj(grad), out, *inputs)), [x.shape for x in inputs])]

    def _instance(self) -> Any:
        """A new one for each call, so that nothing but `saved` passes from one to the next."""
        op: Any = object.__new__(self.kind)
        vars(op).update(cloudpickle.loads(self.parameters))
        return op

    def _key(self, inputs: Sequence[Array]) -> Hashable:
        digests = [(x.shape, x.dtype, hashlib.sha256(np.ravel(x).view(np.uint8).data).digest()) for x in inputs]
        return self.kind, self.version, self.parameters, *digests

    def _run_forward(self, inputs: Sequence[Array]) -> tuple[Array, _Saved]:
        # On copies, which the solver may overwrite, or keep in what it saves.
        given = self._instance().forward(*(np.array(x, order="C") for x in inputs))
        if not isinstance(given, tuple) or len(given) != 2:
            raise ArgumentError(f"forward must give a pair (results, saved), not a {type(given).__name__} like this")
        results = given[0] if len(self.shapes) > 1 else (given[0],)
        if any(result is None for result in _as_tuple(results)):
            raise ArgumentError("forward gave None for a result")
        return self._pack("forward", results, self.shapes), _Saved(given[1])

    def _pack(self, method: str, given: Any, shapes: Sequence[Shape]) -> Array:
        if len(parts := _as_tuple(given)) != len(shapes):
            raise ShapeError(f"{method} gave {len(parts)} arrays, where the signature asks for {len(shapes)}")
        flat = []
        for part, shape in zip(parts, shapes, strict=True):
            array = np.zeros(shape, self.dtype) if part is None else copy_to_host(part, None)
            if array.shape != shape:
                raise ShapeError(f"{method} gave shape {array.shape}, where the signature asks for {shape}")
            is_rounded = self.dtype in (COMPLEXES if array.dtype.kind == "c" else INEXACT)
            if not is_rounded and not np.can_cast(array.dtype, self.dtype):
                raise UnsupportedTypeError(
                    f"{method} gave {array.dtype} values for {self.dtype}; end the signature with dtype={array.dtype}"
                )
            flat.append(array.astype(self.dtype, copy=False).ravel())
        return np.concatenate(flat)


@dataclass(frozen=True)
class _NumPyAdjoint(_NumPyCall):
    """The packed gradients of a call's inputs. It takes the call's results only to keep what was saved alive."""

    def signature(self, *specs: Spec) -> Signature:
        return _on_whole_arrays(specs, [spec.shape for spec in specs[2:]], self.dtype)

    def forward(self, xp: Namespace, place: Place, *chunks: Array) -> Array:
        grad, *inputs = (np.asarray(to_host(chunk)) for chunk in (chunks[0], *chunks[2:]))
        # It serves one backward, which may overwrite it.
        saved = _SAVED.pop(self._key(inputs), None) or self._run_forward(inputs)[1]
        grads = [grad[span].reshape(shape).copy() for span, shape in zip(_spans(self.shapes), self.shapes, strict=True)]
        if (given := self._instance().backward(saved.value, *grads)) is None:
            raise GradientError("backward gave nothing; return an array, or a tuple with an array or None per input")
        packed = self._pack("backward", given, [x.shape for x in inputs])
        checked = None if xp.on_device else [grad, *inputs, packed]
        note_call(f"{self.name}.backward", self.sent_version, self.parameters, place, checked)
        return xp.asarray(packed)

    def backward(self, grad: Node, out: Node, *inputs: Node) -> NoReturn:
        raise GradientError(
            f"{self.name}.backward is written in NumPy, so it has no derivative of its own, as jvp and second "
            "derivatives need; write an lg.Op, whose backward takes tensors"
        )


def _as_tuple(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, tuple | list) else (given,)


def _spans(shapes: Sequence[Shape]) -> list[slice]:
    return [slice(*pair) for pair in pairwise(accumulate(map(prod, shapes), initial=0))]


def _on_whole_arrays(specs: Sequence[Spec], shapes: Sequence[Shape], dtype: Any) -> Signature:
    return Signature(tuple((None,) * spec.ndim for spec in specs), (None,), (sum(map(prod, shapes)),), dtype)


def _unpack(packed: Node, shapes: Sequence[Shape]) -> list[Node]:
    """Copies, for a view that is kept would keep what was saved."""
    parts = [Tensor(packed)[span].reshape(shape) for span, shape in zip(_spans(shapes), shapes, strict=True)]
    return [(part * np.ones((), part.dtype))._node for part in parts]
