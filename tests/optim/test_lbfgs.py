"""L-BFGS reaches the optima of scikit-learn and SciPy, and keeps its vectors on the locales."""

import json
from functools import partial

import numpy as np
import pytest
import scipy.optimize
from sklearn.linear_model import LogisticRegression

import locograd as lg
from benchmarks import lbfgs
from locograd import optim
from locograd._plan import plan_for
from locograd.optim import _update
from tests.support import assert_same

TIGHT = {"line_search_fn": "strong_wolfe", "max_iter": 500, "tolerance_grad": 1e-9, "tolerance_change": 1e-15}


def closure_of(optimizer, loss_of):
    def closure():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        return loss

    return closure


def minimise(parameters, loss_of, **options):
    optimizer = optim.LBFGS(parameters, **(TIGHT | options))
    optimizer.step(closure_of(optimizer, loss_of))
    return optimizer


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_logistic_regression_matches_scikit_learn(client):
    random = np.random.default_rng(0)
    features = random.standard_normal((300, 6))
    labels = (features @ random.standard_normal(6) + random.logistic(size=300) > 0.5).astype(float)
    x, y = lg.tensor(features, chunks=(80, 6)), lg.tensor(labels, chunks=80)
    w, b = lg.zeros(6, chunks=4, requires_grad=True), lg.zeros((), requires_grad=True)

    def loss():
        z = x @ w + b
        return (lg.logaddexp(z, 0) - y * z).sum() + (w**2).sum() / 2

    minimise([w, b], loss)
    expected = LogisticRegression(tol=1e-12, solver="newton-cholesky").fit(features, labels)
    assert_same(w, expected.coef_[0], 1e-6)
    assert_same(b, expected.intercept_[0], 1e-6)
    assert w.chunks == ((4, 2),)


@pytest.mark.parametrize("seed", range(4))
def test_bounded_least_squares_matches_scipy(seed, pretend):
    pretend(2)
    random = np.random.default_rng(seed)
    a = random.standard_normal((40, 12)) @ (np.eye(12) + 0.3) * np.geomspace(1, 4, 12)
    b, high = 5 * random.standard_normal(40), random.uniform(0, 0.5, 12)
    low = [0, None, -high, high - (high > 0.2)][seed]  # the last fixes some parameters
    x, seen = lg.ones(12, chunks=7, requires_grad=True), []

    def loss():
        seen.append(x.detach())
        return ((a @ x - b) ** 2).sum()

    minimise([x], loss, bounds=(low, lg.tensor(high)))
    box = scipy.optimize.Bounds(-np.inf if low is None else low, high)
    expected = scipy.optimize.minimize(
        lambda v: (((a @ v - b) ** 2).sum(), 2 * a.T @ (a @ v - b)),
        np.ones(12),
        jac=True,
        method="L-BFGS-B",
        bounds=box,
        options={"ftol": 0, "gtol": 1e-9},
    )
    assert_same(x, expected.x, 1e-6)
    assert len(seen) < 2 * expected.nfev
    assert all(((box.lb <= value) & (value <= box.ub)).all() for value in lg.compute(*seen))


def test_bounded_rosenbrock_matches_scipy():
    x = lg.full(5, -1.0, requires_grad=True)
    minimise([x], lambda: rosenbrock(x), bounds=(-2, 0.7), line_search_fn=None, history_size=7)
    expected = scipy.optimize.minimize(
        rosenbrock, -np.ones(5), jac=scipy.optimize.rosen_der, method="L-BFGS-B", bounds=[(-2, 0.7)] * 5, tol=1e-15
    )
    assert_same(x, expected.x, 1e-6)


def test_single_bounded_iterations_still_search():
    x = lg.tensor([0.1], requires_grad=True)
    minimise([x], lambda: (100 * x**2).sum(), bounds=(-5, 5), max_iter=1)
    assert abs(x.item()) < 0.1


def test_each_parameter_may_have_bounds_of_its_own():
    a, b, unused = (lg.zeros(shape, "float32", requires_grad=True) for shape in ((2, 2), 3, 1))
    minimise([a, b, unused], lambda: ((a - 5) ** 2).sum() + ((b - 5) ** 2).sum(), bounds=(None, {a: [1, 2]}))
    assert_same(a, np.float32([[1, 2], [1, 2]]))
    assert_same(b, np.float32([5, 5, 5]), 1e-6)
    assert unused.item() == 0
    assert unused.grad is None


