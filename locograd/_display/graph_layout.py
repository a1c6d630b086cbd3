"""Lays out a small acyclic graph in rows, and draws it as SVG."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple, TypeAlias

from locograd._base.markup import Html, element

_HEIGHT, _ROW, _GAP, _LETTER = 40, 64, 14, 6.8  # pixels
_LONGEST_LABEL = 48

Slot: TypeAlias = tuple[int, int]  # a box's number and a row: its own, or one that its arrows pass through


class Box(NamedTuple):
    """One labelled node of the drawing. `sources` are the numbers of the earlier boxes that point to it."""

    title: str
    detail: str
    colours: tuple[str, ...]
    sources: tuple[int, ...]
    is_output: bool


def draw(boxes: Sequence[Box]) -> Html:
    """The boxes and their arrows as SVG. An arrow that spans rows gets an empty slot in each, to avoid the boxes."""
    boxes = [box._replace(title=_truncate(box.title), detail=_truncate(box.detail)) for box in boxes]
    row_of = _rows(boxes)
    arrows: dict[tuple[Slot, Slot], None] = {}
    for number, box in enumerate(boxes):
        for source in box.sources:
            passed = [(source, row) for row in range(row_of[source], row_of[number])]
            arrows.update(dict.fromkeys(pairwise([*passed, (number, row_of[number])])))
    widths: dict[Slot, float] = {slot: 0 for arrow in arrows for slot in arrow}
    for number, box in enumerate(boxes):
        widths[number, row_of[number]] = 16 + _LETTER * max(1.15 * len(box.title), len(box.detail))
    middles = _middles(widths, list(arrows))

    parts = []
    for upper, lower in arrows:
        x, y, to_x, to_y = middles[upper], upper[1] * _ROW + _HEIGHT, middles[lower], lower[1] * _ROW
        if widths[lower]:
            to_x += max(-widths[lower] / 3, min(widths[lower] / 3, (x - to_x) / 4))
        end = "m-3,-5l3,5l3,-5" if widths[lower] else f"v{_HEIGHT}"
        curve = f"M{x:.0f},{y}C{x:.0f},{y + 14} {to_x:.0f},{to_y - 16} {to_x:.0f},{to_y}{end}"
        parts.append(element("path", d=curve, fill="none", stroke="currentColor", opacity=0.55))
    for number, box in enumerate(boxes):
        slot = number, row_of[number]
        parts.append(_box(box, middles[slot] - widths[slot] / 2, slot[1] * _ROW, widths[slot]))
    width = round(max(middles[slot] + widths[slot] / 2 for slot in widths)) + 12
    height = max(row_of) * _ROW + _HEIGHT + 8
    frame = {"width": width, "height": height, "viewBox": f"-10 -4 {width} {height}"}
    return element("svg", *parts, xmlns="http://www.w3.org/2000/svg", font_family="sans-serif", **frame)


def _truncate(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 3] + "..."


def _rows(boxes: Sequence[Box]) -> list[int]:
    """The row of each box: just above that of its first reader."""
    rows: list[int] = []
    for box in boxes:
        rows.append(1 + max((rows[source] for source in box.sources), default=-1))
    for number in reversed(range(len(boxes))):
        readers = [rows[i] for i, box in enumerate(boxes) if number in box.sources]
        rows[number] = min(readers, default=rows[number] + 1) - 1
    return rows


def _middles(widths: dict[Slot, float], arrows: Sequence[tuple[Slot, Slot]]) -> dict[Slot, float]:
    """The x of each slot. It sweeps up and down, moving each slot towards its neighbours in the row before."""
    rows: dict[int, list[Slot]] = defaultdict(list)
    for slot in sorted(widths):
        rows[slot[1]].append(slot)
    middles = dict.fromkeys(widths, 0.0)
    for upwards in (False, True, False, True):
        neighbours = defaultdict(list)
        for upper, lower in arrows:
            neighbours[upper if upwards else lower].append(lower if upwards else upper)
        for _, slots in sorted(rows.items(), reverse=upwards):
            wished = {slot: fmean(middles[other] for other in neighbours[slot] or [slot]) for slot in slots}
            slots.sort(key=wished.__getitem__)
            edge = -float("inf")
            for slot in slots:
                middles[slot] = max(wished[slot], edge + _GAP + widths[slot] / 2)
                edge = middles[slot] + widths[slot] / 2
            drift = fmean(middles[slot] - wished[slot] for slot in slots)
            middles.update({slot: middles[slot] - drift for slot in slots})
    left = min(middles[slot] - widths[slot] / 2 for slot in widths)
    return {slot: middle - left for slot, middle in middles.items()}


def _box(box: Box, x: float, y: float, width: float) -> Html:
    outline = {"stroke": "currentColor", "stroke_width": 2 if box.is_output else 0.6}
    parts = [element("rect", width=f"{width:.0f}", height=_HEIGHT, fill="gray", fill_opacity=0.1, **outline)]
    for i, colour in enumerate(box.colours):
        share = (width - 2) / len(box.colours)
        parts.append(element("rect", x=f"{1 + i * share:.1f}", y=1, width=f"{share:.1f}", height=5, fill=colour))
    centred = {"x": f"{width / 2:.0f}", "text_anchor": "middle", "fill": "currentColor"}
    parts.append(element("text", box.title, y=20 if box.detail else 24, font_size=12, font_weight="bold", **centred))
    parts.append(element("text", box.detail, y=34, font_size=11, **centred))
    return element("g", *parts, transform=f"translate({x:.0f},{y})")
