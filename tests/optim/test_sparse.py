"""Sparse embeddings: their gradients and updates against NumPy, and plans that do not grow with the table."""

import gc
import os
import signal
import weakref

import numpy as np
import pytest
from ml_dtypes import bfloat16

import locograd as lg
from locograd import nn, optim
from locograd._backends import row_versions
from locograd._ops.indexing.sparse_rows import SparseRows, sparse_terms
from locograd._plan.cost import bytes_moved
from locograd._runtime import dispatch
from locograd._tensor import state
from locograd.nn import functional as F
from tests.runtime.faults import kill
from tests.support import assert_same, chunked_at_random, random_chunks

ROWS, WIDTH, PADDING = 23, 3, 2
RANDOM = np.random.default_rng(0)
TABLE, PAIRS = RANDOM.standard_normal((ROWS, WIDTH)), RANDOM.integers(0, ROWS, (5, 12, 2))


@pytest.fixture(autouse=True)
def _with_versions(monkeypatch):
    monkeypatch.setattr(row_versions, "_SMALLEST", 0)


class Hinge(nn.Module):
    """Many rows are looked up, but get a gradient of zero. Their moments must move them all the same."""

    def __init__(self, table=TABLE, chunks=None):
        super().__init__()
        self.table = nn.Embedding(*table.shape, PADDING, sparse=True)
        self.table.weight = nn.Parameter(table, dtype=table.dtype, chunks=chunks)

    def forward(self, pairs):
        return F.relu((self.table(pairs[:, 0]) * self.table(pairs[:, 1])).sum(1))


def gradient_of(table, pairs):
    gradient, (left, right) = np.zeros_like(table), pairs.T
    counts = ((table[left] * table[right]).sum(1) > 0)[:, None] / len(pairs)
    np.add.at(gradient, left, counts * table[right])
    np.add.at(gradient, right, counts * table[left])
    gradient[PADDING] = 0
    return gradient


def expected(name, max_norm=np.inf):
    table, mean, square = TABLE.copy(), np.zeros_like(TABLE), np.zeros_like(TABLE)
    for step, pairs in enumerate(PAIRS, 1):
        rows = np.setdiff1d(pairs, [PADDING])
        gradient = gradient_of(table, pairs)[rows]
        gradient *= min(1, max_norm / (np.linalg.norm(gradient) + 1e-6))
        if name == "SparseAdam":
            mean[rows], square[rows] = 0.9 * mean[rows] + 0.1 * gradient, 0.999 * square[rows] + 0.001 * gradient**2
            gradient = mean[rows] / (square[rows] ** 0.5 + 1e-8) * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
        elif name == "Adagrad":
            square[rows] += gradient**2
            gradient /= square[rows] ** 0.5 + 1e-10
        table[rows] -= 0.1 * gradient
    return table


def trained(model, name="SparseAdam", lay_out=lg.tensor, before_step=lambda loss: None, **clearing):
    optimizer = getattr(optim, name)(model.parameters(), lr=0.1)
    for pairs in PAIRS:
        optimizer.zero_grad(**clearing)
        (loss := model(lay_out(pairs)).mean()).backward()
        before_step(loss)
        optimizer.step()
    return model.table.weight.detach()


@pytest.fixture
def plans(monkeypatch):
    made, plan = [], dispatch._plan
    monkeypatch.setattr(dispatch, "_plan", lambda *arguments: made.append(plan(*arguments)) or made[-1])
    return made


def ops_on_whole_tables(plan, rows=ROWS):
    """Of the programs that give or read a whole table, or a shard of it."""
    large = (p for p in plan.programs if any(len(e.view) == 2 and e.view[0].length == rows for e in p.exports))
    return {item.name for program in large for item in (*program.prologue, *program.body)}


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "SGD"])
def test_updates_under_any_chunks(name, pretend):
    random = np.random.default_rng(1)
    for locales, chunks in [(1, None), (3, None), (2, {0: 4}), (3, random_chunks(random, TABLE.shape))]:
        pretend(locales)
        result = trained(Hinge(chunks=chunks), name, lambda pairs: chunked_at_random(random, pairs))
        assert_same(result, expected(name))


