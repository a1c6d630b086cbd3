"""Complex parameters and data in optimizers, in the trainer, and on a cluster."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from tests.ops.row import cplx
from tests.runtime.faults import kill
from tests.support import assert_same

RANDOM = np.random.default_rng(0)
X, Y, START = cplx(12, 4)(RANDOM), cplx(12, 3)(RANDOM), cplx(4, 3)(RANDOM)


def misfit(output, target):
    return (abs(output - target) ** 2).mean()


def fitted(make_optimizer, parameters, weight, steps=4, between=lambda step: None):
    optimizer, x = make_optimizer(parameters), lg.tensor(X, chunks={0: 4})

    def closure():
        optimizer.zero_grad()
        (loss := misfit(x @ weight(*parameters), Y)).backward()
        return loss

    for step in range(steps):
        optimizer.step(closure)
        between(step)
    return weight(*parameters).compute()


def as_complex(make_optimizer, **options):
    return fitted(make_optimizer, [lg.tensor(START, requires_grad=True)], lambda z: z, **options)


def as_two_reals(make_optimizer, **options):
    parts = [lg.tensor(part, requires_grad=True) for part in (START.real, START.imag)]
    return fitted(make_optimizer, parts, lambda x, y: x + 1j * y, **options)


def adam(parameters):
    return optim.Adam(parameters, 0.1, amsgrad=True)


def test_a_complex_parameter_moves_as_its_two_parts_would(anywhere):
    assert_same(as_complex(adam), as_two_reals(adam))


def test_lbfgs_solves_complex_least_squares():
    found = as_complex(lambda p: optim.LBFGS(p, max_iter=40, tolerance_change=1e-15), steps=1)
    assert_same(found, np.linalg.lstsq(X, Y)[0], 1e-5)


@pytest.mark.faults
def test_a_dead_worker_changes_nothing(three):
    with pytest.warns(UserWarning, match="replaying"):
        found = as_complex(adam, between=lambda step: step == 1 and kill(three, lg.locales()[1]))
    assert_same(found, as_two_reals(adam))


def test_clipping_goes_by_the_modulus():
    z = lg.zeros(2, "complex64", requires_grad=True)
    z.grad = lg.tensor([3j, 4], "complex64")
    assert_same(nn.utils.clip_grad_norm_(z, 1.0), np.float32(5))
    assert_same(z.grad, np.array([0.6j, 0.8], "complex64"), 1e-6)
    with pytest.raises(TypeError, match="complex gradients have no order"):
        nn.utils.clip_grad_value_(z, 1.0)


def test_what_needs_real_parameters_says_so():
    model = nn.Sequential(nn.Linear(2, 2, dtype="complex64"), nn.Linear(2, 2, dtype="complex64"))
    with pytest.raises(TypeError, match="Muon trains real matrices"):
        optim.Muon([model[0].weight])
    with pytest.raises(TypeError, match="complex parameters have no bounds"):
        optim.LBFGS(model.parameters(), bounds=(0, 1))
    assert not optim.muon_adamw(model).split["Muon"]


def test_parameters_are_complex64_and_both_parts_are_drawn():
    z = nn.Parameter(np.zeros(4000, complex))
    assert z.dtype == "complex64"
    for values, variance in [
        (nn.init.normal_(z, 0, 2).compute(), 2),
        (nn.init.uniform_(z, -3, 3).compute(), 3),
        (nn.Linear(4, 1000, dtype="complex64").weight.compute().ravel(), 1 / 12),
    ]:
        np.testing.assert_allclose(np.cov(values.real, values.imag) / variance, np.eye(2), atol=0.08)
    assert nn.Linear(2, 2).astype("complex128").float().weight.dtype == "complex128"


def trainer_for(**options):
    lg.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 3, dtype="complex64"), nn.Dropout(0.1))
    return lg.Trainer(model, adam(model.parameters()), misfit, clip_grad_norm=1.0, progress=False, **options)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"jit": True}, {"precision": "bfloat16"}], ids=str)
def test_a_resumed_run_equals_a_plain_one(options, tmp_path, anywhere):
    def losses(epochs, x=X, **options):
        return trainer_for(**options).fit(lg.DataLoader(x, Y, batch_size=4), epochs=epochs).losses

    expected = losses(3)
    assert expected[-1] < expected[2]
    losses(1, checkpoint=tmp_path / "run", **options)
    with pytest.raises(lg.CheckpointError, match="other rows or values"):
        losses(3, X.conj(), checkpoint=tmp_path / "run", **options)
    assert losses(3, checkpoint=tmp_path / "run", **options) == pytest.approx(expected, rel=1e-5)
