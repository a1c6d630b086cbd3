"""`lg.Op`, the base class of users' own ops, and the op record that wraps one in the graph."""

import copyreg
import io
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakKeyDictionary

import cloudpickle
import numpy as np

from locograd import _graph
from locograd._autodiff.branches import shielded
from locograd._autodiff.guards import call_tracking_reads, without_derivative
from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import COMPLEXES, INEXACT, DType
from locograd._base.errors import ArgumentError, GaveUp, GradientError, ShapeError, UnsupportedTypeError
from locograd._functions.dispatch.labels import check_agreement
from locograd._graph import Node, Place, Signature, Spec, apply
from locograd._ops.checksums import note_call
from locograd._ops.math.elementwise import conj
from locograd._runtime.recovery.retry import IS_LATE
from locograd._tensor.host_arrays import fill_masked
from locograd._tensor.tensor import Tensor, node_of
from locograd._transforms.user_signature import parse_signature


class Op:
    """The base class of your own ops. An instance's attributes are its static parameters; call it on tensors.

    ``signature`` labels the axes as in einsum, which tells the planner how the op runs on chunks. It is a
    string, or a method that takes each input's spec (with `shape`, `dtype` and `ndim`) and gives one. After the
    labels may come: ``combine=add`` if a label that the output lacks may be chunked, and its partial results
    merged so; ``whole=k`` for labels that must not be; ``dtype=float32``, if the result's is not the inputs' common
    one (values that it does not hold are refused); ``n=3`` for the length of a label that only the output has.

    ``forward(xp, *chunks)`` computes one chunk, with the NumPy-like namespace `xp`, and must not write to its
    inputs. If the class sets ``positional = True`` it is ``forward(xp, place, *chunks)``, and ``place.output``
    and ``place.inputs[i]`` hold the chunks' ``(start, stop)`` along each axis.

    ``backward(grad, out, *inputs)`` takes tensors, and gives a tensor or None for each input. If it computes
    them, the op has only first derivatives. Complex gradients are as in PyTorch: for ``a * z``, that of `z` is
    ``conj(a) * grad``.

    Examples
    --------
    >>> class RowNorms(lg.Op):
    ...     signature = "...k->... combine=add"
    ...
    ...     def forward(self, xp, x):
    ...         return xp.sum(x * x, axis=-1)
    ...
    ...     def backward(self, grad, out, x):
    ...         return 2 * grad[..., None] * x
    >>> RowNorms()(lg.tensor([[3.0, 4.0]], chunks=1)).compute()
    array([25.])
    """

    positional: ClassVar[bool] = False

    if TYPE_CHECKING:
        signature: Any
        forward: Any
        backward: Any

    def __call__(self, *inputs: Any) -> Tensor:
        for part in ("signature", "forward"):
            if not hasattr(self, part):
                raise ArgumentError(f"{type(self).__name__} has no {part}; see the documentation of lg.Op")
        check_agreement(type(self).__name__, inputs)
        nodes = [shielded(node_of(value)) for value in inputs]
        specs = [node.spec for node in nodes]
        text = self.signature(*specs) if callable(self.signature) else self.signature
        dtype = parse_signature(type(self).__name__, text, specs).dtype
        record = _UserOp(type(self), _class_version(type(self)), _pickle_parameters(self), text, dtype)
        return Tensor(apply(record, *nodes))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles each tensor as the serial number of its value, which it does not compute, and notes that it met one."""

    def __init__(self) -> None:
        self._file, self.met_tensor = io.BytesIO(), False
        super().__init__(self._file)

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type):  # to copy an instance adds this cache to its class, which is no change of it
            copyreg._slotnames(value)  # type: ignore[attr-defined]
        if not isinstance(value, Tensor):
            return super().reducer_override(value)
        self.met_tensor = True
        return int, (value._node.serial,)

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()


def _pickle_parameters(op: Op) -> bytes:
    pickler = _Pickler()
    parameters = pickler.dumps(vars(op))
    if pickler.met_tensor:
        raise UnsupportedTypeError(
            f"{type(op).__name__} has a tensor among its attributes, where no gradient would reach it; "
            "give it to the op as an input"
        )
    return parameters


_class_versions: WeakKeyDictionary[type[Op], tuple[int, int]] = WeakKeyDictionary()


def _class_version(kind: type[Op]) -> int:
    """A number that rises when the pickled class changes, as when a notebook redefines a function that it calls."""
    try:
        digest = hash(_Pickler().dumps(kind))
    except Exception:  # it cannot go to workers, and in this process it is always up to date
        return 0
    known, version = _class_versions.get(kind, (digest, 0))
    _class_versions[kind] = digest, version + (known != digest)
    return _class_versions[kind][1]


@dataclass(frozen=True)
class _UserOp(_graph.Op):
    """A snapshot of an `Op` in the graph. Its class counts by identity, so one that is redefined gets new plans."""

    kind: type[Op]
    version: int
    parameters: bytes = field(repr=False)
    labels: str
    dtype: DType
    positional = True
    is_users = True
    sent_version = 0  # that the class had when this was pickled: in a replay, its globals may have changed since

    def __getstate__(self) -> dict[str, Any]:
        if (version := _class_version(self.kind)) != self.version and IS_LATE.get():
            raise GaveUp(f"a worker was lost, and a global that {self.name} uses has changed since its step began")
        return {"sent_version": version} | super().__getstate__()

    @cached_property
    def _op(self) -> Op:
        op = object.__new__(self.kind)
        vars(op).update(cloudpickle.loads(self.parameters))
        return op

    @property
    def name(self) -> str:
        return self.kind.__name__

    def signature(self, *specs: Spec) -> Signature:
        return parse_signature(self.name, self.labels, specs)

    def forward(self, xp: Namespace, place: Place, *chunks: Array) -> Array:
        guarded = [chunk.view() for chunk in map(xp.asarray, chunks)]
        for chunk in () if xp.on_device else guarded:  # CuPy has no such flag
            chunk.flags.writeable = False  # other ops, and other tensors, use the same memory
        result = xp.asarray(fill_masked(self._op.forward(xp, *[place] * self.kind.positional, *guarded), self.dtype))
        if result.shape != place.shape:
            raise ShapeError(f"forward gave shape {result.shape}, where the signature asks for {place.shape}")
        result = result if result.dtype == self.dtype else self._convert(xp, result)
        note_call(self.name, self.sent_version, self.parameters, place, None if xp.on_device else [*guarded, result])
        return result

    def _convert(self, xp: Namespace, result: Array) -> Array:
        """Floats may be rounded to the signature's dtype. No other change of a value is allowed."""
        if result.dtype.kind not in "biuf" and result.dtype not in INEXACT:
            raise UnsupportedTypeError(f"forward gave {result.dtype} values, which no tensor holds")
        drops_imaginary = result.dtype in COMPLEXES and self.dtype not in COMPLEXES
        if self.dtype in INEXACT and not drops_imaginary:
            return result.astype(self.dtype)
        complaint = (
            f"forward gave {result.dtype} values, which its result's dtype, {self.dtype}, does not hold; "
            f"end the signature with dtype={result.dtype}, or convert the inputs"
        )
        adds_up = "combine=add" in self.labels or "combine=multiply" in self.labels
        if drops_imaginary or (adds_up and not np.can_cast(result.dtype, self.dtype)):  # only the total may overflow
            raise UnsupportedTypeError(complaint)
        converted = result.astype(self.dtype)
        xp.refuse(converted != result, result, lambda _: UnsupportedTypeError(complaint))
        return converted

    def backward(self, grad: Node, out: Node, *inputs: Node) -> list[Node | None]:
        if not hasattr(self._op, "backward"):
            raise GradientError(f"{self.name} has no backward; write one, or detach its inputs")
        arguments = (conj(grad), out, *inputs)
        given, read = call_tracking_reads(lambda: self._op.backward(*map(Tensor, arguments)), arguments)
        parts = list(given) if isinstance(given, tuple | list) else [given]
        if len(parts) != len(inputs):
            raise GradientError(f"{self.name}.backward gave {len(parts)} gradients for {len(inputs)} inputs")
        nodes = [None if part is None else conj(node_of(part)) for part in parts]
        for node, x in zip(nodes, inputs, strict=True):
            if node and (
                node.ndim < x.ndim
                or any(n not in (1, m) for n, m in zip(x.shape[::-1], node.shape[::-1], strict=False))
            ):
                raise ShapeError(f"{self.name}.backward gave a gradient of shape {node.shape} for an input {x.shape}")
        complaint = (
            f"{self.name}.backward computes its arguments, so it has no derivative of its own, as jvp and second "
            "derivatives need; write it with locograd's functions, or as another lg.Op with a backward"
        )
        return [node and without_derivative(node, read, complaint) for node in nodes]
