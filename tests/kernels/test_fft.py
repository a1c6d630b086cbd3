"""The FFT kernel gives the sums that define the transform, for any length and any layout in memory."""

from itertools import pairwise, product

import numpy as np
import pytest

import locograd as lg
from locograd._backends.namespace import HOST
from locograd._kernels import Gathered, PatchedArray
from locograd._kernels.cpu.fourier import launch
from locograd._ops.fourier.lines import Fft
from tests.ops.row import cplx, real
from tests.support import assert_same

KINDS = ["c2c", "r2c", "c2r"]


@pytest.fixture
def only_the_kernel(monkeypatch):
    monkeypatch.setattr(launch, "_FEWEST_BYTES", 0)
    monkeypatch.delattr(Fft, "forward")


def input_of(op, *shape, single=False):
    values = (real if op.kind == "r2c" else cplx)(*shape)(np.random.default_rng(0))
    return values.astype("float32" if op.kind == "r2c" else "complex64") if single else values


def by_definition(op, x):
    roots = op.scale * np.exp(op.sign * 2j * np.pi / op.n * np.arange(op.n))
    matrix = roots[np.outer(range(op.taken), range(op.given)) % op.n]
    if op.doubled and op.kind != "c2c":
        weights = np.where(2 * np.arange(op.n // 2 + 1) % op.n, 2, 1)
        matrix *= weights if op.kind == "r2c" else weights[:, None]
    result = np.moveaxis(np.tensordot(x, matrix, (op.axis, 0)), -1, op.axis)
    return result.real if op.kind == "c2r" else result


def check_length(n, kind):
    options = [(0, 1, True, False), (1, -1, False, False), (0, -1, True, True), (1, 1, False, True)]
    for axis, sign, doubled, single in options:
        op = Fft(axis, kind, n, sign, n**-0.5, doubled)
        x = input_of(op, *((19, op.taken) if axis else (op.taken, 19)), single=single)
        result = launch.fft(op, HOST, x)
        assert result.real.dtype == x.real.dtype
        np.testing.assert_allclose(result, by_definition(op, x), rtol=0, atol=5e-6 if single else 3e-14)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n", [16, 18, 35, 128, 600])
def test_lengths(n, kind, only_the_kernel):
    check_length(n, kind)


@pytest.mark.large
@pytest.mark.parametrize("kind", KINDS)
def test_every_length_that_it_takes(kind, only_the_kernel):
    for n in [*(n for n in range(16, 520) if pow(210, 10, n) == 0), 729, 1029, 2048]:
        check_length(n, kind)


LAYOUTS = {
    "in C order": lambda x: x,
    "in Fortran order": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "a part": lambda x: np.pad(x, 1)[1:-1, 1:-1, 1:-1],
    "broadcast": lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
    "a field of records": lambda x: np.rec.fromarrays([x, x.real > 0]).f0,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, only_the_kernel):
    for kind, (axis, before, after) in product(
        KINDS, [(0, (), (3, 5)), (1, (4,), (3,)), (1, (2,), (9,)), (2, (3, 4), ())]
    ):
        op = Fft(axis, kind, 12, -1)
        x = LAYOUTS[layout](input_of(op, *before, op.taken, *after))
        assert_same(launch.fft(op, HOST, x), by_definition(op, x))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("axis, cut, edges", [(0, 0, (9, 21)), (1, 1, (8, 17)), (1, 1, (1,)), (0, 1, (16,))])
def test_shards(kind, axis, cut, edges, only_the_kernel):
    op = Fft(axis, kind, 60, 1)
    x = input_of(op, op.taken, op.taken)
    spans = pairwise((0, *edges, op.taken))
    patches = [((0, a) if cut else (a, 0), x.take(range(a, b), cut)) for a, b in spans]
    patches[1] = patches[1][0], np.asfortranarray(patches[1][1])
    gathered = Gathered(PatchedArray(x.shape, x.dtype, patches[::-1]))
    assert_same(launch.fft(op, HOST, gathered), by_definition(op, x))
    assert (gathered._joined is None) == (cut == axis and edges[0] > 1)


@pytest.mark.parametrize("kind, n, lines", [("c2c", 22, 200), ("r2c", 4, 2000), ("c2r", 4096, 2)])
def test_what_it_does_not_take_goes_to_numpy(kind, n, lines):
    op = Fft(1, kind, n, -1)
    x = input_of(op, lines, op.taken)
    assert_same(launch.fft(op, HOST, x), op.forward(HOST, x), 0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n", [20, 21])
def test_a_nan_spoils_only_its_own_line(kind, n, only_the_kernel):
    op = Fft(1, kind, n, -1)
    x = input_of(op, 30, op.taken)
    x[3, 5] = np.nan
    if kind == "c2r":
        x.imag[:, [0] if n % 2 else [0, -1]] = np.inf  # which NumPy ignores too
    assert np.array_equal(np.isfinite(launch.fft(op, HOST, x)).any(1), np.arange(30) != 3)


def test_a_plan_gives_it_the_shards_of_an_all_to_all(as_at_scale, tune, only_the_kernel, monkeypatch):
    as_at_scale(2)
    tune(compiled=True, tiled=True)
    monkeypatch.setattr(Gathered, "__getitem__", None)
    values = real(32, 48)(np.random.default_rng(0))
    spectrum = lg.fft.rfft2(lg.tensor(values, chunks=(16, -1)))
    results = lg.compute(spectrum, lg.fft.irfft2(spectrum))
    assert_same(results[0], np.fft.rfft2(values))
    assert_same(results[1], values)
