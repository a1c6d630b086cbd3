"""Every row of the table: NumPy's values and dtypes and finite differences, however it is chunked or run."""

import zlib
from functools import cache, partial

import numpy as np
import pytest
from distributed.protocol.pickle import dumps, loads

import locograd as lg
from locograd._autodiff.deferred import expand_bundles
from locograd._autodiff.reverse import gradients
from locograd._base.dtypes import INEXACT
from locograd._graph import Node, Op, topological
from locograd._graph.reference import evaluate_whole
from locograd._ops.math.elementwise import FUNCTIONS
from locograd._runtime.client.distributed_array import DistributedArray, join_chunks
from tests.ops.row import normal_like
from tests.ops.table import BLOCKWISE, NETWORKS, ROWS
from tests.support import assert_same, chunked_at_random


def large(value):
    return pytest.param(value, marks=pytest.mark.large)


every_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)


def generator(row):
    return np.random.default_rng(zlib.crc32(row.name.encode()))


def record(row, random, arrays, make):
    """The result, a random cotangent, and the leaves after `backward`, by position."""
    inputs = [make(random, array, requires_grad=array.dtype in INEXACT) for array in arrays]
    result = row.function(lg, *inputs)
    cotangent = normal_like(random, result)
    if result.requires_grad:
        result.backward(cotangent)
    return result, cotangent, {i: leaf for i, leaf in enumerate(inputs) if leaf.grad is not None}


def in_one_chunk(random, array, **options):
    return lg.tensor(array, **options)


def in_two_chunks(random, array, along=np.s_[:], **options):
    """Each axis `along` that is long enough is split once, at random."""
    shape = np.shape(array)
    edges = {axis: random.integers(1, shape[axis]) for axis in range(len(shape))[along] if shape[axis] > 1}
    chunks = tuple((edges[axis], n - edges[axis]) if axis in edges else (n,) for axis, n in enumerate(shape))
    return lg.tensor(array, chunks=chunks, **options)