def test_the_gradient_reads_as_a_dense_one():
    model = Hinge(chunks={0: 5})
    model(lg.tensor(PAIRS[0], chunks=5)).mean().backward()
    grad, gradient = model.table.weight.grad, gradient_of(TABLE, PAIRS[0])
    uses = [lambda g: g, lambda g: (g * g).sum(), lambda g: abs(g / 3) + g, lambda g: (g * 9).astype(int) * 2]
    for use in [*uses, lambda g: 1 / (g * g), lambda g: g * TABLE, lambda g: (g + 1).sum(), lambda g: g.sum(0)]:
        with np.errstate(divide="ignore"):
            assert_same(use(grad), use(gradient))
    weight = lg.tensor(TABLE)
    each = lg.vmap(lg.grad(lambda w, i: F.embedding(i, w, sparse=True).sum()), (None, 0))(weight, lg.arange(2))
    assert_same(each, np.eye(ROWS)[:2, :, None].repeat(WIDTH, 2))


def test_looking_at_the_loss_or_the_gradient_changes_nothing(plans):
    model = Hinge()
    result = trained(model, before_step=lambda loss: (loss.item(), model.table.weight.grad.compute()))
    assert "update_rows" in ops_on_whole_tables(plans[-1])
    assert_same(result, expected("SparseAdam"))


def test_gradients_that_are_set_to_zero_stay_sparse():
    assert_same(trained(Hinge(), set_to_none=False), expected("SparseAdam"))


@pytest.fixture
def never_dense(monkeypatch):
    monkeypatch.setattr(SparseRows, "forward", lambda *_: pytest.fail("a gradient was computed as a whole table"))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit])
def test_a_clipped_gradient_stays_sparse(wrap, set_to_none, never_dense):
    model = Hinge()
    optimizer = optim.SparseAdam(model.parameters(), lr=0.1)

    @wrap
    def backward(pairs):
        (loss := model(pairs).mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        return loss.detach()

    for pairs in PAIRS:
        optimizer.zero_grad(set_to_none)
        backward(pairs)
        optimizer.step()
    assert_same(model.table.weight.detach(), expected("SparseAdam", 0.1))


def test_reading_the_loss_of_a_jitted_model_leaves_its_gradient_sparse(never_dense):
    model = Hinge()
    model.forward = lg.jit(model.forward)
    assert_same(trained(model, before_step=lambda loss: loss.item()), expected("SparseAdam"))


@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit])
def test_a_long_accumulation_stays_sparse_and_flat(wrap, never_dense, monkeypatch):
    monkeypatch.setattr(state, "_DEEPEST_PENDING", 1)
    model = Hinge()
    optimizer = optim.SparseAdam(model.parameters(), lr=0.1)
    backward = wrap(lambda pairs: (model(pairs).mean() / 8).backward())
    for pairs in PAIRS:
        optimizer.zero_grad()
        for _ in range(8):
            backward(pairs)
        assert len(sparse_terms(model.table.weight.grad._node)) < 16
        optimizer.step()
    assert_same(model.table.weight.detach(), expected("SparseAdam"))


