"""Every feed-forward layer against PyTorch's, from the same `state_dict`."""

import numpy as np
import pytest

from locograd import nn
from tests.nn.comparison import assert_trains_like, chunked_everywhere

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Implicit dim")]

ROWS, SIGNALS, IMAGES = (7, 4), (5, 4, 9), (5, 4, 7, 6)
IDS = np.array([[0, 3, 3], [5, 1, 0], [2, 2, 4], [3, 0, 5]])


def row(name, data, *arguments, **options):
    label = ", ".join([*map(str, arguments), *(f"{key}={value}" for key, value in options.items())])
    return pytest.param(name, data, arguments, options, id=f"{name}({label})")


LAYERS = [
    *(
        row(name, ROWS)
        for name in ["ReLU", "ReLU6", "LeakyReLU", "ELU", "GELU", "SiLU", "Mish", "Sigmoid", "LogSigmoid", "Tanh"]
    ),
    *(row(name, ROWS) for name in ["Softplus", "Hardtanh", "Hardswish", "GLU", "PReLU", "Identity"]),
    row("LeakyReLU", ROWS, 0.3),
    row("ELU", ROWS, 0.4),
    row("PReLU", SIGNALS, 4),
    row("GELU", ROWS, "tanh"),
    row("Softplus", ROWS, 2, 3),
    row("Hardtanh", ROWS, -0.5, 2),
    row("Softmax", SIGNALS, 1),
    row("Softmax", SIGNALS),
    row("LogSoftmax", SIGNALS, -1),
    row("LogSoftmax", IMAGES),
    row("Flatten", IMAGES, 1, 2),
    row("Linear", SIGNALS, 9, 3),
    row("Linear", ROWS, 4, 3, bias=False),
    row("Embedding", IDS, 6, 5),
    row("Embedding", IDS, 6, 5, padding_idx=-3),
    row("LayerNorm", SIGNALS, 9),
    row("LayerNorm", SIGNALS, (4, 9), 1e-2, bias=False),
    row("LayerNorm", ROWS, 4, elementwise_affine=False),
    row("RMSNorm", SIGNALS, 9),
    row("RMSNorm", SIGNALS, (4, 9), 1e-2),
    row("GroupNorm", IMAGES, 2, 4),
    row("GroupNorm", SIGNALS, 4, 4, affine=False),
    row("BatchNorm1d", ROWS, 4),
    row("BatchNorm1d", SIGNALS, 4, 1e-2, momentum=None),
    row("BatchNorm1d", ROWS, 4, affine=False),
    row("BatchNorm2d", IMAGES, 4, momentum=0.3),
    row("BatchNorm2d", IMAGES, 4, track_running_stats=False),
    row("Unflatten", SIGNALS, 2, (3, -1)),
    row("Conv1d", SIGNALS, 4, 6, 3, stride=2, padding=2, dilation=2, groups=2),
    row("Conv1d", SIGNALS, 4, 3, 4, padding="same", padding_mode="circular"),
    row("Conv1d", ROWS, 7, 3, 2, padding="same", bias=False),
    row("Conv2d", IMAGES, 4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2),
    row("Conv2d", IMAGES, 4, 4, 3, padding="valid", groups=4, padding_mode="reflect"),
    row("Conv2d", IMAGES, 4, 3, (4, 2), padding="same", dilation=(1, 3)),
    row("Conv2d", IMAGES, 4, 3, (4, 3), padding="same", padding_mode="reflect"),
    row("Conv2d", IMAGES, 4, 3, 3, padding=(2, 1), padding_mode="replicate"),
    row("Conv2d", IMAGES, 4, 3, 3, 2, padding=1, padding_mode="circular"),
    row("ConvTranspose1d", SIGNALS, 4, 3, 3, 2, 1, 1),
    row("ConvTranspose2d", IMAGES, 4, 3, 2, 2),
    row("ConvTranspose2d", IMAGES, 4, 6, (3, 2), (2, 3), (1, 0), (1, 2), groups=2, bias=False),
    row("ConvTranspose2d", IMAGES, 4, 2, 2, (1, 2), 3, output_padding=2, dilation=3),
    row("ConvTranspose2d", SIGNALS, 5, 2, 1, 3),
    row("MaxPool1d", SIGNALS, 2, ceil_mode=True),
    row("MaxPool2d", IMAGES, 2),
    row("MaxPool2d", IMAGES, (3, 2), 2, 1, (1, 2), ceil_mode=True),
    row("AvgPool1d", SIGNALS, 4, 3, 2, True, False),
    row("AvgPool1d", (3, 2, 31), 9, padding=1, ceil_mode=True),
    row("AvgPool2d", IMAGES, 2),
    row("AvgPool2d", IMAGES, 3, 2, 1, ceil_mode=True),
    row("AvgPool2d", IMAGES, (2, 3), (3, 2), 1, ceil_mode=True, count_include_pad=False),
    row("AvgPool2d", SIGNALS, 3, 1, divisor_override=5),
    row("AdaptiveAvgPool1d", SIGNALS, 4),
    row("AdaptiveAvgPool2d", IMAGES, 1),
    row("AdaptiveAvgPool2d", IMAGES, (4, 3)),
    row("AdaptiveAvgPool2d", IMAGES, (None, 11)),
    row("Upsample", IMAGES, scale_factor=(2, 3)),
    row("Upsample", IMAGES, (10, 4)),
    row("Upsample", IMAGES, scale_factor=1.7),
    row("Upsample", IMAGES, (5, 11), mode="nearest-exact"),
    row("Upsample", IMAGES, scale_factor=(2, 3), mode="bilinear"),
    row("Upsample", IMAGES, scale_factor=(1.6, 0.7), mode="bilinear"),
    row("Upsample", IMAGES, scale_factor=1.6, mode="bilinear", recompute_scale_factor=True),
    row("Upsample", IMAGES, (14, 1), mode="bilinear", align_corners=True),
    row("Upsample", IMAGES, (9, 4), mode="bicubic"),
    row("Upsample", IMAGES, (3, 4), mode="area"),
    row("Upsample", SIGNALS, 13, mode="linear"),
    row("Upsample", (3, 2, 3, 2, 4), scale_factor=2, mode="trilinear"),
]


def sample(data):
    return data if isinstance(data, np.ndarray) else np.random.default_rng(2).normal(0.5, 3, data)


@pytest.mark.parametrize(("name", "data", "arguments", "options"), LAYERS)
def test_a_layer_trains_like_pytorchs_on_an_uneven_batch(name, data, arguments, options, torch, pretend):
    pretend(3)
    assert_trains_like(*(getattr(library, name)(*arguments, **options) for library in (nn, torch.nn)), sample(data))


@pytest.mark.parametrize(("name", "data", "arguments", "options"), LAYERS)
def test_a_layer_gives_pytorchs_gradients_with_every_axis_chunked(name, data, arguments, options, torch, pretend):
    pretend(2)
    ours, theirs = (getattr(library, name)(*arguments, **options) for library in (nn, torch.nn))
    assert_trains_like(ours, theirs, sample(data), chunk=chunked_everywhere, steps=0)
