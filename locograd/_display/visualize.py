"""`lg.visualize`: draws the graph behind some tensors, in few enough boxes to read."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from locograd._autodiff.loop import Loop
from locograd._autodiff.names import display_name, is_backward_pass
from locograd._base.errors import ArgumentError
from locograd._base.markup import card, count_text, element
from locograd._display.graph_layout import Box, draw
from locograd._graph import Node, topological
from locograd._graph.bundle import Bundle, Member
from locograd._ops.layout import Alias
from locograd._tensor.locales_html import EVERYWHERE, colour_of, locales_now, swatch
from locograd._tensor.tensor import Tensor, node_of
from locograd._tensor.tensor_html import chunk_placement

_MOST_BOXES = 40
_GROUPS = 12


@dataclass(frozen=True, repr=False)
class Picture:
    """What `visualize` returns. A notebook shows it, and `svg` is the text of an SVG file."""

    svg: str
    _caption: str
    _html: str

    def __repr__(self) -> str:
        return f"<a picture of {self._caption}; a notebook shows it, or write its .svg to a file>"

    def _repr_html_(self) -> str:
        return self._html


def visualize(*tensors: Tensor) -> Picture:
    """Draw the ops that give `tensors`, each with its shape and its locales. Nothing is computed.

    Past 40 ops, consecutive ones share a box. A scan is one box, and so is a backward pass that is not built yet.

    Returns
    -------
    Picture
        Shows itself in a notebook. Its `svg` is the text of an SVG file.
    """
    if not tensors:
        raise ArgumentError("visualize needs a tensor to draw")
    outputs = [_skip_to_leaf(t._node if isinstance(t, Tensor) else node_of(t)) for t in tensors]
    nodes, live = topological(outputs, _sources), locales_now()
    count = len(nodes) if len(nodes) <= _MOST_BOXES else _GROUPS
    groups = [nodes[i * len(nodes) // count : (i + 1) * len(nodes) // count] for i in range(count)]
    number = {node: i for i, group in enumerate(groups) for node in group}
    boxes, used = [], set()
    for i, group in enumerate(groups):
        layouts = {node.spec: node for node in group if not isinstance(node.op, Bundle)}
        places = sorted({at for node in layouts.values() if (found := chunk_placement(node, live)) for at in found[0]})
        used.update(places or [-1] * bool(layouts))
        colours = tuple(map(colour_of, places)) or (EVERYWHERE,) * bool(layouts)
        sources = sorted({number[source] for node in group for source in _sources(node)} - {i})
        boxes.append(Box(*_labels(group), colours, tuple(sources), any(node in outputs for node in group)))

    caption = count_text(len(nodes), "op") + f" in {count} groups" * (count < len(nodes))
    legend = [
        swatch(EVERYWHERE, "each locale that needs it") if at < 0 else swatch(colour_of(at), f"locale {live[at].name}")
        for at in sorted(used)
    ]
    svg = draw(boxes)
    parts = element("div", *legend, style="padding:2px 10px 8px"), element("div", svg, style="overflow-x:auto")
    return Picture(svg, caption, card(caption, *parts))


def _skip_to_leaf(node: Node) -> Node:
    """Of the aliases, only a leaf's is drawn."""
    while isinstance(node.op, Alias) and not node.owner:
        node = node.inputs[0]
    return node


def _sources(node: Node) -> list[Node]:
    """The inputs to draw. Python's numbers and the locations of files are left out."""
    if isinstance(node.op, Alias) or (node.is_known and not node.tracked):
        return []
    sources = map(_skip_to_leaf, node.inputs)
    return [x for x in sources if x.dtype.kind != "O" and (x.ndim or x.inputs)]


def _name(node: Node) -> str:
    op = node.op
    if isinstance(op, Alias):
        return "leaf"
    if isinstance(op, Bundle):
        return "backward" if is_backward_pass(op) else display_name(op)
    if isinstance(op, Member):
        return "gradient" if is_backward_pass(node.inputs[0].op) else "result"
    return op.name


def _labels(group: Sequence[Node]) -> tuple[str, str]:
    if len(group) > 1:
        common = Counter(map(_name, group)).most_common()
        listed = ", ".join(f"{name} x{count}" if count > 1 else name for name, count in common[:3])
        return count_text(len(group), "op"), listed + ", ..." * (len(common) > 3)
    (node,) = group
    if isinstance(node.op, Bundle):
        return _name(node), count_text(node.op.build.length, "step") if isinstance(node.op.build, Loop) else ""
    return _name(node), f"{node.dtype} {node.shape}"