@pytest.mark.parametrize(
    "options", [{}, {"lr": 1e12}, {"line_search_fn": None}, {"bounds": (-1, 1), "lr": 50}], ids=str
)
def test_it_backs_away_from_a_loss_that_is_not_finite(options):
    x = lg.tensor([0.5, 0.02], requires_grad=True)
    minimise([x], lambda: (100 * x - lg.log(x)).sum(), **options)
    assert_same(x, [0.01, 0.01], 1e-8)


def test_it_backs_away_from_a_matrix_that_does_not_factorise(anywhere):
    x, seen = lg.tensor([0.5], requires_grad=True), []

    def loss():
        seen.append(x.item())
        return 100 * x.sum() - 2 * lg.log(lg.linalg.cholesky(x[None])).sum()

    minimise([x], loss, tolerance_grad=1e-5)
    assert min(seen) < 0
    assert_same(x, [0.01], 1e-6)


@pytest.mark.parametrize("make", [partial(lbfgs.torsion, 12), lbfgs.rosenbrock, partial(lbfgs.tomography, 4)])
def test_it_needs_about_as_many_evaluations_as_scipy(make):
    ours, theirs = lbfgs.evaluations(make())
    assert ours <= 1.2 * theirs


@pytest.mark.parametrize("how", ["bounds", "strong_wolfe", None])
@pytest.mark.parametrize(("unit", "loss_unit"), [(2e3, 1e-14), (1e-12, 1e9), (1e11, 1)])
def test_the_default_options_serve_in_any_units(how, unit, loss_unit):
    x, best = lg.full(3, unit, chunks=2, requires_grad=True), np.array([0.8, 1.2, 1.7])
    options = {"bounds": (0.5 * unit, 1.5 * unit)} if how == "bounds" else {"line_search_fn": how}
    optimizer = optim.LBFGS([x], **options)
    optimizer.step(closure_of(optimizer, lambda: loss_unit * ((unit / x - 1 / best) ** 2).sum()))
    assert_same(x / unit, best.clip(0, 1.5 if how == "bounds" else 2), 1e-3)


@pytest.mark.parametrize(
    ("reason", "loss", "options"),
    [
        ("tolerance_grad", rosenbrock, {"tolerance_grad": 10}),
        ("tolerance_change", rosenbrock, {"tolerance_change": 0.1}),
        ("rounding", lambda x: 1e3 + lg.cosh(x - 0.3).sum(), {"tolerance_grad": 0, "tolerance_change": 0}),
        ("max_iter", rosenbrock, {"max_iter": 2, "max_eval": 99}),
        ("max_iter", rosenbrock, {"max_iter": 2, "max_eval": 99, "line_search_fn": None}),
        ("max_eval", rosenbrock, {"max_eval": 3}),
        ("line_search", lambda x: (2 * x.detach() - x).sum(), {}),
        ("line_search", lambda x: (2 * x.detach() - x).sum(), {"bounds": (-9, 9)}),
        ("not_finite", lambda x: lg.where(x < 2, np.nan, x).sum(), {}),
        ("underflow", lambda x: 1e-30 * x.sum(), {}),
    ],
)
def test_it_says_why_it_stopped(reason, loss, options):
    x = lg.tensor([2, 3], "float32", requires_grad=True)
    first = loss(x).item()
    assert optim.LBFGS([x]).stop_reason is None
    assert minimise([x], lambda: loss(x), **options).stop_reason == reason
    assert loss(x).item() <= first


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_elements_of_different_units_each_learn_a_scale(dtype, pretend):
    pretend(2)
    units, best = np.geomspace(1, 1e4, 30), np.linspace(0.5, 2, 30)
    x = lg.tensor(units, dtype, chunks=17, requires_grad=True)
    minimise([x], lambda: ((x / units - best) ** 2).sum(), bounds=(0, 1.5 * units), max_iter=100, history_size=5)
    assert_same(x / units, best.clip(0, 1.5), 1e-3)


