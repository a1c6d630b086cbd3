"""Every loss against PyTorch's, behind a layer that is trained by it."""

import numpy as np
import pytest

from locograd import nn
from tests.nn.comparison import assert_trains_like, chunked_batch, chunked_everywhere

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")]

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(0, 2, (7, 4, 3))  # the classes are along axis 1
VALUES, CHANCES = RANDOM.normal(size=X.shape), RANDOM.uniform(size=X.shape)
LABELS = np.where(RANDOM.uniform(size=(7, 3)) < 0.3, -100, RANDOM.integers(0, 4, (7, 3)))
CLASS_WEIGHTS, LAST_WEIGHTS = np.array([0.5, 2.0, 1.0, 3.0]), np.array([0.2, 1.0, 4.0])

LOSSES = [
    ("MSELoss", {}, "Identity", VALUES),
    ("L1Loss", {}, "Identity", VALUES),
    ("SmoothL1Loss", {"beta": 0.7}, "Identity", VALUES),
    ("SmoothL1Loss", {"beta": 0}, "Identity", VALUES),
    ("HuberLoss", {"delta": 1.5}, "Identity", VALUES),
    ("KLDivLoss", {}, "LogSoftmax", CHANCES),
    ("KLDivLoss", {"log_target": True}, "LogSoftmax", VALUES),
    ("BCELoss", {"weight": LAST_WEIGHTS}, "Sigmoid", CHANCES),
    ("BCEWithLogitsLoss", {}, "Identity", CHANCES.round()),
    ("BCEWithLogitsLoss", {"weight": CHANCES, "pos_weight": LAST_WEIGHTS}, "Identity", CHANCES),
    ("NLLLoss", {}, "LogSoftmax", LABELS),
    ("NLLLoss", {"weight": CLASS_WEIGHTS, "ignore_index": 2}, "LogSoftmax", abs(LABELS) % 4),
    ("CrossEntropyLoss", {}, "Identity", LABELS),
    ("CrossEntropyLoss", {"weight": CLASS_WEIGHTS, "label_smoothing": 0.2}, "Identity", LABELS),
    ("CrossEntropyLoss", {"weight": CLASS_WEIGHTS, "label_smoothing": 0.1}, "Identity", CHANCES),
]


@pytest.mark.parametrize(
    ("reduction", "chunk", "steps"),
    [("mean", chunked_batch, 4), ("sum", chunked_batch, 0), ("none", chunked_everywhere, 0)],
)
@pytest.mark.parametrize(("name", "options", "last", "target"), LOSSES, ids=[row[0] for row in LOSSES])
def test_a_loss_trains_like_pytorchs(name, options, last, target, reduction, chunk, steps, torch, pretend):
    def model(library, convert):
        given = {key: convert(value) if isinstance(value, np.ndarray) else value for key, value in options.items()}
        activation = library.LogSoftmax(1) if last == "LogSoftmax" else getattr(library, last)()
        return library.Sequential(
            library.Linear(3, 3), activation, getattr(library, name)(reduction=reduction, **given)
        )

    pretend(3)
    ours, theirs = model(nn, np.asarray), model(torch.nn, torch.tensor)
    assert_trains_like(ours, theirs, X, target, call=lambda m, x, y: m[2](m[:2](x), y), chunk=chunk, steps=steps)


@pytest.mark.parametrize(
    ("name", "x", "target", "options"),
    [
        ("binary_cross_entropy", [0, 0, 1, 1, 1e-60, 0.5], [0, 1, 0, 1, 1, 1], {"reduction": "none"}),
        ("binary_cross_entropy_with_logits", [-1e4, -1e4, 0, 1e4, 1e4], [0, 1, 1, 0, 1], {"reduction": "none"}),
        ("kl_div", [[-1, -2], [-3, -0.5]], [[0, 1], [0.5, 0.5]], {"reduction": "batchmean"}),
        ("mse_loss", [1, 2, 4], [0, 3, 1], {"weight": [1.0, 0, 3]}),
        ("l1_loss", [1, 2, 4], [1, 3, 1], {"weight": [1.0, 2, 3]}),
    ],
)
def test_edge_values_and_options_that_only_the_functions_have(name, x, target, options, torch):
    def result(library, tensor):
        leaf = tensor(np.array(x, float), requires_grad=True)
        given = {key: tensor(np.array(value)) if key == "weight" else value for key, value in options.items()}
        loss = getattr(library.functional, name)(leaf, tensor(np.array(target, float)), **given)
        loss.sum().backward()
        return loss.tolist(), leaf.grad.tolist()

    for ours, theirs in zip(result(nn, chunked_batch), result(torch.nn, torch.tensor), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-8)  # PyTorch's guard of 1e-12 is a float32
