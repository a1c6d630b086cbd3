"""Mixed precision: half-type passes over float32 weights, and float16's loss scale."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._train import precision
from locograd.nn.functional import mse_loss
from tests.train.regression import X, loader


class Scaling(nn.Module):
    """One weight, at first 1, whose gradient is its input."""

    def __init__(self):
        self.weight = nn.Parameter(np.ones((1, 1)))

    def forward(self, x):
        return nn.functional.linear(x, self.weight)


def descend(inputs, half, lr, factor=1.0, **options):
    model, batches = Scaling(), lg.DataLoader(np.array(inputs, "float32")[:, None], batch_size=1)
    optimizer = optim.SGD(model.parameters(), lr, **options)
    trainer = lg.Trainer(model, optimizer, lambda y: y.sum() * factor, precision=half, n_targets=0, progress=False)
    trainer.fit(batches, epochs=1)
    return trainer


def scale_of(trainer):
    return trainer.state_dict()["loss_scale"]["scale"].item()


@pytest.mark.parametrize(("half", "tolerance"), [("bfloat16", 3e-2), ("float16", 4e-3)])
def test_a_half_type_follows_float32_with_float32_weights_and_state(half, tolerance):
    class Noting(nn.ReLU):
        def forward(self, x):
            self.dtype = x.dtype
            return super().forward(x)

    def run(half):
        lg.random.seed(0)
        model = nn.Sequential(nn.Linear(3, 8), Noting(), nn.LayerNorm(8), nn.Linear(8, 2))
        optimizer, options = optim.SGD(model.parameters(), 0.05, 0.5), {"accumulate": 2, "clip_grad_norm": 1.0}
        trainer = lg.Trainer(model, optimizer, mse_loss, precision=half, progress=False, **options)
        if half == "float16":  # low enough for no step to be skipped
            trainer.load_state_dict(trainer.state_dict() | {"loss_scale": {"scale": 256, "calm_steps": 0}})
        return trainer, trainer.fit(loader(12), epochs=8).losses

    (_, expected), (trainer, losses) = run(None), run(half)
    assert losses != expected and losses == pytest.approx(expected, rel=tolerance) and losses[-1] < losses[0] / 2
    assert trainer.model[1].dtype.name == half and trainer.predict(X).dtype == "float32"
    state = [*trainer.model.parameters(), *(item["momentum_buffer"] for item in trainer.optimizer.state.values())]
    assert {tensor.compute().dtype.name for tensor in state} == {"float32"}


def test_updates_too_small_for_the_half_type_add_up_in_the_master_weights():
    assert descend([1] * 8, "bfloat16", 2**-12).model.weight.item() == 1 - 2**-9


def test_the_scale_saves_a_gradient_that_float16_would_round_to_zero():
    assert np.float16(2**-26) == 0
    assert descend([1], "float16", 2**24, factor=2**-26).model.weight.item() == 0.75


def test_an_overflow_skips_its_step_and_halves_the_scale_and_calm_doubles_it(anywhere, monkeypatch):
    # The scale starts at 2**16 and float16 ends below that, so the first and the third step overflow.
    trainer = descend([1, 1, 2, 2], "float16", 1 / 8, momentum=0.5)
    assert trainer.history.losses == [1, 1, 2 * 7 / 8, 2 * 7 / 8] and scale_of(trainer) == 2**14
    assert trainer.model.weight.item() == 7 / 8 - (0.5 * 1 + 2) / 8
    state = trainer.state_dict()
    trainer.load_state_dict(state | {"loss_scale": {"scale": 4.0, "calm_steps": precision._CALM_STEPS - 1}})
    trainer.fit(lg.DataLoader(np.ones((2, 1), "float32"), batch_size=1), epochs=2)
    assert scale_of(trainer) == 8


def test_a_gradient_that_no_scale_makes_finite_stops_the_run():
    model = Scaling()
    trainer = lg.Trainer(
        model, optim.Adam(model.parameters()), lambda y: lg.sqrt(y - 1).sum(), precision="float16", n_targets=0
    )
    with pytest.raises(lg.LocogradError, match="smallest loss scale, at step 33"):
        trainer.fit(lg.DataLoader(np.ones((50, 1)), batch_size=1), epochs=1)
    assert model.weight.item() == 1
