"""Tensors are lazy values: when they compute, what mutation means, and how they fail."""

import copy
import gc
import traceback
import weakref

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._tensor import evaluation
from locograd.optim import _update
from tests.support import assert_same


@pytest.fixture
def runs(monkeypatch):
    """One item for every run that is started."""
    started, start = [], evaluation.start

    def counted(*arguments, **options):
        started.append(None)
        return start(*arguments, **options)

    for module in (evaluation, _update):
        monkeypatch.setattr(module, "start", counted)
    return started


@pytest.mark.parametrize("rows", [(2, 1), (2, 0, 1)])
def test_a_mean_over_uneven_and_empty_chunks(rows, anywhere):
    x = lg.tensor(np.arange(12.0).reshape(3, 4), chunks=(rows, (4,)), requires_grad=True)
    mean = x.mean()
    mean.backward()
    assert mean.item() == 5.5
    assert x.grad.chunks == (rows, (4,))
    assert_same(x.grad, np.full((3, 4), 1 / 12))


@pytest.mark.parametrize("shape", [(), (1000,)])
def test_a_numpy_input_is_copied_when_recorded(shape, anywhere):
    ten = np.full(shape, 10.0)
    difference = lg.full(shape, 10.0) - ten
    ten /= 2
    assert_same(difference, np.zeros(shape))


def test_an_array_handed_to_the_user_is_theirs(anywhere):
    for x in (lg.tensor(np.ones(1000)), lg.ones(1000).persist(), lg.tensor(1.0)):
        first, second = lg.compute(x, x)
        first[...] = 7
        assert (second == 1).all() and (x.compute() == 1).all()


def test_changing_a_tensor_leaves_earlier_expressions_alone():
    x = lg.tensor([1.0, 2.0])
    doubled, same = x * 2, x
    x += 10
    assert same is x
    assert_same(x, [11.0, 12.0])
    assert_same(doubled, [2.0, 4.0])


def test_a_leaf_changes_under_no_grad_and_stays_the_same_leaf():
    w = lg.tensor([1.0, 2.0], requires_grad=True)
    loss = (w * w).sum()
    with pytest.raises(lg.LocogradError, match="no_grad"):
        w -= 1
    with lg.no_grad():
        w -= 1
    w.data.copy_(w.data * 3)
    loss.backward()
    assert w.is_leaf and w.requires_grad
    assert_same(w, [0.0, 3.0])
    assert_same(w.grad, [2.0, 4.0])


def test_gradients_add_up_and_stop_at_detach_and_no_grad():
    w = lg.tensor(3.0, requires_grad=True)
    with lg.no_grad():
        frozen = w * w
    (w * w.detach() + frozen).backward()
    (w * 10).backward()
    assert w.grad.item() == 13
    assert not frozen.requires_grad


def test_recording_is_turned_on_and_off_for_a_block_or_for_good():
    w = lg.tensor(3.0, requires_grad=True)

    def records():
        assert lg.is_grad_enabled() == (w * w).requires_grad
        return lg.is_grad_enabled()

    with lg.no_grad():
        for block in (lg.enable_grad, lg.GradientTape, lambda: lg.set_grad_enabled(True)):
            with pytest.raises(KeyError), block():
                assert records()
                raise KeyError
            assert not records()
        lg.set_grad_enabled(True)
        assert records()
        lg.set_grad_enabled(False)
        assert not records() and lg.enable_grad()(records)()
    assert records() and not lg.no_grad()(records)()


def test_recording_and_repr_never_compute(runs):
    w = lg.ones((4, 4), chunks=2, requires_grad=True)
    loss = (w @ w).mean()
    loss.backward()
    assert "shape=(4, 4)" in repr(w.grad) and "Tensor" in f"{loss}"
    assert lg.explain(loss, w.grad).tasks > 0
    assert runs == []
    assert f"{loss:.1f}" == "4.0"


def test_after_backward_one_run_gives_the_loss_and_all_gradients(runs):
    a, b = (lg.tensor(np.full(100, 2.0), requires_grad=True) for _ in range(2))
    loss = (a * b).sum()
    loss.backward()
    assert loss.item() == 400
    assert_same(a.grad, np.full(100, 2.0))
    assert_same(b.grad, np.full(100, 2.0))
    assert len(runs) == 1