@pytest.mark.parametrize(("unit", "dtype"), [(1e6, "float32"), (1e10, "float64"), (1e-9, "float64")])
def test_parameters_may_differ_by_many_orders_of_magnitude(unit, dtype):
    a, b = (lg.full(2, 2 * size, dtype, requires_grad=True) for size in (unit, 1))
    optimizer = optim.LBFGS([a, b], max_iter=50, bounds=(0, {a: 4 * unit}))
    optimizer.step(closure_of(optimizer, lambda: ((a / unit - [1.5, 5]) ** 2 + (b - [1.2, 2.7]) ** 2).sum()))
    assert_same(lg.concatenate([a / unit, b]), np.array([1.5, 4, 1.2, 2.7], dtype), 1e-3)


@pytest.mark.parametrize(
    ("start", "best", "options"),
    [
        ([0], [0.5], {}),  # the first step lands across the valley, at the same loss
        ([0, 0], [1e9, 2e9], {}),
        ([2e-12, 2], [1.5e-12, 1.2], {"bounds": (None, None)}),
        ([0, 2], [1e6, 1.2], {"bounds": (None, None)}),
        ([1, 1], [1e9, 2e9], {}),
        ([1, 1], [1e9, 2e9], {"bounds": (0, None)}),
        ([0, 2], [1e9, 1.2], {"bounds": (0, None)}),
        ([0, 0, 0], [1e-6, 1, -1e12], {"bounds": (None, 5)}),
    ],
)
def test_it_does_not_stop_far_from_the_minimum(start, best, options):
    x = lg.tensor(start, "float64", requires_grad=True)
    optimizer = optim.LBFGS([x], max_iter=50, **options)
    optimizer.step(closure_of(optimizer, lambda: ((x / best - 1) ** 2).sum()))
    assert_same(x / best, np.ones(len(best)), 1e-4)


@pytest.mark.parametrize("units", [(1e9, 1), (1, 1e9)])
def test_an_element_that_starts_at_zero_finds_its_unit_in_a_curved_valley(units):
    x = lg.zeros(2, requires_grad=True)
    minimise([x], lambda: rosenbrock(x / units), bounds=(0, 3 * np.array(units)), tolerance_change=1e-9)
    assert_same(x / units, np.ones(2), 1e-3)


def test_a_start_at_the_minimum_costs_one_trial_and_stays():
    x = lg.full(2, 3.0, requires_grad=True)
    optimizer = minimise([x], lambda: lg.cosh(x - 3 - 1e-12).sum())
    assert (optimizer.stop_reason, optimizer.state[x]["func_evals"], x.tolist()) == ("tolerance_grad", 2, [3, 3])


def test_a_start_at_zero_may_be_the_minimum():
    x = lg.zeros(2, requires_grad=True)
    assert minimise([x], lambda: lg.cosh(x - 1e-17).sum()).stop_reason.startswith("tolerance")
    assert_same(x, np.zeros(2))


def test_a_state_without_the_scale_of_the_loss_loads():
    (x, optimizer, closure), (twin, resumed, its_closure) = started(), started()
    optimizer.step(closure)
    del (state := optimizer.state_dict())["lbfgs"]["loss_scale"]
    resumed.load_state_dict(state)
    with lg.no_grad():
        twin[:] = x
    optimizer.step(closure)
    resumed.step(its_closure)
    assert_same(twin, x.compute())


def test_only_scalars_reach_the_client_in_a_few_runs_whose_plans_repeat(client, monkeypatch):
    runs, start = [], _update.start
    monkeypatch.setattr(
        _update, "start", lambda fetch, *rest, **more: runs.append(fetch) or start(fetch, *rest, **more)
    )
    x, curvature = lg.ones(1000, chunks=500, requires_grad=True), lg.arange(1, 1001, chunks=500)
    optimizer = optim.LBFGS([x], max_iter=10, history_size=20, line_search_fn="strong_wolfe")
    closure = closure_of(optimizer, lambda: (curvature * x**2).sum())
    for _ in range(3):
        optimizer.step(closure)
    runs.clear()
    planned = plan_for.cache_info().misses
    for _ in range(2):
        optimizer.step(closure)
    assert plan_for.cache_info().misses == planned
    assert len(runs) <= 20 * 3.5
    assert max(node.spec.size for fetch in runs for node in fetch) <= 32
    steps = optimizer.state_dict()["state"][0]["steps"]
    assert (len(steps), steps[0].chunks, len(steps[0].locales), len(x.locales)) == (20, x.chunks, 2, 2)


