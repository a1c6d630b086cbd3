"""An outside solver, wrapped with a forward and a backward in NumPy, and a factorisation that does not pickle."""

import os
import signal

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import locograd as lg
from locograd._transforms import numpy_op
from tests.support import assert_same, eventually

K, LOAD = np.linspace(1, 2, 6), np.cos(np.arange(6.0))
LINE = 2 * np.eye(6) - np.eye(6, k=1) - np.eye(6, k=-1)


def solver(log, fatal=False):
    """It notes its calls in the file `log`. If `fatal`, its first backward kills the worker."""

    class Helmholtz(lg.NumPyOp):
        signature = "n,n->n,"

        def forward(self, k, load):
            with log.open("a") as file:
                file.write("f")
            factors = scipy.sparse.linalg.splu(scipy.sparse.csc_array(LINE + np.diag(k)))
            u = factors.solve(load)
            k[:] = np.nan  # as a solver that works in place may
            return (u, u @ u), (factors, u)

        def backward(self, saved, of_u, of_energy):
            with log.open("a") as file:
                file.write("b")
            if fatal and log.read_text().count("b") == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            factors, u = saved
            adjoint = factors.solve(of_u + 2 * of_energy * u, "T")
            return -adjoint * u, adjoint

    return Helmholtz()


def built_in(k, load):
    u = lg.linalg.solve(LINE + lg.diag(k), load)
    return u, u @ u


def measured(solve):
    def loss(k, load):
        u, energy = solve(k, load)
        return lg.sin(solve(2 * k, u)[0]).sum() + energy

    value, grads = lg.value_and_grad(loss, (0, 1))(lg.tensor(K, chunks=4), lg.tensor(LOAD, chunks=4))
    return np.hstack(lg.compute(value, *grads))


@pytest.fixture
def log(tmp_path):
    return tmp_path / "calls"


def test_each_call_factorises_once_for_its_value_and_its_gradient(log):
    assert_same(measured(solver(log)), measured(built_in))
    assert log.read_text() == "ffbb"


def test_on_a_cluster_no_backward_factorises_and_a_pinned_solver_runs_once(client, log):
    solve = solver(log)
    assert_same(measured(solve), expected := measured(built_in))
    assert log.read_text().count("f") == log.read_text().count("b")
    log.unlink()
    assert_same(measured(lambda k, load: solve(k.rechunk(-1).to(lg.locales()[1]), load)), expected)
    assert log.read_text() == "ffbb"


def test_what_was_saved_is_made_again_where_it_is_missing(log, monkeypatch):
    monkeypatch.setattr(numpy_op._SAVED, "pop", lambda *_: None)
    assert_same(measured(solver(log)), measured(built_in))
    assert log.read_text() == "fffbfb"


@pytest.mark.faults
def test_a_worker_that_dies_with_the_factorisation_costs_only_time(three, log):
    assert_same(measured(solver(log, fatal=True)), measured(built_in))
    assert log.read_text().count("f") > 2


@pytest.mark.faults
def test_steps_through_it_are_replayed_after_a_loss(three, log):
    def fitted(solve, between):
        k = lg.tensor(K, chunks=2, requires_grad=True)
        optimizer = lg.optim.Adam([k], 0.1)
        for step in range(5):
            optimizer.zero_grad()
            solve(k, LOAD)[1].backward()
            optimizer.step()
            if step == 2:
                k.detach().compute()
                between()
        return k.compute()

    def kill():
        pids = three.run(os.getpid)
        os.kill(pids[min(pids)], signal.SIGKILL)

    with pytest.warns(UserWarning, match="replaying"):
        found = fitted(solver(log), kill)
    assert_same(found, fitted(built_in, lambda: None))


def test_nothing_saved_outlives_its_computation(anywhere, request, log):
    k = lg.tensor(K, requires_grad=True)
    kept = [solver(log)(k, LOAD)[0].persist(), solver(log)(k + 1, LOAD)[0].compute()]
    kept[0].sum().backward()
    assert_same(k.grad, lg.grad(lambda k: built_in(k, LOAD)[0].sum())(K).compute())
    if "client" in request.fixturenames:
        eventually(lambda: not any(request.getfixturevalue("client").run(lambda: len(numpy_op._SAVED)).values()))
    assert not numpy_op._SAVED


@pytest.mark.parametrize("transform", [lambda f: f, lg.jit, lg.checkpoint], ids=["plain", "jit", "checkpoint"])
def test_it_may_be_a_step_of_a_scan(transform):
    class Cube(lg.NumPyOp):
        signature = "...,->..."

        def forward(self, x, power):
            return x**power, power * x ** (power - 1)

        def backward(self, slope, grad):
            return slope * grad, None

    def loss(x):
        return lg.scan(lambda y, _: (Cube()(y, 3), None), x, length=2)[0].sum()

    assert_same(lg.grad(transform(loss))(K), 9 * K**8)


def made(signature="n->n", forward=lambda self, x: (x, None), **members):
    return type("Mine", (lg.NumPyOp,), {"signature": signature, "forward": forward, **members})()


def slope(op):
    return lg.grad(lambda x: op(x).sum())


def test_a_backward_may_overwrite_what_was_saved():
    square = made(forward=lambda self, x: (x * x, 2 * x), backward=lambda self, saved, g: np.multiply(saved, g, saved))
    pullback = lg.vjp(square, K)[1]
    assert_same(np.stack(lg.compute(*pullback(K), *pullback(LOAD))), 2 * K * [K, LOAD])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: lg.NumPyOp()(K), "has no signature"),
        (lambda: made("n")(K), "is no signature"),
        (lambda: made("n-> combine=add")(K), "no combine"),
        (lambda: made("n->n,m")(K), "how long m"),
        (lambda: made(forward=lambda self, x: x)(K), r"pair \(results, saved\)"),
        (lambda: made(forward=lambda self, x: (None, x))(K), "gave None"),
        (lambda: made("n->n,n")(K)[0], "1 arrays, where the signature asks for 2"),
        (lambda: made("n->m m=2")(K), r"shape \(6,\), where the signature asks for \(2,\)"),
        (lambda: made(forward=lambda self, x: (x / 2, None))(np.arange(3)), "dtype=float64"),
        (lambda: made(forward=lambda self, x: (x * 1j, None))(K), "complex"),
        (lambda: lg.vmap(made())(np.eye(2)), "vmap"),
        (lambda: slope(made())(K), "has no backward"),
        (lambda: slope(made(backward=lambda self, _, g: None))(K), "backward gave nothing"),
        (lambda: slope(made(backward=lambda self, _, g: g[1:]))(K), r"backward gave shape \(5,\)"),
        (lambda: lg.jvp(made(backward=lambda self, _, g: g), (K,), (K,))[1], "no derivative of its own"),
    ],
)
def test_misuse_is_named(call, cause):
    with pytest.raises(lg.LocogradError, match=cause):
        call().compute()
