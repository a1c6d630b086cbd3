"""Yogi and Shampoo against their formulas, and the adaptive optimizers in a trainer."""

from functools import partial

import numpy as np
import pytest
from scipy.linalg import fractional_matrix_power

import locograd as lg
from locograd import nn, optim
from tests.support import assert_same, chunked_at_random, values_of

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(32, 5)), RANDOM.integers(0, 3, 32)
OPTIMIZERS = {
    "Shampoo": partial(optim.Shampoo, momentum=0.5, update_freq=4, max_preconditioner_dim=5),
    "NAdam": optim.NAdam,
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "Adagrad": partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.1),
    "Yogi": optim.Yogi,
    "Adadelta": optim.Adadelta,
    "Adamax": optim.Adamax,
}


def large_but(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.large) for name in names]


def take_steps(optimizer, gradients):
    (w,) = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        optimizer.zero_grad()
        (w * lg.tensor(gradient, w.dtype)).sum().backward()
        optimizer.step()
    return w


@pytest.mark.parametrize("is_corrected", [True, False])
def test_yogi_follows_its_formula(is_corrected, pretend):
    pretend(2)
    expected, *gradients = np.random.default_rng(1).normal(size=(9, 7))
    w = lg.tensor(expected, chunks=((2, 0, 5),), requires_grad=True)
    take_steps(optim.Yogi([w], 0.1, (0.8, 0.7), 0.01, 0.5, 0.2, bias_correction=is_corrected, maximize=True), gradients)
    m, v = 0, 0.5
    for t, g in enumerate(gradients, 1):
        g = 0.2 * expected - g
        m, v = 0.8 * m + 0.2 * g, v - 0.3 * np.sign(v - g**2) * g**2
        first, second = (1 - 0.8**t, 1 - 0.7**t) if is_corrected else (1, 1)
        expected = expected - 0.1 * m / first / (np.sqrt(v / second) + 0.01)
    assert_same(w, expected)


def shampoo(start, gradients, momentum=0, weight_decay=0, eps=1e-4, update_freq=1, max_preconditioner_dim=1024):
    w = np.atleast_1d(start)
    sums, mean = [eps * np.eye(length) for length in w.shape], 0
    for t, g in enumerate(gradients, 1):
        g = g + weight_decay * w
        direction = mean = momentum * mean + (1 - momentum) * g
        for axis, length in enumerate(w.shape):
            flat = np.moveaxis(g, axis, 0).reshape(length, -1)
            sums[axis] += flat @ flat.T * (np.eye(length) if length > max_preconditioner_dim else 1)
        if t <= update_freq or t % update_freq == 0:
            used = [total.copy() for total in sums]
        for axis, length in enumerate(w.shape):
            root = fractional_matrix_power((sums if length > max_preconditioner_dim else used)[axis], -0.5 / w.ndim)
            direction = np.moveaxis(np.tensordot(root.real, direction, (1, axis)), 0, axis)
        w = w - 0.1 * direction
    return w.reshape(np.shape(start))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((), {"momentum": 0.5}),
        ((4,), {}),
        ((6,), {"max_preconditioner_dim": 5}),
        ((5, 3), {"momentum": 0.9, "weight_decay": 0.1, "eps": 0.01}),
        ((3, 7, 1, 2), {"max_preconditioner_dim": 3, "update_freq": 3}),
    ],
)
def test_shampoo_follows_its_formula(shape, options, pretend):
    pretend(2)
    random = np.random.default_rng(2)
    start, *gradients = random.normal(size=(8, *shape))
    w = chunked_at_random(random, start, requires_grad=True)
    assert_same(take_steps(optim.Shampoo([w], **options), gradients), shampoo(start, gradients, **options), 1e-9)


def test_shampoo_keeps_only_a_chunked_diagonal_for_a_long_axis():
    w = lg.zeros((2000, 2), chunks=(800, 2), requires_grad=True)
    take_steps(optimizer := optim.Shampoo([w]), [1.0])
    chunks = {name: value.chunks for name, value in optimizer.state[w].items() if name != "step"}
    assert chunks == {"diagonal_0": w.chunks[:1], "preconditioner_1": ((2,), (2,)), "inverse_root_1": ((2,), (2,))}


def test_shampoo_does_not_magnify_the_rounding_of_a_large_gradient_of_low_rank():
    gradient = 1e5 * np.outer(X[:, 0], X[:, 1])
    w = take_steps(optim.Shampoo([lg.zeros((32, 32), "float32", requires_grad=True)], 1.0), [gradient])
    assert np.linalg.norm(w.compute() + gradient / np.linalg.norm(gradient)) < 1e-3


