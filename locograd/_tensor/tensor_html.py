"""A tensor's HTML in a notebook: its shape and state, and a picture of its chunks. Nothing is computed."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise, product
from math import prod

import numpy as np
from dask.utils import format_bytes

from locograd._base.chunks import ChunkIndex, Edges
from locograd._base.markup import Html, card, element, facts, join_html, note
from locograd._graph import Node
from locograd._ops.layout import skip_aliases
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.common.locales import Locale, machine_of
from locograd._tensor.locales_html import EVERYWHERE, colour_of, locales_now, swatch

_LONGEST, _SHORTEST = 160, 24  # pixels of the picture's sides
_MOST_BOXES = 24  # along one side
_MOST_LISTED = 12


def _known_value(node: Node) -> object:
    node = skip_aliases(node)
    return node.cached if node.is_known else node.payload


def chunk_placement(node: Node, live: Sequence[Locale]) -> tuple[list[int], Callable[[ChunkIndex], int]] | None:
    """Where a value's chunks are, or will be: its locales, and a function from a chunk index to that chunk's.

    Locales are given as positions in `live`. The result is None for a value that is replicated wherever it is needed.
    """
    spec, value = node.spec, _known_value(node)
    if not live or (len(live) > 1 and not spec.is_chunked and not spec.locales):
        return None
    machine = machine_of(list(live))
    if isinstance(value, DistributedArray) and value.arrangement.homes:
        edges, names = value.arrangement.edges, value.arrangement.homes
    else:
        edges, names = spec.edges, spec.locales or machine.names
    counts = [len(axis) - 1 for axis in edges]
    places = [machine.locale(name) for name in names[: prod(counts)]]

    def locale_of(index: ChunkIndex) -> int:
        if edges != spec.edges:
            starts = (axis[i] for axis, i in zip(spec.edges, index, strict=True))
            index = tuple(min(bisect_right(a, start), len(a) - 1) - 1 for a, start in zip(edges, starts, strict=True))
        return places[int(np.ravel_multi_index(index, counts)) * len(places) // prod(counts)] if index else places[0]

    return sorted(set(places)), locale_of


def tensor_html(kind: str, op: str, node: Node) -> Html:
    spec, live = node.spec, locales_now()
    counts = [len(axis) for axis in spec.chunks]
    largest = tuple(max(axis, default=0) for axis in spec.chunks)
    places = chunk_placement(node, live)
    if places is None:
        where = swatch(EVERYWHERE, "each that needs it" if live else "none yet")
    else:
        listed = [swatch(colour_of(i), live[i].name) for i in places[0][:_MOST_LISTED]]
        where = join_html(*listed, f"and {len(places[0]) - _MOST_LISTED} more" * (len(places[0]) > _MOST_LISTED))
    grid = f" ({' x '.join(map(str, counts))})" * (sum(count > 1 for count in counts) > 1)
    size = format_bytes(prod(largest) * spec.dtype.itemsize)
    rows = {
        "shape": spec.shape,
        "dtype": spec.dtype,
        "size": format_bytes(spec.nbytes),
        "chunks": f"{prod(counts):,}{grid} of up to {largest}, {size}" if prod(counts) > 1 else 1,
        "locales": where,
        "value": _state(node, op) + "; requires a gradient" * node.tracked,
    }
    picture = _picture(node, (lambda index: colour_of(places[1](index))) if places else (lambda _: EVERYWHERE))
    style = "display:flex;flex-wrap:wrap;align-items:center;gap:0 20px"
    return card(kind, element("div", facts(rows.items()), picture, style=style))


def _state(node: Node, op: str) -> str:
    value = _known_value(node)
    if value is None:
        return "lazy" + f" ({op})" * (op != "input")
    if not isinstance(value, DistributedArray) or value.session is None:
        return "on the client"
    if not value.session.is_open:
        return "its cluster was closed"
    return "held by the locales" if value.is_alive() else "lost with a worker"


def _picture(node: Node, colour: Callable[[ChunkIndex], str]) -> Html:
    """Draw the chunks along two axes, preferring chunked and long ones, in the colours of their locales."""
    spec = node.spec
    if not spec.ndim or not spec.size:
        return Html()
    by_interest = sorted(range(spec.ndim), key=lambda axis: (len(spec.edges[axis]) == 2, spec.shape[axis] == 1))
    axes = sorted(by_interest[:2])
    lengths = [spec.shape[axis] for axis in axes]
    sides = [max(_SHORTEST, _LONGEST * (length / max(lengths)) ** 0.5) for length in lengths]
    spans = [_spans(spec.edges[axis], side) for axis, side in zip(axes, sides, strict=True)]
    if len(axes) == 1:
        sides, spans = [_SHORTEST, *sides], [[(0, 0.0, _SHORTEST)], *spans]
    boxes = []
    for (row, top, bottom), (column, left, right) in product(*spans):
        chosen = dict(zip(axes[::-1], (column, row), strict=False))
        index = tuple(chosen.get(axis, 0) for axis in range(spec.ndim))
        place = {"x": left, "y": top, "width": max(right - left - 1, 0.5), "height": max(bottom - top - 1, 0.5)}
        boxes.append(element("rect", fill=colour(index), **{name: f"{value:.1f}" for name, value in place.items()}))

    height, width = sides
    names = [f"axis {axis}: " * (spec.ndim > 2) + f"{spec.shape[axis]:,}" for axis in axes]
    margin = max(0, 3.5 * len(names[-1]) - width / 2)
    labels = [element("text", names[-1], x=f"{width / 2:.0f}", y=f"{height + 13:.0f}", text_anchor="middle")]
    if len(axes) == 2:
        labels.append(element("text", names[0], x=f"{width + 5:.0f}", y=f"{height / 2 + 4:.0f}"))
    drawn = element("g", *boxes, *labels, transform=f"translate({margin:.0f},4)", fill="currentColor", font_size=11)
    svg = element("svg", drawn, width=round(width + 2 * margin + 7 * len(names[0]) + 8), height=round(height + 22))
    is_thinned = any(len(spec.edges[axis]) - 1 > _MOST_BOXES for axis in axes)
    return element("div", svg, *[note("a box stands for several chunks")] * is_thinned)


def _spans(edges: Edges, pixels: float) -> list[tuple[int, float, float]]:
    """For each box along a side: its first chunk, and its two ends in pixels. An empty chunk has no box."""
    count = len(edges) - 1
    boxes = min(count, _MOST_BOXES)
    firsts = [i * count // boxes for i in range(boxes + 1)]
    scale = pixels / edges[-1]
    return [(a, edges[a] * scale, edges[b] * scale) for a, b in pairwise(firsts) if edges[b] > edges[a]]
