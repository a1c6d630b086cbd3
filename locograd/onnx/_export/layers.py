"""Export rules for convolution, pooling, resizing, recurrent layers and loops."""

import math
from functools import reduce

import numpy as np

from locograd._autodiff.loop import Loop
from locograd._functions.gather import take_node
from locograd._graph import Node
from locograd._graph.bundle import Bundle, Member
from locograd._ops.linalg.contract import matmul
from locograd._ops.math.elementwise import add, multiply
from locograd._ops.movement.shape import along_axis, reshape, transpose
from locograd._ops.movement.slicing import concatenate, slice_axis
from locograd._ops.nn.convolution import ConvInputGrad, Convolve
from locograd._ops.nn.pooling import PoolTake, PoolWinners
from locograd._ops.nn.recurrent import NodeExpr, Recur
from locograd._ops.nn.resampling import Resample
from locograd._ops.nn.rnn_cells import CELLS
from locograd._ops.nn.sliding import Sliding
from locograd._ops.sources import iota
from locograd._tensor.tensor import node_of
from locograd.onnx._export.builder import GraphBuilder, Inexpressible, rule


def _geometry(sliding: Sliding) -> dict[str, tuple[int, ...]]:
    return {"kernel_shape": sliding.kernel, "strides": sliding.stride, "dilations": sliding.dilation}


def _overhang(sliding: Sliding, image: Node, windows: Node) -> list[int]:
    """How far the last window reaches beyond the image, along each axis."""
    return [
        (count - 1) * sliding.stride[axis] + sliding.extent(axis) - sliding.padding[axis] - length
        for axis, (length, count) in enumerate(zip(image.shape[2:], windows.shape[2:], strict=True))
    ]


@rule(Convolve)
def _convolve(graph: GraphBuilder, op: Convolve, out: Node, x: Node, weight: Node) -> str:
    return graph.add("Conv", x, weight, group=op.groups, pads=op.sliding.padding * 2, **_geometry(op.sliding))


@rule(ConvInputGrad)
def _conv_input_grad(graph: GraphBuilder, op: ConvInputGrad, out: Node, x: Node, weight: Node) -> str:
    overhang = _overhang(op.sliding, out, x)
    pads, extra = (*op.sliding.padding, *(max(n, 0) for n in overhang)), [max(-n, 0) for n in overhang]
    return graph.add(
        "ConvTranspose", x, weight, group=op.groups, pads=pads, output_padding=extra, **_geometry(op.sliding)
    )


@rule(PoolTake)
def _max_pool(graph: GraphBuilder, op: PoolTake, out: Node, x: Node, winners: Node) -> str:
    if not isinstance(winners.op, PoolWinners) or winners.inputs[0] is not x:
        raise Inexpressible
    # Padding stands for ceil_mode, on which opsets and runtimes disagree.
    before, after = op.sliding.padding, [max(n, 0) for n in _overhang(op.sliding, x, out)]
    if all(width < size for width, size in zip(after, op.sliding.kernel, strict=True)):
        return graph.add("MaxPool", x, pads=(*before, *after), **_geometry(op.sliding))
    padded = graph.add("Pad", x, graph.constant([0, 0, *before, 0, 0, *after]), graph.constant(-math.inf, x.dtype))
    return graph.add("MaxPool", padded, **_geometry(op.sliding))


@rule(Resample)
def _resample(graph: GraphBuilder, op: Resample, out: Node, x: Node) -> Node:
    axis, last = op.axis, x.shape[op.axis] - 1
    terms = (
        multiply(take_node(x, indices.clip(0, last), axis), along_axis(node_of(weights, x.dtype), axis, x.ndim))
        for indices, weights in op.terms(np, np.arange(out.shape[axis]))
    )
    return reduce(add, terms)


@rule(Recur)
def _recur(graph: GraphBuilder, op: Recur, out: Node, gates: Node, first: Node, weight: Node, bias: Node) -> str:
    width, matrix = weight.shape[1], transpose(weight, (1, 0))

    def parts(x: Node) -> tuple[NodeExpr, ...]:
        return tuple(NodeExpr(slice_axis(x, 1, range(start, start + width))) for start in range(0, x.shape[1], width))

    def step(state: Node, driven: Node) -> list[Node]:
        recalled = add(matmul(slice_axis(state, 1, range(width)), matrix), bias)
        new = [term.node for term in CELLS[op.cell].step(NodeExpr, parts(driven), parts(recalled), parts(state))]
        return [new[0] if len(new) == 1 else concatenate(new, 1)] * 2

    return graph.add("Concat", reshape(first, (1, *first.shape)), graph.scan(step, [first], [gates])[1], axis=0)


@rule(Bundle)
def _bundle(graph: GraphBuilder, op: Bundle, out: Node, *inputs: Node) -> str:
    loop = op.build
    if not isinstance(loop, Loop):
        graph.members[out] = [graph.name(node) for node in loop(*inputs)]
        return ""
    first, carried, rest = inputs[0], inputs[1 : 1 + len(loop.carried)], inputs[1 + len(loop.carried) :]
    scanned, captured = [*rest[: loop.scanned], add(first, iota(loop.length))], rest[loop.scanned :]
    graph.members[out] = graph.scan(lambda *now: loop.body(now[-1], *now[:-1], *captured), carried, scanned)
    return ""


@rule(Member)
def _member(graph: GraphBuilder, op: Member, out: Node, bundle: Node) -> str:
    return graph.members[bundle][op.position]
