"""No op of the package has gone without running on the device, forward and backward.

The table's rows are chosen by what their graphs hold, so this needs nothing from other tests or processes.
"""

import pkgutil
from importlib import import_module

import numpy as np
import pytest

import locograd as lg
from locograd._autodiff.jitted import JittedCall, Tracer
from locograd._autodiff.reverse import _NoDerivative
from locograd._autodiff.tracing import Placeholder
from locograd._backends.namespace import HOST
from locograd._base.dtypes import bfloat16
from locograd._graph import apply, topological
from locograd._graph.reference import evaluate_whole
from locograd._kernels.cuda import namespace_for
from locograd._ops.fourier.phases import _Phase
from locograd._ops.layout import AsGiven, Same
from locograd._ops.linalg.contract import HalfContract
from locograd._ops.math.elementwise import FUNCTIONS, Elementwise
from locograd._plan import plan_for
from locograd._transforms.numpy_op import _NumPyAdjoint
from locograd.onnx._untrainable import Untrainable
from tests.ops.table import BLOCKWISE, ROWS
from tests.ops.test_table import generator, graph_of, held_value, op_kinds, record
from tests.support import chunked_at_random

pytestmark = pytest.mark.timeout(600)  # the last test waits for NVRTC


def kinds_of(ops):
    """Each function of the elementwise table counts as an op."""
    return {op.function if isinstance(op, Elementwise) else type(op) for op in ops}


@pytest.fixture
def kinds():
    for module in pkgutil.walk_packages(lg.__path__, "locograd."):
        try:
            import_module(module.name)
        except ModuleNotFoundError as error:  # a GPU machine may lack these extras
            assert error.name in ("xarray", "onnx")
    return op_kinds() - {Elementwise}


@pytest.fixture
def differentiated(kinds, monkeypatch):
    """The ops whose gradients have been asked for."""
    ops = []

    def watch(kind, name):
        rule = vars(kind)[name]
        monkeypatch.setattr(kind, name, lambda op, *nodes: ops.append(op) or rule(op, *nodes))

    for base in {base for kind in [*kinds, Elementwise] for base in kind.__mro__}:
        for name in {"backward", "decomposed"} & set(vars(base)):
            watch(base, name)
    plan_for.cache_clear()
    return ops


def op_by_op(nodes):
    """Plans drop aliases and spell some ops out, but in `map_blocks` every `forward` runs, as it does here."""
    xp = namespace_for(lg.locales()[0].device)
    if xp is not HOST:
        xp.activate()
    values = evaluate_whole(nodes, held_value, xp)
    return xp.fetch(dict(enumerate(values))).values()


class Weighted(lg.Op):
    signature = "i->i whole=i"

    def forward(self, xp, x):
        return x * xp.arange(3)

    def backward(self, grad, out, x):
        return grad * np.arange(3.0)


class Square(lg.NumPyOp):
    signature = "i->i"

    def forward(self, x):
        return x * x, x

    def backward(self, x, grad):
        return 2 * x * grad


def without_a_row(folder):
    """Storage, batches, draws, row updates, a cast's gradient, merged products, and what a `backward` closes over."""
    lg.random.normal(size=(24, 2), chunks=(6, 2)).to_zarr(folder / "x.zarr")
    stored, x = lg.from_zarr(folder / "x.zarr"), lg.ones(3, "float32", requires_grad=True)
    batches = [next(iter(lg.DataLoader(stored, batch_size=8, shuffle=shuffle)))[0] for shuffle in (False, True)]
    lg.checkpoint(Weighted())(x.astype("float64")).sum().backward()
    products = lg.linspace(0.5, 2, 8, chunks=1).cumprod()  # more chunks than a chunk has rows
    rates = lg.tensor([0.5, 3.0, 40.0], requires_grad=True)
    lg.random.gamma(rates).sum().backward()
    draws = [rates.grad, lg.random.poisson(rates), lg.random.binomial(100, rates / 50)]
    table = lg.nn.Embedding(7, 2, 0, sparse=True, dtype="float64")
    table.load_state_dict({"weight": np.arange(14).reshape(7, 2)})
    table([5, 0, 2, 5]).sum().backward()
    lg.optim.SparseAdam(table.parameters(), lr=0.1).step()
    return [table.weight, products, *draws, stored + 1, *(batch + 1 for batch in batches), x.grad]


def with_rules_of_their_own():
    """A custom rule and a fixed point, for a batch of examples that draw their own numbers."""
    clipped = lg.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (lg.clip(g, -1, 1),))

    def solution(a):
        return lg.fixed_point(lambda x: 0.1 * x + clipped(a), 0.0, tol=1e-2) * lg.random.uniform()

    return lg.vmap(lg.value_and_grad(solution))(lg.tensor([1.0, 2.0, 3.0]))


