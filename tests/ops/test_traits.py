"""Ops are what their traits say, and the planner goes by traits alone."""

from dataclasses import dataclass

import numpy as np
import pytest

import locograd as lg
from locograd._graph import KERNEL_FLOATS, Fusion, Op, Signature, apply, topological
from locograd._graph.reference import evaluate_whole
from locograd._ops.sources import literal
from tests.ops.table import ROWS
from tests.ops.test_table import graph_of
from tests.support import assert_same


@dataclass(frozen=True)
class Total(Op):
    """A sum that declares nothing."""

    def signature(self, x):
        return Signature.reduction(x, (0,), "add")

    def forward(self, xp, x):
        return x.sum(0, keepdims=True)


@dataclass(frozen=True)
class DeclaredTotal(Total):
    reduces = True


@pytest.fixture(scope="module")
def nodes():
    """One for each op with an input, and its specs, in the table's values and derivatives."""
    return {node.form: node for row in ROWS for node in topological(graph_of(row)) if node.inputs}.values()


def run(node, x):
    return evaluate_whole([apply(node.op, literal(x, x.dtype))], lambda leaf: leaf.payload)[0]


def test_linear_ops_are_linear(nodes):
    random, linear = np.random.default_rng(0), [node for node in nodes if node.op.linear]
    assert {"sum", "reshape", "broadcast"} <= {node.op.name for node in linear}
    for node in linear:
        x, y = random.standard_normal((2, *node.inputs[0].shape))
        assert_same(run(node, np.asarray(x - 3 * y)), run(node, np.asarray(x)) - 3 * run(node, np.asarray(y)))


def test_identities_and_rearrangements_keep_the_elements(nodes):
    keeping = [node for node in nodes if len(node.inputs) == 1 and (node.op.identity or node.op.rearranges)]
    assert {"alias", "rechunk", "transpose"} <= {node.op.name for node in keeping}
    for node in keeping:
        x = np.arange(node.spec.size).reshape(node.inputs[0].shape)
        result = run(node, x)
        assert_same(result if node.op.identity else np.sort(result, None).reshape(x.shape), x)


def test_an_op_that_declares_nothing_is_not_fused(tune):
    tune(compiled=True)
    x = lg.tensor(np.arange(12.0).reshape(4, 3))
    inner = x * x + x
    [ours], [theirs] = (lg.explain(y).stages for y in (inner.sum(0, keepdims=True), total(Total(), inner)))
    assert (ours.ops, theirs.ops) == (("multiply+add+sum",), ("multiply+add", "total"))


def total(op, x):
    return lg.Tensor(apply(op, x._node))


@pytest.mark.parametrize(("op", "casts"), [(Total(), 0), (DeclaredTotal(), 2)])
def test_any_declared_reduction_over_many_chunks_is_widened(op, casts):
    result = total(op, lg.tensor(np.ones(200, "float32"), chunks=1))
    assert sum(stage.ops.count("cast") for stage in lg.explain(result).stages) == casts
    assert_same(result, np.float32([200]))


def test_a_reduction_that_kernels_cannot_start_runs_its_own_forward(tune):
    @dataclass(frozen=True)
    class Product(Op):
        fusion = Fusion("reduce", "multiply", (0,))
        kernel_dtypes = KERNEL_FLOATS

        def signature(self, x):
            return Signature.reduction(x, (0,), "multiply")

        def forward(self, xp, x):
            return x.prod(0, keepdims=True)

    tune(compiled=True)
    assert_same(total(Product(), lg.tensor([1.0, 2.0, 3.0]) + 1), [24.0])
