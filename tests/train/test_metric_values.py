"""The metrics of whole datasets, against scikit-learn's."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as sk

import locograd as lg
from locograd import nn, optim
from locograd._train.jitted.repeater import Repeater
from locograd._train.metrics import auroc
from locograd.metrics import AUROC, F1, MAE, R2, RMSE, Precision, Recall, TopKAccuracy
from tests.train.runs import ANYWHERE, At

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")

RANDOM = np.random.default_rng(0)
LOGITS, CLASSES = RANDOM.integers(-2, 3, (41, 5)) + np.arange(5) / 8 * (np.arange(5) > 2), np.arange(41) * 7 % 5
YES = RANDOM.integers(0, 2, (41, 5))
REAL = RANDOM.normal(size=(41, 5)) * np.arange(1, 6)
RATIOS = [(Precision, sk.precision_score), (Recall, sk.recall_score), (F1, sk.f1_score)]
close = partial(pytest.approx, rel=1e-12, abs=1e-14, nan_ok=True)


def measured(metric, output, target, edges=(0, 1, 1, 21, 41)):
    """In batches of one row, of none and of many, whose outputs and targets are chunked differently."""
    for a, b in pairwise(edges):
        cuts = ((b - a) // 3, 0, b - a - (b - a) // 3)
        metric.update(lg.tensor(output[a:b], chunks={0: cuts}), lg.tensor(target[a:b], chunks={0: cuts[::-1]}))
    return metric.compute()


@pytest.mark.parametrize(("kind", "oracle"), RATIOS)
@pytest.mark.parametrize("average", ["micro", "macro", "weighted"])
def test_counts_by_class_are_averaged_as_in_scikit_learn(kind, oracle, average):
    logits, labels = LOGITS - [0, 9, 9, 0, 0], np.where(np.isin(CLASSES, [1, 3]), 0, CLASSES)  # 1 is absent from both
    assert measured(kind(average), logits, labels) == close(oracle(labels, logits.argmax(1), average=average))
    several = YES * [1, 0, 1, 1, 1]
    assert measured(kind(average, threshold=0), logits, several) == close(oracle(several, logits > 0, average=average))
    one = measured(kind(average, threshold=0), logits[:, :1], YES[:, 0])
    assert one == close(oracle(YES[:, 0], logits[:, 0] > 0, average=average))


@pytest.mark.parametrize(("kind", "oracle"), RATIOS)
def test_the_default_is_the_second_of_two_classes(kind, oracle):
    assert measured(kind(), LOGITS[:, :2], YES[:, 0]) == close(oracle(YES[:, 0], LOGITS[:, :2].argmax(1)))
    assert measured(kind(threshold=9), LOGITS[:, 0], YES[:, 0] > 0) == 0
    with pytest.raises(ValueError, match="neither yes"):
        measured(kind(threshold=0), LOGITS[:, 0], CLASSES)
    with pytest.raises(ValueError, match="5 classes; pass average="):
        measured(kind(), LOGITS, CLASSES)


@pytest.mark.parametrize("k", [1, 2, 4])
def test_top_k_breaks_ties_as_scikit_learn(k):
    expected = sk.top_k_accuracy_score(CLASSES, LOGITS, k=k)
    assert measured(TopKAccuracy(k), LOGITS, CLASSES.astype("uint8")) == close(expected)


@pytest.mark.parametrize(
    "average", ["macro", *(pytest.param(x, marks=pytest.mark.large) for x in ("weighted", "micro"))]
)
def test_auroc_of_classes_and_of_several_labels(average):
    logits = REAL[np.arange(41) % 13]  # equal rows tie
    expected = sk.roc_auc_score(CLASSES, softmax(logits, 1), multi_class="ovr", average=average)
    assert measured(AUROC(average), logits, CLASSES) == close(expected)
    assert measured(AUROC(average), softmax(logits, 1), CLASSES) == close(expected)
    assert measured(AUROC(average), LOGITS, YES) == close(sk.roc_auc_score(YES, LOGITS, average=average))


def test_auroc_counts_half_of_each_tie():
    labels, scores = YES[:, 0], LOGITS[:, 0] * np.where(YES[:, 1], 1, -1)  # with zeros of both signs
    expected = sk.roc_auc_score(labels, scores)
    for same_order in (scores, scores.astype("float16")[:, None], np.where(scores == 2, np.inf, scores)):
        assert measured(AUROC(), same_order, labels) == close(expected)
    assert measured(AUROC(), np.stack([REAL[:, 0].round(), REAL[:, 0].round() + scores], 1), labels) == close(expected)
    assert measured(AUROC(), np.ones(41), labels) == 0.5
    assert np.isnan(measured(AUROC(), scores, labels * 0))
    assert np.isnan(measured(AUROC(), np.where(scores == 2, np.nan, scores), labels))


def test_auroc_holds_few_tensors_in_bounded_chunks(monkeypatch, pretend):
    pretend(3)
    monkeypatch.setattr(auroc, "_MOST_BUFFERED", 2)
    monkeypatch.setattr(auroc, "_LARGEST_CHUNK", 16)
    metric = AUROC()
    for row in range(41):
        metric.update(LOGITS[row], YES[row])
    assert metric.compute() == close(sk.roc_auc_score(YES.ravel(), LOGITS.ravel()))
    blocks = metric.state_dict()["_totals"]["blocks"]
    assert len(blocks) <= 4
    assert max(max(scores.chunks[0]) for scores, _ in blocks) <= 16


@pytest.mark.parametrize(
    ("kind", "oracle"), [(MAE, sk.mean_absolute_error), (RMSE, sk.root_mean_squared_error), (R2, sk.r2_score)]
)
def test_errors_are_averaged_over_the_outputs(kind, oracle):
    assert measured(kind(), LOGITS, REAL) == close(oracle(REAL, LOGITS))
    assert measured(kind(), LOGITS[:, :1], REAL[:, 0]) == close(oracle(REAL[:, 0], LOGITS[:, 0]))
    assert measured(kind(), YES.astype("uint8"), 1 - YES.astype("uint8")) == close(oracle(1 - YES, YES))
    with_gaps = np.where(np.arange(41)[:, None] < 3, np.nan, REAL)
    assert measured(kind(), LOGITS, with_gaps) == close(oracle(REAL[3:], LOGITS[3:]))
    with pytest.raises(lg.ShapeError, match="must pair up"):
        measured(kind(), LOGITS, REAL[:, 0])


def test_r2_loses_no_digits_to_a_large_mean_and_knows_a_constant():
    target, output = 1e12 + REAL, 1e12 + REAL + LOGITS / 4
    assert measured(R2(), output, target) == close(sk.r2_score(target - 1e12, output - 1e12))
    assert measured(R2(axis=None), LOGITS, REAL) == close(sk.r2_score(REAL.ravel(), LOGITS.ravel()))
    assert [measured(R2(), np.full(41, guess), np.full(41, 0.1)) for guess in (0.1, 0.2)] == [1, 0]
    assert np.isnan(measured(R2(), LOGITS, REAL, edges=(0, 1)))


@pytest.mark.parametrize("make", [partial(F1, "macro"), TopKAccuracy, AUROC])
def test_ignored_labels_are_left_out_and_other_strays_are_refused(make):
    padded = np.where(np.arange(40) % 7, CLASSES[:40], -100)
    metric, kept = make(axis=-1), padded >= 0
    metric.update(REAL[:40].reshape(4, 10, 5), padded.reshape(4, 10))
    assert metric.compute() == close(measured(make(), REAL[:40][kept], padded[kept], edges=(0, kept.sum())))
    assert np.isnan(make().compute())
    assert np.isnan(measured(make(), REAL, np.full(41, -100)))
    with pytest.raises(ValueError, match="none of the 5 classes"):
        measured(make(), REAL, CLASSES + 1)


def classifier(*callbacks, **options):
    """Its weights stay as they are, so that an epoch's figures are those of one model."""
    lg.random.seed(0)
    model = nn.Linear(5, 5).astype("float64")
    metrics = [F1("macro"), TopKAccuracy(), AUROC(), OfFirstScore()]
    options |= {"metrics": metrics, "callbacks": callbacks, "progress": False}
    return lg.Trainer(model, optim.SGD(model.parameters(), 0.0), nn.functional.cross_entropy, **options)


