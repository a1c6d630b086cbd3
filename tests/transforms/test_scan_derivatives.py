"""Higher derivatives of long scans and while loops, which are scans themselves, against unrolled loops."""

import numpy as np
import pytest

import locograd as lg
from locograd._runtime import dispatch
from tests.support import assert_same, chunked_at_random

LARGE = pytest.mark.large


def unrolled(f, carry, xs, reverse=False):
    ys = {}
    for i in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[i] = f(carry, xs[i])
    return carry, lg.stack([ys[i] for i in range(len(xs))])


def network(scan, reverse):
    def loss(arguments):
        h, w, xs = arguments

        def step(carry, x):
            state = lg.tanh(carry[0] * w + x)
            return (state, carry[1] + 1), (abs(state + 2) ** 2).sum() / (carry[1] + 1)

        (state, _), ys = scan(step, (h, lg.tensor(0)), xs, reverse=reverse)
        return (state**3).sum().real + lg.sin(ys).sum()

    return loss


def forward_over_reverse(f, at, towards):
    return lg.jvp(lg.grad(f), (at,), (towards,))[1]


def reverse_over_reverse(f, at, towards):
    return lg.grad(lambda at: sum((g * v).sum().real for g, v in zip(lg.grad(f)(at), towards, strict=True)))(at)


def reverse_over_forward(f, at, towards):
    return lg.grad(lambda at: lg.jvp(f, (at,), (towards,))[1])(at)


def whole_hessian(f, at, towards):
    return [lg.hessian(lambda w: f((at[0], w, at[2])))(at[1])]


@pytest.mark.parametrize(
    ("derivative", "reverse", "kind"),
    [
        (forward_over_reverse, True, "plain"),
        *(
            pytest.param(derivative, reverse, kind, marks=LARGE)
            for derivative in (forward_over_reverse, reverse_over_reverse, reverse_over_forward, whole_hessian)
            for reverse, kind in [(False, "plain"), (True, "chunked"), (False, "complex")]
            if (derivative, kind) != (whole_hessian, "complex")
        ),
    ],
)
def test_second_derivatives_equal_those_of_the_loop(derivative, reverse, kind, pretend):
    pretend(2)
    random = np.random.default_rng(0)

    def make(shape):
        values = random.normal(size=shape) / 2 + (0.1j * random.normal(size=shape) if kind == "complex" else 0)
        return chunked_at_random(random, values) if kind == "chunked" else lg.tensor(values)

    at, towards = (tuple(map(make, [3, 3, (17, 3)])) for _ in range(2))
    actual, expected = (lg.compute(*derivative(network(scan, reverse), at, towards)) for scan in (lg.scan, unrolled))
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair)


def power_by_scan(x, n):
    return lg.scan(lambda product, _: (product * x, None), 1.0, length=n)[0]


def power_by_while(x, n):
    return lg.while_loop(lambda product: product < 1.001 ** (n - 0.5), lambda product: product * x, 1.0)


@pytest.mark.parametrize(
    ("power", "order", "derive"),
    [
        (power_by_scan, 2, lg.hessian),
        pytest.param(power_by_while, 2, lambda f: lg.grad(lg.grad(f)), marks=LARGE),
        pytest.param(power_by_scan, 1, lg.jacfwd, marks=LARGE),
        pytest.param(power_by_scan, 3, lambda f: lg.grad(lg.hessian(f)), marks=LARGE),
        pytest.param(power_by_while, 3, lambda f: lg.jacfwd(lg.hessian(f)), marks=LARGE),
    ],
)
def test_no_plan_grows_with_the_number_of_steps(power, order, derive, monkeypatch):
    plans, plan_for = [], dispatch.plan_for
    monkeypatch.setattr(dispatch, "plan_for", lambda key: plans.append(plan_for(key)) or plans[-1])
    distinct = []
    for n in (32, 320):
        expected = np.prod(np.arange(n, n - order, -1.0)) * 1.001 ** (n - order)
        assert derive(lambda x, n=n: power(x, n))(1.001).item() == pytest.approx(expected, rel=1e-10)
        distinct.append(len(set(plans)))
    assert distinct[1] - distinct[0] <= 8  # only those around the loops, whose keys hold their lengths
    endless = derive(lambda x: power_by_scan(x, 10**9))(1.001)
    assert set(lg.explain(endless).scans) == {10**9}


def test_a_second_derivative_keeps_only_the_states_that_fit(pretend):
    pretend(1, budget=80 * 800)  # the 200 states would take 200 * 800 bytes, and their tangents as much again

    def f(k):
        return lg.scan(lambda u, _: (u * k, None), lg.ones(100), length=200)[0].sum()

    assert lg.grad(lg.grad(f))(1.01).item() == pytest.approx(100 * 200 * 199 * 1.01**198)


@LARGE
def test_a_singular_point_gives_nan_only_if_its_part_of_the_carry_counts():
    def f(x, used):
        def step(carry, _):
            return (carry[0] / 2, carry[1] + lg.sqrt((carry[0] ** 2).sum()) ** 2), None

        u, total = lg.scan(step, (x, 0.0), length=17)[0]
        return total if used else (u**2).sum()

    x, v = lg.zeros(2), lg.ones(2)
    assert np.isnan(forward_over_reverse(lambda x: f(x, True), x, v).compute()).all()
    assert_same(forward_over_reverse(lambda x: f(x, False), x, v), np.full(2, 2 / 4**17))


@LARGE
def test_a_singular_point_is_noticed_behind_a_zero_slope_in_an_earlier_step():
    def f(x):
        return lg.scan(lambda c, _: ((abs(c[1]), c[0] ** 2 + c[1] / 2), None), (x, 0.0), length=17)[0][0]

    assert np.isnan(lg.grad(lg.grad(f))(0.0).item())


@LARGE
def test_a_custom_rule_is_differentiated_as_in_the_loop():
    damped = lg.custom_vjp(lambda x: x)
    damped.defvjp(lambda x: (x, x), lambda x, g: (g * lg.cos(x / 4),))

    def second(scan):
        return lg.grad(lg.grad(lambda x: scan(lambda c, _: (damped(c) * x, c), x, lg.zeros(17))[0] ** 2))(1.05)

    assert_same(second(lg.scan), second(unrolled).compute())


@LARGE
def test_a_second_derivative_sees_the_same_random_draws():
    def f(x):
        lg.random.seed(1)
        return lg.scan(lambda c, _: (c * x * lg.random.uniform(0.5, 1.5, size=()), None), 1.0, length=40)[0]

    assert lg.grad(lg.grad(f))(1.0).item() == pytest.approx(40 * 39 * f(lg.tensor(1.0)).item())
