"""Evaluation, an epoch's figures and accumulation give what one batch of all the rows gives."""

from functools import partial

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd.nn.functional import cross_entropy, kl_div, log_softmax, mse_loss
from tests.support import assert_same, values_of

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 9, 3))
LABELS = np.array([0, 1, 2, 1, -100, -100, 2, -100, 0])  # in batches of four: 4, 1 and 1 count
NONE_VALID = np.array([0, 1, 2, 1, -100, -100, -100, -100, 0])
GAPS = np.where(RANDOM.random((9, 3)) < [0.1, 0.4, 0.6], np.nan, Y)
ALL_GAPS = np.where(NONE_VALID[:, None] < 0, np.nan, Y)
WEIGHTS = np.where(NONE_VALID < 0, 0, RANDOM.random(9))
CLASSES = [0.2, 1.0, 3.0]


def errors(output, target):
    return ((output - target) ** 2).sum(1)


def penalty(model):
    return sum((p**2).sum() for p in model.parameters())


def scanned(output, target):
    return lg.scan(lambda total, column: (total + (column**2).sum(), total), 0.0, (output - target).T)[0]


def known_errors(output, target):
    return ((output - target)[~lg.isnan(target)]) ** 2


# Each takes the model, its output and the targets.
COMMON = {
    "ignore_index": (lambda m, o, t: cross_entropy(o, t), LABELS),
    "class weights": (lambda m, o, t: cross_entropy(o, t, CLASSES), LABELS),
    "sum": (lambda m, o, t: cross_entropy(o, t, reduction="sum"), LABELS),
    "nanmean": (lambda m, o, t: lg.nanmean((o - t) ** 2), GAPS),
}
OTHERS = {
    "no valid label": (lambda m, o, t: cross_entropy(o, t), NONE_VALID),
    "a batch of no weight": (lambda m, o, t, w: (errors(o, t) * w).sum() / w.sum(), Y, WEIGHTS),
    "a scaled mean and a penalty": (lambda m, o, t: 3 * cross_entropy(o, t) + 0.1 * penalty(m), NONE_VALID),
    "two means": (lambda m, o, t, y: cross_entropy(o, t) - lg.nanmean(abs(o - y)) / 4, LABELS, GAPS),
    "a sum and a penalty": (lambda m, o, t: errors(o, t).sum() + penalty(m), Y),
    "a sum over a constant that is the batch size": (lambda m, o, t: errors(o, t).sum() / 4, Y),
    "a sum over len": (lambda m, o, t: errors(o, t).sum() / (2 * len(t)), Y),
    "a selection": (lambda m, o, t: known_errors(o, t).mean(), ALL_GAPS),
    "a mean of each column": (lambda m, o, t: lg.nanmean((o - t) ** 2, axis=0).sum(), GAPS),
    "a loop over the rows": (lambda m, o, t: sum(((a - b) ** 2).sum() for a, b in zip(o, t, strict=True)) / len(t), Y),
    "a mean and a scan over len": (lambda m, o, t: mse_loss(o, t) + scanned(o, t) / len(t), Y),
    "weights that add up to one": (lambda m, o, t, w: (errors(o, t) * (w / w.sum())).sum(), Y, WEIGHTS + 0.1),
    "the modulus of a complex mean": (lambda m, o, t: abs((o * t).mean() - 1j), X + 1j * Y),
}
RARE = {
    "the real part of a sum over len": (lambda m, o, t: lg.vdot(o - t, o - t).real / len(t), X + 1j * Y),
    "a complex factor": (lambda m, o, t: ((2 + 1j) * (o * t).conj()).sum().imag, X + 1j * Y),
    "a complex sum over len": (lambda m, o, t: lg.angle(1 + ((o * t).sum() / len(t)).conj()), X + 1j * Y),
    "a batch of NaN": (lambda m, o, t: lg.nanmean((o - t) ** 2), ALL_GAPS),
    "a sum times one over len": (lambda m, o, t: errors(o, t).sum() * (0.3 / len(t)), Y),
    "rows over len": (lambda m, o, t: (errors(o, t) / len(t)).sum(), Y),
    "half of each": (lambda m, o, t: (0.5 * (o - t) ** 2).sum(), Y),
    "a mean times len": (lambda m, o, t: errors(o, t).mean() * len(t), Y),
    "a penalty over len": (lambda m, o, t: mse_loss(o, t) + penalty(m) / len(t), Y),
    "a sum of rows' means": (lambda m, o, t: ((o - t) ** 2).mean(1).sum(), Y),
    "a mean of columns' sums": (lambda m, o, t: ((o - t) ** 2).sum(0).mean(), Y),
    "transposed and flattened": (lambda m, o, t: lg.nanmean(((o - t) ** 2).T.reshape(-1)), GAPS),
    "a dot product": (lambda m, o, t, w: errors(o, t) @ w / w.sum(), Y, WEIGHTS),
    "a guarded total weight": (lambda m, o, t, w: lg.sum(errors(o, t) * w) / (w.sum() + 1e-3), Y, WEIGHTS),
    "a clipped count": (lambda m, o, t, w: (errors(o, t) * w).sum() / lg.maximum(w.sum(), 1), Y, WEIGHTS),
    "a fetched count": (lambda m, o, t: lg.nansum((o - t) ** 2) / (~lg.isnan(t)).sum().item(), GAPS),
    "a weight for each column": (lambda m, o, t: mse_loss(o, t, weight=CLASSES), Y),
    "batchmean": (lambda m, o, t: kl_div(log_softmax(o, 1), abs(t), reduction="batchmean"), Y),
    "a stack of means": (lambda m, o, t, y: lg.stack([cross_entropy(o, t), mse_loss(o, y)]).mean(), LABELS, Y),
    "a learnt weight": (lambda m, o, t: lg.exp(m.bias[0]) * cross_entropy(o, t), LABELS),
    "smoothed labels": (lambda m, o, t: cross_entropy(o, t, CLASSES, label_smoothing=0.1), NONE_VALID),
    "labels made on the spot": (lambda m, o, t: cross_entropy(o, np.zeros(len(t), int)), Y),
    "terms over len": (lambda m, o, t: (errors(o, t) / len(t) + 0.3 * abs(o).sum(1) / len(t)).sum(), Y),
    "chosen rows over a count": (lambda m, o, t, w: lg.where(w > 0, errors(o, t) / (w > 0).sum(), 0).sum(), Y, WEIGHTS),
    "a count of ones": (lambda m, o, t: errors(o, t).sum() / lg.ones_like(t).sum(), Y),
    "a branch for no labels": (lambda m, o, t: cross_entropy(o, t) if (t >= 0).any() else o.sum() * 0, NONE_VALID),
    "zero for no labels": (lambda m, o, t: lg.nan_to_num(cross_entropy(o, t)), NONE_VALID),
    "a sum of a loop's means": (lambda m, o, t: sum(map(mse_loss, o, t)), Y),
    "a mean of a loop's means": (lambda m, o, t: lg.stack(list(map(mse_loss, o, t))).mean(), Y),
    "a sum inside scan": (lambda m, o, t: scanned(o, t), Y),
    "a sum and a scan over len": (lambda m, o, t: (errors(o, t).sum() + scanned(o, t)) / len(t), Y),
    "weights from NumPy": (lambda m, o, t, w: (errors(o, t) * np.array(w)).sum() / np.array(w).sum(), Y, WEIGHTS + 1),
    "a root of a mean": (lambda m, o, t: lg.sqrt(mse_loss(o, t)), Y),
    "dice": (lambda m, o, t: 1 - ((o * t).sum(0) / (o**2 + t**2).sum(0)).mean(), Y),
}


