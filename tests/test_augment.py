"""Augmentations, against NumPy and `colorsys`."""

import colorsys
import itertools
from collections import Counter
from functools import partial

import numpy as np
import pytest

import locograd as lg
from locograd import augment, nn
from tests.support import assert_same, chunked_at_random

X = np.random.default_rng(0).random((6, 3, 5, 5))
Y = np.array([0, 1, 2, 0, 1, 2])
ALL = {
    "horizontal": augment.random_horizontal_flip,
    "vertical": augment.random_vertical_flip,
    "turns": augment.random_rot90,
    "crop": partial(augment.random_crop, size=(4, 6), padding=2, fill=(0, 1, 0)),
    "jitter": partial(augment.color_jitter, brightness=0.3, contrast=0.3, saturation=0.3, hue=0.2),
    "erasing": partial(augment.random_erasing, p=0.8, value=1),
    "noise": partial(augment.random_erasing, p=0.8, value="random"),
    "mixup": lambda x: augment.mixup(x, Y[: len(x)], num_classes=3)[0],
    "cutmix": lambda x: augment.cutmix(x, Y[: len(x)], num_classes=3)[0],
}


def seeded(function, *arguments):
    lg.random.seed(1)
    return function(*arguments)


def outcomes(images, candidates):
    """How often each of `candidates` is among `images`, all of which must be one."""
    numbers = {np.asarray(each).round(9).tobytes(): i for i, each in enumerate(candidates)}
    counts = Counter(numbers[image.round(9).tobytes()] for image in images.compute())
    return np.array([counts[i] for i in range(len(candidates))])


def copies(count, image=X[0]):
    return np.repeat(image[None], count, 0)


@pytest.mark.parametrize("name", ALL)
def test_chunks_and_locales_do_not_change_the_result(name, pretend):
    expected = seeded(ALL[name], X).compute()
    pretend(3)
    for chunks in [((1, 0, 5), (3,), (5,), (5,)), ((4, 2), (1, 2), (2, 3), (4, 1))]:
        assert_same(seeded(ALL[name], lg.tensor(X, chunks=chunks)), expected)


@pytest.mark.parametrize("name", ALL)
def test_jit_draws_what_plain_calls_draw(name):
    def twice(function):
        return lg.stack([function(lg.tensor(X)) for _ in range(2)]).compute()

    first, second = expected = seeded(twice, ALL[name])
    assert_same(seeded(twice, lg.jit(ALL[name])), expected)
    assert (first != second).any()


@pytest.mark.parametrize("name", ALL)
def test_the_gradient_is_that_of_finite_differences(name):
    def loss(x):
        return (seeded(ALL[name], x) ** 2).sum()

    direction = np.random.default_rng(1).normal(size=X.shape)
    slope = (loss(X + 1e-7 * direction) - loss(X - 1e-7 * direction)) / 2e-7
    assert_same((lg.grad(loss)(lg.tensor(X)) * direction).sum(), slope.compute(), 1e-5)


@pytest.mark.parametrize("name", ALL)
def test_dtypes_are_kept_and_a_batch_may_be_tiny(name):
    for dtype in ["float32", "float16"] + ["uint8"] * (name not in ("noise", "mixup")):
        assert ALL[name](X.astype(dtype)).dtype == dtype
    assert [len(ALL[name](X[:rows]).compute()) for rows in (0, 1)] == [0, 1]


def test_flips_and_turns_have_their_probabilities():
    for function, axis in ((augment.random_horizontal_flip, 2), (augment.random_vertical_flip, 1)):
        assert abs(outcomes(function(copies(1000), 0.2), [X[0], np.flip(X[0], axis)])[1] - 200) < 50
    counts = outcomes(augment.random_rot90(copies(1000)), [np.rot90(X[0], k, (1, 2)) for k in range(4)])
    assert abs(counts - 250).max() < 55


@pytest.mark.parametrize(
    ("options", "widths", "mode"),
    [
        ({}, [(0, 0), (0, 0)], "constant"),
        ({"padding": 1, "fill": 7}, [(1, 1), (1, 1)], "constant"),
        ({"padding": (2, 1)}, [(1, 1), (2, 2)], "reflect"),
        ({"padding": (0, 1, 2, 3)}, [(1, 3), (0, 2)], "symmetric"),
        ({"size": (7, 3), "pad_if_needed": True}, [(2, 2), (0, 0)], "edge"),
    ],
)
def test_a_crop_is_any_window_of_the_padded_image(options, widths, mode):
    options = {"size": (5, 4), "padding_mode": mode} | options
    padded = np.pad(X[0], [(0, 0), *widths], mode, **({"constant_values": 7} if "fill" in options else {}))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, *options["size"])).reshape(-1, 3, *options["size"])
    counts = outcomes(augment.random_crop(copies(100 * len(windows)), **options), windows)
    assert abs(counts - 100).max() < 45


def grey(image):
    return np.tensordot([0.2989, 0.587, 0.114], image, 1)


def turn_hue(image, turns):
    hsv = (colorsys.rgb_to_hsv(*pixel) for pixel in image.reshape(3, -1).T)
    return np.array([colorsys.hsv_to_rgb((h + turns) % 1, s, v) for h, s, v in hsv]).T.reshape(image.shape)


def test_jitter_makes_its_four_changes_in_every_order():
    changes = [
        lambda x: (1.4 * x).clip(0, 1),
        lambda x: (1.3 * x - 0.3 * grey(x).mean()).clip(0, 1),
        lambda x: (1.6 * x - 0.6 * grey(x)).clip(0, 1),
        lambda x: turn_hue(x, -0.3),
    ]
    image = X[0].copy()
    image[:, 0, :2] = [0, 0.5]  # which have no hue
    expected = np.array([a(b(c(d(image)))) for a, b, c, d in itertools.permutations(changes)])
    results = augment.color_jitter(copies(480, image), (1.4, 1.4), (1.3, 1.3), (1.6, 1.6), (-0.3, -0.3)).compute()
    is_same = abs(results[:, None] - expected).max((2, 3, 4)) < 1e-12
    assert is_same.any(0).all() and is_same.any(1).all()


