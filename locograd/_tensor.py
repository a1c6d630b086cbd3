"""The user's handle on a lazy value."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from locograd._autodiff import tracked_inputs
from locograd._chunks import Chunks, Shape, as_chunks
from locograd._deferred import deferred_gradients
from locograd._dtypes import FLOATS, DType, as_dtype
from locograd._errors import ArgumentError, GradientError, ShapeError, UnsupportedTypeError
from locograd._evaluation import BackwardPass, as_state, evaluate, from_array, persisted
from locograd._graph import Node, Spec, grad_mode, topological
from locograd._ops.elementwise import Operand, add, cast
from locograd._ops.layout import alias, detached, laid_out, laid_out_like
from locograd._ops.shape import broadcast
from locograd._placement import Locale, LocaleChoice, locale_names, locales_holding

# The functions behind methods and operators, by name. `_functions` fills it: they are written with tensors.
FUNCTIONS: dict[str, Callable[..., Any]] = {}

_DEEPEST_PENDING = 64  # ops that a leaf or its gradient may wait on before it is computed


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, /, *arguments: Any, **options: Any) -> Tensor:
        result: Tensor = FUNCTIONS[name](self, *arguments, **options)
        return result

    method.__name__, method.__doc__ = name, f"See `locograd.{name}`."
    return method


def _operators(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    """An operator, its reflection and its in-place form."""

    def plain(self: Tensor, other: Any) -> Any:
        return FUNCTIONS[name](self, other) if _is_operand(other) else NotImplemented

    def reflected(self: Tensor, other: Any) -> Any:
        return FUNCTIONS[name](other, self) if _is_operand(other) else NotImplemented

    def in_place(self: Tensor, other: Any) -> Tensor:
        result = FUNCTIONS[name](self, other)
        if result.shape != self.shape:
            raise ShapeError(f"{name}: a result of shape {result.shape} does not fit in place in {self.shape}")
        if self.dtype not in FLOATS and not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise UnsupportedTypeError(f"{name}: a {result.dtype} result does not fit in place in {self.dtype}")
        return self.copy_(result)

    return plain, reflected, in_place


def _is_operand(value: Any) -> bool:
    if getattr(value, "__array_ufunc__", True) is None:  # NumPy's sign that it has operators of its own
        return False
    # xarray's objects wrap tensors, so they must get the first say.
    return not hasattr(value, "dims") and value is not None and not isinstance(value, str)


class Tensor:
    """A lazy array whose chunks live on locales. Make one with `locograd.tensor` or `locograd.from_zarr`.

    Operations only record what to do. A tensor is a mutable handle on an immutable value: changing it
    never changes an expression recorded earlier.
    """

    __slots__ = ("__weakref__", "_grad", "_node", "_writes_to")
    __array_priority__ = 100

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise UnsupportedTypeError("make a tensor with lg.tensor(data), not lg.Tensor(data)")
        self._node = detached(node) if node.tracked and not grad_mode.get() else node
        self._grad: Tensor | None = None
        self._writes_to: Tensor | None = None

    # What it is

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return self._node.ndim

    @property
    def size(self) -> int:
        return self._node.spec.size

    @property
    def nbytes(self) -> int:
        return self._node.spec.nbytes

    @property
    def chunks(self) -> Chunks:
        """The lengths of its chunks along each axis, as in Dask."""
        return self._node.spec.chunks

    @property
    def locales(self) -> list[Locale]:
        """The locales that hold, or will hold, its chunks. One chunk that is not pinned goes to all."""
        return locales_holding(self._node)

    def __len__(self) -> int:
        if not self.shape:
            raise UnsupportedTypeError("a tensor of no dimensions has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        grid = "x".join(str(len(axis)) for axis in self.chunks) or "1"
        pinned = f", locales={list(self._node.spec.locales)}" if self._node.spec.locales else ""
        grad = ", requires_grad=True" * self.requires_grad
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype}, chunks={grid}{pinned}{grad})"

    # Computing

    def compute(self) -> np.ndarray[Any, Any]:
        """Its value, as a new NumPy array on the client."""
        value: np.ndarray[Any, Any] = evaluate([self._node])[0][0]
        return value

    def item(self) -> Any:
        """Its one element, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not one number; reduce it, or use compute()")
        return self.compute().item()

    def persist(self) -> Tensor:
        """An equal tensor, computed and held on its locales. Gradients still flow through it."""
        return Tensor(persisted([node_of(self)])[0])

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if self.requires_grad:
            raise GradientError("NumPy would lose this tensor's gradient; call compute() if that is meant")
        return np.asarray(self.compute(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return FUNCTIONS["numpy_ufunc"](ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return FUNCTIONS["numpy_function"](function, arguments, options)

    # Gradients

    @property
    def requires_grad(self) -> bool:
        return self._node.tracked

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted == self.requires_grad:
            return
        if not self.is_leaf:
            raise GradientError("only a leaf can stop requiring a gradient; use detach() on a result")
        if wanted and self.dtype not in FLOATS:
            raise UnsupportedTypeError(f"a {self.dtype} tensor cannot have a gradient; convert it with astype")
        self._node = self._leaf_node(self._node) if wanted else self._node.inputs[0]

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        node = self._node
        return not node.tracked or (node.owner is not None and node.owner() is self)

    @property
    def grad(self) -> Tensor | None:
        """What `backward` has added up for this leaf: a lazy tensor with its shape, dtype and chunks."""
        return self._grad

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is not None and np.shape(value) != self.shape:
            raise ShapeError(f"a gradient of shape {np.shape(value)} does not fit a tensor of shape {self.shape}")
        self._grad = None if value is None else Tensor(self._fitted(detached(node_of(value))))

    def backward(self, grad: Any = None) -> None:
        """Add this tensor's gradient to `grad` of the leaves it depends on. Nothing is computed yet.

        Parameters
        ----------
        grad : array_like, optional
            The gradient of the final loss in this tensor. A tensor of one element needs none.
        """
        node = self._node
        if not node.tracked:
            raise GradientError("this tensor depends on nothing that requires a gradient")
        if grad is None and self.size != 1:
            raise ShapeError(f"backward: a tensor of shape {self.shape} is no scalar; reduce it, or pass grad")
        if grad is not None and np.shape(grad) != self.shape:
            raise ShapeError(f"backward: grad has shape {np.shape(grad)}, but the tensor has {self.shape}")
        leaves = _leaves_behind(node)
        # The gradients keep a twin of the loss, so that the loss itself can drop its graph.
        twin = node if node.owner else Node(node.form, node.inputs, True, node.origin)
        seed = None if grad is None else self._fitted(detached(node_of(grad)))
        gradients = deferred_gradients(twin, seed, list(leaves))
        BackwardPass(node if self.size == 1 and not node.owner else None, gradients)
        for leaf, gradient in zip(leaves.values(), gradients, strict=True):
            total = leaf._fitted(gradient)
            if leaf._grad is not None:
                total = _shallow(add(leaf._grad._node, total), beyond=total.depth)
            leaf._grad = Tensor(total)

    def detach(self, copy: bool = False, keep_grad: bool = False) -> Tensor:
        """The same value, through which no gradient flows.

        Values never change, so `copy` makes no difference. With `keep_grad` it starts with this one's `grad`.
        """
        result = Tensor(detached(self._node))
        result.grad = self._grad if keep_grad else None
        return result

    # Changing what the handle points at

    @property
    def data(self) -> Tensor:
        """The detached value. Setting it, or changing it in place, changes this tensor behind autograd's back."""
        result = self.detach()
        result._writes_to = self
        return result

    @data.setter
    def data(self, value: Any) -> None:
        node = detached(node_of(value))
        if node.shape == self.shape:
            node = laid_out_like(node, self._node.spec)
        if self.requires_grad and node.dtype not in FLOATS:
            raise UnsupportedTypeError(f"a tensor that requires a gradient cannot hold {node.dtype} data")
        if self._grad is not None and node.shape != self.shape:
            self._grad = None
        self._point_at(node)
        self.grad = self._grad

    def copy_(self, source: Any) -> Self:
        """Take the values of `source`, broadcast and cast; keep the shape, dtype, chunks and locales."""
        if self.requires_grad and self.is_leaf and grad_mode.get():
            raise GradientError("a leaf that requires a gradient is changed in place only under lg.no_grad()")
        self._point_at(self._fitted(broadcast(node_of(source), self.shape)))
        return self

    def _point_at(self, node: Node) -> None:
        if self.requires_grad and self.is_leaf:
            node = self._leaf_node(_shallow(detached(node)))
        self._node = node
        if self._writes_to is not None:
            self._writes_to.data = Tensor(node)

    def _leaf_node(self, value: Node) -> Node:
        node = alias(value, tracked=True)
        node.owner = weakref.ref(self)
        return node

    def _fitted(self, node: Node) -> Node:
        return laid_out_like(cast(node, self.dtype), self._node.spec)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin._node, twin._grad, twin._writes_to = self._node, None, None
        if self.requires_grad and self.is_leaf:
            twin._node = twin._leaf_node(self._node.inputs[0])
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()  # values never change, so they can be shared

    def __reduce__(self) -> Any:
        raise UnsupportedTypeError("a tensor is a handle and cannot be pickled; store its compute() or use to_zarr")

    # Layout and type

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        return Tensor(cast(self._node, as_dtype(dtype)))

    def rechunk(self, chunks: Any) -> Tensor:
        """The same value in other chunks, given in any form that Dask takes."""
        spec = self._node.spec
        return Tensor(laid_out(self._node, as_chunks(chunks, spec.shape, spec.dtype, spec.chunks), spec.locales))

    def to(self, locale: LocaleChoice) -> Tensor:
        """The same value on a locale, or with its chunks dealt over several. Its gradient comes back."""
        return Tensor(laid_out(self._node, self.chunks, locale_names(locale)))

    def to_zarr(self, store: Any, path: str | None = None, **options: Any) -> None:
        """Write it to zarr, each chunk from its locale. See `locograd.to_zarr`."""
        FUNCTIONS["to_zarr"](self, store, path, **options)

    def to_dask(self) -> Any:
        """A Dask array of its value, computed only when Dask computes it. See `locograd.to_dask`."""
        return FUNCTIONS["to_dask"](self)

    def reshape(self, *shape: Any) -> Tensor:
        result: Tensor = FUNCTIONS["reshape"](self, _unpacked(shape))
        return result

    def transpose(self, *axes: Any) -> Tensor:
        result: Tensor = FUNCTIONS["transpose"](self, _unpacked(axes) or None)
        return result

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-1, -2)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __hash__(self) -> int:
        return id(self)

    __getitem__ = _method("getitem")
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __eq__ = _operators("equal")[0]  # type: ignore[assignment]
    __ne__ = _operators("not_equal")[0]  # type: ignore[assignment]
    __lt__ = _operators("less")[0]
    __le__ = _operators("less_equal")[0]
    __gt__ = _operators("greater")[0]
    __ge__ = _operators("greater_equal")[0]
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("negative", "positive", "absolute", "invert"))
    sum, mean, max, min, var, std = map(_method, ("sum", "mean", "max", "min", "var", "std"))
    argmax, argmin, any, all = map(_method, ("argmax", "argmin", "any", "all"))
    swapaxes, squeeze, take = map(_method, ("swapaxes", "squeeze", "take"))


def _unpacked(arguments: tuple[Any, ...]) -> Any:
    """``f(2, 3)`` and ``f((2, 3))`` mean the same."""
    return arguments[0] if len(arguments) == 1 and not isinstance(arguments[0], int | np.integer) else arguments


def _leaves_behind(output: Node) -> dict[Node, Tensor]:
    leaves = {}
    for node in topological([output], tracked_inputs):
        if node.owner is not None:
            leaf = node.owner()
            if leaf is not None and leaf.requires_grad and leaf.shape == node.shape:
                leaves[node] = leaf
        elif not node.inputs:
            raise GradientError("an optimizer step has dropped this loss's graph; record the loss again")
        elif node is not output:
            node.shared = True
    return leaves


def _shallow(node: Node, beyond: int = 0) -> Node:
    """`node`, computed if too many ops wait behind it. That keeps a hand-written descent flat."""
    return node if node.depth <= beyond + _DEEPEST_PENDING else as_state(evaluate((), [node])[1][0])


def node_of(value: Any, dtype: DType | None = None) -> Node:
    """The node of a tensor, or a new one for a copy of anything that NumPy makes an array of."""
    if isinstance(value, Tensor):
        node = value._node if grad_mode.get() else detached(value._node)
        return node if dtype is None else cast(node, dtype)
    if isinstance(value, list | tuple) and _holds_tensors(value):
        return node_of(FUNCTIONS["stack"](value), dtype)
    if hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None:
        raise UnsupportedTypeError("a Dask collection would be computed on the client; write it to zarr and open that")
    try:
        array = np.array(value, dtype, order="C")
    except (ValueError, OverflowError) as error:
        raise ArgumentError(f"this {type(value).__name__} makes no array: {error}") from None
    array = array.astype(as_dtype(array.dtype), copy=False)
    return from_array(array, Spec.of(array.shape, array.dtype))


def _holds_tensors(items: Sequence[Any]) -> bool:
    return any(isinstance(item, Tensor) or (isinstance(item, list | tuple) and _holds_tensors(item)) for item in items)


def operand_of(value: Any) -> Operand:
    """Like `node_of`, but Python numbers stay weakly typed."""
    if isinstance(value, Tensor):
        return value._node
    return value if type(value) in (bool, int, float) else node_of(value)
