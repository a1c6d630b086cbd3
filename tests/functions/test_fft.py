"""`lg.fft` gives NumPy's values and their gradients however the arrays are cut, and its chunks stay small."""

import numpy as np
import pytest

import locograd as lg
from locograd._ops.fourier import cut_axes
from locograd._ops.movement.rechunking import chunk_bytes
from locograd._plan.cost import peak_bytes
from tests.ops.row import cplx, real
from tests.plan.test_streaming import is_shuffled, plan_of
from tests.support import assert_same, chunked_at_random

ALONG_ONE = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
ALONG_SEVERAL = ["fftn", "ifftn", "rfftn", "irfftn"]
NORMS = [None, "backward", "ortho", "forward"]


def input_of(name, random, *shape):
    return (real if name.startswith(("rfft", "ihfft")) else cplx)(*shape)(random)


def check(name, x, random, **options):
    """A transform is linear over the reals, so the gradient's product with any direction is the loss of that."""
    values, theirs = x.compute(), getattr(np.fft, name)
    result = getattr(lg.fft, name)(x.requires_grad_(), **options)
    weights, direction = cplx(*result.shape)(random), input_of(name, random, *x.shape)
    (result * weights).real.sum().backward()
    value, gradient = lg.compute(result, x.grad)
    assert_same(value, theirs(values, **options))
    assert_same(np.vdot(gradient, direction).real, (theirs(direction, **options) * weights).real.sum())
    return result


@pytest.fixture
def no_short_lines(monkeypatch):
    """Only the chunks decide whether a line is long."""
    monkeypatch.setattr(cut_axes, "SHORT_LINE", 2)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.large) for seed in range(1, 25))])
@pytest.mark.parametrize("name", ALONG_ONE + ALONG_SEVERAL)
def test_any_arguments_in_any_chunks(name, seed, pretend, no_short_lines):
    random = np.random.default_rng([seed, *name.encode()])
    pretend(1 + seed % 3)
    shape = random.integers(2, 14, random.integers(1, 4)).tolist()
    axes = random.integers(-len(shape), len(shape), random.integers(1, 4)).tolist()  # they may repeat
    lengths = random.integers(1, 18, len(axes)).tolist()
    options = {"n": lengths[0], "axis": axes[0]} if name in ALONG_ONE else {"s": lengths, "axes": axes}
    x = chunked_at_random(random, input_of(name, random, *shape))
    check(name, x, random, norm=NORMS[random.integers(4)], **options)


@pytest.mark.parametrize(
    "name, shape, chunks, n",
    [
        ("fft", (120,), 17, None),
        ("ifft", (53,), 11, None),
        ("rfft", (2, 60, 3), (1, 7, 1), 72),
        ("irfft", (40,), 9, 77),
        ("hfft", (30, 2), (4, 2), None),
        ("ihfft", (70,), 12, 59),
    ],
)
def test_a_line_that_is_too_long_for_a_chunk(name, shape, chunks, n, pretend, no_short_lines):
    pretend(2)
    random = np.random.default_rng(0)
    x, axis = lg.tensor(input_of(name, random, *shape), chunks=chunks), int(np.argmax(shape))
    assert len(check(name, x, random, n=n, axis=axis).chunks[axis]) > 1


@pytest.mark.parametrize("shape, chunks", [((32, 30), (3, -1)), ((900,), 60)])
def test_a_transform_beyond_the_budget_is_shuffled(shape, chunks, pretend, no_short_lines):
    pretend(2, budget=12_000)
    random = np.random.default_rng(0)
    x = lg.tensor(cplx(*shape)(random), chunks=chunks)
    _, pullback = lg.vjp(lg.fft.fftn, x)
    assert is_shuffled(*pullback(x))
    assert is_shuffled(check("fftn", x, random))


@pytest.mark.parametrize(
    "shape, chunks",
    [((16384, 8192), (256, -1)), ((1 << 27,), 1 << 21), ((100_000_007,), 1 << 21), ((1 << 25, 3), (1 << 19, 3))],
)
def test_the_plan_of_a_gradient_holds_a_fraction_of_the_data(shape, chunks, pretend):
    pretend(2, budget=400 << 20)
    x = lg.random.normal(size=shape, chunks=chunks).requires_grad_()
    spectrum = lg.fft.rfft(x, axis=0)
    (abs(spectrum) ** 3).sum().backward()
    assert chunk_bytes(spectrum._node.spec) <= 4 * chunk_bytes(x._node.spec)
    assert peak_bytes(plan_of(x.grad.sum())) < x.nbytes / 2