def new_model():
    lg.random.seed(1)
    return nn.Linear(3, 3).astype("float64")


def trainer_for(function, targets, lr=0.0, kind=optim.SGD, **options):
    model = new_model()
    loss = partial(function, model)
    options = {"n_targets": len(targets), "progress": False, **options}
    return lg.Trainer(model, kind(model.parameters(), lr), loss, **options)


def check_figures(function, *targets):
    model, loader = new_model(), lg.DataLoader(X, *targets, batch_size=4)
    (whole := function(model, model(X), *map(lg.tensor, targets))).backward()
    expected = pytest.approx(whole.item(), rel=1e-12)

    trainer = trainer_for(function, targets, metrics=[lg.metrics.Loss(partial(function, model), "again")])
    assert trainer.evaluate(loader) == {"loss": expected, "again": expected}
    assert trainer.fit(loader, epochs=1).epochs == [{"loss": expected, "again": expected}]

    trainer = trainer_for(function, targets, lr=1.0, accumulate=3)
    history = trainer.fit(loader, epochs=1)
    assert history.losses == [expected] and history.epochs == [{"loss": expected}]
    for ours, theirs in zip(trainer.model.parameters(), model.parameters(), strict=True):
        assert_same(ours, (theirs - theirs.grad).compute())


@pytest.mark.parametrize("name", COMMON)
def test_batches_with_unequal_counts_give_the_value_and_gradient_of_one(name, anywhere):
    check_figures(*COMMON[name])


