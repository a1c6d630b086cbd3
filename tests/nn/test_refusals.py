"""Bad arguments of the 3-d layers, the bags, the cells and the rarer losses get errors that name the cause."""

import numpy as np
import pytest

from locograd import nn
from locograd.nn import functional

VOLUME, ROWS, STEPS = np.ones((1, 2, 2, 4, 4)), np.ones((2, 3)), np.zeros((4, 1, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Conv3d(3, 1, 1)(VOLUME), "channels: 2 != 3"),
        (lambda: nn.Conv3d(2, 1, 3)(VOLUME), r"conv3d: a window of \(3, 3, 3\) does not fit"),
        (lambda: nn.ConvTranspose3d(2, 1, 1, output_padding=(1, 0, 0))(VOLUME), "not below the stride"),
        (lambda: nn.MaxPool3d(2)(ROWS), "depth, height, width"),
        (lambda: nn.InstanceNorm1d(3)(ROWS[..., None]), "no variance"),
        (lambda: nn.ZeroPad2d((1, 1)), "one width or 4"),
        (lambda: nn.GRUCell(3, 4)(ROWS, ROWS), r"\(2, 3\) instead of \(2, 4\)"),
        (lambda: nn.Bilinear(3, 2, 1)(ROWS, ROWS), "bilinear: inputs"),
        (lambda: nn.TransformerEncoderLayer(4, 2, activation="swish"), "not 'swish'"),
        (lambda: nn.EmbeddingBag(5, 2)([1, 2]), "a vector with offsets"),
        (lambda: nn.EmbeddingBag(5, 2)([1, 2], [1, 2]).compute(), "do not rise from 0"),
        (lambda: nn.EmbeddingBag(5, 2)([1, 2], [0, 2, 1]).compute(), "do not rise from 0"),
        (lambda: nn.EmbeddingBag(5, 2)([[1, 2]], None, [[1, 1]]), "need the mode 'sum'"),
        (lambda: functional.ctc_loss(STEPS, [[0, 1]], [4], [2]).compute(), "a target is the blank"),
        (lambda: functional.ctc_loss(STEPS, [[2, 1]], [5], [2]).compute(), "input length is not between 0 and 4"),
        (lambda: functional.ctc_loss(STEPS, [2, 1, 1], [4], [2]).compute(), "do not add up"),
        (lambda: functional.gaussian_nll_loss(ROWS, ROWS, -1.0).compute(), "var is negative"),
        (lambda: functional.multi_margin_loss(ROWS, [0, -1]).compute(), "index -1 is out of bounds"),
        (lambda: functional.multilabel_margin_loss(ROWS, [[0, 3, -1]] * 2).compute(), "not -1 or below 3"),
        (lambda: functional.margin_ranking_loss(ROWS[0], ROWS[0], ROWS[0, :, None]), "differ"),
        (lambda: nn.LinearCrossEntropyOptions(chunking_method="aspect_ratio:0"), "chunking_method is"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, IndexError), match=message):
        call()