def all_to_all(folder):
    """With little memory and no small chunks, the planner makes shuffles of these."""
    x = lg.tensor(np.random.default_rng(0).uniform(size=(26, 26)), chunks=(4, -1), requires_grad=True)
    thin = lg.tensor(np.arange(48.0).reshape(4, 2, 6), chunks=(1, 1, 1), requires_grad=True)
    y, slabs = x.rechunk((-1, 4)) * 2 + x @ x, thin.reshape(4, 12)
    (y.sum() + (slabs**2).sum()).backward()
    lg.random.normal(size=(60, 4), chunks=(4, 2)).to_zarr(folder / "long.zarr")
    stored = lg.from_zarr(folder / "long.zarr")
    return [y, x.grad, thin.grad, stored.T @ stored, *op_by_op([slabs._node])]


def planned_for_cpus():
    """A cluster with some CPU locales gives such ops to its GPUs too."""
    random = np.random.default_rng(0)
    (sources, targets), x, weights = (
        random.integers(0, 5, (2, 90)),
        lg.tensor(random.normal(size=(5, 3))),
        np.ones((90, 1)),
    )
    total, back = lg.vjp(lambda x, w: lg.segment_sum(x[sources] * w, targets, 5), x, weights)
    halves = lg.arange(9).reshape(3, 3).astype(bfloat16)._node
    product = apply(HalfContract((0, 1), (1, 2), (0, 2)), halves, halves)
    return [total, *back(total), lg.Tensor(product)]


def test_every_op_runs_on_the_device_and_so_does_its_gradient(
    kinds, differentiated, ran_on_gpu, like_the_cpu, several_locales, pretend, tmp_path_factory, monkeypatch
):
    backward = set()
    for row in ROWS:
        differentiated.clear()
        nodes = graph_of(row)
        held = kinds_of(node.op for node in topological(nodes) if node.payload is None)
        if held - kinds_of(ran_on_gpu) or kinds_of(differentiated) - backward:
            like_the_cpu(lambda row=row, nodes=nodes: map(lg.Tensor, nodes) if row in BLOCKWISE else op_by_op(nodes))
            backward |= kinds_of(differentiated)
    differentiated.clear()
    like_the_cpu(lambda: [lg.ones((3, 3), bfloat16) @ lg.ones(3, bfloat16)])
    like_the_cpu(with_rules_of_their_own)
    like_the_cpu(lambda: lg.value_and_grad(lambda x: Square()(x).sum())(lg.arange(3.0)))
    pretend(2)
    monkeypatch.setattr("locograd._plan.rewrite.messages._FEWEST_PASSING", 1)
    like_the_cpu(planned_for_cpus)
    pretend(2, budget=2400)
    monkeypatch.setattr("locograd._ops.movement.shape._SMALL_CHUNK", 8)
    like_the_cpu(lambda: all_to_all(tmp_path_factory.mktemp("long")))
    several_locales(2)
    like_the_cpu(lambda: without_a_row(tmp_path_factory.mktemp("stored")))
    backward |= kinds_of(differentiated)

    # `Same` is only a base, a placeholder's or tracer's `forward` only raises, and `AsGiven` hides nothing tracked.
    kinds = kinds - {_NoDerivative, Untrainable}  # they have the `forward` of `Same`, and their `backward` only raises
    with_forward = {kind for kind in kinds if hasattr(kind, "forward")} - {Same, Placeholder, Tracer}
    with_gradient = {kind for kind in kinds if hasattr(kind, "backward") or hasattr(kind, "decomposed")}
    assert {*with_forward, *FUNCTIONS} - kinds_of(ran_on_gpu) == set()
    with_gradient |= {name for name, function in FUNCTIONS.items() if function.backward}
    with_gradient -= {HalfContract}  # the planner makes it after all gradients
    with_gradient -= {_NumPyAdjoint, _Phase}  # the first's `backward` only raises, and the second is only a base
    assert with_gradient - {Same, AsGiven, JittedCall} - backward == set()  # that call is inlined before any gradient


def test_every_kind_of_op_on_bfloat16(like_the_cpu):
    """Many of CuPy's functions lack it."""

    def results(row):
        random = generator(row)
        arrays = [array.astype(bfloat16) if array.dtype.kind == "f" else array for array in row.arrays(random)]
        result, _, leaves = record(row, random, arrays, chunked_at_random)
        return [result, *(leaf.grad for leaf in leaves.values())]

    seen = set()
    for row in ROWS:
        ops = {type(node.op) for node in topological([results(row)[0]._node])}
        if ops - seen:
            seen |= ops
            like_the_cpu(lambda row=row: results(row), 2e-2)