def test_jitter_takes_numbers_for_ranges_and_rounds_integers():
    factors = augment.color_jitter(np.full((500, 1, 1, 1), 0.25), brightness=1.5, hue=0.1).compute() * 4
    assert 0 <= factors.min() < 0.05 and 2.45 < factors.max() <= 2.5
    pixels = np.uint8([1, 3, 100, 250]).reshape(1, 1, 2, 2)
    assert augment.color_jitter(pixels, brightness=(1.3, 1.3)).flatten().tolist() == [1, 4, 130, 255]


def test_erasing_fills_one_rectangle_of_the_given_area_and_ratio():
    x = np.zeros((300, 2, 40, 30), np.uint8)
    erased = augment.random_erasing(x, 0.7, (0.1, 0.2), (2, 3), (1, 2)).compute()
    assert_same(erased[:, 1], 2 * erased[:, 0])
    boxes = erased[erased.any((1, 2, 3)), 0]
    heights, widths, areas = boxes.any(2).sum(1), boxes.any(1).sum(1), boxes.sum((1, 2))
    assert abs(len(boxes) - 210) < 30 and (areas == heights * widths).all()
    assert 105 < areas.min() < 135 and 225 < areas.max() < 260
    assert 1.8 < (heights / widths).min() < 2.1 and 2.9 < (heights / widths).max() < 3.4
    assert all(side.any() for side in (boxes[:, 0], boxes[:, -1], boxes[..., 0], boxes[..., -1]))
    assert_same(augment.random_erasing(x, 1, (0.9, 1), (0.1, 0.2), 1), x)


def test_normalize_goes_by_channel():
    mean, std = np.array([0.1, 0.2, 0.3]), np.array([1, 2, 4])
    expected = (X - mean[:, None, None]) / std[:, None, None]
    assert_same(augment.normalize(chunked_at_random(np.random.default_rng(0), X), mean, tuple(std)), expected)
    assert_same(augment.normalize(X.astype("float32"), lg.tensor(mean), std), expected.astype("float32"), 1e-6)


@pytest.mark.parametrize("mix", [augment.mixup, augment.cutmix])
def test_labels_are_mixed_as_the_images_are(mix):
    labels = np.arange(200)
    x, y = lg.compute(*mix(np.broadcast_to(np.eye(200)[..., None, None], (200, 200, 5, 7)), labels, 2.0, 200))
    assert_same(x.mean((2, 3)), y)
    assert_same(y.sum(1), np.ones(200))
    assert (y > 0).sum(1).max() == 2 and len(np.unique(y.diagonal())) > 8


def test_mixup_draws_from_beta_and_mixes_a_sorted_batch():
    labels = np.arange(2000) // 1000
    _, y = augment.mixup(np.zeros((2000, 1), "float32"), np.eye(2, dtype="float32")[labels], alpha=2)
    own = y.compute()[np.arange(2000), labels]
    mixed = own[own < 0.9999]
    assert y.dtype == "float32" and abs(len(mixed) - 1000) < 100 and abs(mixed.var() - 1 / 20) < 0.007


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: augment.random_horizontal_flip(X[0]), "not .batch, channels"),
        (lambda: augment.random_vertical_flip(X, 2), "is a probability"),
        (lambda: augment.random_rot90(X[..., 1:]), "not square"),
        (lambda: augment.random_crop(X, 8, 1), "pad_if_needed"),
        (lambda: augment.random_crop(X, 3, (1, 2, 3)), "padding must be"),
        (lambda: augment.random_crop(X.astype("uint8"), 3, 1, fill=0.5), "uint8 cannot hold"),
        (lambda: augment.color_jitter(X, hue=0.6), "hue must"),
        (lambda: augment.color_jitter(X, contrast=-0.1), "contrast must"),
        (lambda: augment.color_jitter(X[:, :2], 0.1), "not 1 or 3"),
        (lambda: augment.random_erasing(X, scale=(0.5, 0.1)), "scale must"),
        (lambda: augment.random_erasing(X, value=(1, 2)), "2 values"),
        (lambda: augment.normalize(X.astype("uint8"), 0.5, 0.5), "takes floats"),
        (lambda: augment.normalize(X, 0, (1, 0, 1)), "not be zero"),
        (lambda: augment.mixup(X, Y), "num_classes"),
        (lambda: augment.mixup(X, Y, 0, 3), "alpha must"),
        (lambda: augment.cutmix(X, Y[1:], num_classes=3), r"labels \(5,\)"),
        (lambda: augment.cutmix(X, Y, num_classes=2)[1].compute(), "out of"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(lg.LocogradError, match=cause):
        call()


def test_a_cluster_trains_on_the_same_augmented_batches(request):
    def transform(x, y):
        x = augment.random_crop(augment.random_horizontal_flip(x), 5, padding=1)
        return augment.cutmix(augment.normalize(x, 0.5, 0.3), y, num_classes=3)

    def train():
        model = nn.Sequential(nn.Flatten(), nn.Linear(75, 3, dtype="float64"))
        trainer = lg.Trainer(model, lg.optim.SGD(model.parameters(), lr=0.1), nn.functional.cross_entropy)
        trainer.fit(lg.DataLoader(X, Y, batch_size=3, shuffle=True, transform=transform), epochs=2)
        return model[1].weight.compute()

    expected = seeded(train)
    request.getfixturevalue("client")
    assert_same(seeded(train), expected)
