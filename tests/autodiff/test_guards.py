"""A gradient goes through, or the call is refused: it never silently becomes zero."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from locograd.nn import functional as F
from locograd.testing import check_grad
from tests.support import assert_same

X = np.array([[-1.5, 0.3, 2.0], [0.7, -0.4, 1.1]])


def test_a_tensor_made_of_tensors_passes_their_gradients_on(anywhere):
    assert lg.grad(lambda a: lg.tensor([a, a]).sum())(1.0).item() == 2
    a = lg.tensor(3.0, requires_grad=True)
    lg.tensor([[a, 1], (2 * a, a * a)], "float32", chunks=1).sum().backward()
    assert a.grad.item() == 9


def test_an_ode_whose_right_side_is_a_list_has_its_gradient():
    def last(k):
        def step(y, _):
            return y + 0.1 * lg.tensor([y[1], -k * y[0]]), None

        return lg.scan(step, lg.tensor([k, 0.0]), length=5)[0]

    check_grad(last, 2.0)
    assert abs(lg.grad(lambda k: last(k)[1])(2.0).item()) > 1


def objects(a):
    array = np.empty(2, object)
    array[0], array[1] = a, 2 * a
    return array


@pytest.mark.parametrize(
    "f",
    [
        lambda a: lg.tensor(a * X, chunks=1),
        lambda a: lg.tensor(objects(a), float),
        lambda a: lg.exp([a, [a][0]]) @ [[a, 1], [2, a]],
        lambda a: lg.pad(X, 1, constant_values=(a, 2 * a)),
        lambda a: lg.pad(X, 2, "linear_ramp", end_values=[(a, 0), (1, a)]),
        lambda a: lg.full((2, 2), [a, 1]),
        lambda a: lg.linspace(a, [2 * a, 3], 4),
        lambda a: lg.arange(a, 5, a),
        lambda a: lg.random.normal(0, a, 100),
        lambda a: lg.random.normal([a, 2 * a], 1),
        lambda a: lg.random.uniform(0, a, 100, chunks=30),
        lambda a: lg.random.uniform([-a, 0], [a, a]),
        lambda a: lg.random.permutation([a, 2 * a]),
        lambda a: F.leaky_relu(X, a),
        lambda a: F.elu(X, a),
        lambda a: F.softplus(X, a),
        lambda a: F.hardtanh(X, -a, a),
        lambda a: F.huber_loss(X, 0 * X, delta=a),
        lambda a: F.smooth_l1_loss(X, 0 * X, beta=a),
        lambda a: F.cross_entropy(X, [0, 1], label_smoothing=a),
        lambda a: F.scaled_dot_product_attention(X, X, X, scale=a),
    ],
)
def test_a_tensor_gets_its_gradient_wherever_it_is_an_argument(f):
    check_grad(f, 0.6)
    a = lg.tensor(0.6, requires_grad=True)
    (f(a) ** 2).sum().backward()
    assert a.grad.item() != 0


def test_the_gradient_of_a_draw_in_its_scale_is_the_draw(anywhere):
    for draw in (lg.random.normal, lg.random.uniform):
        value, slope = lg.value_and_grad(lambda a, draw=draw: draw(0, a, 100, chunks=30).sum())(2.0)
        assert_same(slope, value.compute() / 2)


def into_numpy(a):
    m = np.zeros((2, 2))
    m[0, 0] = a
    return lg.tensor(m).sum()


LEAKS = {
    "math": lambda a: math.exp(a) + 0 * a,
    "NumPy element": into_numpy,
    "item": lambda a: (2 * a).item() * a,
    "tolist": lambda a: lg.tensor([a]).tolist()[0] * a,
    "compute": lambda a: a * a.compute(),
    "lg.compute": lambda a: a * lg.compute(a)[0],
    "asarray": lambda a: a * np.asarray(a),
    "array of a list": lambda a: a * np.array([a, a]).sum(),
    "new leaf": lambda a: lg.tensor(a, requires_grad=True),
    "parameter": lambda a: nn.Parameter(a),
    "data": lambda a: setattr(nn.Parameter(1.0), "data", a),
    "load_state_dict": lambda a: nn.PReLU().load_state_dict({"weight": a[None]}),
    "Dask": lambda a: a * a.to_dask(),
    "backward": lambda a: (a * nn.Parameter(1.0)).backward(),
}


@pytest.mark.parametrize("name", LEAKS)
def test_leaving_autograd_inside_a_transform_is_refused(name):
    leak, w = LEAKS[name], lg.tensor(1.0, requires_grad=True)
    for call in (
        lambda: lg.grad(leak)(1.0),
        lambda: lg.jvp(leak, (1.0,), (1.0,)),
        lambda: lg.grad(lambda a: lg.grad(lambda b: b * leak(a))(1.0))(1.0),
        lambda: lg.scan(lambda carry, _: (carry * leak(w), None), 1.0, length=2),
    ):
        with pytest.raises(lg.LocogradError, match=r"would lose .*gradient"):
            call()


def test_so_it_is_in_another_thread():
    with ThreadPoolExecutor(1) as pool, pytest.raises(lg.LocogradError, match="would lose a gradient"):
        lg.grad(lambda a: a * pool.submit(float, a).result())(1.0)


def test_values_may_still_be_looked_at():
    w, seen = lg.tensor(3.0, requires_grad=True), []

    def f(a):
        seen.extend([f"{a:.1f}", int(a), bool(a), a.detach().item(), float(w), 2 * a])
        with lg.no_grad():
            seen.append(float(a))
        return a * a if a > 0 else a

    assert lg.grad(f)(2.5).item() == 5
    assert [*seen[:5], seen[5].item(), seen[6]] == ["2.5", 2, True, 2.5, 3, 5, 2.5]
    loss = w * w
    assert (float(loss), loss.item(), loss.compute()) == (9, 9, 9)


def test_a_new_leaf_is_made_of_a_tensor_but_not_of_a_list_of_them():
    w = lg.tensor(3.0, requires_grad=True)
    for leaf in (lg.tensor(2 * w, requires_grad=True), nn.Parameter(2 * w)):
        (leaf * leaf).backward()
        assert (leaf.grad.item(), w.grad) == (12, None)
    with pytest.raises(lg.LocogradError, match="Leave out requires_grad"):
        lg.tensor([w, w], requires_grad=True)


def test_a_value_may_be_rounded_to_a_count():
    assert lg.grad(lambda a: a * (10 * math.ceil(a) + math.floor(a)))(1.5).item() == 21
