"""Chooses the chunks in which a long scan runs. On a small state, exchanging halos takes longer than the steps do."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from locograd._autodiff.loop import Loop, row_spec
from locograd._autodiff.tracing import Body, Placeholder
from locograd._base.chunks import chunk_count, even_sizes
from locograd._graph import Node, Spec, Window, apply, recording, topological
from locograd._graph.bundle import Bundle
from locograd._ops.layout import Rechunk

_LARGEST_RECUT = 2 << 20  # bytes of the state on a locale
_LARGEST_JOINED = 8 << 20  # bytes that a step reads and computes, if it is to run on one locale


class LoopLayout(NamedTuple):
    loop: Loop
    inputs: tuple[Spec, ...]
    rows: tuple[Spec, ...]  # of the stacked results


@lru_cache(maxsize=64)
def layout_without_halos(loop: Loop, inputs: tuple[Spec, ...], locales: int, room: int) -> LoopLayout | None:
    """Splits another axis, along which the steps need no exchange; or else none. `room` bounds the bytes that move."""
    state, body = sum(spec.nbytes for spec in loop.carried), loop.body
    if not isinstance(body, Body) or state > _LARGEST_RECUT * locales or any(spec.locales for spec in inputs):
        return None
    if any(op.fixed_chunks or op.is_users or op.reads_storage or isinstance(op, Bundle) for op, _, _ in body.steps):
        return None
    results, nodes = _step(loop, inputs)
    moved = sum(spec.nbytes for spec in inputs) + loop.length * sum(x.spec.nbytes for x in results[len(loop.carried) :])
    lead = max(loop.carried, key=lambda spec: spec.nbytes, default=None)
    if not (lead and lead.is_chunked) or moved > room or not any(map(_has_halo, nodes)):
        return None
    parts = min(locales, chunk_count(lead.edges))
    is_light = sum(x.spec.nbytes for x in nodes) <= _LARGEST_JOINED and not any(x.op.handwritten for x in nodes)
    even = [axis - lead.ndim for axis, n in enumerate(lead.shape) if 2 * -(-n // parts) * parts <= 3 * n]
    for axis in [*even * (parts > 1), *[None] * is_light]:
        specs = tuple(_recut(loop, inputs, axis, lead.shape[axis or 0], parts))
        results, nodes = _step(loop, specs)
        carried = specs[1 : 1 + len(loop.carried)]
        if not any(_exchanges(node, 1 if axis is None else parts) for node in nodes):
            return LoopLayout(replace(loop, carried=carried), specs, tuple(x.spec for x in results[len(carried) :]))
    return None


def _step(loop: Loop, inputs: Sequence[Spec]) -> tuple[Sequence[Node], list[Node]]:
    """The results of one step, and all its nodes."""
    with recording(track=False, origin=0):
        specs = (row_spec(spec) if _is_scanned(loop, i) else spec for i, spec in enumerate(inputs))
        results = loop.body(*(apply(Placeholder(spec)) for spec in specs))
    return results, topological(results)


def _is_scanned(loop: Loop, position: int) -> bool:
    return 0 < position - len(loop.carried) <= loop.scanned


def _recut(loop: Loop, inputs: Sequence[Spec], axis: int | None, length: int, parts: int) -> Iterator[Spec]:
    """`axis` counts from the end, as broadcasting does."""
    for position, spec in enumerate(inputs):
        steps = spec.chunks[: _is_scanned(loop, position)]
        row: list[tuple[int, ...]] = [(n,) for n in spec.shape[len(steps) :]]
        if axis is not None and len(row) >= -axis and spec.shape[axis] == length:
            row[axis] = even_sizes(length, parts)
        yield Spec.of(spec.shape, spec.dtype, (*steps, *row))


def _split_axes(node: Node) -> Iterator[object]:
    for source, axes in zip(node.inputs, node.form.signature.inputs, strict=True):
        yield from (label for axis, label in enumerate(axes) if source.spec.splits(axis))


def _has_halo(node: Node) -> bool:
    return any(isinstance(axis, Window) for axis in _split_axes(node))


def _exchanges(node: Node, parts: int) -> bool:
    if node.spec.locales or chunk_count(node.spec.edges) > parts:
        return True
    if isinstance(node.op, Rechunk) and node.inputs[0].spec.is_chunked and node.inputs[0].spec is not node.spec:
        return True
    return any(axis is None or axis not in node.form.signature.output for axis in _split_axes(node))
