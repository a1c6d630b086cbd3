"""What the metrics count."""

from functools import partial

import numpy as np
import pytest

import locograd as lg
from locograd.metrics import Accuracy, Loss


def measured(metric, output, target):
    metric.update(output, target)
    return metric.compute()


@pytest.mark.parametrize("scores_shape", [(5,), (5, 1)])
@pytest.mark.parametrize("labels_shape", [(5,), (5, 1)])
def test_one_score_a_row_needs_a_threshold(scores_shape, labels_shape):
    scores, labels = np.reshape([2, -1, 0.3, 0.2, 1], scores_shape), np.reshape([1.0, 1, 0, 0, -100], labels_shape)
    with pytest.raises(lg.ShapeError, match="pass threshold=0 with logits"):
        measured(Accuracy(), scores, labels)
    assert [measured(Accuracy(threshold=threshold), scores, labels) for threshold in (0, 0.5)] == [0.25, 0.75]


def test_accuracy_takes_classes_along_any_axis():
    logits = np.random.default_rng(0).normal(size=(4, 5, 3))
    labels = np.arange(20, dtype="uint8").reshape(4, 5) % 3
    assert measured(Accuracy(axis=-1), logits, labels) == (logits.argmax(-1) == labels).mean()
    with pytest.raises(lg.ShapeError, match="pass axis=-1"):
        measured(Accuracy(), logits, labels)
    with pytest.raises(lg.ShapeError, match="must pair up"):
        measured(Accuracy(threshold=0), logits, labels)


def test_a_missing_label_is_neither_right_nor_wrong():
    assert measured(Accuracy(threshold=0), np.array([1.0, -1, -1]), np.array([1, np.nan, 1])) == 0.5


def test_only_the_built_in_losses_are_known_to_fall():
    built_in = [None, lg.nn.functional.l1_loss, partial(lg.nn.functional.huber_loss, delta=2), lg.nn.MSELoss()]
    assert [Loss(function).higher_is_better for function in built_in] == [False] * 4
    assert Loss(lambda output, target: (output * target).mean()).higher_is_better is None
