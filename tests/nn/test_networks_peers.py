"""Whole networks against PyTorch on a real cluster, and the geometry of resizing over many sizes."""

import numpy as np
import pytest

from locograd import nn
from tests.nn.comparison import assert_trains_like
from tests.support import assert_same

pytestmark = pytest.mark.peers


def image_network(n):
    return n.Sequential(
        *(n.BatchNorm2d(2), n.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), n.GELU(), n.MaxPool2d(2)),
        *(n.ConvTranspose2d(4, 4, 3, 2), n.GroupNorm(2, 4), n.SiLU(), n.AvgPool2d(3, 2, 1), n.BatchNorm2d(4)),
        *(n.Upsample(7, mode="bilinear"), n.AdaptiveAvgPool2d(3), n.Flatten(2), n.Conv1d(4, 2, 3), n.RMSNorm(7)),
    )


def tied_network(n):
    """The head shares the table, one layer is used twice, and one is frozen."""
    twice, frozen = n.Linear(4, 4), n.Sequential(n.Linear(4, 4), n.BatchNorm1d(4)).requires_grad_(False)
    model = n.Sequential(n.Embedding(6, 4, 0), twice, n.LayerNorm(4), frozen, n.Tanh(), twice, n.Linear(4, 6))
    model[-1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("network", "x"),
    [(image_network, np.random.default_rng(0).normal(1, 2, (5, 2, 6, 7))), (tied_network, np.arange(11) % 6)],
    ids=["images", "tied and frozen"],
)
def test_a_network_trains_like_pytorchs_on_a_cluster(network, x, torch, client):
    assert_trains_like(network(nn), network(torch.nn), x)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
def test_resizing_picks_pytorchs_positions_at_any_ratio(mode, torch):
    sizes = [{"size": size} for size in (1, 3, 7, 22, 33, 82)]
    factors = [{"scale_factor": factor} for factor in (0.6, 1.01, 1.1, 2.05, 7 / 3, 3)]
    for length in (2, 6, 14, 26):
        x = np.arange(length, dtype=float).reshape(1, 1, -1) ** 2
        for options in sizes + factors:
            expected = torch.nn.functional.interpolate(torch.tensor(x), mode=mode, **options)
            assert_same(nn.functional.interpolate(x, mode=mode, **options), expected.numpy())


def test_the_gains_are_pytorchs(torch):
    for name in ("linear", "conv2d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"):
        for slope in (None, 0, 0.2):
            assert nn.init.calculate_gain(name, slope) == torch.nn.init.calculate_gain(name, slope)
