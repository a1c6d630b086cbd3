"""The `Tensor` class, and `node_of`, which turns any array-like argument into a graph node."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np

from locograd._autodiff.guards import refuse_lost_gradient
from locograd._autodiff.hooks import Hooks, RemovableHandle
from locograd._autodiff.jitted import jit_trace, refuse_unseen
from locograd._autodiff.tracing import depends_on_placeholder, is_tracing
from locograd._base.chunks import Chunks, Shape, as_axis, as_chunks
from locograd._base.dtypes import FLOAT64, INEXACT, INT64, DType, as_dtype
from locograd._base.errors import ArgumentError, GradientError, ShapeError, UnsupportedTypeError
from locograd._base.scipy_callers import is_called_by_sparse_product
from locograd._graph import Node, Spec, grad_mode, keeping_origin
from locograd._ops.layout import alias, detach, layout_like, with_layout
from locograd._ops.math.elementwise import Operand, add, call, cast, subtract, where
from locograd._ops.movement.shape import reshape
from locograd._ops.movement.slicing import concatenate
from locograd._tensor import graph_view
from locograd._tensor.evaluation import from_array, persist_nodes, value_of
from locograd._tensor.host_arrays import check_conversion, copy_to_host
from locograd._tensor.labels import align_all
from locograd._tensor.placement import Locale, LocaleChoice, locale_names, node_locales
from locograd._tensor.state import PENDING, STATE, compute_if_overdue, limit_depth
from locograd._tensor.tensor_html import tensor_html
from locograd._tensor.views import DataView, ReadOnlyView, View, ViewKind

_Function = TypeVar("_Function", bound=Callable[..., Any])
_DETACHED = ReadOnlyView("detach()", "change the tensor's data instead, or take detach(copy=True)")
PYTHON_NUMBERS = (bool, int, float, complex)
PASS_AS_ARGUMENT = "Compute with the value itself, as in nn.functional.linear(x, weight), or detach() it"


class Tensor:
    """A lazy, differentiable array whose chunks live on locales (Dask workers).

    Make one with `locograd.tensor` or a reader such as `locograd.from_zarr`. It has NumPy's operators and
    methods, which only record what to do, and PyTorch's `backward` and `grad`. A tensor is a mutable handle on an
    immutable value: changing it never changes an expression recorded earlier.
    """

    __slots__ = ("__weakref__", "_after_part", "_changes", "_grad", "_hooks", "_is_state", "_node", "_view")
    __array_priority__ = 100
    _changes: int  # of a buffer, since it was last computed

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise UnsupportedTypeError("make a tensor with lg.tensor(data), not lg.Tensor(data)")
        self._node = detach(node) if node.tracked and not grad_mode.get() else node
        self._grad: Tensor | None = None
        self._hooks: Hooks | None = None  # a leaf's own; or those of its node, if it retains its gradient
        self._is_state = False  # a parameter or a buffer, whether or not it requires a gradient
        self._view: View | None = None
        self._after_part: tuple[int, int] | None = None  # its node's serial and its version, since a part changed

    # What it is

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._node.form.spec.shape

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of its elements."""
        return self._node.form.spec.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._node.form.spec.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._node.spec.size

    @property
    def nbytes(self) -> int:
        """The size of all its elements, in bytes."""
        return self._node.spec.nbytes

    @property
    def chunks(self) -> Chunks:
        """The lengths of its chunks along each axis, as in Dask."""
        # xarray asks for this just before it looks for the manager of such arrays. Its only other way to learn of one
        # is an entry point, which would make every program that uses xarray import locograd.
        if sys.modules.get("xarray"):
            Tensor._register_with_xarray()
        return self._node.spec.chunks

    @property
    def locales(self) -> list[Locale]:
        """The locales that hold, or will hold, its chunks. One chunk that is not pinned goes to all."""
        return node_locales(self._node)

    @property
    def op(self) -> str:
        """The name of the op that gives it; "input" for one that was made rather than derived."""
        return graph_view.op_name(self._node)

    @property
    def children(self) -> tuple[Tensor, ...]:
        """The inputs of its op."""
        nodes = graph_view.visible_inputs(graph_view.visible_node(self._node))
        owners = [node.owner() if node.owner else None for node in nodes]
        return tuple(
            owner if owner is not None and owner._node is node else Tensor(node)
            for node, owner in zip(nodes, owners, strict=True)
        )

    @property
    def tree_height(self) -> int:
        """The number of tensors on the longest path through `children`: 1 if it has none."""
        return graph_view.height(self._node)

    def __len__(self) -> int:
        if not self.shape:
            raise UnsupportedTypeError("a tensor of no dimensions has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        grid = "x".join(str(len(axis)) for axis in self.chunks) or "1"
        pinned = f", locales={list(self._node.spec.locales)}" if self._node.spec.locales else ""
        grad = ", requires_grad=True" * self.requires_grad
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype}, chunks={grid}{pinned}{grad})"

    def _repr_html_(self) -> str:
        return tensor_html(type(self).__name__, self.op, self._node)

    # Computing

    def compute(self) -> np.ndarray[Any, Any]:
        """Its value, as a new NumPy array on the client."""
        value: np.ndarray[Any, Any] = value_of(self._node)
        return value

    def item(self) -> Any:
        """Its one element, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not one number; reduce it, or use compute()")
        return self.compute().item()

    def tolist(self) -> Any:
        """Its value, as nested lists of Python numbers."""
        return self.compute().tolist()

    def persist(self) -> Tensor:
        """An equal tensor, computed and held on its locales. Gradients still flow through it."""
        return Tensor(persist_nodes([node_of(self)])[0])

    def __complex__(self) -> complex:
        return complex(self.item())

    def __float__(self) -> float:
        check_conversion(self.dtype, FLOAT64)
        return float(self.item())

    def __int__(self) -> int:
        check_conversion(self.dtype, INT64)
        return int(self.detach().item())  # like `bool`, it has a derivative of zero

    def __floor__(self) -> int:
        value: float = self.detach().item()
        return math.floor(value)

    def __ceil__(self) -> int:
        value: float = self.detach().item()
        return math.ceil(value)

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise UnsupportedTypeError(f"only an integer scalar is an index, not {self.dtype} of shape {self.shape}")
        return int(self)

    def __bool__(self) -> bool:
        return bool(self.detach().item())

    def __format__(self, spec: str) -> str:
        return format(self.detach().item(), spec) if spec else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if is_called_by_sparse_product(self):
            return np.empty((), object)  # by which SciPy knows to leave the product to `__rmatmul__`
        if self.requires_grad:
            raise GradientError(
                "NumPy would lose this tensor's gradient. lg.tensor([...]) builds an array that keeps it; "
                "to leave autograd, call detach().compute()"
            )
        if dtype is not None:
            check_conversion(self.dtype, np.dtype(dtype))
        return np.asarray(self.compute(), dtype)

    # Gradients

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to it, or through it. It can be set on a leaf."""
        return self._node.tracked

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted == self.requires_grad:
            return
        if not self.is_leaf:
            raise GradientError("only a leaf can stop requiring a gradient; use detach() on a result")
        if wanted and self.dtype not in INEXACT:
            raise UnsupportedTypeError(f"a {self.dtype} tensor cannot have a gradient; convert it with astype")
        self._node = self._leaf_node(self._node) if wanted else self._node.inputs[0]
        self._view = None
        if self._is_state and not wanted:  # or each step would work out its lazy initial value again
            PENDING[id(self)] = self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`, and return this tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        """Whether gradients end here, or it requires none, as in PyTorch."""
        node = self._node
        return not node.tracked or (node.owner is not None and node.owner() is self)

    @property
    def grad(self) -> Tensor | None:
        """What `backward` has added up for a leaf, or since `retain_grad`: a lazy tensor of the same layout."""
        if trace := jit_trace.get():
            trace.uses_grads = True
        return self._grad

    @grad.setter
    def grad(self, value: Any) -> None:
        if trace := jit_trace.get():
            trace.uses_grads = True
            refuse_unseen(self._node)
        if value is not None and shape_of(value) != self.shape:
            raise ShapeError(f"a gradient of shape {shape_of(value)} does not fit a tensor of shape {self.shape}")
        self._grad = None if value is None else Tensor(self._fit(detach(node_of(value))))

    @property
    def retains_grad(self) -> bool:
        """Whether it is no leaf, and `retain_grad` was called."""
        return not self.is_leaf and self._hooks is not None

    def detach(self, copy: bool = False, keep_grad: bool = False) -> Tensor:
        """The same value, through which no gradient flows.

        Parameters
        ----------
        copy : bool
            Needed to write to the result if this is a buffer or a leaf that requires a gradient. Such a write
            never changes the original; one to `data` does.
        keep_grad : bool
            Start with this tensor's `grad`.
        """
        result = Tensor(detach(self._node))
        result.grad = self._grad if keep_grad else None
        if not copy and (self._is_state or (self.requires_grad and self.is_leaf)):
            result._view = View(self, _DETACHED, None)
        return result

    # Changing what the handle points at

    @property
    def data(self) -> Tensor:
        """The detached value. Setting it, or changing it in place, changes this tensor behind autograd's back."""
        return self._make_view(detach(self._node), DataView())

    @data.setter
    def data(self, value: Any) -> None:
        if self._was_written_by(value, DataView):
            return
        node = node_of(value)
        refuse_lost_gradient(node, "setting data", PASS_AS_ARGUMENT)
        node = detach(node)
        if node.shape == self.shape:
            node = layout_like(node, self._node.spec)
        if self.requires_grad and node.dtype not in INEXACT:
            raise UnsupportedTypeError(f"a tensor that requires a gradient cannot hold {node.dtype} data")
        if not self.is_leaf and node.shape != self.shape:
            raise ShapeError(f"data of shape {node.shape} would part a result of shape {self.shape} from its gradient")
        if self._grad is not None and node.shape != self.shape:
            self._grad = None
        self._point_at(self._in_place_of_value(node))
        self.grad, self._view = self._grad, None

    def _was_written_by(self, value: Any, kind: type[ViewKind]) -> bool:
        """Whether `value` is a view that has just changed this tensor, as in the first half of ``t[0] += 1``."""
        view = value._view if isinstance(value, Tensor) else None
        return view is not None and view.written is self._node and view.source() is self and isinstance(view.kind, kind)

    def _make_view(self, node: Node, kind: ViewKind) -> Tensor:
        """A view of this tensor, whose value is `node`."""
        part = Tensor(with_own_gradient(node) if node is self._node else node)
        part._view = View(self, kind, self._view)
        return part

    def _value_version(self) -> int:
        """A number that changes when it gets a new value as a whole, but not when a part of it does."""
        serial, after_part = self._node.serial, self._after_part
        return after_part[1] if after_part is not None and after_part[0] == serial else serial

    def _in_place_of_value(self, node: Node) -> Node:
        """A result that is changed behind autograd's back still passes its gradient on, as in PyTorch."""
        node = detach(node)
        if self.is_leaf:
            return node
        with keeping_origin(track=True):
            old = self._node
            zero = where(call("isfinite", old), subtract(old, detach(old)), 0)
            return add(node, cast(zero, node.dtype))

    def move_to(self, locale: LocaleChoice) -> Self:
        """Move this leaf, and its gradient, to a locale or over several. It stays the same leaf."""
        if not self.is_leaf:
            raise GradientError("only a leaf can be moved in place; use to() on a result")
        self._point_at(with_layout(detach(self._node), self.chunks, locale_names(locale)))
        self.grad, self._view = self._grad, None
        return self

    def _point_at(self, node: Node) -> None:
        """Makes `node` the value. A leaf stays a leaf, and a buffer's change waits in `PENDING` to be computed."""
        if jit_trace.get():  # each call makes the change for real
            refuse_unseen(self._node)
            is_trained = self.requires_grad and self.is_leaf
            self._node = self._leaf_node(detach(node)) if is_trained else detach(node) if self._is_state else node
            return
        if self.requires_grad and self.is_leaf:
            node = self._leaf_node(limit_depth(detach(node)))
            STATE[id(self)] = self
        elif self._is_state:
            node = detach(node)
            if is_tracing.get() and depends_on_placeholder(node):
                raise GradientError(
                    "a function given to scan or map_blocks must be pure, but this one changes a buffer, as "
                    "BatchNorm does while training; use eval() or track_running_stats=False, or carry the value"
                )
            self._changes = 1 if self._node.payload is not None else getattr(self, "_changes", 0) + 1
            STATE[id(self)] = PENDING[id(self)] = self
        elif self._hooks is not None and self.retains_grad:  # that of the new value, as in PyTorch
            self._hooks.watching.pop(id(self), None)
            self._node, self._hooks = with_own_gradient(node), None
            return self.retain_grad() if node.tracked else None
        self._node = node
        compute_if_overdue(self)

    def _leaf_node(self, value: Node) -> Node:
        node = alias(value, tracked=True)
        node.owner = weakref.ref(self)
        return node

    def _fit(self, node: Node) -> Node:
        """`node` with this tensor's dtype, chunks and locales."""
        return layout_like(convert(node, self.dtype), self._node.spec)

    def __copy__(self) -> Self:
        result = object.__new__(type(self))
        result._node, result._grad, result._view, result._after_part = self._node, None, None, None
        result._is_state, result._hooks = self._is_state, None
        if self.requires_grad and self.is_leaf:
            result._node = result._leaf_node(self._node.inputs[0])
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        # xarray deep-copies its data in `copy`, `align`, `sortby` and more, where a new leaf would take the gradient.
        # Only the caller of `copy.deepcopy` tells those from a user's; within a larger copy, `memo` has entries.
        if not memo and sys._getframe(1).f_back.f_globals.get("__name__", "").startswith("xarray."):  # type: ignore[union-attr]
            return Tensor(self._node)
        return self.__copy__()  # values never change, so they can be shared

    # Layout and type

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> Tensor:
        """The value converted to `dtype`. Of NumPy's other arguments only `casting` makes a difference."""
        if dtype is self._node.form.spec.dtype:  # most layers end so
            return Tensor(self._node)
        if casting != "unsafe" and not np.can_cast(self.dtype, as_dtype(dtype), casting):
            raise UnsupportedTypeError(f"astype: {self.dtype} does not become {as_dtype(dtype)} by {casting!r} casting")
        return Tensor(convert(self._node, as_dtype(dtype)))

    def rechunk(self, chunks: Any) -> Tensor:
        """The same value in other chunks, given in any form that Dask takes."""
        spec = self._node.spec
        return Tensor(with_layout(self._node, as_chunks(chunks, spec.shape, spec.dtype, spec.chunks), spec.locales))

    def to(self, locale: LocaleChoice) -> Tensor:
        """The same value on a locale, or with its chunks spread over a list of them. Its gradient comes back."""
        return Tensor(with_layout(self._node, self.chunks, locale_names(locale)))

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    __hash__ = object.__hash__  # by identity, though `==` is elementwise

    if TYPE_CHECKING:
        # `_functions/methods` and `_io` attach these. They are written with tensors, so this module cannot import them.
        def _method(self, /, *arguments: Any, **options: Any) -> Tensor: ...
        def _operator(self, other: Any, /) -> Tensor: ...
        def _unary(self, /) -> Tensor: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...
        def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]: ...
        def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]: ...
        def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any: ...
        def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any: ...
        def backward(self, grad: Any = None, retain_graph: bool | None = None) -> None: ...
        def register_hook(self, hook: Callable[[Tensor], Any]) -> RemovableHandle: ...
        def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle: ...
        def retain_grad(self) -> None: ...
        def sort(self, axis: int = -1, **options: Any) -> None: ...
        def fill(self, value: Any) -> None: ...
        def copy_(self, source: Any) -> Self: ...
        def to_zarr(self, store: Any, path: str | None = None, **options: Any) -> None: ...
        def to_dask(self) -> Any: ...
        def to_device(self, device: Any, /, *, stream: None = None) -> Tensor: ...
        def __array_namespace__(self, /, *, api_version: str | None = None) -> Any: ...
        def __dlpack__(self, /, **options: Any) -> Any: ...
        def __dlpack_device__(self, /) -> tuple[int, int]: ...
        def __getstate__(self) -> Any: ...
        def __setstate__(self, state: Any) -> None: ...
        def __dask_graph__(self) -> Any: ...

        __dask_keys__ = __dask_layers__ = __dask_postcompute__ = __dask_postpersist__ = __dask_graph__
        __dask_tokenize__ = __dask_graph__
        device: ClassVar[str]
        __dask_optimize__: ClassVar[None]
        __dask_scheduler__: ClassVar[Callable[..., Any]]
        _from_dask: ClassVar[Callable[[Any], Tensor]]
        _register_with_xarray: ClassVar[Callable[[], None]]
        T: Tensor
        mT: Tensor
        real: Tensor
        imag: Tensor
        __add__ = __radd__ = __iadd__ = __sub__ = __rsub__ = __isub__ = __mul__ = __rmul__ = __imul__ = _operator
        __truediv__ = __rtruediv__ = __itruediv__ = __floordiv__ = __rfloordiv__ = __ifloordiv__ = _operator
        __mod__ = __rmod__ = __imod__ = __pow__ = __rpow__ = __ipow__ = __and__ = __rand__ = __iand__ = _operator
        __or__ = __ror__ = __ior__ = __xor__ = __rxor__ = __ixor__ = __matmul__ = __rmatmul__ = __imatmul__ = _operator
        __lshift__ = __rlshift__ = __ilshift__ = __rshift__ = __rrshift__ = __irshift__ = __getitem__ = _operator
        __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _operator  # type: ignore[assignment]
        __neg__ = __pos__ = __abs__ = __invert__ = _unary
        sum = prod = mean = var = std = max = min = argmax = argmin = any = all = cumsum = cumprod = _method
        reshape = transpose = permute = expand = shrink = flatten = swapaxes = squeeze = ravel = copy = _method
        dot = trace = diagonal = take = repeat = argsort = searchsorted = scatter_reduce = scatter_reduce_ = _method
        clip = round = __round__ = conj = conjugate = _method


def tensor_method(function: _Function) -> _Function:
    """Makes a function whose first argument is a tensor a method of `Tensor` too."""
    setattr(Tensor, function.__name__, function)
    return function


def with_own_gradient(node: Node) -> Node:
    """An equal node, so that a hook on a copy or a view sees only what flows through that."""
    return alias(node, tracked=True) if node.tracked and grad_mode.get() else node


def convert(node: Node, dtype: DType) -> Node:
    """`cast` for a dtype that a user chose. It refuses to drop an imaginary part."""
    if node.dtype == dtype:
        return node
    check_conversion(node.dtype, dtype)
    return cast(node, dtype)


def node_of(value: Any, dtype: DType | None = None) -> Node:
    """The node of a tensor, or a new one for a copy of anything that NumPy makes an array of."""
    if isinstance(value, Tensor):
        node = value._node if grad_mode.get() else detach(value._node)
        return node if dtype is None else convert(node, dtype)
    if isinstance(inner := unwrap_labelled(value), Tensor):
        return node_of(inner, dtype)
    if isinstance(value, np.ndarray) and value.dtype == object and holds_tensors([items := value.tolist()]):
        return node_of(items, dtype)
    if isinstance(value, list | tuple) and holds_tensors(value):
        return stack_nodes([node_of(item, dtype) for item in align_all("a list of arrays", *value)], 0)
    if hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None:
        if hasattr(value, "numblocks"):
            return node_of(Tensor._from_dask(value), dtype)
        raise UnsupportedTypeError(
            f"this {type(value).__name__} would be computed on the client; use lg.from_xarray or lg.from_dask"
        )
    array = copy_to_host(value, dtype)
    return from_array(array, Spec.of(array.shape, array.dtype))


def stack_nodes(parts: Sequence[Node], axis: int) -> Node:
    if not parts:
        raise ArgumentError("there are no tensors to join")
    shape, axis = parts[0].shape, as_axis(axis, parts[0].ndim + 1)
    if other := next((part for part in parts if part.shape != shape), None):
        raise ShapeError(f"stack: shapes {shape} and {other.shape} differ")
    return concatenate([reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


def unwrap_labelled(value: Any) -> Any:
    """The tensor that backs one of xarray's arrays. Anything else is given back as it is."""
    return value.data if hasattr(value, "dims") and isinstance(getattr(value, "data", None), Tensor) else value


def holds_tensors(items: Sequence[Any]) -> bool:
    """Whether nested lists hold something whose gradient, mask or labels NumPy would drop."""
    kinds = set(map(type, items))
    if any(issubclass(kind, Tensor | np.ma.MaskedArray) or hasattr(kind, "dims") for kind in kinds):
        return True
    is_nested = any(issubclass(kind, list | tuple) for kind in kinds)
    return is_nested and any(holds_tensors(item) for item in items if isinstance(item, list | tuple))


def shape_of(value: Any) -> Shape:
    """`np.shape`, which for a list would compute the tensors in it."""
    return node_of(value).shape if isinstance(value, list | tuple) and holds_tensors(value) else np.shape(value)


def view_of(value: Any, node: Node, kind: ViewKind) -> Tensor:
    """A tensor for `node`, whose changes go back to `value` if that is a tensor."""
    source = value if isinstance(value, Tensor) else unwrap_labelled(value)
    return source._make_view(node, kind) if isinstance(source, Tensor) else Tensor(node)


def operand_of(value: Any) -> Operand:
    """Like `node_of`, but Python numbers stay weakly typed."""
    if isinstance(value, Tensor):
        return value._node
    return value if type(value) in PYTHON_NUMBERS else node_of(value)
