"""The feed-forward layers against NumPy and finite differences, at extreme values, and given bad input."""

import math

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from locograd.nn import functional as F
from tests.support import assert_same, chunked_at_random


def logistic(x):
    return np.exp(-np.logaddexp(0, -x))


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def cubic_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def linear_resize(x, axis, count):
    positions, known = (np.arange(count) + 0.5) * x.shape[axis] / count - 0.5, np.arange(x.shape[axis])
    return np.apply_along_axis(lambda row: np.interp(positions, known, row), axis, x)


SMOOTH = {
    "sigmoid": (F.sigmoid, logistic),
    "logsigmoid": (F.logsigmoid, lambda x: -np.logaddexp(0, -x)),
    "silu": (F.silu, lambda x: x * logistic(x)),
    "softplus": (F.softplus, lambda x: np.logaddexp(0, x)),
    "mish": (F.mish, lambda x: x * np.tanh(np.logaddexp(0, x))),
    "gelu": (F.gelu, lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2),
    "gelu by tanh": (lambda x: F.gelu(x, "tanh"), cubic_gelu),
}
KERNEL = np.random.default_rng(0).normal(size=(4, 3, 2, 2))
OF_IMAGES = {  # of shape (2, 4, 4, 6)
    "elu": (F.elu, lambda x: np.where(x > 0, x, np.expm1(x))),
    "hardtanh": (F.hardtanh, lambda x: x.clip(-1, 1)),
    "softmax": (lambda x: F.softmax(x, 1), lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
    "normalize": (F.normalize, lambda x: x / np.linalg.norm(x, axis=1, keepdims=True)),
    "layer_norm": (lambda x: F.layer_norm(x, (4, 6)), lambda x: standardised(x, (2, 3))),
    "rms_norm": (lambda x: F.rms_norm(x, 6), lambda x: x / np.sqrt((x**2).mean(-1, keepdims=True))),
    "group_norm": (lambda x: F.group_norm(x, 2), lambda x: standardised(x.reshape(4, -1), 1).reshape(x.shape)),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), lambda x: standardised(x, (0, 2, 3))),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, (2, 3)), lambda x: x.reshape(2, 4, 2, 2, 2, 3).mean((3, 5))),
    "adaptive_avg_pool2d": (
        lambda x: F.adaptive_avg_pool2d(x, (3, None)),
        lambda x: (x[:, :, 1:] + x[:, :, :-1]) / 2,
    ),
    "nearest": (lambda x: F.interpolate(x, (8, 3)), lambda x: x.repeat(2, 2)[..., ::2]),
    "bilinear": (
        lambda x: F.interpolate(x, (8, 7), mode="bilinear"),
        lambda x: linear_resize(linear_resize(x, 2, 8), 3, 7),
    ),
    "pad": (
        lambda x: F.pad(x, (2, -1, 0, 1), value=7),
        lambda x: np.pad(x, ((0, 0), (0, 0), (0, 1), (2, 0)), constant_values=7)[..., :-1],
    ),
    "conv_transpose2d": (
        lambda x: F.conv_transpose2d(x, KERNEL, stride=2),
        lambda x: np.einsum("nchw,coij->nohiwj", x, KERNEL).reshape(2, 3, 8, 12),
    ),
    "conv1d": (lambda x: F.conv1d(x[0], KERNEL[:, 0, 0, None], groups=4)[:, 0], lambda x: first_taps(x[0, :, 0])),
    "smooth_l1_loss": (
        lambda x: F.smooth_l1_loss(x, np.zeros(x.shape)),
        lambda x: np.where(abs(x) < 1, x**2 / 2, abs(x) - 0.5).mean(),
    ),
    "binary_cross_entropy": (
        lambda x: F.binary_cross_entropy(F.sigmoid(x), np.ones(x.shape)),
        lambda x: np.logaddexp(0, -x).mean(),
    ),
    "binary_cross_entropy_with_logits": (
        lambda x: F.binary_cross_entropy_with_logits(x, np.full(x.shape, 0.25), pos_weight=2),
        lambda x: (0.5 * np.logaddexp(0, -x) + 0.75 * np.logaddexp(0, x)).mean(),
    ),
    "nll_loss": (lambda x: F.nll_loss(x, np.full((2, 4, 6), 3, "uint8")), lambda x: -x[:, 3].mean()),
}


def first_taps(signals):
    return KERNEL[0, 0, 0, 0] * signals[:, :-1] + KERNEL[0, 0, 0, 1] * signals[:, 1:]


