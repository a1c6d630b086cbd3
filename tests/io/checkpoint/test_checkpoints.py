"""Checkpoints give back what was saved, anywhere, and open in plain zarr."""

import json
from collections import OrderedDict

import numpy as np
import pytest
import zarr
from distributed import Client

import locograd as lg
from locograd import nn, optim
from locograd._io.checkpoint import arrays, has_checkpoint, read_checkpoint
from tests.io.states import assert_equal_states, current, every_kind_of_value
from tests.support import assert_same, chunked_at_random, plain_step, small_cnn, values_of


def test_every_kind_of_value_comes_back(tmp_path, anywhere):
    lg.save(every_kind_of_value(), tmp_path / "run.zarr")
    assert_equal_states(lg.load(tmp_path / "run.zarr"), every_kind_of_value())
    assert_equal_states(read_checkpoint(tmp_path / "run.zarr", eager=True), every_kind_of_value())


@pytest.mark.parametrize("state", [None, 3, [], {}, np.arange(3)])
def test_the_top_may_be_any_value(tmp_path, state):
    assert not has_checkpoint(tmp_path)
    lg.save(state, tmp_path)
    assert has_checkpoint(tmp_path)
    assert_equal_states(lg.load(tmp_path), state)


@pytest.mark.parametrize("seed", range(6))
def test_any_chunking_comes_back_on_any_number_of_locales(tmp_path, pretend, monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(arrays, "_LARGEST_CHUNK", 64 if seed % 2 else 1 << 20)
    values = random.normal(size=random.integers(1, 8, 1 + seed % 3))
    saved = chunked_at_random(random, values)
    pretend(3)
    lg.save({"x": saved, "centred": saved - saved.mean(0)}, tmp_path)
    pretend(2)
    loaded = lg.load(tmp_path)
    assert loaded["x"].chunks == saved.chunks
    assert_same(loaded["x"], values, 0)
    assert_same(loaded["centred"], values - values.mean(0))


def test_gradients_are_saved_like_any_tensor(tmp_path):
    x = lg.tensor([1.0, 2.0, 3.0], chunks=2, requires_grad=True)
    (x * x).sum().backward()
    lg.save({"x": x, "grad": x.grad}, tmp_path)
    assert_same(lg.load(tmp_path)["grad"], [2.0, 4.0, 6.0])


@pytest.mark.filterwarnings("error")
def test_plain_zarr_reads_every_array(tmp_path):
    state = every_kind_of_value()
    lg.save(state, tmp_path)
    root = zarr.open_group(tmp_path, mode="r")
    generation = root[root.attrs["locograd_checkpoint"]["generations"][0]["name"]]
    assert len([member[...] for _, member in root.members(max_depth=None) if isinstance(member, zarr.Array)]) > 20
    assert_same(generation["model.0.weight"][...], state["model"]["0.weight"].compute(), 0)
    assert generation["losses"][...].tolist() == state["losses"]
    for name, tensor in state["dtypes"].items():
        assert_same(lg.from_zarr(generation[f"dtypes.{name}"]), tensor.compute(), 0)
    for document in tmp_path.rglob("zarr.json"):
        json.loads(document.read_text(), parse_constant=pytest.fail)


def test_a_long_history_stays_out_of_the_manifest(tmp_path):
    state = {"losses": np.random.default_rng(0).random(100_000).tolist(), "steps": list(range(5000))}
    lg.save(state, tmp_path)
    assert lg.load(tmp_path) == state
    assert (current(tmp_path) / "zarr.json").stat().st_size < 1000


def test_large_json_and_lists_that_no_array_holds_come_back(tmp_path):
    state = {
        "epochs": [{"loss": i / 7, "note": "é" * 20} for i in range(2000)],
        "mixed": [1, 2.0] * 1000,
        "huge": [2**70] * 2000,
        "flags": [True] * 2000,
    }
    lg.save(state, tmp_path)
    assert_equal_states(lg.load(tmp_path), state)


def test_tied_weights_are_stored_once(tmp_path):
    first, second = nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)
    second.weight = first.weight
    nn.Sequential(first, second).save(tmp_path)
    assert len(list(current(tmp_path).rglob("c.*"))) == 1
    assert_same(lg.load(tmp_path)["1.weight"], first.weight.compute(), 0)