def in_three_slabs(random, array, **options):
    """Cut along one axis only, as collectives need."""
    shape = np.shape(array)
    axis = random.integers(len(shape) or 1)
    chunks = {axis: -(-shape[axis] // 3) or 1} if shape else None
    return lg.tensor(array, chunks=chunks, **options)


def two_chunks_then_any(along):
    makes = [partial(in_two_chunks, along=along), large(chunked_at_random)]
    return pytest.mark.parametrize("make", makes, ids=["two chunks", "any chunks"])


def check(row, random, make):
    arrays = row.arrays(random)
    result, cotangent, leaves = record(row, random, arrays, make)
    value, *grads = lg.compute(result, *(leaf.grad for leaf in leaves.values()))
    assert_same(value, row.expected(arrays))
    assert tuple(map(sum, result.chunks)) == value.shape
    assert value.dtype.kind not in "fc" or set(leaves) == {i for i, a in enumerate(arrays) if a.dtype.kind in "fc"}

    for (i, leaf), grad in zip(leaves.items(), grads, strict=True):
        assert (leaf.grad.chunks, grad.dtype) == (leaf.chunks, leaf.dtype)
        direction = normal_like(random, grad)
        ahead, behind = (
            row.expected([*arrays[:i], arrays[i] + h * direction, *arrays[i + 1 :]]) for h in (1e-6, -1e-6)
        )
        numerical = np.nansum((ahead - behind) * np.conj(cotangent)).real / 2e-6
        assert (grad.conj() * direction).sum().real == pytest.approx(numerical, rel=1e-6, abs=1e-7)


@every_row
def test_in_one_chunk(row):
    check(row, generator(row), in_one_chunk)


@every_row
@pytest.mark.parametrize("draws", [1, large(4)])
def test_chunked_at_random_over_three_locales(row, draws, pretend):
    pretend(3)
    random = generator(row)
    for _ in range(draws):
        check(row, random, chunked_at_random)


@every_row
@two_chunks_then_any(np.s_[:1])
def test_in_tiles_with_no_memory_to_keep_anything(row, make, pretend, tune):
    pretend(2, budget=16)
    tune(tiled=True)
    check(row, generator(row), make)


@every_row
@pytest.mark.large
def test_as_a_pickled_graph(row):
    random = generator(row)
    result, _, leaves = record(row, random, row.arrays(random), chunked_at_random)
    tensors = [result, *(leaf.grad for leaf in leaves.values())]
    for found, wanted in zip(lg.compute(*loads(dumps(tensors))), lg.compute(*tensors), strict=True):
        assert_same(found, wanted)


@cache
def ops_of(row, make):
    """Those of the row's value and gradient."""
    random = generator(row)
    result, _, leaves = record(row, random, row.arrays(random), make)
    nodes = expand_bundles([result._node, *(leaf.grad._node for leaf in leaves.values())], Node.with_inputs)
    return {node.op for node in topological(nodes)}


def cases_with_every_op(makes, is_tested):
    """As few rows as leave out no op. The `large` tests check them all."""
    kinds = {
        (row, make): {(type(op), op.name) for op in ops_of(row, make) if is_tested(op)}
        for row in ROWS
        for make in makes
    }
    left = set().union(*kinds.values())
    while left:
        row, make = max(kinds, key=lambda case: len(kinds[case] & left))
        left -= kinds[row, make]
        yield row, make


def check_every_op(makes, is_tested=lambda op: True):
    for row, make in cases_with_every_op(makes, is_tested):
        print(row.name, make.__name__)  # shown if it fails
        check(row, generator(row), make)


@pytest.mark.slow
def test_every_op_that_has_a_kernel_compiled(tune):
    tune(compiled=True)
    check_every_op([in_two_chunks, in_one_chunk], lambda op: op.fusion.role)


def test_every_op_planned_as_at_scale(as_at_scale):
    counts = as_at_scale(3)
    for row, _ in cases_with_every_op([in_two_chunks], lambda op: op.name not in FUNCTIONS):
        for make in (in_three_slabs, chunked_at_random):
            print(row.name, make.__name__)
            check(row, generator(row), make)
    assert sum(map(bool, counts)) > len(counts) / 5


@pytest.mark.large
@every_row
def test_planned_as_at_scale(row, as_at_scale):
    random = generator(row)
    for locales, make in [(3, in_three_slabs), (4, in_three_slabs), (5, chunked_at_random)]:
        as_at_scale(locales)
        check(row, random, make)


def test_every_op_on_a_real_cluster(client):
    check_every_op([in_two_chunks, in_one_chunk])


@pytest.mark.slow
@pytest.mark.parametrize("row", [row if row in NETWORKS else large(row) for row in ROWS], ids=lambda row: row.name)
def test_with_compiled_kernels(row, tune):
    tune(compiled=True)
    random = generator(row)
    check(row, random, in_one_chunk)
    check(row, random, chunked_at_random)


@pytest.mark.large
@every_row
def test_on_a_real_cluster(row, client):
    check(row, generator(row), chunked_at_random)


def held_value(node):
    value = node.payload
    return (
        join_chunks(node.dtype, value.arrangement.edges, value.arrays.values())
        if isinstance(value, DistributedArray)
        else value
    )


def graph_of(row, make=chunked_at_random):
    """The result and its first and second derivatives, as plain nodes."""
    random = generator(row)
    result, _, leaves = record(row, random, row.arrays(random), make)
    nodes, wrt = [result._node], [leaf._node for leaf in leaves.values()]
    for _ in range(2 * bool(wrt)):
        total = sum(lg.real(lg.Tensor(node) ** 2).sum() for node in nodes[-len(wrt) :])
        nodes += gradients(total._node, lg.tensor(1.0)._node, wrt) if total.requires_grad else []
    return expand_bundles(nodes, Node.with_inputs)


@pytest.mark.parametrize("row", [row for row in ROWS if row not in BLOCKWISE], ids=lambda row: row.name)
@two_chunks_then_any(np.s_[-1:])
def test_the_planner_agrees_with_the_reference_evaluator(row, make, pretend):
    pretend(2)
    nodes = graph_of(row, make)
    for planned, expected in zip(lg.compute(*map(lg.Tensor, nodes)), evaluate_whole(nodes, held_value), strict=True):
        assert_same(planned, expected, 1e-9)


def op_kinds(base=Op):
    """The package's op records, without the bases that only share code."""
    below = {kind for child in base.__subclasses__() for kind in op_kinds(child)}
    return below | {base} if base.__module__.startswith("locograd.") and hasattr(base, "signature") else below


def test_every_op_and_function_has_a_row():
    ops = {node.op for row in ROWS for node in topological(graph_of(row))}
    # These compute nothing from arrays, so their tests are those of storage, randomness and planning.
    elsewhere = {
        "Read",
        "ReadJoined",
        "ReadRows",
        "ReadOwnedRows",
        "Write",
        "RandomBits",
        "Variate",
        "Constant",
        "Placeholder",
        "Same",
        "Tracer",
    }
    elsewhere |= {"Send", "Receive", "BlockedProduct", "ReshapeToSlabs"}  # only large arrays have them
    elsewhere |= {"DistinctRows", "UpdateRows"}  # only an optimizer's step has them
    elsewhere |= {"OnTensorCores"}  # only a plan for GPUs has it
    elsewhere |= {"HalfContract", "ScatterMessages", "SumMessages"}  # only plans have them
    elsewhere |= {"_NoDerivative", "Untrainable"}  # their gradients raise, and are tested with users' ops and imports
    elsewhere |= {"_NumPyCall", "_NumPyAdjoint"}  # they run users' code, and have no second derivatives
    without_a_row = {kind.__name__ for kind in op_kinds() - set(map(type, ops)) if hasattr(kind, "forward")}
    assert without_a_row <= elsewhere
    assert set(FUNCTIONS) <= {op.name for op in ops}
