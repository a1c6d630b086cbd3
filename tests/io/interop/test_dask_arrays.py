"""Arrays pass to and from Dask lazily, without passing the client and without repeated or pent-up work."""

import os
import pickle
import uuid
import weakref

import dask
import dask.array as da
import dask.callbacks
import numpy as np
import pytest
from distributed import Client

import locograd as lg
from locograd import nn
from tests.runtime.faults import kill
from tests.support import assert_same, plain_step

VALUES = np.random.default_rng(0).standard_normal((24, 6))


def logged(folder, values=VALUES, height=2):
    """A Dask array, and a function that lists the process behind each making of one of its chunks."""

    def make(block):
        (folder / f"{os.getpid()}-{uuid.uuid4().hex}").touch()
        return block

    array = da.from_array(values, chunks=(height, -1)).map_blocks(make, meta=values[:0])
    return array, lambda: [int(file.name.split("-")[0]) for file in folder.iterdir()]


@pytest.mark.parametrize(
    "function",
    [
        lambda a: a,
        lambda a: (a - a.mean(0)) / a.std(),
        lambda a: a.cumsum(0)[::-2] @ a.T,
        lambda a: a.rechunk((-1, 1)).astype(">f4"),
        lambda a: a.map_overlap(lambda block: np.roll(block, 1, 0), 1, boundary=0),
        lambda a: a.rechunk(((5, 0, 19), (6,))),
        lambda a: a.sum(),
        lambda a: a[:0],
        lambda a: (a * 2).persist() + a.max(0).persist(),
        lambda a: da.from_array(np.arange(4000).reshape(4, 1000), chunks=(1, 600)),
    ],
)
def test_any_dask_array_comes_and_goes(function, anywhere):
    array = function(da.from_array(VALUES, chunks=(13, 4)))
    x, expected = lg.from_dask(array), np.asarray(array.compute())
    back = (x + 1).to_dask()
    assert x.chunks == x.to_dask().chunks == array.chunks
    assert_same(x, expected.astype(x.dtype))
    assert_same(np.asarray(back.compute()), expected + 1)


def test_chunks_are_made_once_when_needed_and_not_on_the_client(client, tmp_path):
    array, makers = logged(tmp_path)
    x = lg.from_dask(array)
    assert not makers()
    assert_same(x[:2], VALUES[:2])
    assert len(makers()) == 1
    assert_same(x.sum(0), VALUES.sum(0))
    assert len(makers()) == 13
    assert len(set(makers()) - {os.getpid()}) == 2
    assert os.getpid() not in makers()


def test_a_shared_reduction_is_computed_once(anywhere, tmp_path):
    array, makers = logged(tmp_path)
    x = lg.from_dask(array - array.mean(0))
    for passes in (2, 3):
        assert_same(x, VALUES - VALUES.mean(0))
        assert len(makers()) == 12 * passes


def test_a_peer_to_peer_rechunk_is_left_to_dask(client):
    array = da.from_array(VALUES, chunks=(6, 6)).rechunk((24, 2), method="p2p")
    assert_same(lg.from_dask(array + 1), VALUES + 1)


def test_a_reader_travels_as_a_few_keys(client):
    x = lg.from_dask(da.from_array(np.ones((300, 1000)), chunks=(100, 1000)).rechunk((1, 1000)) + 1)
    assert len(pickle.dumps(x._node.inputs[0].payload)) < 2000


def test_later_assignment_to_the_dask_array_changes_nothing():
    array = da.ones(4, chunks=2)
    x = lg.from_dask(array)
    array[0] = 5
    assert_same(x, np.ones(4))


def test_a_persisted_array_trains_a_model_through_a_loader(client):
    def losses(x):
        lg.random.seed(0)
        model = nn.Linear(6, 6)
        optimizer = lg.optim.SGD(model.parameters(), lr=0.1)
        loader = lg.DataLoader(x, batch_size=10)
        return [plain_step(model, optimizer, b, b, lambda y, t: ((y - t) ** 2).mean()).item() for (b,) in loader]

    array = da.from_array(VALUES, chunks=((5, 9, 10), (2, 4))).persist()
    assert losses(lg.from_dask(array - array.mean())) == pytest.approx(losses(VALUES - VALUES.mean()))


def test_a_batch_goes_back_to_dask(client):
    array = da.from_array(VALUES, chunks=(2, 6))
    (batch,) = next(iter(lg.DataLoader(lg.from_dask(array - array.mean()), batch_size=5)))
    assert_same(batch.to_dask().compute(), VALUES[:5] - VALUES.mean())


def test_chunks_of_a_closed_client_are_reported_lost(shared_cluster):
    with Client(shared_cluster):
        x = lg.from_dask(da.ones(4, chunks=2).persist())
    with pytest.raises(lg.LocaleLostError, match="persisted"):
        x.compute()
    with Client(shared_cluster), pytest.raises(lg.LocaleLostError, match="persisted"):
        x.compute()


