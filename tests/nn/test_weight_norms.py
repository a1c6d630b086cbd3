"""Normalised weights in a trainer, in copies and in long loops. test_weight_norms_peers has the values."""

import copy
import pickle

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._train.jitted import steps
from locograd.nn import utils
from tests.support import assert_same, plain_step, values_of

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(32, 3)), RANDOM.normal(size=(32, 3))
SPECTRAL = [utils.spectral_norm, utils.parametrizations.spectral_norm]


def network():
    lg.random.seed(0)
    norms = [*SPECTRAL, utils.weight_norm, utils.parametrizations.weight_norm]
    return nn.Sequential(*(norm(nn.Linear(3, 3, dtype="float64")) for norm in norms))


def fit(model, steps, **options):
    trainer = lg.Trainer(model, optim.SGD(model.parameters(), 0.1), nn.functional.mse_loss, progress=False, **options)
    return trainer.fit(lg.DataLoader(X, Y, batch_size=4), steps=steps)


@pytest.mark.parametrize("where", ["in process", pytest.param("on a cluster", marks=pytest.mark.large)])
def test_a_jitted_trainer_repeats_its_steps_and_resumes_from_a_checkpoint(where, request, tmp_path, monkeypatch):
    plain, ordinary, start = network(), [], steps.start_step
    optimizer = optim.SGD(plain.parameters(), 0.1)
    for first in range(0, 32, 4):
        plain_step(plain, optimizer, X[first : first + 4], Y[first : first + 4], nn.functional.mse_loss)
    if where == "on a cluster":
        request.getfixturevalue("client")
    monkeypatch.setattr(steps, "start_step", lambda *arguments: ordinary.append(0) or start(*arguments))
    for count in (6, 8):
        fit(model := network(), count, jit=True, checkpoint=tmp_path / "run")
    assert len(ordinary) <= 5
    for name, value in values_of(model).items():
        assert_same(value, values_of(plain)[name], 1e-9)


@pytest.mark.large
@pytest.mark.parametrize("options", [{"precision": "bfloat16"}, {"precision": "float16"}, {"accumulate": 2}])
def test_the_trainers_options(options):
    losses = [
        fit(network().float(), 1, **given).losses[0]
        for given in ({"accumulate": options.get("accumulate", 1), "jit": True}, options)
    ]
    assert losses[1] == pytest.approx(losses[0], rel=0.03)


def test_copies_are_independent():
    model = network().eval()
    expected = model(X).compute()
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    with lg.no_grad():
        model[2].weight_g *= 2
    for other in copies:
        assert isinstance(other[0], nn.Linear)
        assert_same(other(X).detach(), expected)
    assert not np.allclose(model(X).compute(), expected)


@pytest.mark.parametrize("norm", SPECTRAL)
def test_the_power_iteration_converges_in_training_mode_with_a_graph_that_stays_small(norm):
    layer, heights = norm(nn.Linear(3, 4, dtype="float64")), []
    for _ in range(60):
        heights.append(layer(X).tree_height)
    assert max(heights[40:]) <= max(heights[:40])
    before = values_of(layer.eval())
    assert np.linalg.norm(layer.weight.compute(), 2) == pytest.approx(1, abs=1e-6)
    layer(X)
    np.testing.assert_equal(values_of(layer), before)


def test_mistakes_are_named():
    layer = utils.weight_norm(nn.Linear(2, 2))
    for attempt, complaint in {
        lambda: utils.weight_norm(layer): "already computed",
        lambda: utils.parametrizations.spectral_norm(layer, "weights"): "no parameter 'weights'",
        lambda: utils.remove_spectral_norm(layer): "has no nn.utils.spectral_norm",
        lambda: utils.spectral_norm(layer, "bias", 0): "must be positive",
        lambda: setattr(layer, "weight", lg.ones((2, 2))): "computed from other parameters",
        lambda: utils.parametrize.register_parametrization(layer, "bias", nn.GLU()): "unsafe=True",
    }.items():
        with pytest.raises(ValueError, match=complaint):
            attempt()
    assert list(layer.state_dict()) == ["bias", "weight_g", "weight_v"] and not hasattr(layer, "weights")