def test_centered_rmsprop_survives_a_steady_gradient():
    w = lg.zeros(32, "float32", requires_grad=True)
    assert np.isfinite(take_steps(optim.RMSprop([w], alpha=0.3, centered=True), [X[:, 0]] * 20).compute()).all()


@pytest.mark.parametrize("name", large_but(OPTIMIZERS, ["Shampoo", "NAdam"]))
def test_half_and_empty_parameters_are_trained(name):
    half, single = (
        take_steps(OPTIMIZERS[name]([lg.ones((2, 2), dtype, requires_grad=True)], 0.01), [[[1, 2], [4, -1]]] * 3)
        for dtype in (lg.bfloat16, "float32")
    )
    assert_same(half, single.compute().astype(lg.bfloat16), 0)
    assert_same(take_steps(OPTIMIZERS[name]([lg.ones((0, 2), requires_grad=True)]), [1.0]), np.ones((0, 2)))


def trainer_of(name, dtype="float64", **options):
    lg.random.seed(1)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3, bias=False)).astype(dtype)
    model.shard(options.pop("shard", {}))
    optimizer = OPTIMIZERS[name](model.parameters(), 0.01)
    parts = [optim.lr_scheduler.LinearLR(optimizer), optim.lr_scheduler.PolynomialLR(optimizer, 40)]
    options |= {"scheduler": optim.lr_scheduler.ChainedScheduler(parts), "scheduler_interval": "step"}
    return lg.Trainer(model, optimizer, nn.functional.cross_entropy, progress=False, **options)


@pytest.mark.parametrize("place", large_but(["pretend", "client"], ["pretend"]))
@pytest.mark.parametrize("name", large_but(OPTIMIZERS, ["Shampoo", "NAdam"]))
def test_a_sharded_jitted_and_resumed_run_ends_as_a_plain_one(name, place, request, tmp_path):
    loader, plain = lg.DataLoader(X, Y, batch_size=4), trainer_of(name)
    plain.fit(loader, epochs=2)
    expected = values_of(plain.model)
    if place == "client":
        request.getfixturevalue("client")
    else:
        request.getfixturevalue("pretend")(2)
    for epochs in (1, 2):
        trainer = trainer_of(name, jit=True, checkpoint=tmp_path / "run", shard={"0.weight": ((2, 5), (4, 1))})
        trainer.fit(loader, epochs=epochs)
    assert_same(np.array(trainer.history.losses), plain.history.losses, 1e-9)
    for key, value in values_of(trainer.model).items():
        assert_same(value, expected[key], 1e-9)


@pytest.mark.parametrize("name", ["Shampoo", "NAdam", "Adagrad"])
def test_a_step_that_overflows_leaves_the_initial_state(name):
    initial = {"mu_product": 1, "sum": 0.1}
    w = lg.ones((2, 2), requires_grad=True)
    optimizer, w.grad = OPTIMIZERS[name]([w]), lg.full((2, 2), np.inf)
    update = optimizer._start(only_if=lg.isfinite(w.grad).all()._node)
    update.wait()
    update.commit()
    assert_same(w, np.ones((2, 2)))
    for key, value in optimizer.state[w].items():
        assert key == "step" or (value.compute() == initial.get(key, 0)).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: optim.RMSprop([w], alpha=1.5), "alpha"),
        (lambda w: optim.Adadelta([w], rho=-1), "rho"),
        (lambda w: optim.Adagrad([w], lr_decay=-1), "lr_decay"),
        (lambda w: optim.Adagrad([w]).load_state_dict(optim.RMSprop([w]).state_dict()), "not the state of Adagrad"),
        (lambda w: optim.NAdam([w], momentum_decay=-1), "momentum_decay"),
        (lambda w: optim.Yogi([w], initial_accumulator=-1), "initial_accumulator"),
        (lambda w: optim.Shampoo([w], eps=0), "positive eps"),
        (lambda w: optim.Shampoo([w], momentum=1), "momentum"),
        (lambda w: optim.Shampoo([w], update_freq=0), "update_freq"),
        (lambda w: optim.Shampoo([lg.ones(2, complex, requires_grad=True)]), "real tensors"),
    ],
)
def test_bad_arguments_are_refused_by_name(make, message):
    with pytest.raises(lg.LocogradError, match=message):
        make(lg.ones(2, requires_grad=True))