@pytest.mark.parametrize("name", OF_IMAGES)
def test_a_function_of_chunked_images_gives_numpys_values_and_slopes(name, pretend):
    pretend(2)
    ours, expected = OF_IMAGES[name]
    random = np.random.default_rng(1)
    values, direction = random.normal(size=(2, 2, 4, 4, 6))
    x = lg.tensor(values, chunks=((1, 0, 1), (3, 1), (4,), (1, 5)), requires_grad=True)
    result = ours(x)
    cotangent = np.asarray(random.normal(size=result.shape))
    result.backward(cotangent)
    assert_same(result, expected(values))
    slope = ((expected(values + 1e-6 * direction) - expected(values - 1e-6 * direction)) * cotangent).sum() / 2e-6
    assert (x.grad.compute() * direction).sum() == pytest.approx(slope, rel=1e-6)


def derivatives(function, x):
    first = lg.grad(lambda x: function(x).sum())
    return lg.compute(function(x), first(x), lg.grad(lambda x: first(x).sum())(x))


@pytest.mark.parametrize("name", SMOOTH)
def test_an_activation_has_the_right_two_derivatives_at_zero_too(name):
    ours, expected = SMOOTH[name]
    x, h = np.linspace(-6, 6, 13), 1e-4
    value, first, second = derivatives(ours, lg.tensor(x))
    assert_same(value, expected(x))
    assert_same(first, (expected(x + h) - expected(x - h)) / (2 * h), 1e-7)
    assert_same(second, (expected(x + h) - 2 * expected(x) + expected(x - h)) / h**2, 1e-6)


@pytest.mark.parametrize(("dtype", "largest"), [("float32", 1e30), ("float16", 6e4)])
@pytest.mark.parametrize("name", SMOOTH)
def test_an_activation_is_straight_at_extremes(name, dtype, largest):
    ours, expected = SMOOTH[name]
    x = np.array([-largest, -200, 200, largest], dtype)
    value, first, second = derivatives(ours, lg.tensor(x))
    assert_same(value, expected(x.astype(float)).astype(dtype), 1e-6)
    slopes = (expected(np.array([-200.0, 201])) - expected(np.array([-201.0, 200]))).repeat(2)
    assert_same(first, slopes.astype(dtype), 1e-6)
    assert_same(second, np.zeros(4, dtype), 1e-6)


def test_without_an_axis_the_softmax_function_takes_the_last_and_the_module_pytorchs_guess():
    x = np.zeros((2, 4, 8))
    assert_same(F.softmax(x), x + 1 / 8)
    assert_same(nn.Softmax()(x), x + 1 / 2)


def test_softmax_survives_masks_and_large_offsets():
    x = lg.tensor([[-np.inf, -np.inf, 0, 0], [-1e9] * 4], "float32", chunks=2)
    assert_same(F.softmax(x), np.float32([[0, 0, 0.5, 0.5], [0.25] * 4]), 1e-7)
    assert_same(F.log_softmax(x)[1], np.log(np.float32([0.25] * 4)), 1e-7)


def test_pooling_keeps_a_nan_to_its_own_windows():
    x = np.ones((1, 1, 7))
    x[..., 0] = np.nan
    assert np.isnan(F.adaptive_avg_pool1d(x, 3).compute()).ravel().tolist() == [True, False, False]


def test_a_masked_nan_target_reaches_no_gradient():
    target = np.array([1, np.nan, 0])
    for loss in (F.mse_loss, F.l1_loss, F.huber_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits):
        x = lg.full(3, 0.25, requires_grad=True)
        lg.nanmean(loss(x, target, reduction="none")).backward()
        assert np.sign(x.grad.compute()).tolist() == [-1, 0, 1]


def test_errors_of_bytes_and_halves_do_not_overflow():
    assert F.l1_loss(np.uint8([0, 255]), np.uint8([255, 0])).item() == 255
    assert_same(F.mse_loss(np.float16([300, 0, 0, 0]), np.zeros(4, "float16")), np.float16(22500))


@pytest.mark.parametrize("chunks", [None, ((2, 0, 4), (3,)), ((6,), (1, 2)), (4, 2)])
def test_an_embedding_is_the_same_however_its_table_is_chunked(chunks, pretend):
    pretend(3)
    table, ids = np.arange(18, dtype="float32").reshape(6, 3), np.uint8([[5, 0], [1, 5], [3, 1]])
    layer = nn.Embedding.from_pretrained(lg.tensor(table, chunks=chunks), freeze=False, padding_idx=1)
    rows = layer(chunked_at_random(np.random.default_rng(0), ids))
    rows.sum().backward()
    assert_same(rows, table[ids])
    assert_same(layer.weight.grad, np.float32([[1, 0, 0, 1, 0, 2]] * 3).T)


