"""Small changes to values of a half type add up: updates of weights, gradients and running statistics."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from tests.support import assert_same, values_of

HALVES = pytest.mark.parametrize("dtype", [lg.bfloat16, np.dtype("float16")], ids=str)
OPTIMIZERS = {
    "SGD": lambda weights: optim.SGD(weights, 1e-4),
    "momentum": lambda weights: optim.SGD(weights, 2e-5, momentum=0.9),
    "Adam": lambda weights: optim.Adam(weights, 1e-4, amsgrad=True),
    "AdamW": lambda weights: optim.AdamW(weights, 1e-4, weight_decay=0.5),
    "RAdam": lambda weights: optim.RAdam(weights, 2e-4, betas=(0.9, 0.9)),
    "Muon": lambda weights: optim.Composite(optim.Muon(weights, 2e-4, weight_decay=0.7)),
    "LBFGS": lambda weights: optim.LBFGS(weights, 2e-4, max_iter=1),
}


def ones(dtype):
    return nn.Parameter(lg.ones((2, 2), chunks=(1, 2)), dtype=dtype)


def descend(weight, optimizer, steps):
    """Every gradient is one, in any type."""

    def closure():
        optimizer.zero_grad()
        (loss := weight.sum()).backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return weight.compute()


@pytest.mark.large
def test_a_thousand_small_steps_move_a_bfloat16_weight():
    weight = ones(lg.bfloat16)
    assert_same(descend(weight, optim.SGD([weight], 1e-4), 1000), np.full((2, 2), 0.9, lg.bfloat16), 0)


@HALVES
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_weight_follows_one_in_float32(name, dtype):
    def trained(weight):
        optimizer = OPTIMIZERS[name]([weight])
        optimizer.lr *= 8 if dtype == lg.bfloat16 else 1  # its spacing is eight times that of float16
        return descend(weight, optimizer, 7)

    half, single = trained(ones(dtype)), trained(ones("float32"))
    assert (half < 1).all()
    assert_same(half, single.astype(dtype), 0)


@pytest.mark.parametrize("name", ["SGD", "LBFGS"])
def test_updates_that_do_not_show_yet_survive_a_checkpoint(name, anywhere, tmp_path):
    steps = 12 if name == "SGD" else 6  # twice as many make the first change
    weight = ones(lg.bfloat16)
    optimizer = OPTIMIZERS[name]([weight])
    assert (descend(weight, optimizer, steps) == 1).all()
    lg.save(optimizer.state_dict(), tmp_path / "state")
    weight = ones(lg.bfloat16)
    optimizer = OPTIMIZERS[name]([weight])
    optimizer.load_state_dict(lg.load(tmp_path / "state"))
    assert (descend(weight, optimizer, steps) == 1 - 2**-8).all()


@pytest.mark.parametrize("name", ["SGD", "LBFGS"])
def test_a_weight_that_is_set_between_steps_goes_on_from_there(name):
    weight = ones(lg.bfloat16)
    optimizer = OPTIMIZERS[name]([weight])
    descend(weight, optimizer, 3)
    with lg.no_grad():
        weight[0] = 5
    assert descend(weight, optimizer, 1).tolist() == [[5, 5], [1, 1]]


def test_a_state_without_master_weights_loads():
    weight = ones(lg.bfloat16)
    optimizer = optim.SGD([weight], 0.125, momentum=0.5)
    saved = {0: {"momentum_buffer": np.full((2, 2), 2, "float32"), "step": 4}}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": saved})
    assert (descend(weight, optimizer, 1) == 0.75).all()


def test_a_large_weight_whose_update_is_fused_and_spread_keeps_small_updates(client):
    weight = nn.Parameter(lg.ones((300, 128)), dtype=lg.bfloat16)
    optimizer, x = optim.SGD([weight], 5e-4), lg.ones((2, 300), chunks=(1, 300))
    for step in range(8):
        if step == 4:
            with lg.no_grad():
                weight[0] = 0.5
        optimizer.zero_grad()
        (x @ weight).sum().backward()
        optimizer.step()
    expected = np.full((300, 128), 0.992)
    expected[0] = 0.496
    assert_same(weight, expected.astype(lg.bfloat16), 0)


@HALVES
def test_gradients_of_many_backward_passes_add_up(dtype):
    weight = ones(dtype)
    for factor in [2048] + [0.5] * 64:
        (weight * factor).sum().backward()
    assert_same(weight.grad, np.full((2, 2), 2080, dtype), 0)


@HALVES
def test_gradients_of_many_uses_of_a_weight_add_up(dtype):
    weight = ones(dtype)
    sum((weight * factor).sum() for factor in [0.5] * 16 + [2048] + [0.5] * 48 + [2048] + [0.5] * 64).backward()
    assert_same(weight.grad, np.full((2, 2), 4160, dtype), 0)


def test_gradients_that_a_trainer_accumulates_add_up(anywhere):
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.zeros_(model.weight)
    x = np.array([[1024.0]] + [[2]] * 15 + [[0]] * 16)
    options = {"accumulate": 32, "n_targets": 0, "progress": False}
    lg.Trainer(model, optim.SGD(model.parameters(), 1), lg.mean, **options).fit(lg.DataLoader(x, batch_size=1), steps=1)
    assert model.weight.item() == -33  # 1054 / 32, rounded


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("is_converted", [True, False])
def test_running_statistics_reach_those_of_the_batches(is_converted, affine):
    options = {"momentum": 0.002, "affine": affine}
    layer = nn.BatchNorm1d(1, **options).bfloat16() if is_converted else nn.BatchNorm1d(1, dtype=lg.bfloat16, **options)
    x = np.array([[0], [2]], lg.bfloat16)
    for _ in range(40):
        assert layer(x).dtype == lg.bfloat16
    assert float(values_of(layer)["running_var"][0]) == pytest.approx(2 - 0.998**40, rel=1e-5)
    assert layer.eval()(x).dtype == lg.bfloat16
