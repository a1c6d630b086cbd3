"""A repeated step is replayed as a CUDA graph, which gives the bits of the plain way."""

from functools import partial

import dask.config
import numpy as np
import pytest

import locograd as lg
from benchmarks import models
from locograd import nn, optim
from locograd._graph import topological
from locograd._kernels.cuda import drop_graphs, graphs, namespace_for
from locograd._plan import plan_for
from locograd._runtime import dispatch
from tests.ops.table import ROWS
from tests.ops.test_table import generator, in_two_chunks, record
from tests.support import assert_same, plain_step, values_of

pytestmark = pytest.mark.timeout(600)  # the last test waits for NVRTC

RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.standard_normal((48, 8)).astype("float32"), RANDOM.integers(0, 3, 48)


@pytest.fixture
def replays(on_gpu, monkeypatch):
    """Has an item for each. A capture that fails would only cost time, but here it fails the test."""
    done, failures, capture, replay = [], [], graphs._Graph.__init__, graphs._Graph.replay

    def watched(*arguments):
        try:
            capture(*arguments)
        except Exception as error:
            failures.append(error)
            raise

    monkeypatch.setattr(graphs._Graph, "__init__", watched)
    monkeypatch.setattr(graphs._Graph, "replay", lambda *arguments: done.append(None) or replay(*arguments))
    plan_for.cache_clear()
    yield done
    if failures:
        raise ExceptionGroup("steps could not be captured", failures)


def both_ways(function, monkeypatch):
    """What it gives with graphs must be what it gives without."""
    lg.random.seed(0)
    replayed = function()
    with monkeypatch.context() as patch:
        patch.setattr(namespace_for("cuda:0"), "graph_bytes", 0)
        plan_for.cache_clear()
        lg.random.seed(0)
        for actual, expected in zip(replayed, function(), strict=True):
            assert_same(np.asarray(actual), expected, 0)


def test_every_kind_of_op_is_replayed_with_new_values_unless_it_waits(replays):
    def step(row, seed, repeated):
        arrays = [x * (1 - seed / 64) if x.dtype.kind == "f" else x for x in row.arrays(generator(row))]
        result, _, leaves = record(row, generator(row), list(map(np.asarray, arrays)), in_two_chunks)
        nodes = [result._node, *(leaf.grad._node for leaf in leaves.values())]
        return dispatch.start(nodes, repeated=repeated).wait()

    seen = set()
    for row in ROWS:
        result = record(row, generator(row), row.arrays(generator(row)), in_two_chunks)[0]
        ops = [node.op for node in topological([result._node])]
        if kinds := set(map(type, ops)) - seen:
            print(row.name)  # shown if it fails
            seen |= kinds
            before = len(replays)
            *_, last = (step(row, seed, True) for seed in range(3))
            assert len(replays) > before or any(op.waits or op.factorises or op.is_users for op in ops)
            for actual, expected in zip(last, step(row, 2, False), strict=True):
                assert_same(actual, expected, 1e-6)