def test_a_padding_row_starts_as_zeros_and_the_others_do_not():
    assert (nn.Embedding(3, 2, padding_idx=-1).weight.compute() == 0).all(1).tolist() == [False, False, True]


@pytest.mark.parametrize("index", [-1, 4])
@pytest.mark.parametrize("lookup", [lambda ids: nn.Embedding(4, 2)(ids), lambda ids: F.one_hot(ids, 4)])
def test_an_index_outside_a_table_is_named(lookup, index):
    with pytest.raises(IndexError, match=f"index {index} is out of bounds for an axis of length 4"):
        lookup(np.array([0, index])).compute()


def test_one_hot_finds_the_number_of_classes():
    assert_same(F.one_hot(lg.tensor([[2], [0]], "uint8", chunks=1)), np.eye(3, dtype="int64")[[[2], [0]]])


@pytest.mark.parametrize("name", ["relu", "gelu"])
def test_a_linear_layer_applies_its_activation(name):
    layer, x = nn.Linear(3, 8, activation=name), np.eye(3)
    assert_same(layer(x), getattr(F, name)(F.linear(x, layer.weight, layer.bias)).compute())


def test_channels_are_dropped_whole():
    kept = nn.Dropout2d(0.75)(lg.ones((20, 20, 2, 3), chunks=(7, 9, 1, 2))).compute()
    assert (kept == kept[:, :, :1, :1]).all() and set(kept.flat) == {0, 4} and 0.8 < kept.mean() < 1.2


@pytest.mark.parametrize("dtype", ["float16", lg.bfloat16, "float64"])
def test_a_network_computes_in_its_parameters_dtype(dtype):
    model = nn.Sequential(
        *(nn.BatchNorm2d(2), nn.ConvTranspose2d(2, 2, 2, 2), nn.GroupNorm(1, 2), nn.GELU(), nn.AvgPool2d(3, 2, 1)),
        *(nn.Upsample(5, mode="bilinear"), nn.AdaptiveAvgPool2d(3), nn.LayerNorm(3), nn.RMSNorm(3), nn.Softmax(1)),
    )
    x = np.random.default_rng(0).integers(0, 256, (3, 2, 4, 4), "uint8")
    expected = model(x).compute()
    assert_same(model.astype(dtype)(x), expected.astype(dtype), 0.05)
    assert model[0].weight.dtype == dtype
    assert model[0].running_var.dtype == np.promote_types(dtype, "float32")


IMAGES = np.zeros((2, 3, 4, 4))


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda: nn.Linear(2, 2, activation="swish"), "activation is one of None, 'relu', 'gelu', not 'swish'"),
        (lambda: nn.Conv2d(3, 3, 3, 2, "same"), "with a stride of 1"),
        (lambda: nn.Conv2d(3, 3, 2.5), "kernel_size must be an integer"),
        (lambda: nn.Conv1d(3, 3, 2)(IMAGES), r"conv1d: input \(2, 3, 4, 4\) is not"),
        (lambda: nn.Conv1d(2, 3, 2)(IMAGES[0]), r"conv1d: input \(3, 4, 4\).*4 != 2"),
        (lambda: nn.ConvTranspose2d(2, 3, 2)(IMAGES), "3 != 2"),
        (lambda: nn.ConvTranspose2d(3, 3, 2, 2)(IMAGES, output_size=(10, 8)), r"is not \(8, 8\)"),
        (lambda: F.conv2d(IMAGES, IMAGES, np.zeros(1)), r"bias \(1,\) does not fit"),
        (lambda: nn.AvgPool2d(5)(IMAGES), "does not fit"),
        (lambda: nn.LayerNorm(3)(IMAGES), "does not end in normalized_shape"),
        (lambda: nn.GroupNorm(2, 3), "2 groups do not divide 3"),
        (lambda: nn.Embedding(3, 3)(IMAGES), "must be integers"),
        (lambda: nn.Embedding(3, 3, padding_idx=3), "padding_idx 3"),
        (lambda: F.interpolate(IMAGES, 2, 2), "either size or scale_factor"),
        (lambda: F.interpolate(IMAGES, 2, mode="linear"), "mode 'linear' needs"),
        (lambda: F.cross_entropy(IMAGES, np.zeros((2, 3, 4), int)), "the classes lie along axis 1"),
        (lambda: F.binary_cross_entropy(IMAGES + 2, IMAGES).item(), "between 0 and 1"),
        (lambda: F.binary_cross_entropy_with_logits(IMAGES, IMAGES[0]), "differ"),
    ],
)
def test_a_mistake_is_named(mistake, complaint):
    with pytest.raises(lg.LocogradError, match=complaint):
        mistake()
