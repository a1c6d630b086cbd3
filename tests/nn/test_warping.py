"""`grid_sample` on a cluster and at odd points, and the errors of it and its kin. test_warping_peers has the values."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd.nn import functional as F
from tests.support import assert_same


class Shift(nn.Module):
    def __init__(self):
        self.theta = nn.Parameter([[1.0, 0, 0], [0, 1, 0]])

    def forward(self, x):
        return F.grid_sample(
            x, F.affine_grid(lg.broadcast_to(self.theta, (len(x), 2, 3)), x.shape), "bilinear", "border"
        )


@pytest.mark.large
@pytest.mark.parametrize("jit", [False, True])
def test_a_spatial_transformer_learns_a_shift(jit, client):
    columns, rows = np.arange(16) + np.arange(8).reshape(8, 1, 1, 1), np.arange(16)[:, None]
    images, shifted = (
        np.sin(at / 3) * np.cos(rows / 4) for at in (columns, np.minimum(columns + 1, columns[..., -1:]))
    )
    model = Shift()
    trainer = lg.Trainer(model, optim.Adam(model.parameters(), 0.01), F.mse_loss, jit=jit, progress=False)
    trainer.fit(lg.DataLoader(images, shifted, batch_size=4), steps=120)
    np.testing.assert_allclose(model.theta.compute(), [[1, 0, 2 / 16], [0, 1, 0]], atol=0.01)


def test_points_that_are_far_away_or_nan(anywhere):
    image, grid = np.full((1, 1, 2, 2), np.inf), np.array([[[[9, 0], [-np.inf, 1e30], [np.nan, 0], [0, 0]]]])
    assert_same(F.grid_sample(lg.tensor(image, chunks=1), grid)[0, 0, 0], [0, 0, np.nan, np.inf])


def test_chunks_of_the_batch_stay_where_they_are():
    x, grid = lg.ones((4, 2, 5, 5), chunks={0: 1}), lg.zeros((4, 3, 3, 2), chunks={0: 1})
    assert F.grid_sample(x, grid).chunks == ((1, 1, 1, 1), (2,), (3,), (3,))


@pytest.mark.parametrize(
    ("attempt", "complaint"),
    [
        (lambda x: F.grid_sample(x, x[..., :1]), r"grid \(1, 4, 2, 1\) are not"),
        (lambda x: F.grid_sample(x, x, "linear"), "mode is one of"),
        (lambda x: F.grid_sample(x[None], lg.ones((1, 1, 1, 1, 3)), "bicubic"), "only for images"),
        (lambda x: F.affine_grid(x[0], x.shape), r"theta \(4, 2, 2\)"),
        (lambda x: F.fold(x[..., 0], 3, 2), "has 4 places"),
        (lambda x: F.max_unpool2d(x, x.astype(int), 2, output_size=(4, 6)), "within less than a stride"),
    ],
)
def test_mistakes_are_named(attempt, complaint):
    with pytest.raises(ValueError, match=complaint):
        attempt(lg.ones((1, 4, 2, 2)))