def test_errors_in_dask_tasks_come_through(anywhere):
    failing = da.ones(24, chunks=2).map_blocks(lambda block: 1 // 0, meta=np.ones(0))
    for array in (failing, da.ones(24, chunks=2) - failing.mean()):
        with pytest.raises(ZeroDivisionError):
            lg.from_dask(array).compute()


def test_masked_values_become_nan():
    assert_same(lg.from_dask(da.ma.masked_equal(da.arange(3.0, chunks=2), 1)), [0, np.nan, 2])


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (da.arange(5)[da.arange(5) > 1], "unknown chunk sizes.*compute_chunk_sizes"),
        (da.ones(2, dtype="m8[s]"), "timedelta64.* is not supported"),
        (np.ones(2), "takes a Dask array"),
        (da.ones(4, chunks=2).map_blocks(lambda block: block[:1]), r"has shape \(1,\), but its chunks say \(2,\)"),
        (da.ma.masked_equal(da.arange(3), 1), "masked values"),
    ],
)
def test_what_cannot_be_a_tensor_is_named(array, cause):
    with pytest.raises(lg.LocogradError, match=cause):
        lg.from_dask(array).compute()


@pytest.mark.parametrize("call", [da.from_array, lambda x: da.where(da.ones(3) > 0, x, 0)])
def test_dask_refuses_to_wrap_a_tensor_but_leaves_operators_to_it(call):
    x = lg.ones(3, requires_grad=True)
    with pytest.raises(TypeError, match=r"to_dask\(\) or compute\(\)"):
        call(x)
    (da.arange(3.0, chunks=2) * x).sum().backward()
    assert_same(x.grad, np.arange(3.0))


def test_to_dask_computes_only_what_dask_asks_for(anywhere, tmp_path):
    array, makers = logged(tmp_path)
    result = lg.exp(lg.from_dask(array)).to_dask()
    assert not makers()
    assert_same(result[2:4].compute(), np.exp(VALUES[2:4]))
    assert len(makers()) == 1


def test_to_dask_streams_both_sides_of_a_reduction():
    x, alive, counts = lg.random.normal(size=(4000, 5), chunks=(100, 5)), [], []

    def watch(key, result, *_):
        arrays = result.values() if isinstance(result, dict) else [result]
        alive.extend(weakref.ref(a) for a in arrays if isinstance(a, np.ndarray) and a.size >= 500)
        counts.append(sum(ref() is not None for ref in alive))

    with dask.callbacks.Callback(posttask=watch):
        total = ((x - x.mean(0)).to_dask() ** 2).sum().compute(scheduler="sync", optimize_graph=False)
    assert total == pytest.approx(4000 * x.compute().var(0).sum())
    assert 0 < max(counts) < 10


def test_held_values_and_gradients_go_to_dask(anywhere):
    w = lg.tensor(VALUES, chunks=(7, 6), requires_grad=True)
    optimizer, held = lg.optim.SGD([w], lr=0.25), (w * 3).persist()

    def step():
        optimizer.zero_grad()
        (w**2).sum().backward()
        optimizer.step()

    step()
    arrays = [t.to_dask() for t in (w, w.grad, held + w)]
    del held
    for _ in range(3):
        step()
    for actual, factor in zip(dask.compute(*arrays), (0.5, 2, 3.5), strict=True):
        assert_same(actual, factor * VALUES)


def test_dask_cannot_change_a_tensor():
    x = lg.tensor(VALUES, chunks=12)
    x.to_dask().map_blocks(lambda block: np.negative(block, out=block)).compute()
    assert_same(x, VALUES)


def test_an_error_under_dask_names_the_line():
    with pytest.raises(IndexError, match=r"test_dask_arrays\.py"):
        lg.take(lg.ones(3), lg.arange(5)).to_dask().compute()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:a worker was lost")
def test_a_dask_array_of_lost_chunks_raises_and_can_be_made_again(three):
    persisted, layer = (lg.arange(24.0, chunks=4) * 2).persist(), nn.Linear(1, 6).shard({"weight": {0: 2}})
    plain_step(layer, lg.optim.SGD(layer.parameters()), np.ones((2, 1)), np.zeros(2, int))
    tensors = [persisted, layer.weight.detach()]
    arrays, values = [tensor.to_dask() for tensor in tensors], lg.compute(*tensors)
    kill(three, lg.locales()[1])
    for tensor, array, value in zip(tensors, arrays, values, strict=True):
        for compute in (array.compute, lg.from_dask(array).compute):
            with pytest.raises(lg.LocaleLostError, match="to_dask"):
                compute()
        assert_same(tensor.to_dask().compute(), value)
