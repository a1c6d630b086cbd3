"""Packed sequences in training: one plan for all lengths, and clear errors. test_packed_peers has the values."""

import pickle

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._plan import plan_for
from locograd.nn.utils import rnn
from tests.support import assert_same, values_of

RANDOM = np.random.default_rng(0)
ROWS = [RANDOM.normal(size=(length, 2)) for length in RANDOM.integers(1, 9, 24)]
TARGETS = RANDOM.normal(size=(24, 3))


class Reader(nn.Module):
    def __init__(self):
        lg.random.seed(0)
        self.layer = nn.GRU(2, 3, bidirectional=True, dtype="float64")

    def forward(self, x, mask):
        output, last = self.layer(rnn.pack_padded_sequence(x, mask.sum(1), True, enforce_sorted=False))
        return last.sum(0) + rnn.pad_packed_sequence(output, True, total_length=x.shape[1])[0].sum(1)[:, 3:]

    def row_by_row(self, rows):
        return lg.stack([last.sum(0) + output.sum(0)[3:] for output, last in map(self.layer, rows)])


@pytest.mark.parametrize("jit", [True, pytest.param(False, marks=pytest.mark.large)])
def test_a_trainer_takes_lazy_lengths_from_a_loader_with_no_new_plans(jit, client):
    model, plans = Reader(), []

    class Count(lg.callbacks.Callback):
        def on_step_end(self, run):
            plans.append(plan_for.cache_info().misses)

    loader = lg.DataLoader(lg.Sequences(ROWS, mask=True), TARGETS, batch_size=4)
    first = nn.functional.mse_loss(model.row_by_row(ROWS[:4]), TARGETS[:4]).item()
    options = {"jit": jit, "callbacks": [Count()], "progress": False}
    history = lg.Trainer(model, optim.SGD(model.parameters(), 0.01), nn.functional.mse_loss, **options).fit(
        loader, epochs=1
    )
    assert history.losses[0] == pytest.approx(first, rel=1e-9)
    assert len(plans) == 6 and plans[2] == plans[-1]
    assert not np.allclose(*(values_of(m)["layer.weight_hh_l0_reverse"] for m in (model, Reader())))


def test_it_passes_through_jit_and_pickle():
    layer = nn.RNN(2, 3)
    jitted = lg.jit(lambda packed: layer(packed)[0])
    for rows in (ROWS[:3], ROWS[2::-1]):
        packed = pickle.loads(pickle.dumps(rnn.pack_sequence(rows, enforce_sorted=False)))
        assert_same(rnn.unpack_sequence(jitted(packed))[0].detach(), layer(rows[0])[0].compute(), 1e-6)
    with pytest.raises(TypeError, match="with a total_length"):
        lg.jit(rnn.pad_packed_sequence)(packed)


@pytest.mark.parametrize("kind", [list, lg.tensor])
@pytest.mark.parametrize(
    ("lengths", "complaint"),
    [([2, 0], "from 1 to the 3 steps"), ([4, 1], "from 1 to the 3 steps"), ([1, 2], "not rise"), ([1], "do not fit 2")],
)
def test_bad_lengths_are_refused(kind, lengths, complaint):
    with pytest.raises(ValueError, match=complaint):
        nn.RNN(1, 1)(rnn.pack_padded_sequence(np.ones((3, 2, 1)), kind(lengths)))[1].compute()


def test_other_bad_arguments_are_refused():
    packed = rnn.pack_sequence([np.ones((3, 2)), np.ones((1, 2))])
    with pytest.raises(ValueError, match="longer than total_length"):
        rnn.pad_packed_sequence(packed, total_length=2)[0].compute()
    with pytest.raises(lg.ShapeError, match=r"packed steps of shape \(2,\)"):
        nn.GRU(3, 1)(packed)
    with pytest.raises(ValueError, match="must add up to 5 rows"):
        packed._replace(data=np.ones(5))
    with pytest.raises(lg.ShapeError, match="only in their first axis"):
        rnn.pad_sequence([np.ones((1, 2)), np.ones((1, 3))])
