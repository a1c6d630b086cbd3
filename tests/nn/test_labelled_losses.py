"""The margin and likelihood losses pair the elements of DataArrays by name and label, or refuse."""

import numpy as np
import pytest
import xarray as xr

import locograd as lg
from locograd.nn import functional
from tests.support import assert_same

A, B = np.random.default_rng(0).random((2, 3, 3))


def labelled(values):
    return xr.DataArray(lg.tensor(values), {"row": [0, 1, 2]}, ("row", "feature"))


@pytest.mark.parametrize(
    "loss",
    [
        functional.soft_margin_loss,
        functional.poisson_nll_loss,
        functional.cosine_similarity,
        functional.pairwise_distance,
        lambda a, b: functional.gaussian_nll_loss(a, b, b),
        lambda a, b: functional.multilabel_soft_margin_loss(a, target=b),
        lambda a, b: functional.triplet_margin_loss(a, b, a),
        lambda a, b: functional.cosine_embedding_loss(a, b, [1, -1, 1]),
    ],
)
def test_the_order_of_dimensions_makes_no_difference(loss):
    assert_same(*lg.compute(loss(labelled(A), labelled(B).transpose()), loss(A, B)))


def test_rows_in_another_order_are_refused_where_positions_count():
    with pytest.raises(lg.ShapeError, match="labels along 'row' differ"):
        functional.multi_margin_loss(labelled(A), xr.DataArray([0, 1, 2], {"row": [2, 1, 0]}, "row"))
