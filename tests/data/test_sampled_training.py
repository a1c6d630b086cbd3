"""Training on a split with weights: on a cluster, jitted, resumed, and with a worker lost."""

import shutil
from collections import Counter

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._data import random_split
from tests.data.test_reads import write_store
from tests.runtime.faults import kill
from tests.support import assert_same, peak_resident_bytes
from tests.train.runs import At

TRAIN, HELD_OUT = random_split(120, [0.8, 0.2])
WEIGHTS = np.arange(120) % 5


@pytest.fixture
def script(tmp_path):
    x = np.random.default_rng(0).normal(size=(120, 3))
    for name, values in {"x": x, "y": x.sum(1, keepdims=True)}.items():
        lg.tensor(values, chunks={0: 30}).to_zarr(tmp_path / "data", name)

    def fit(steps=12, *, held_out=HELD_OUT, indices=TRAIN, weights=WEIGHTS, **options):
        lg.random.seed(0)
        model, data = nn.Linear(3, 1).astype("float64"), [lg.from_zarr(tmp_path / "data", name) for name in "xy"]
        trainer = lg.Trainer(model, optim.SGD(model.parameters(), 0.05), nn.MSELoss(), progress=False, **options)
        loader = lg.DataLoader(*data, batch_size=12, shuffle=True, indices=indices, weights=weights)
        history = trainer.fit(loader, steps=steps, validation=lg.DataLoader(*data, batch_size=16, indices=held_out))
        assert_same(np.array(history.epochs[-1]["val_loss"]), ((model(x) - data[1]).compute()[held_out] ** 2).mean())
        return np.array(history.losses)

    return fit


def test_a_jitted_run_that_is_resumed_on_a_cluster_ends_as_a_plain_one(script, tmp_path, request):
    expected = script()
    script(3, checkpoint=tmp_path / "run")
    request.getfixturevalue("client")
    assert_same(script(checkpoint=tmp_path / "run", jit=True), expected)


def test_a_checkpoint_notices_other_indices_and_weights(script, tmp_path):
    script(1, checkpoint=tmp_path / "run")
    for change, message in [
        ({"indices": np.r_[TRAIN[:-1], HELD_OUT[0]]}, "the data has other indices"),
        ({"weights": WEIGHTS + 1}, "the data has other weights"),
        ({"weights": None}, "the data has other weights"),
        ({"held_out": HELD_OUT[1:]}, "the validation data has other indices"),
    ]:
        with pytest.raises(lg.CheckpointError, match=message):
            script(checkpoint=tmp_path / "run", **change)


@pytest.mark.large
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("options", [{}, {"weights": None}])
def test_a_lost_worker_changes_no_batch(script, request, jit, options):
    expected = script(30, **options)
    client = request.getfixturevalue("three")
    with pytest.warns(match="a worker was lost"):
        assert_same(
            script(30, jit=jit, callbacks=[At({5: lambda: kill(client, lg.locales()[0])})], **options), expected
        )


@pytest.mark.large
@pytest.mark.timeout(900)
def test_workers_sample_from_a_store_larger_than_their_memory(tmp_path):
    limit, random = 480 << 20, np.random.default_rng(0)
    try:
        inputs = write_store(tmp_path, chunks=640, height=32, width=1 << 14)
        assert inputs[0].nbytes > 2 * limit
        train, held_out = random_split(len(inputs[0]), [0.9, 0.1])
        choices = [{"indices": train, "weights": random.random(len(inputs[0]))}, {"indices": held_out}]
        with lg.local_cluster(2, memory_limit=limit) as client:
            workers = set(client.nthreads())
            for options in [*choices, {"indices": random.permutation(held_out)[:600]}]:
                for x, y in lg.DataLoader(*inputs, batch_size=200, **options):
                    first, rows = lg.compute(x[:, 0], y)
                    assert np.array_equal(first, rows) and np.isin(rows, options["indices"]).all()
                reads = Counter((tmp_path / "reads").read_text().split())
                (tmp_path / "reads").unlink()
                assert reads.total() <= (1.1 if any(options is each for each in choices) else 3) * len(reads)
            peaks = client.run(peak_resident_bytes)
    finally:
        shutil.rmtree(tmp_path)
    print("peaks in MiB:", [peak >> 20 for peak in peaks.values()])
    assert set(peaks) == workers and max(peaks.values()) < 0.8 * limit
