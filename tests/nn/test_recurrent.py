"""Recurrent layers: their kernels, their higher derivatives, and the size of their plans."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._backends.namespace import HOST
from locograd._graph import apply
from locograd._kernels.cpu import recurrent as kernels
from locograd._ops.nn.recurrent import HiddenGates, Recur, RecurBack
from locograd._ops.nn.rnn_cells import CELLS
from locograd._plan import plan_for
from locograd._runtime import dispatch
from tests.support import assert_same, plain_step


def operands(cell, width, steps=3, batch=6):
    """Those of `Recur`, and those of `RecurBack`."""
    gates, states = CELLS[cell].gates * width, CELLS[cell].states * width
    each_step, each_state, weight = (steps, batch, gates), (steps + 1, batch, states), (gates, width)
    shapes = [each_step, (batch, states), weight, (gates,)], [each_state, each_step, each_step, each_state, weight]
    return [[np.random.default_rng(i).normal(0, 0.5, shape) for i, shape in enumerate(side)] for side in shapes]


@pytest.mark.slow
@pytest.mark.parametrize(("cell", "dtype", "tolerance"), [("relu", "float64", 1e-13), ("lstm", "float32", 1e-5)])
def test_kernels_give_what_the_ops_give(cell, dtype, tolerance):
    for width in (32, 19):
        forth, back = operands(cell, width, batch=13)
        for op, arrays in [(Recur(cell), forth), (Recur(cell, keeps_gates=True), forth), (RecurBack(cell), back)]:
            arrays[0][0, 0, :2] = (1e4, -1e4) if op.name == "recur" else 0  # saturated gates
            actual = getattr(kernels, op.name)(op, HOST, *(array.astype(dtype) for array in arrays))
            with np.errstate(over="ignore"):
                assert_same(actual, op.forward(HOST, *arrays).astype(dtype), tolerance)


@pytest.mark.parametrize("cell", CELLS)
def test_the_gradients_op_gives_what_its_decomposition_gives(cell):
    op, nodes = RecurBack(cell), [lg.tensor(array)._node for array in operands(cell, 2)[1]]
    assert_same(*lg.compute(lg.Tensor(apply(op, *nodes)), lg.Tensor(op.decomposed(*nodes))))


def test_the_gradient_reads_the_gates_that_the_loop_has_kept():
    x = lg.ones((4, 2, 2), "float32", requires_grad=True)
    nn.GRU(2, 3)(x)[0].sum().backward()
    assert sum(stage.ops.count("contract") for stage in lg.explain(x.grad).stages) == 2  # the input's, and its gradient


def test_the_gates_of_a_loop_that_has_already_run_are_computed_again():
    gates, first, weight, bias = operands("lstm", 3)[0]
    both = Recur("lstm", keeps_gates=True).forward(HOST, gates, first, weight, bias)
    again = apply(HiddenGates(), *(lg.tensor(array)._node for array in (both[..., :6], weight, bias)))
    assert_same(lg.Tensor(again).compute(), both[:-1, :, 6:])


def test_second_derivatives_match_finite_differences():
    layer, x = nn.LSTM(2, 3, dtype="float64"), np.random.default_rng(0).standard_normal((3, 2, 2))
    lg.testing.check_grad(lg.grad(lambda x: (layer(x)[0] ** 2).sum()), x)


def test_a_training_step_is_one_plan_that_does_not_grow_with_the_length(pretend, monkeypatch):
    pretend(2)
    plans = []
    monkeypatch.setattr(dispatch, "plan_for", lambda key: plans.append(plan_for(key)) or plans[-1])
    layer = nn.GRU(2, 3, 2, batch_first=True, bidirectional=True)
    optimizer, sizes = optim.SGD(layer.parameters(), lr=0.1), []
    for length in (3, 3, 40):
        x, y = (lg.tensor(np.ones((4, length, width), "float32"), chunks={0: 2}) for width in (2, 6))
        plans.clear()
        plain_step(lambda x: layer(x)[0], optimizer, x, y, nn.functional.mse_loss)
        sizes.append([(len(plan.tasks), sum(len(program.body) for program in plan.programs)) for plan in plans])
    assert sizes[1] == sizes[2] and len(sizes[2]) == 1


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_sequence_can_be_given_in_parts(kind, client):
    layer = kind(2, 3, 2, dtype="float64")
    x = lg.tensor(np.random.default_rng(0).standard_normal((7, 5, 2)), chunks=(3, 3, 1))
    early, state = layer(x[:4])
    assert_same(lg.concatenate([early, layer(x[4:], state)[0]]), layer(x.compute())[0].compute())


def test_dropout_lies_between_layers_and_only_while_training():
    x = np.random.default_rng(0).standard_normal((4, 2, 3))
    single, double = (nn.GRU(3, 3, layers, dropout=1.0) for layers in (1, 2))
    assert_same(single(x)[0], single.eval()(x)[0].compute())
    assert_same(double(x)[0], double(x + 1)[0].compute())
    assert not np.allclose(double.eval()(x)[0].compute(), double(x + 1)[0].compute())


def test_mistakes_are_named():
    x = np.zeros((4, 2, 3))
    with pytest.raises(lg.ShapeError, match=r"input \(4, 2, 3\) is not \(batch, length, 5\)"):
        nn.GRU(5, 3, batch_first=True)(x)
    with pytest.raises(lg.ShapeError, match=r"shape \(1, 2, 3\) instead of \(2, 2, 3\)"):
        nn.RNN(3, 3, bidirectional=True)(x, x[:1])
    with pytest.raises(TypeError, match=r"a pair \(h, c\)"):
        nn.LSTM(3, 3)(x, x[:1])
    with pytest.raises(lg.ShapeError, match="length of zero"):
        nn.GRU(3, 3)(x[:0])
    with pytest.raises(ValueError, match="hidden_size"):
        nn.LSTM(3, 0)