def test_a_step_replaces_the_loss_by_its_value_and_drops_its_graph(runs):
    w = lg.tensor([1.0, 2.0], requires_grad=True)
    optimizer, hidden = optim.SGD([w], lr=0.25), w * w
    loss = hidden.sum()
    detached, graph = loss.detach(), weakref.ref(hidden._node)
    loss.backward()
    optimizer.step()
    assert (loss.item(), detached.item(), len(runs)) == (5, 5, 1)
    assert_same(w.grad, [2.0, 4.0])  # as before the step
    assert_same(hidden, [1.0, 4.0])
    del hidden
    optimizer.zero_grad()
    gc.collect()
    assert graph() is None
    with pytest.raises(lg.LocogradError, match="dropped"):
        loss.backward()


def test_a_loss_inside_another_keeps_its_gradient_after_the_step():
    w = lg.tensor(2.0, requires_grad=True)
    inner = w * w
    inner.backward()
    (inner * 10).backward()
    optim.SGD([w], lr=1).step()
    assert (w.item(), w.grad.item()) == (-42, 44)


def test_persist_stays_differentiable(anywhere):
    w = lg.tensor(np.arange(4.0), chunks=2, requires_grad=True)
    (w * w).persist().sum().backward()
    assert_same(w.grad, np.arange(4.0) * 2)
    assert (w * w).detach().persist()._node.depth == 1


def test_a_wrong_shape_raises_at_the_users_line_with_both_shapes():
    x = lg.ones((32, 784))
    for record, other in [
        (lambda: x @ lg.ones((128, 10)), "(128, 10)"),
        (lambda: x + lg.ones((3, 784)), "(3, 784)"),
        (lambda: nn.Linear(128, 10)(x), "(10, 128)"),
        (lambda: nn.functional.cross_entropy(x, lg.zeros(31, "int64")), "(31,)"),
        (lambda: x.reshape(5, 5), "(5, 5)"),
    ]:
        with pytest.raises(lg.ShapeError) as caught:
            record()
        assert isinstance(caught.value, ValueError)
        assert "(32, 784)" in str(caught.value) and other in str(caught.value)
        assert record.__code__.co_firstlineno in [frame.lineno for frame in traceback.extract_tb(caught.tb)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lg.tensor([1j], "float64"), "would drop the imaginary part"),
        (lambda: lg.tensor([1], requires_grad=True), "int64 tensor cannot have a gradient"),
        (lambda: lg.tensor([1, 2, 3], chunks=((1, 1),)), "do not fit shape"),
        (lambda: lg.ones(3).sum(1), "axis 1 is out of bounds"),
        (lambda: lg.ones(3).item(), "not one number"),
        (lambda: lg.ones(3, requires_grad=True).backward(), "no scalar"),
        (lambda: lg.ones(()).backward(), "nothing that requires a gradient"),
        (lambda: np.asarray(lg.ones(3, requires_grad=True)), r"compute\(\)"),
        (lambda: np.roots(lg.ones(3)), "np.roots"),
        (lambda: lg.ones(3).to("cuda"), "lg.locales"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(lg.LocogradError, match=message):
        call()


def test_a_copy_of_a_leaf_is_another_leaf():
    w = lg.tensor(2.0, requires_grad=True)
    twin = copy.deepcopy(w)
    (twin * 3).backward()
    assert w.grad is None and twin.grad.item() == 3


@pytest.mark.parametrize("chunks", [None, 2])
def test_a_second_derivative_at_a_minimum_does_not_depend_on_the_chunks(chunks):
    x = lg.tensor([1.0, 2, 3, 4], chunks=chunks)
    assert lg.grad(lg.grad(lambda s: ((x * s).mean() - 2.5) ** 2))(1.0).item() == 12.5


def test_the_gradient_of_a_masked_mean_does_not_overflow_a_half_type():
    w = lg.ones(1, "float16", requires_grad=True)
    lg.nanmean((lg.ones((1 << 17, 1), "float16", chunks={0: 1 << 15}) @ w).astype("float32")).backward()
    assert w.grad.item() == 1
