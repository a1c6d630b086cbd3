"""Loops, and recomputing in place of remembering."""

import operator
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from locograd._chunks import even_sizes
from locograd._control.body import Trace, trace
from locograd._control.call import Call
from locograd._control.loop import Loop
from locograd._deferred import members
from locograd._draws import STREAM
from locograd._dtypes import INT64
from locograd._errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._graph import Node, Spec
from locograd._ops.elementwise import cast
from locograd._ops.layout import laid_out_like
from locograd._ops.shape import filled
from locograd._ops.sources import small
from locograd._tensor import Tensor, node_of
from locograd._transforms.nests import leaves, mapped, ordered_like, refilled

_LARGEST_STACKED_CHUNK = 32 << 20


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, with the values inside it computed again in the backward pass instead of being kept.

    `f` must be pure, and give a tensor or a tuple, list or dict of them. Its random draws repeat.
    """

    @wraps(f)
    def recomputed(*arguments: Any, **options: Any) -> Any:
        results = []

        def call() -> list[Node]:
            results.append(f(*arguments, **options))
            return [value._node for value in leaves(results[0]) if isinstance(value, Tensor)]

        traced = trace(call, [])  # to the trace, the arguments are values that it closes over
        outputs = iter(members(Call(traced.body, recomputes=True), traced.captured, traced.specs))
        return mapped(lambda value: Tensor(next(outputs)) if isinstance(value, Tensor) else value, results[0])

    return recomputed


def scan(f: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any = None, length: int | None = None) -> Any:
    """Loop ``carry, y = f(carry, x)`` over the first axis of `xs`, as one node of the graph.

    `f` is recorded once, so it must be pure. Tensors that it closes over get gradients, and its random draws
    differ in each iteration. If the states do not all fit in memory, the gradient keeps some and recomputes
    the others.

    Parameters
    ----------
    f : callable
    init : tensor, or a tuple, list or dict of them
        `f` must give back a carry of the same shapes and dtypes.
    xs : likewise, optional
        Without it, `x` is None.
    length : int, optional
        Needed without `xs`.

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
    carry, scanned = [node_of(value) for value in leaves(init)], [node_of(value) for value in leaves(xs)]
    length = _length(scanned, length)
    stacked: list[Any] = []

    def step(number: Node, *nodes: Node) -> list[Node]:
        tensors = list(map(Tensor, nodes))
        with STREAM.folding_in(number):
            result = f(refilled(init, tensors), refilled(xs, tensors[len(carry) :]))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise UnsupportedTypeError(f"scan: the function must give a pair (carry, y), not {result!r}; y may be None")
        new, stacked[:] = leaves(ordered_like(result[0], init)), [result[1]]
        if len(new) != len(carry):
            raise ShapeError(f"scan: the carry goes in with {len(carry)} tensors and comes out with {len(new)}")
        return [node_of(value) for value in (*new, *leaves(result[1]))]

    def recorded() -> Trace:
        rows = [Spec.of(x.shape[1:], x.dtype, x.spec.chunks[1:], x.spec.locales) for x in scanned]
        return trace(step, [Spec.of((), INT64), *(node.spec for node in carry), *rows])

    traced = recorded()
    # A Python number has no dtype of its own, so it takes the one that the function gives it.
    fitted = [
        cast(node, spec.dtype) if type(value) in (int, float) else node
        for value, node, spec in zip(leaves(init), carry, traced.specs, strict=False)
    ]
    if fitted != carry:
        carry = fitted
        traced = recorded()
    for node, spec in zip(carry, traced.specs, strict=False):
        if (node.shape, node.dtype) != (spec.shape, spec.dtype):
            raise ShapeError(f"scan: a carry goes in as {node.spec} and comes out as {spec}; make init like the latter")

    # A state that starts as one chunk is cut like the data that it meets.
    carried = tuple(node.spec if node.spec.is_cut else spec for node, spec in zip(carry, traced.specs, strict=False))
    specs = [_stacked(spec, length) for spec in traced.specs[len(carry) :]]
    if length:
        inputs = [small(0, INT64), *map(laid_out_like, carry, carried), *scanned, *traced.captured]
        loop = Loop(traced.body, length, carried, len(scanned), traced.nbytes)
        results = members(Call(loop), inputs, [*carried, *specs])
    else:
        results = [*carry, *(filled(0, spec) for spec in specs)]
    return refilled(init, map(Tensor, results)), refilled(stacked[0], map(Tensor, results[len(carry) :]))


def _length(scanned: Sequence[Node], length: int | None) -> int:
    if any(not x.ndim for x in scanned):
        raise ShapeError("scan: xs must have an axis to scan along")
    lengths = {x.shape[0] for x in scanned} | ({operator.index(length)} if length is not None else set())
    if len(lengths) > 1:
        raise ShapeError(f"scan: xs of shapes {[x.shape for x in scanned]} and length {length} disagree")
    if not lengths or min(lengths) < 0:
        raise ArgumentError(f"scan needs xs, or a length that is not negative; length is {length}")
    return lengths.pop()


def _stacked(row: Spec, length: int) -> Spec:
    chunk_bytes = row.dtype.itemsize * length
    for sizes in row.chunks:
        chunk_bytes *= max(sizes)
    along = even_sizes(length, -(-chunk_bytes // _LARGEST_STACKED_CHUNK))
    return Spec.of((length, *row.shape), row.dtype, (along, *row.chunks), row.locales)