@pytest.mark.parametrize("precision", [None, "float16"])
def test_batches_dropout_and_the_learning_rate_change_at_each_replay(precision, replays, monkeypatch, tmp_path):
    lg.tensor(X, chunks={0: 16}).to_zarr(tmp_path / "x.zarr")

    def trained():
        model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 3))
        optimizer = optim.AdamW(model.parameters(), lr=0.01)
        options = {"scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "precision": precision}
        trainer = lg.Trainer(model, optimizer, nn.functional.cross_entropy, progress=False, **options)
        loader = lg.DataLoader(lg.from_zarr(tmp_path / "x.zarr"), lg.tensor(LABELS), batch_size=8, shuffle=True, seed=0)
        return [np.array(trainer.fit(loader, steps=9).losses), *values_of(model).values()]

    both_ways(trained, monkeypatch)
    assert len(replays) >= 6


def linear():
    model = nn.Linear(8, 3)
    return model, optim.SGD(model.parameters(), lr=0.1)


def test_a_slice_that_moves_is_not_frozen(replays, monkeypatch):
    def trained():
        (model, optimizer), x, labels = linear(), lg.tensor(X), lg.tensor(LABELS)
        return [plain_step(model, optimizer, x[i : i + 8], labels[i : i + 8]).compute() for i in (1, 1, 1, 1, 9, 17, 1)]

    both_ways(trained, monkeypatch)
    assert replays


def test_earlier_states_are_left_alone_and_can_be_gone_back_to(replays):
    (model, optimizer), states = linear(), []
    for _ in range(5):
        plain_step(model, optimizer, X, LABELS)
        states.append((model.state_dict(), values_of(model)))
    assert len(replays) >= 3
    for state, values in states:
        assert_same(state["weight"], values["weight"], 0)
    model.load_state_dict(states[2][0])
    plain_step(model, optimizer, X, LABELS)
    assert_same(model.weight, states[3][1]["weight"], 0)


def test_a_bad_label_is_refused_in_a_replay_and_changes_nothing(replays):
    model, optimizer = linear()
    for _ in range(4):
        plain_step(model, optimizer, X, LABELS)
    before, count = values_of(model), len(replays)
    with pytest.raises(IndexError, match=r"label 3 is out of range.*\.py:"):
        plain_step(model, optimizer, X, np.full(48, 3))
    assert len(replays) == count + 1
    assert_same(model.weight, before["weight"], 0)
    assert plain_step(model, optimizer, X, LABELS).item() > 0


class Counted(lg.Op):
    signature = "ij->ij"
    calls = 0

    def forward(self, xp, x):
        Counted.calls += 1
        return x + 1


def test_a_users_op_is_called_at_every_step(replays):
    (model, optimizer), before = linear(), Counted.calls
    for _ in range(4):
        plain_step(model, optimizer, Counted()(lg.tensor(X)), LABELS)
    assert Counted.calls >= before + 4 and not replays


def test_a_graph_that_was_dropped_for_room_is_made_again_later(replays):
    model, optimizer = linear()
    for _ in range(3):
        plain_step(model, optimizer, X, LABELS)
    assert drop_graphs(namespace_for("cuda:0"))
    replays.clear()
    for _ in range(14):
        plain_step(model, optimizer, X, LABELS)
    assert 0 < len(replays) < 10


def test_a_plan_may_keep_what_it_has_fetched_before(replays):
    x = lg.tensor(X)
    nodes = [(x + 1)._node, (x * 2)._node]
    for _ in range(3):
        dispatch.start(nodes, repeated=True).wait()
    (kept,) = dispatch.start(nodes[:1], nodes[1:], repeated=True).kept
    assert replays and all(chunk.device is not None for chunk in kept.arrays.values())


def test_many_arrays_are_joined_in_a_graph(replays):
    for i in range(3):
        parts = [lg.tensor(X[j : j + 2] + i) for j in range(0, 48, 2)]
        assert_same(dispatch.start([lg.concatenate(parts)._node], repeated=True).wait()[0], X + i, 0)
    assert len(replays) == 2


@pytest.mark.parametrize("name", ["gpt", "resnet"])
def test_a_benchmarks_step_is_one_graph_and_moves_only_its_batch_and_its_loss(
    name, replays, counts, by_cudnn, monkeypatch, tmp_path
):
    for constant, size in {"CONTEXT": 8, "WIDTH": 32, "BLOCKS": 1}.items():
        monkeypatch.setattr(models, constant, size)
    inputs = RANDOM.integers(0, 256, (2, 8), "uint8") if name == "gpt" else RANDOM.random((4, 3, 8, 8), "float32")
    labels = inputs if name == "gpt" else np.arange(4)
    losses, stored = {}, []
    for array, path in [(inputs, tmp_path / "inputs.zarr"), (labels, tmp_path / "labels.zarr")]:
        lg.tensor(np.concatenate([array] * 8)).to_zarr(path)
        stored.append(lg.from_zarr(path))
    for device in ("cpu", "cuda") if counts is None else ("cuda",):
        with dask.config.set({"locograd.device": device}):
            lg.random.seed(0)
            model = getattr(models, name)(nn)
            optimizer = optim.SGD(model.parameters(), lr=0.01)
            trainer = lg.Trainer(model, optimizer, partial(models.loss_of, nn), precision="bfloat16", progress=False)
            fit = partial(trainer.fit, lg.DataLoader(*stored, batch_size=len(inputs)))
            losses[device] = fit(steps=3).losses
    assert replays and losses["cuda"][2] < losses["cuda"][0]
    assert by_cudnn == ({"sdpa", "sdpa_backward"} if name == "gpt" else {"conv_fprop", "conv_dgrad", "conv_wgrad"})
    if counts is None:
        assert losses["cuda"] == pytest.approx(losses["cpu"], rel=0.02)
        return
    assert counts["cublas bfloat16"] and not counts["cublas float32"]
    counts.clear()
    fit(steps=4)
    shorter = counts.copy()
    counts.clear()
    fit(steps=6)
    counts.subtract(shorter)  # which leaves one step, without the check of the weights that ends a fit
    assert counts["graphs"] == counts["waits"] == counts["down"] == 1 and counts["launches"] <= 5
    assert counts["bytes down"] < 64 and counts["bytes up"] < inputs.nbytes + labels.nbytes + 2048
