"""Rows that differ in length: their padding, their masks, and batches of about one length."""

import numpy as np
import pytest
import xarray as xr
from scipy.special import log_softmax

import locograd as lg
from locograd import nn, optim
from locograd._data import Sequences
from locograd._runtime.common import scratch
from tests.data.test_reads import Logged
from tests.support import assert_same

LENGTHS = np.random.default_rng(0).geometric(0.05, 1210).clip(0, 100)
LABELLED = xr.DataArray(np.ones((2, 3)), {"text": [0, 1]}, ("text", "position"))


def test_a_batch_is_cut_to_a_round_length_then_padded_and_masked(several_locales):
    several_locales(2)
    lengths, widths = np.array([0, 3, 9, 12, 13, 2, 17, 20, 0]), []
    values = np.random.default_rng(0).normal(size=(9, 20, 2)).astype("float32")
    values[np.arange(20) >= lengths[:, None]] = np.nan
    sequences = Sequences(lg.tensor(values, chunks=(4, 7, 2)), lengths, padding_value=-1, mask=True)
    for batch in lg.DataLoader(sequences, Sequences(np.ones((9, 3), bool), lengths % 3), np.arange(9), batch_size=2):
        x, mask, other, rows = lg.compute(*batch)
        widths.append(x.shape[1])
        assert_same(x, np.nan_to_num(values[rows, : widths[-1]], nan=-1))
        assert_same(mask, np.arange(widths[-1]) < lengths[rows, None])
        assert_same(other, np.arange(3) < lengths[rows, None] % 3)
    assert widths == [8, 12, 16, 20, 8]


def test_a_list_of_arrays_is_padded():
    ((x,),) = lg.DataLoader(Sequences([[], np.array([1, 2]), [3]], padding_value=-100), batch_size=3)
    assert_same(x, np.array([[-100, -100], [1, 2], [3, -100]]))


def batches_of(file, **options):
    lengths = LENGTHS[: file.shape[0]]
    loader = lg.DataLoader(Sequences(file.tensor(), lengths), shuffle=True, bucket_by_length=True, **options)
    return [x[:, 0].compute().astype(int) for (x,) in loader]


@pytest.mark.parametrize(("height", "options"), [(1, {}), (50, {"lanes": 12}), (7, {"indices": range(0, 1210, 2)})])
def test_buckets_save_padding_and_give_each_row_once_on_any_locales(several_locales, height, options):
    several_locales(2)
    batches = batches_of(file := Logged(1210, height, 100), batch_size=60, **options)
    assert sorted(np.concatenate(batches)) == list(options.get("indices", range(1210)))
    assert {len(rows) for rows in batches[:-1]} == {60} and file.reads_a_chunk() == 1
    longest = [LENGTHS[rows].max() for rows in batches[:-1]]
    assert np.mean(longest) < LENGTHS[:1200].reshape(-1, 60).max(1).mean() / 2 and longest != sorted(longest)
    several_locales(1)
    assert all(map(np.array_equal, batches, batches_of(file, batch_size=60, **options)))