def started(start=(-1.0, 0.5, 2.0, 1.0), **options):
    x = lg.tensor(start, chunks=3, requires_grad=True)
    optimizer = optim.LBFGS([x], max_iter=7, line_search_fn="strong_wolfe", **options)
    return x, optimizer, closure_of(optimizer, lambda: rosenbrock(x))


@pytest.mark.parametrize(("steps", "bounds"), [(0, None), (2, None), (2, (-2, 0.9))])
def test_a_loaded_state_goes_on_exactly(steps, bounds, monkeypatch):
    monkeypatch.setattr("locograd.optim._lbfgs.history._TALLEST_PAGE", 2)
    x, optimizer, closure = started(history_size=5, bounds=bounds)
    for _ in range(steps):
        optimizer.step(closure)
    state, (twin, resumed, its_closure) = optimizer.state_dict(), started(x.compute(), lr=0.1, bounds=bounds)
    optimizer.step(closure)
    resumed.load_state_dict(json.loads(json.dumps(state, default=lambda t: t.compute().tolist())))
    resumed.step(its_closure)
    np.testing.assert_array_equal(twin.compute(), x.compute())
    assert (resumed.step_count, resumed.lr) == (steps + 1, 1)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_step_that_raises_has_not_happened(error):
    (x, optimizer, closure), (twin, undisturbed, its_closure) = started(), started()
    optimizer.step(closure)
    before, calls = x.compute(), iter(range(4, -1, -1))

    def failing():
        if not next(calls):
            raise error
        return closure()

    with pytest.raises(error):
        optimizer.step(failing)
    np.testing.assert_array_equal(x.compute(), before)
    optimizer.step(closure)
    first = [undisturbed.step(its_closure).item() for _ in range(2)]
    np.testing.assert_array_equal(x.compute(), twin.compute())
    assert (optimizer.step_count, first[1]) == (2, pytest.approx(rosenbrock(before)))


def test_the_closure_may_add_up_batches_and_return_a_number():
    x = lg.zeros(2, requires_grad=True)
    optimizer = optim.LBFGS([x])

    def closure():
        optimizer.zero_grad()
        total = 0
        for target in ([1.0, 2.0], [3.0, 6.0]):
            loss = ((x - target) ** 2).sum()
            loss.backward()
            total += loss.item()
        return total

    assert optimizer.step(closure) == 50
    assert_same(x, [2.0, 4.0], 1e-9)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: optim.LBFGS([x]).step(), "needs a closure"),
        (lambda x: optim.LBFGS([x]).step(lambda: x.sum()), "must call backward"),
        (lambda x: optim.LBFGS([x]).step(lambda: x.sum().backward()), "must return the loss"),
        (lambda x: optim.LBFGS([x], line_search_fn="armijo"), "strong_wolfe"),
        (lambda x: optim.LBFGS([x], history_size=0), "history_size"),
        (lambda x: optim.LBFGS([{"params": [x]}, {"params": [x.detach()]}]), "only one group"),
        (lambda x: optim.LBFGS([x], bounds=(1, 0)), "above its upper"),
        (lambda x: optim.LBFGS([x], bounds=(np.zeros(3), None)), "does not fit"),
        (lambda x: optim.LBFGS([x], bounds=[(0, 1)] * 3), "one pair"),
        (lambda x: optim.LBFGS([x]).load_state_dict(optim.SGD([x]).state_dict()), "not the state"),
        (lambda x: minimise([x], lambda: lg.log(-x).sum()), "not finite at the start"),
    ],
)
def test_misuse_is_named(function, cause):
    x = lg.ones(2, requires_grad=True)
    with pytest.raises(lg.LocogradError, match=cause):
        function(x)
    assert_same(x, np.ones(2))