@pytest.mark.parametrize("name", [*OTHERS, *(pytest.param(name, marks=pytest.mark.large) for name in RARE)])
def test_so_does_a_loss_of_ones_own(name):
    check_figures(*(OTHERS | RARE)[name])


@pytest.mark.parametrize("name", ["ignore_index", "sum", "a sum and a penalty", "a sum over len", "a selection"])
def test_a_loop_of_ones_own_pools_its_epoch_too(name):
    function, target = (COMMON | OTHERS)[name]
    model = new_model()
    loop = lg.TrainingLoop(optim.SGD(model.parameters(), 0.0), 3)
    for step in loop:
        rows = slice(4 * step, 4 * step + 4)
        loop.step(function(model, model(X[rows]), lg.tensor(target[rows])))
    assert loop.history.epochs[0]["loss"] == pytest.approx(function(model, model(X), lg.tensor(target)).item())


def test_a_loop_counts_the_rows_that_its_loss_goes_through():
    function, model = OTHERS["a loop over the rows"][0], new_model()
    for step in (loop := lg.TrainingLoop(optim.SGD(model.parameters(), 0.0), 2)):
        loop.step(function(model, model(X[4 * step : 4 * step + 4]), Y[4 * step : 4 * step + 4]))
    assert loop.history.epochs[0]["loss"] == pytest.approx(function(model, model(X[:8]), Y[:8]).item())


@pytest.mark.parametrize("divisor", [np.sum, lambda weights: 3.0])
def test_a_loop_takes_a_divisor_that_varies_for_a_total_weight(divisor):
    model, weights = new_model(), WEIGHTS + 0.1

    def loss(rows):
        return (errors(model(X[rows]), Y[rows]) * weights[rows]).sum() / divisor(weights[rows])

    for step in (loop := lg.TrainingLoop(optim.SGD(model.parameters(), 0.0), 3)):
        loop.step(loss(slice(4 * step, 4 * step + 4)))
    assert loop.history.epochs[0]["loss"] == pytest.approx(loss(slice(None)).item())


def test_a_loop_does_not_take_a_weights_prior_for_a_batch():
    w = lg.ones(3, requires_grad=True)
    loop = lg.TrainingLoop(optim.SGD([w], 0.0), 3)
    for _ in loop:
        loop.step(((w - np.arange(3.0)) ** 2).sum())
    assert loop.history.epochs == [{"loss": 2}]