def test_an_ordered_dict_comes_back_as_a_dict_in_its_order(tmp_path):
    lg.save(OrderedDict(b=1, a=2), tmp_path)
    assert list(lg.load(tmp_path).items()) == [("b", 1), ("a", 2)]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({1, 2}, r"state\['a'\]\[0\] is a set"),
        (nn.ReLU(), r"is a ReLU.*state_dict\(\)"),
        (np.array([None]), r"state\['a'\]\[0\] cannot be saved: dtype object"),
        (np.ma.array([1.0], mask=[True]), "masked array"),
        ({lg.ones(2): 1}, "a tensor for a key"),
    ],
)
def test_what_cannot_be_saved_is_named_and_the_last_save_stays(tmp_path, value, message):
    lg.save({"a": 1}, tmp_path)
    with pytest.raises(lg.LocogradError, match=message):
        lg.save({"a": [value]}, tmp_path)
    assert lg.load(tmp_path) == {"a": 1}


def test_a_state_that_contains_itself_is_refused(tmp_path):
    state = []
    state.append(state)
    with pytest.raises(lg.LocogradError, match="contains itself"):
        lg.save(state, tmp_path)


def test_resident_state_is_written_by_the_workers_and_training_goes_on_from_it_without_them(
    tmp_path, shared_cluster, monkeypatch
):
    random = np.random.default_rng(0)
    x, y = lg.tensor(random.normal(size=(8, 1, 8, 8)), chunks={0: 4}), lg.tensor(np.arange(8), chunks=4)

    def fresh():
        model = small_cnn().astype("float64")
        return model, optim.Adam(model.parameters())

    with Client(shared_cluster):
        model, optimizer = fresh()
        for _ in range(2):
            plain_step(model, optimizer, x, y)
        with monkeypatch.context() as patch:
            patch.setattr(arrays, "checksum", pytest.fail)  # the client would need it to write a chunk
            lg.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path)
        assert len(list((current(tmp_path) / "optimizer.state.4.exp_avg").glob("c.*"))) == 2
        plain_step(model, optimizer, x, y)
        expected = values_of(model)

    model, optimizer = fresh()
    model.load(tmp_path)
    optimizer.load_state_dict(lg.load(tmp_path)["optimizer"])
    plain_step(model, optimizer, x, y)
    for name, values in values_of(model).items():
        assert_same(values, expected[name], 1e-9)


def test_a_module_loads_into_its_own_chunks_and_no_longer_needs_the_files(tmp_path, anywhere):
    saved, model = nn.Linear(5, 4), nn.Linear(5, 4).astype("float64")
    model.weight = weight = nn.Parameter(np.zeros((4, 5)), chunks=(3, 2))
    saved.save(tmp_path / "a")
    model.load(tmp_path / "a")
    (tmp_path / "a").rename(tmp_path / "b")
    assert model.weight is weight and weight.requires_grad and weight.chunks == ((3, 1), (2, 2, 1))
    assert_same(weight, saved.weight.compute(), 0)
    assert_same(model.bias, saved.bias.compute().astype("float64"), 0)


def test_another_models_checkpoint_is_refused_by_name_and_nothing_changes(tmp_path):
    nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)).save(tmp_path)
    model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1))
    before = values_of(model)
    message = (
        r"another model: 0.weight has shape \(3, 2\) instead of \(4, 2\).*2.weight is missing.*1.bias is unexpected"
    )
    with pytest.raises(lg.CheckpointError, match=message):
        model.load(tmp_path)
    assert_equal_states(values_of(model), before)


def test_a_load_that_is_not_strict_takes_what_is_shared_but_not_nothing(tmp_path):
    saved, model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)), nn.Sequential(nn.Linear(2, 3), nn.ReLU())
    saved.save(tmp_path)
    assert model.load(tmp_path, strict=False) == ([], ["1.weight", "1.bias"])
    assert_same(model[0].weight, saved[0].weight.compute(), 0)
    with pytest.raises(lg.CheckpointError, match="weight is missing"):
        nn.Linear(2, 3).load(tmp_path, strict=False)