@pytest.mark.parametrize("options", [{"precision": "float16"}, {"accumulate": 3}])
def test_a_trainer_keeps_a_scaled_gradient_sparse(options, never_dense):
    model = Hinge()
    model.table.weight.register_hook(lambda grad: grad / 4)
    optimizer = optim.SparseAdam(model.parameters(), lr=0.1)
    trainer = lg.Trainer(model, optimizer, lambda x: 4 * x.mean(), n_targets=0, progress=False, **options)
    trainer.fit(lg.DataLoader(PAIRS.reshape(-1, 2), batch_size=12 // options.get("accumulate", 1)), epochs=1)
    assert_same(model.table.weight.detach(), expected("SparseAdam"))


def test_a_step_whose_sparse_gradient_overflows_is_skipped():
    model = Hinge(TABLE.astype("float16"))
    optimizer = optim.SparseAdam(model.parameters(), lr=0.1)
    trainer = lg.Trainer(model, optimizer, lambda x: 100 * x.sum(), n_targets=0, precision="float16", progress=False)
    trainer.fit(lg.DataLoader(PAIRS[0], batch_size=12), epochs=1)
    assert_same(model.table.weight.detach(), TABLE.astype("float16"), 0)


def test_earlier_values_stay_as_they_were():
    model, seen = Hinge(), []
    trained(model, before_step=lambda _: seen.append((w := model.table.weight.detach(), w.compute())))
    for old, value in seen:
        assert_same(old, value, 0)


@pytest.mark.parametrize("options", [{}, {"jit": True}, {"accumulate": 3}])
def test_a_trainer_that_clips(options, client, plans, tmp_path):
    model = Hinge(chunks={0: 4})
    trainer = lg.Trainer(
        model,
        optim.SparseAdam(model.parameters(), lr=0.1),
        lg.mean,
        n_targets=0,
        clip_grad_norm=0.1,
        progress=False,
        **options,
    )
    trainer.fit(lg.DataLoader(lg.tensor(PAIRS.reshape(-1, 2)), batch_size=12 // options.get("accumulate", 1)), epochs=1)
    last_step = [plan for plan in plans if "update_rows" in ops_on_whole_tables(plan)][-1]
    assert ops_on_whole_tables(last_step) <= {"update_rows", "rechunk", "constant", "slice", "reshape"}
    lg.save(model.state_dict(), tmp_path / "saved")
    weight = model.table.weight.detach()
    for value in (weight, weight + 0, lg.load(tmp_path / "saved")["table.weight"], weight.to_dask().compute()):
        assert_same(value, expected("SparseAdam", 0.1))


def test_a_jitted_trainer_that_is_first_to_use_a_cluster_lets_go_of_its_table(client):
    model = Hinge()
    trainer = lg.Trainer(model, optim.SparseAdam(model.parameters()), lg.mean, n_targets=0, progress=False, jit=True)
    trainer.fit(lg.DataLoader(PAIRS[0], batch_size=12), epochs=1)
    table = weakref.ref(model.table.weight)
    del model, trainer
    gc.collect()
    assert table() is None


def test_what_moves_does_not_depend_on_the_size_of_the_table(client, plans):
    moved = []
    for rows in (1_000, 100_000):
        model = Hinge(np.ones((rows, WIDTH)))
        trained(model)
        moved.append(bytes_moved(plans[-1]))
        assert len(model.table.weight.locales) == 2
        model(PAIRS[0]).detach().compute()
        assert bytes_moved(plans[-1]) <= moved[-1]
    assert moved[0] == moved[1] < 2_000


def test_a_table_that_is_also_used_whole_has_a_dense_gradient():
    weight, rows = nn.Parameter(TABLE, dtype="float64"), np.arange(ROWS)[:, None]
    optimizer = optim.SparseAdam([weight], lr=0.1)
    (F.embedding([1, 1], weight, sparse=True).sum() + weight[4].sum()).backward()
    optimizer.step()
    assert_same(weight.detach(), TABLE - 0.1 * np.isin(rows, [1, 4]), 1e-6)


def test_a_half_table_keeps_small_updates():
    weight = nn.Parameter(np.ones((5, 2)), dtype=bfloat16)
    optimizer = optim.SGD([weight], lr=2**-10)
    for _ in range(8):
        optimizer.zero_grad()
        F.embedding([3, 3], weight, sparse=True).sum().backward()
        optimizer.step()
    assert_same(weight.detach()[:, 0].astype("float64"), np.array([1, 1, 1, 1 - 2**-6, 1]))


@pytest.mark.slow
def test_a_plain_loop_outlasts_a_worker_that_held_a_shard(three):
    steps = iter(range(len(PAIRS)))

    def kill_once(loss):
        if next(steps) == 3:
            os.kill(max(three.run(os.getpid).values()), signal.SIGKILL)

    assert_same(trained(Hinge(), before_step=kill_once), expected("SparseAdam"))


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:a worker was lost")
def test_a_replica_of_large_shards_outlasts_a_worker(three):
    table = np.random.default_rng(0).standard_normal((500_000, 64), "float32")
    model = Hinge(table)
    trainer = lg.Trainer(model, optim.SparseAdam(model.parameters(), lr=0.1), lg.mean, n_targets=0, progress=False)
    trainer.fit(lg.DataLoader(lg.tensor(PAIRS.reshape(-1, 2) * 20_000), batch_size=12), epochs=1)
    before = model.table.weight.compute()
    kill(three, lg.locales()[1])
    assert not np.array_equal(before, table)
    assert np.array_equal(model.table.weight.compute(), before)
