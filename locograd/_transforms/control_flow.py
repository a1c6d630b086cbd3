"""`scan`, a loop as one node, and `checkpoint`, which recomputes values in the backward pass to save memory."""

import operator
from collections.abc import Callable, Sequence
from functools import wraps
from math import prod
from typing import Any

import numpy as np

from locograd._autodiff.call import Call
from locograd._autodiff.deferred import apply_bundle
from locograd._autodiff.guards import call_user_function
from locograd._autodiff.loop import Loop, While, row_spec
from locograd._autodiff.tracing import Trace, trace
from locograd._base.chunks import even_sizes
from locograd._base.dtypes import (
    COMPLEX64,
    COMPLEX128,
    COMPLEXES,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    SINGLES,
    DType,
    complex_dtype,
    real_dtype,
)
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions.dispatch.labels import labelled_like
from locograd._graph import Node, Spec, topological
from locograd._graph.bundle import Member
from locograd._graph.node import next_serial
from locograd._ops.layout import layout_like
from locograd._ops.math.elementwise import cast, where
from locograd._ops.movement.shape import fill_with
from locograd._ops.movement.slicing import flip_axis
from locograd._ops.sources import literal
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor, node_of, unwrap_labelled
from locograd._transforms.pytrees import ordered_like, tree_leaves, tree_map, tree_with_leaves
from locograd._transforms.scan_labels import align_scanned, first_labelled, rows_like, stacks_like, with_labels_of