def test_rows_of_one_length_still_come_from_all_over_the_store():
    sequences = Sequences(Logged(640, 10).tensor(), np.ones(640, int))
    for (x,) in lg.DataLoader(sequences, batch_size=160, shuffle=True, bucket_by_length=True):
        assert np.bincount(x.compute()[:, 0].astype(int) // 160, minlength=4).min() > 20


def test_the_groups_of_a_pool_are_counted_in_the_budget(monkeypatch):
    monkeypatch.setattr("locograd._data.assignment._fair_split", lambda wishes, _: [0] * len(wishes))
    file = Logged(600, 25, 100)
    sequences = Sequences(file.tensor(), LENGTHS[:600])
    for (x,) in lg.DataLoader(sequences, batch_size=30, shuffle=True, lanes=4, bucket_by_length=True):
        x.compute()
        ((cache, _),) = scratch._caches[max(scratch._caches)]["caches"].values()
        assert sum(cache._sizes[number] for number in cache.open_groups) <= cache._capacity < 600 * 800
    assert file.reads_a_chunk() == 1


@pytest.mark.parametrize("on_cluster", [False, pytest.param(True, marks=pytest.mark.large)])
def test_a_jitted_run_on_buckets_resumes_and_its_loss_ignores_the_padding(tmp_path, request, on_cluster):
    tokens, lengths = np.random.default_rng(0).integers(0, 5, (24, 12)), np.arange(24) % 12 + 1
    lg.tensor(tokens, chunks={0: 12}).to_zarr(tmp_path / "tokens")

    def fit(steps, lengths=lengths, **options):
        lg.random.seed(0)
        model, x = nn.Embedding(5, 5).astype("float64"), lg.from_zarr(tmp_path / "tokens")
        inputs = Sequences(x, lengths), Sequences(4 - x, lengths, padding_value=-100)
        loader = lg.DataLoader(*inputs, batch_size=4, shuffle=True, bucket_by_length=True)

        def loss(logits, targets):
            return nn.functional.cross_entropy(logits.reshape(-1, 5), targets.reshape(-1))

        trainer = lg.Trainer(model, optim.SGD(model.parameters(), 0.5), loss, progress=False, **options)
        return np.array(trainer.fit(loader, steps=steps).losses), trainer, loader

    expected, trainer, loader = fit(9)
    real = tokens[np.arange(12) < lengths[:, None]]
    loss = -log_softmax(trainer.model.weight.compute(), 1)[real, 4 - real].mean()
    assert trainer.evaluate(loader)["loss"] == pytest.approx(loss, rel=1e-11)
    fit(2, checkpoint=tmp_path / "run")
    with pytest.raises(lg.CheckpointError, match="the data has other sequences"):
        fit(9, lengths[::-1], checkpoint=tmp_path / "run")
    if on_cluster:
        request.getfixturevalue("client")
    assert_same(fit(9, checkpoint=tmp_path / "run", jit=True)[0], expected)


def test_jit_measures_batches_whose_lengths_change():
    lengths, tokens = np.array([3, 3, 3, 12, 12, 12, 3]), np.arange(84).reshape(7, 12) % 5
    loader = lg.DataLoader(Sequences(tokens, lengths), Sequences(tokens, lengths, padding_value=-100), batch_size=1)
    model, metrics = nn.Embedding(5, 5), [lg.metrics.Accuracy(axis=-1)]

    def loss(logits, targets):
        return nn.functional.cross_entropy(logits.swapaxes(1, 2), targets)

    trainer = lg.Trainer(model, optim.SGD(model.parameters(), 0), loss, metrics=metrics, progress=False, jit=True)
    model.weight.data = lg.tensor(np.eye(5, dtype="float32")[[0, 1, 2, 0, 0]])
    real = tokens[np.arange(12) < lengths[:, None]]
    assert trainer.fit(loader, epochs=1).epochs[0]["accuracy"] == pytest.approx((real < 3).mean())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sequences(np.ones((2, 3))), "padded values and their lengths, or a list"),
        (lambda: Sequences([np.ones((2, 3)), np.ones((1, 4))]), r"row 1 has the shape \(1, 4\), and the longest"),
        (lambda: Sequences(np.ones(2), [1, 1]), r"shape \(2, positions, ...\), not \(2,\)"),
        (lambda: Sequences(np.ones((2, 3)), [1, 4]), "from 0 to the 3 positions, but that of row 1 is 4"),
        (lambda: Sequences(np.ones((2, 3)), [1.0, 2.0]), "must be integers, not float64"),
        (lambda: Sequences([np.ones(1, "uint8")], padding_value=-100), "that uint8 can hold, not -100"),
        (lambda: lg.DataLoader(Sequences([[1]]), batch_size=1, bucket_by_length=True), "needs shuffle=True"),
        (lambda: lg.DataLoader([[1]], batch_size=1, shuffle=True, bucket_by_length=True), "that is lg.Sequences"),
        (lambda: lg.DataLoader(Sequences(LABELLED, [1, 1]), LABELLED[::-1], batch_size=1), "in different orders"),
    ],
)
def test_bad_sequences_are_refused_by_name(make, message):
    with pytest.raises(lg.LocogradError, match=message):
        make()
