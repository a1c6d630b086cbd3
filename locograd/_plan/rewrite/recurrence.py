"""Has a recurrent layer's loop keep the gates that its gradient would otherwise compute again."""

from collections.abc import Sequence
from dataclasses import replace

from locograd._autodiff.deferred import expand_bundles
from locograd._graph import Node, apply, recording
from locograd._ops.layout import layout_like
from locograd._ops.movement.slicing import slice_axis
from locograd._ops.nn.recurrent import HiddenGates, Recur


def keep_gates(outputs: Sequence[Node], order: Sequence[Node]) -> list[Node] | None:
    """`outputs` without `HiddenGates`, or None if their graph, which `order` lists, has none."""
    if not (readers := [node for node in order if isinstance(node.op, HiddenGates)]):
        return None
    loops = {
        x.inputs[0] for x in readers if isinstance(x.inputs[0].op, Recur) and x.inputs[0].inputs[2:] == x.inputs[1:]
    }

    def rebuild(node: Node, inputs: tuple[Node, ...]) -> Node:
        with recording(track=False, origin=node.origin):
            if isinstance(node.op, Recur) and node in loops:
                result = slice_axis(apply(replace(node.op, keeps_gates=True), *inputs), 2, range(node.shape[2]))
            elif not isinstance(node.op, HiddenGates):
                return Node(node.form, inputs, False, node.origin, node.payload)
            elif node.inputs[0] in loops and node.inputs[0].inputs[2:] == node.inputs[1:]:
                both = inputs[0].inputs[0]
                result = slice_axis(
                    slice_axis(both, 0, range(node.shape[0])), 2, range(inputs[0].shape[2], both.shape[2])
                )
            else:
                result = node.op.decomposed(*inputs)
            return layout_like(result, node.spec)

    return expand_bundles(outputs, rebuild)