def test_a_round_trip_takes_one_exchange_each_way_and_restores_the_chunks(pretend):
    pretend(2)
    x = lg.random.normal(size=(8, 12), chunks=(4, -1))
    spectrum = lg.fft.rfft2(x)
    back = lg.fft.irfft2(spectrum)
    assert (spectrum.chunks, back.chunks) == (((8,), (4, 3)), x.chunks)
    assert lg.explain(back).bytes_moved == spectrum.nbytes


def test_a_cut_does_not_move_to_an_axis_that_is_still_to_be_transformed():
    """The last axis goes first, and its cut passes over the longer axis for the leading one."""
    assert lg.fft.fft2(lg.ones((4, 6, 8), chunks=(4, 3, 4))).chunks == ((2, 2), (6,), (4, 4))


@pytest.mark.parametrize(
    "given, spectrum, signal",
    [
        ("float32", "complex64", "float32"),
        ("float16", "complex64", "float32"),
        ("bfloat16", "complex64", "float32"),
        ("int8", "complex128", "float64"),
        ("bool", "complex128", "float64"),
    ],
)
def test_precision(given, spectrum, signal):
    values = np.arange(6) % 2
    x = lg.tensor(values).astype(given)
    assert_same(lg.fft.rfft(x, norm="ortho"), np.fft.rfft(values, norm="ortho").astype(spectrum), 1e-6)
    assert_same(lg.fft.irfft(x), np.fft.irfft(values).astype(signal), 1e-6)


def test_a_long_line_in_single_precision_keeps_its_accuracy(no_short_lines):
    values = cplx(10_007)(np.random.default_rng(0)).astype("complex64")
    result = lg.fft.fft(lg.tensor(values, chunks=4000), norm="ortho")
    assert_same(result, np.fft.fft(values.astype(complex), norm="ortho").astype("complex64"), 3e-6)


def test_empty_axes():
    assert_same(lg.fft.rfft(lg.ones((0, 4))), np.zeros((0, 3), complex))
    assert_same(lg.fft.fft(lg.ones((2, 0)), 3), np.zeros((2, 3), complex))
    assert_same(lg.fft.fftn(lg.ones(3), axes=()), np.ones(3))


def test_numpys_functions_stay_differentiable():
    values = np.arange(12.0).reshape(3, 4)
    gradient = lg.grad(lambda x: (abs(np.fft.fftshift(np.fft.fft2(x, norm="ortho"))) ** 2).sum())(lg.tensor(values))
    assert_same(gradient, 2 * values)  # by Parseval's theorem


@pytest.mark.parametrize("length", [12, 13])
def test_vmap(length, no_short_lines):
    values = real(3, length)(np.random.default_rng(0))
    assert_same(lg.vmap(lg.fft.rfft)(lg.tensor(values, chunks=(2, 3))), np.fft.rfft(values))


@pytest.mark.parametrize("name", ["fftfreq", "rfftfreq"])
def test_frequencies(name):
    ours, theirs = getattr(lg.fft, name), getattr(np.fft, name)
    assert_same(ours(1), theirs(1))
    assert_same(ours(7, 0.3, dtype="float32", chunks=2), theirs(7, 0.3).astype("float32"), 0)
    assert_same(lg.grad(lambda d: ours(6, d)[1])(lg.tensor(0.5)), -1 / (6 * 0.5**2))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda x: lg.fft.fft(x, 0), ValueError, "at least one point"),
        (lambda x: lg.fft.irfft(x[:, :1]), ValueError, "at least one point"),
        (lambda x: lg.fft.fft(x, norm="unit"), ValueError, "norm must be"),
        (lambda x: lg.fft.fft(x, axis=2), IndexError, "axis 2 is out of bounds"),
        (lambda x: lg.fft.fft2(x[0]), IndexError, "axis -2 is out of bounds"),
        (lambda x: lg.fft.rfft(x * 1j), TypeError, "takes real values"),
        (lambda x: lg.fft.fftn(x, (2, 2), (0,)), ValueError, "2 lengths in s do not fit 1 axes"),
        (lambda x: lg.fft.fftn(x, axes=0), TypeError, "must be sequences"),
        (lambda x: lg.fft.rfftn(x, axes=()), ValueError, "at least one axis"),
        (lambda x: lg.fft.fftfreq(2.0), ValueError, "positive integer"),
        (lambda x: lg.fft.fftfreq(2, dtype="int64"), TypeError, "real floating-point"),
        (lambda x: lg.fft.rfftfreq(2, device="gpu"), ValueError, "device is"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(lg.ones((3, 4)))
