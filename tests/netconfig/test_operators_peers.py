"""Every operator of the JSON network format gives PyTorch's values and gradients."""

import numpy as np
import pytest

import locograd as lg
from locograd.netconfig._operators import OPERATORS
from tests.support import assert_same, chunked_at_random

pytestmark = pytest.mark.peers

IMAGES, SCORES, LABELS = (3, 4, 7, 6), (5, 4), np.array([[0.0], [3], [1], [1], [2]])
# The type, its options, its inputs' shapes, and the same from torch.nn.functional, the inputs and the parameters.
CASES = [
    (
        "InnerProduct",
        {"outputs": 3, "activation": "tanh"},
        [IMAGES],
        lambda F, x, *p: F.linear(x.flatten(1), *p).tanh(),
    ),
    (
        "Convolution2D",
        {"channels_out": 6, "kernel": [3, 2], "stride": 2, "pad": 1, "dilate": [1, 2], "groups": 2, "bias": False},
        [IMAGES],
        lambda F, x, w: F.conv2d(x, w, None, 2, 1, (1, 2), 2),
    ),
    (
        "TransposedConvolution2D",
        {"channels_out": 6, "kernel": 3, "stride": 2, "output_pad": 1, "groups": 2, "activation": "sigmoid"},
        [IMAGES],
        lambda F, x, *p: F.conv_transpose2d(x, *p, 2, 0, 1, 2).sigmoid(),
    ),
    ("BatchNorm", {"eps": 0.1}, [IMAGES], lambda F, x, w, b, m, v: F.batch_norm(x, m, v, w, b, True, eps=0.1)),
    ("BatchNorm", {"affine": False, "use_global_stats": True}, [SCORES], lambda F, x, m, v: F.batch_norm(x, m, v)),
    ("Pooling2D", {"kernel": 3}, [IMAGES], lambda F, x: F.max_pool2d(x, 3, 1)),
    (
        "Pooling2D",
        {"kernel": 3, "mode": "avg", "stride": 2, "pad": 1, "ceil_mode": True},
        [IMAGES],
        lambda F, x: F.avg_pool2d(x, 3, 2, 1, True, False),
    ),
    ("GlobalPooling", {}, [IMAGES], lambda F, x: F.adaptive_max_pool2d(x, 1)),
    ("GlobalPooling", {"mode": "avg"}, [IMAGES], lambda F, x: F.adaptive_avg_pool2d(x, 1)),
    ("Activation", {"activation": "relu6"}, [SCORES], lambda F, x: F.relu6(x)),
    ("Elementwise", {"coef2": -2, "activation": "relu"}, [SCORES, (4,)], lambda F, x, y: F.relu(x - 2 * y)),
    ("Elementwise", {"operation": "max", "coef1": 0.5}, [SCORES, SCORES], lambda F, x, y: y.maximum(x / 2)),
    ("Elementwise", {"operation": "prod"}, [SCORES, SCORES], lambda F, x, y: x * y),
    ("Softmax", {}, [SCORES], lambda F, x: x.softmax(1)),
    ("Softmax", {"log": True}, [IMAGES], lambda F, x: x.log_softmax(1)),
    ("SoftmaxWithLoss", {}, [SCORES, LABELS], lambda F, x, y: F.cross_entropy(x, y[:, 0].long())),
    ("NLLLoss", {"reduce": "sum"}, [SCORES, LABELS[:, 0]], lambda F, x, y: F.nll_loss(x, y.long(), reduction="sum")),
    ("MSELoss", {"reduce": "none"}, [SCORES, SCORES], lambda F, x, y: (x - y) ** 2),
    ("Reduction", {"method": "sumsq", "start_axis": 2}, [IMAGES], lambda F, x: (x * x).sum((2, 3), keepdim=True)),
    ("Reduction", {"method": "abssum", "dims": [0, -1], "keep_dim": False}, [IMAGES], lambda F, x: x.abs().sum((0, 3))),
    ("Reduction", {"method": "mean", "output_scale": 3}, [SCORES], lambda F, x: 3 * x.mean().reshape(1, 1)),
    ("Concat", {}, [SCORES, (5, 2)], lambda F, x, y: F.pad(x, (0, 2)) + F.pad(y, (4, 0))),
    ("Slice", {"begin": 1}, [IMAGES], lambda F, x: x[:, 1:]),
    ("Slice", {"dim": 2, "end": 3}, [IMAGES], lambda F, x: x[:, :, :3]),
    ("Flatten", {}, [IMAGES], lambda F, x: x.flatten(1)),
    ("Squeeze", {"dims": [-1]}, [(2, 1, 3, 1)], lambda F, x: x[..., 0]),
    ("Squeeze", {}, [(2, 1, 3, 1)], lambda F, x: x.squeeze()),
    ("Reshape", {"dims": [0, -1, 2]}, [IMAGES], lambda F, x: x.reshape(3, -1, 2)),
    ("Threshold", {"threshold": 0.5}, [SCORES], lambda F, x: (x > 0.5).double()),
    ("Hardtanh", {"max_val": 2}, [SCORES], lambda F, x: F.hardtanh(x, -1, 2)),
    ("Abs", {}, [SCORES], lambda F, x: x.abs()),
    ("Parameter", {"shape": [2, 3]}, [], lambda F, p: p),
    ("Interpolation", {"method": "nearest", "out_h": 9, "out_w": 4}, [IMAGES], lambda F, x: F.interpolate(x, (9, 4))),
    (
        "Interpolation",
        {"method": "bilinear", "scale_y": 1.5, "scale_x": 2, "align_corners": True},
        [IMAGES],
        lambda F, x: F.interpolate(x, None, (1.5, 2), "bilinear", True),
    ),
]


def test_every_operator_has_a_case():
    assert {case[0] for case in CASES} == set(OPERATORS)


@pytest.mark.parametrize(("kind", "options", "inputs", "peer"), CASES, ids=[case[0] for case in CASES])
def test_an_operator(kind, options, inputs, peer):
    import torch

    random, config = np.random.default_rng(0), lg.netconfig.NetConfig()
    arrays = [3 * random.normal(size=item) if isinstance(item, tuple) else item for item in inputs]
    names = [config.add_input(f"x{i}", array.shape, "double") for i, array in enumerate(arrays)]
    config.add(kind, inputs=names, options=options)
    network = lg.netconfig.load(config).astype("float64")
    state = {name: random.random(value.shape) for name, value in network.state_dict().items()}
    network.load_state_dict(state)

    ours = [*(chunked_at_random(random, array, requires_grad=True) for array in arrays), *network.parameters()]
    theirs = [torch.tensor(a, requires_grad=i < len(ours)) for i, a in enumerate([*arrays, *state.values()])]
    actual, expected = network(*ours[: len(arrays)]), peer(torch.nn.functional, *theirs)
    assert_same(actual, expected.detach().numpy())
    if expected.requires_grad:
        seed = random.normal(size=actual.shape)
        actual.backward(seed)
        expected.backward(torch.tensor(seed))
    for own, other in zip(ours, theirs, strict=False):
        assert (own.grad is None) == (other.grad is None)
        if own.grad is not None:
            assert_same(own.grad, other.grad.numpy())