def test_a_loss_that_the_model_works_out_is_pooled():
    class Scoring(nn.Linear):
        def forward(self, x, labels):
            return cross_entropy(output := super().forward(x), labels) + (output**2).sum() / len(x)

    model = Scoring(3, 3).astype("float64")
    trainer = lg.Trainer(model, optim.NoOp(), lambda loss: loss, n_targets=0, progress=False)
    assert trainer.evaluate(lg.DataLoader(X, LABELS, batch_size=4))["loss"] == pytest.approx(model(X, LABELS).item())


def test_a_step_in_which_no_row_counts_has_no_gradient_and_the_run_goes_on():
    function, *targets = OTHERS["a batch of no weight"]
    trainer, without = (trainer_for(function, targets, lr=0.1) for _ in range(2))
    losses = trainer.fit(lg.DataLoader(X, *targets, batch_size=4), epochs=1).losses
    kept = [0, 1, 2, 3, 8]
    expected = without.fit(lg.DataLoader(X[kept], *(t[kept] for t in targets), batch_size=4), epochs=1)
    assert_same(np.array(losses), [expected.losses[0], np.nan, expected.losses[1]])
    assert trainer.history.epochs == [pytest.approx(expected.epochs[0])]
    assert_same(trainer.model.weight, without.model.weight.compute())


def test_lbfgs_searches_along_the_loss_of_the_whole_group():
    function, target = COMMON["class weights"]
    search = partial(optim.LBFGS, max_iter=2)
    small, large = (trainer_for(function, [target], 1.0, search, accumulate=n) for n in (3, 1))
    small.fit(lg.DataLoader(X, target, batch_size=4), epochs=1)
    large.fit(lg.DataLoader(X, target, batch_size=9), epochs=1)
    assert_same(small.model.weight, large.model.weight.compute(), 1e-9)


def test_accumulation_moves_buffers_once_for_each_batch(anywhere):
    def new():
        return nn.Sequential(new_model(), nn.BatchNorm1d(3)).astype("float64")

    model, plain = new(), new()
    trainer = lg.Trainer(model, optim.SGD(model.parameters(), 0.0), cross_entropy, accumulate=3, progress=False)
    trainer.fit(lg.DataLoader(X, LABELS, batch_size=3), epochs=1)
    for rows in np.split(X, 3):
        plain(rows)
    for name, value in values_of(plain).items():
        assert_same(model.state_dict()[name], value)


def test_telling_a_count_from_a_constant_leaves_no_trace_on_the_loss():
    calls, log = 0, []

    def loss(output, target):
        nonlocal calls
        calls += 1
        log.append(len(target))
        return errors(output, target).sum() / 4

    lg.Trainer(new_model(), optim.NoOp(), loss, progress=False).evaluate(lg.DataLoader(X, Y, batch_size=4))
    assert (calls, log) == (3, [4, 4, 1])


def test_an_epochs_totals_survive_a_checkpoint(tmp_path):
    function, target = COMMON["class weights"]
    for steps in (2, 3):
        trainer = trainer_for(function, [target], checkpoint=tmp_path, metrics=[lg.metrics.Loss(name="again")])
        trainer.fit(lg.DataLoader(X, target, batch_size=4), steps=steps)
    expected = pytest.approx(function(None, trainer.model(X), target).item())
    assert trainer.history.epochs == [{"loss": expected, "again": expected}]


def test_a_formula_is_saved_in_the_words_that_checkpoints_already_hold():
    trainer = trainer_for(lambda m, o, t: lg.sqrt(((o - t) ** 2).mean(0)).sum(), [Y])
    trainer.fit(lg.DataLoader(X, Y, batch_size=4), steps=1)
    assert list(trainer.state_dict()["position"]["totals"]) == [
        '[["sum",["float64",[1,3]],[]],["sum",["float64",[]],[]],["divide",[],[0,1]],["Reshape",[[3]],[2]],'
        '["sqrt",[],[3]],["Reduce",["add",[0]],[4]],["Reshape",[[]],[5]]]'
    ]
