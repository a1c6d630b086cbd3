"""What PyTorch's module samples leave out: the other layers, options and edge cases, with every axis chunked."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from tests.nn.comparison import assert_trains_like, chunked_everywhere
from tests.support import assert_same, chunked_at_random

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore::UserWarning")]

RANDOM = np.random.default_rng(0)
VOLUMES, IMAGES, ROWS = (RANDOM.normal(size=shape) for shape in [(2, 4, 7, 4, 5), (3, 8, 4, 6), (3, 5, 4)])
TIED = RANDOM.integers(0, 3, VOLUMES.shape).astype(float)
IDS, OFFSETS = np.array([0, 3, 3, 5, 1, 0, 2, 1, 1]), np.array([0, 2, 2, 7])
LOGITS, LABELS = RANDOM.normal(size=(7, 4, 5)), np.array([[1, 1, 2], [3, 0, 0], [4, 4, 4], [2, 0, 0]])


def case(name, inputs, *arguments, large=True, **options):
    label = ", ".join([*map(str, arguments), *(f"{key}={value}" for key, value in options.items())])
    return pytest.param(name, inputs, arguments, options, id=f"{name}({label})", marks=[pytest.mark.large] * large)


CASES = [
    case("Conv3d", [VOLUMES], 4, 6, (3, 2, 3), (2, 1, 2), (2, 0, 1), (2, 1, 1), 2, large=False),
    case("Conv3d", [VOLUMES], 4, 2, (4, 2, 3), padding="same", padding_mode="reflect"),
    case("Conv3d", [VOLUMES[0]], 4, 2, (4, 2, 1), padding="same", dilation=(3, 1, 1), bias=False),
    case("ConvTranspose3d", [VOLUMES], 4, 6, (3, 2, 2), (2, 1, 3), (1, 0, 1), (1, 0, 2), 2),
    case("ConvTranspose3d", [VOLUMES[0]], 4, 2, 2, (1, 2, 1), 1, 2, dilation=3),
    case("MaxPool3d", [TIED], (3, 2, 2), 2, 1, (2, 1, 1), True, True, large=False),
    case("MaxPool2d", [TIED[0]], (3, 2), 2, 1, (1, 2), True, True),
    case("AdaptiveMaxPool3d", [TIED], (3, 1, None), True),
    case("AdaptiveMaxPool2d", [TIED[0]], (2, 7), True),
    case("AvgPool3d", [VOLUMES], (3, 2, 3), 2, 1, True, False),
    case("LPPool2d", [IMAGES], 2, 3, 2, True),
    case("LPPool1d", [ROWS], np.inf, 2),
    case("InstanceNorm3d", [VOLUMES], 4, momentum=0.3, affine=True, track_running_stats=True),
    case("LocalResponseNorm", [IMAGES], 4, 0.5, 0.6, 2),
    case("CircularPad2d", [IMAGES], (-2, 3, 2, -1), large=False),
    case("ReflectionPad2d", [IMAGES], (-4, 3, 2, -1)),
    case("PixelShuffle", [IMAGES], 2, large=False),
    case("PixelUnshuffle", [IMAGES], 2, large=False),
    case("CosineSimilarity", [ROWS[0], ROWS[1, :, :1]], large=False),
    case("PairwiseDistance", [ROWS[0], ROWS[1]], 3, keepdim=True),
    case("TripletMarginLoss", list(ROWS), 2, 1, swap=True, reduction="none", large=False),
    case("GaussianNLLLoss", [ROWS[0], ROWS[1], abs(ROWS[2, :, 0])], full=True, eps=0.5),
    case("LSTMCell", [ROWS[0]], 4, 3),
    case("GRUCell", [ROWS[0], ROWS[1]], 4, 4, False),
    case("RNNCell", [ROWS[0], ROWS[1]], 4, 4, nonlinearity="relu"),
    case("Bilinear", [ROWS, ROWS[..., :2]], 4, 2, 3),
    case("Transformer", [ROWS, ROWS[:2]], 4, 2, 2, 2, 6, 0.0, "gelu"),
    case("EmbeddingBag", [IDS, OFFSETS, IDS / 3], 6, 3, mode="sum"),
    case("EmbeddingBag", [IDS, np.append(OFFSETS, 9)], 6, 3, include_last_offset=True),
    *(
        case("EmbeddingBag", inputs, 6, 3, mode=mode, padding_idx=1, large=mode != "mean")
        for mode in ("sum", "mean", "max")
        for inputs in ([IDS, OFFSETS], [np.append(IDS, [1] * 3).reshape(4, 3)])
    ),
]


@pytest.mark.parametrize(("name", "inputs", "arguments", "options"), CASES)
def test_a_layer_trains_like_pytorchs(name, inputs, arguments, options, torch, pretend):
    pretend(2)
    ours, theirs = (getattr(library, name)(*arguments, **options) for library in (nn, torch.nn))
    assert_trains_like(ours, theirs, *inputs, call=floats_of, chunk=chunked_everywhere, steps=1)


def floats_of(module, *inputs):
    """Indices are compared too, as multiples of the values."""
    results = module(*inputs)
    return (results[0], (results[0] + 1) * results[1]) if getattr(module, "return_indices", False) else results


def test_ctc_loss_of_repeats_of_no_labels_and_of_too_many(torch):
    def call(module, logits, *others):
        return module((nn if isinstance(logits, lg.Tensor) else torch.nn).functional.log_softmax(logits, 2), *others)

    ours, theirs = (library.CTCLoss(0, "none", zero_infinity=True) for library in (nn, torch.nn))
    lengths = np.array([7, 1, 4, 5]), np.array([3, 1, 3, 0])
    assert_trains_like(ours, theirs, LOGITS, LABELS, *lengths, call=call, chunk=chunked_everywhere)
    assert np.isinf(nn.functional.ctc_loss(LOGITS, LABELS, *lengths, reduction="none").compute()).tolist() == [
        0,
        0,
        1,
        0,
    ]


@pytest.mark.large
@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("name", ["conv3d", "conv_transpose3d", "max_pool3d", "avg_pool3d"])
def test_random_windows_on_random_chunks(name, seed, torch, pretend):
    pretend(3)
    random = np.random.default_rng(seed)
    kernel, stride, dilation = (tuple(random.integers(1, high, 3).tolist()) for high in (4, 4, 3))
    padding, ceil_mode = tuple(int(random.integers(0, size // 2 + 1)) for size in kernel), bool(seed % 2)
    arrays = [random.normal(size=(random.integers(1, 4), 4, *random.integers(5, 9, 3)))]
    arrays += [random.normal(size=(4, 2, *kernel)), random.normal(size=4)] * name.startswith("conv")
    arguments = {
        "conv3d": (stride, padding, dilation, 2),
        "conv_transpose3d": (
            stride,
            padding,
            tuple(map(int, random.integers(0, np.maximum(stride, dilation)))),
            2,
            dilation,
        ),
        "max_pool3d": (kernel, stride, padding, dilation, ceil_mode),
        "avg_pool3d": (kernel, stride, padding, ceil_mode, seed % 3 == 0),
    }[name]
    mine = [chunked_at_random(random, array, requires_grad=True) for array in arrays]
    other = [torch.tensor(array, requires_grad=True) for array in arrays]
    ours, theirs = (
        getattr(nn.functional, name)(*mine, *arguments),
        getattr(torch.nn.functional, name)(*other, *arguments),
    )
    lg.sin(ours).sum().backward()
    theirs.sin().sum().backward()
    for value, expected in zip([ours, *(x.grad for x in mine)], [theirs, *(x.grad for x in other)], strict=True):
        assert_same(value, expected.detach().numpy(), 1e-9)