_LARGEST_STACKED_CHUNK = 32 << 20
_SINGLE = {FLOAT64: FLOAT32, COMPLEX128: COMPLEX64}
ALWAYS_HOISTED = 1 << 20  # bytes of a loop-invariant value; one as large as a step's arguments is hoisted too


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `f` so that the backward pass computes the values inside it again, instead of keeping them.

    `f` must be pure, and give a tensor, a DataArray or Dataset of tensors, or a tuple, list or dict of them.
    Its random draws repeat.

    Examples
    --------
    >>> lg.grad(lg.checkpoint(lambda x: (x * x) ** 2))(2.0).item()
    32.0
    """

    @wraps(f)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        results = []

        def call() -> list[Node]:
            results.append(f(*arguments, **options))
            return [leaf._node for leaf in map(unwrap_labelled, tree_leaves(results[0])) if isinstance(leaf, Tensor)]

        def with_output(leaf: Any) -> Any:
            return labelled_like(leaf, Tensor(next(outputs))) if isinstance(unwrap_labelled(leaf), Tensor) else leaf

        traced = trace(call, [])  # to the trace, the arguments are values that it closes over
        outputs = iter(apply_bundle(Call(traced.body, recomputes=True), traced.captured, traced.specs))
        return tree_map(with_output, results[0])

    return wrapper


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> Any:
    """Loop ``carry, y = f(carry, x)`` over the first axis of `xs`, as one node of the graph.

    `f` is recorded once, so it must be pure. Tensors that it closes over get gradients, and its random draws
    differ in each iteration. If the states do not all fit in memory, the gradient keeps some and recomputes
    the others.

    Parameters
    ----------
    f : callable
    init : tensor, or a tuple, list or dict of them
        `f` must give back a carry of the same shapes and dtypes. A Python number takes the dtype of what `f`
        combines it with.
    xs : likewise, optional
        Without it, `x` is None. DataArrays and Datasets keep their labels, here and in `init`.
    length : int, optional
        Needed without `xs`.
    reverse : bool
        Go from the last row of `xs` to the first. Each `y` is still stacked at the position of its `x`.

    Returns
    -------
    carry, ys
        The last carry, and each `y` stacked along a new first axis.

    Examples
    --------
    >>> total, running = lg.scan(lambda total, x: (total + x, total + x), 0, lg.arange(4))
    >>> running.compute()
    array([0, 1, 3, 6])
    """
    return record_loop("scan", f, init, xs, length, reverse)


def record_loop(
    name: str,
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    length: int | None,
    reverse: bool = False,
    as_while: Callable[[Loop], While] | None = None,
) -> Any:
    """Records a scan; or a while loop, whose `y` says whether the step counts."""
    leader = first_labelled(xs)
    xs = align_scanned(xs, leader)
    carry, scanned = [node_of(value) for value in tree_leaves(init)], [node_of(value) for value in tree_leaves(xs)]
    length = _length(scanned, length)
    scanned = [flip_axis(x, 0) for x in scanned] if reverse else scanned
    stacked: list[Any] = []
    numbers = {i: value for i, value in enumerate(tree_leaves(init)) if type(value) in (int, float, complex)}
    outputs: list[Node] = []
    new: list[Any] = []
    first_draw = STREAM.position

    def step(number: Node, *nodes: Node) -> list[Node]:
        tensors = list(map(Tensor, nodes))
        with STREAM.folding_in(number):
            result = call_user_function(f, tree_with_leaves(init, tensors), rows_like(xs, tensors[len(carry) :]))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise UnsupportedTypeError(f"scan: the function must give a pair (carry, y), not {result!r}; y may be None")
        new[:], stacked[:] = tree_leaves(ordered_like(name, result[0], init)), [result[1]]
        if len(new) != len(carry):
            raise ShapeError(f"{name}: the carry goes in with {len(carry)} tensors and comes out with {len(new)}")
        outputs[:] = [node_of(value) for value in (*new, *tree_leaves(result[1]))]
        for i in numbers:
            if _rank(outputs[i].dtype) < _rank(nodes[i].dtype):  # the other way round would truncate the number
                outputs[i] = cast(outputs[i], nodes[i].dtype)
        for i, old in enumerate(nodes if as_while else ()):
            if (old.shape, old.dtype) == (outputs[i].shape, outputs[i].dtype):
                outputs[i] = where(outputs[-1], outputs[i], old)
        return outputs

    def trace_step() -> Trace:
        specs = [Spec.of((), INT64), *(node.spec for node in carry), *(row_spec(x.spec) for x in scanned)]
        STREAM.position = first_draw
        return trace(step, specs, hoist_up_to=max(ALWAYS_HOISTED, sum(spec.nbytes for spec in specs)))

    begun = next_serial()
    traced = trace_step()
    if (labelled := with_labels_of(init, new)) is not None:
        init = labelled
        traced = trace_step()

    def retype(dtypes: dict[int, DType]) -> bool:
        """Gives the Python numbers `dtypes`, and records again if that changes any."""
        nonlocal traced
        changed = [i for i in dtypes if dtypes[i] != carry[i].dtype and _holds(dtypes[i], numbers[i])]
        for i in changed:
            carry[i] = literal(numbers[i], dtypes[i])
        traced = trace_step() if changed else traced
        return bool(changed)

    def settle() -> None:
        for _ in range(2 * len(numbers)):  # a dtype may pass from one number to the next
            if not retype({i: outputs[i].dtype for i in numbers}):
                break

    # A Python number has no dtype of its own: it tries that of the data it meets, and then takes what comes out.
    retype({i: _dtype_met(outputs[i], begun) for i in numbers})
    settle()
    if any(old.dtype in SINGLES and old.dtype != output.dtype for old, output in zip(carry, outputs, strict=False)):
        # A clock meets no data on its own way, but must not widen the state. Below float32 it would stall.
        retype({i: _SINGLE[carry[i].dtype] for i in numbers if carry[i].dtype in _SINGLE})
        settle()
    for node, spec in zip(carry, traced.specs, strict=False):
        if (node.shape, node.dtype) != (spec.shape, spec.dtype):
            raise ShapeError(
                f"{name}: a carry goes in as {node.spec} and comes out as {spec}; make init like the latter"
            )

    # A state that starts as one chunk is chunked like the data that it meets.
    carried = tuple(
        node.spec if node.spec.is_chunked else spec for node, spec in zip(carry, traced.specs, strict=False)
    )
    specs = [_stacked_spec(spec, length) for spec in traced.specs[len(carry) :]]
    if length:
        inputs = [literal(0, INT64), *map(layout_like, carry, carried), *scanned, *traced.captured]
        loop = Loop(traced.body, length, carried, len(scanned), traced.nbytes)
        results = apply_bundle(Call(as_while(loop) if as_while else loop), inputs, [*carried, *specs])
        if reverse:
            results[len(carry) :] = [flip_axis(ys, 0) for ys in results[len(carry) :]]
    else:
        results = [*carry, *(fill_with(0, spec) for spec in specs)]
    return tree_with_leaves(init, map(Tensor, results)), stacks_like(
        stacked[0], map(Tensor, results[len(carry) :]), leader
    )


def _rank(dtype: DType) -> int:
    return 3 if dtype in COMPLEXES else 2 if dtype in FLOATS else int(dtype.kind != "b")


def _holds(dtype: DType, number: float) -> bool:
    return _rank(dtype) >= 2 or np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def _dtype_met(result: Node, begun: int) -> DType:
    """The widest dtype narrower than a Python number's among the values of its kind that `result` is made from."""

    def same_kind(node: Node) -> list[Node]:
        sources = node.inputs if node.serial > begun else ()
        if isinstance(node.op, Member) and sources:
            sources = sources[0].inputs
        return [source for source in sources if min(_rank(source.dtype), 2) == min(_rank(result.dtype), 2)]

    met = (real_dtype(node.dtype) for node in topological([result], same_kind))
    narrow = [complex_dtype(dtype) if result.dtype in COMPLEXES else dtype for dtype in met if dtype.itemsize < 8]
    return max(narrow, key=lambda dtype: dtype.itemsize, default=result.dtype)


def _length(scanned: Sequence[Node], length: int | None) -> int:
    if any(not x.ndim for x in scanned):
        raise ShapeError("scan: xs must have an axis to scan along")
    lengths = {x.shape[0] for x in scanned} | ({operator.index(length)} if length is not None else set())
    if len(lengths) > 1:
        raise ShapeError(f"scan: xs of shapes {[x.shape for x in scanned]} and length {length} disagree")
    if not lengths or min(lengths) < 0:
        raise ArgumentError(f"scan needs xs, or a length that is not negative; length is {length}")
    return lengths.pop()


def _stacked_spec(row: Spec, length: int) -> Spec:
    chunk_bytes = row.dtype.itemsize * length * prod(map(max, row.chunks))
    along = even_sizes(length, -(-chunk_bytes // _LARGEST_STACKED_CHUNK))
    return Spec.of((length, *row.shape), row.dtype, (along, *row.chunks), row.locales)