class OfFirstScore(R2):
    def update(self, output, labels):
        super().update(output[:, 0], labels)


@pytest.mark.parametrize("jit", [pytest.param(False, marks=pytest.mark.large), True])
@pytest.mark.parametrize("anywhere", ANYWHERE, indirect=True)
def test_an_interrupted_epoch_has_the_figures_of_all_its_rows(jit, anywhere, tmp_path, monkeypatch):
    repeats, add = [], Repeater._add
    monkeypatch.setattr(Repeater, "_add", lambda *arguments: repeats.append(1) or add(*arguments))
    monkeypatch.setattr(auroc, "_MOST_BUFFERED", 6)
    loader = partial(lg.DataLoader, REAL, CLASSES, batch_size=3)
    with pytest.raises(ZeroDivisionError):
        classifier(At({10: lambda: 1 / 0}), checkpoint=tmp_path, checkpoint_every=8, jit=jit).fit(loader(), epochs=1)
    trainer = classifier(checkpoint=tmp_path, jit=jit)
    (figures,) = trainer.fit(loader(), epochs=1).epochs
    logits = trainer.predict(REAL).compute()
    assert trainer.timing.count == 6
    assert bool(repeats) == jit
    assert figures["f1"] == close(sk.f1_score(CLASSES, logits.argmax(1), average="macro"))
    assert figures["top_2_accuracy"] == close(sk.top_k_accuracy_score(CLASSES, logits))
    assert figures["auroc"] == close(sk.roc_auc_score(CLASSES, softmax(logits, 1), multi_class="ovr"))
    assert figures["r2"] == close(sk.r2_score(CLASSES, logits[:, 0]))
