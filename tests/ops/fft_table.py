"""Rows for `lg.fft`."""

import numpy as np

import locograd as lg
from locograd._graph import apply
from locograd._ops.fourier.phases import Chirp, Twiddle
from locograd._tensor.tensor import node_of
from tests.ops.row import Row, cplx, real, whole


def fft_row(name, on, **options):
    title = " ".join([name, *(f"{key}={value}" for key, value in options.items())])
    return Row(title, lambda m, x: getattr(m.fft, name)(x, **options), (on,))


def phases(m, x):
    """Only lines that are far too long for a row reach these ops through `lg.fft`."""
    return lg.Tensor(apply(Chirp(0, 10, 1, 2), apply(Twiddle(0, 12, -1), node_of(x))))


def phases_in_numpy(x):
    j, k = np.ogrid[:4, :3]
    return x * np.exp(2j * np.pi * ((j - 2) ** 2 / 10 - j * k / 12))


OPS = [
    Row("irfft2 of rfft2", lambda m, x: m.fft.irfft2(m.fft.rfft2(x) ** 2), (real(4, 6),)),
    Row("twiddle and chirp", phases, (cplx(4, 3),), phases_in_numpy),
]
COMPOSED = [
    fft_row("fft", cplx(5, 3), axis=0),
    fft_row("fft", whole(-5, 5, 6), n=4, norm="forward"),
    fft_row("ifft", cplx(3, 4), n=7, norm="ortho"),
    fft_row("rfft", real(3, 5)),
    fft_row("irfft", cplx(4, 3), axis=0),
    fft_row("irfft", cplx(3, 4), n=5),
    fft_row("hfft", cplx(3, 4), norm="forward"),
    fft_row("ihfft", real(6, 2), axis=0),
    fft_row("fft2", real(2, 3, 4)),
    fft_row("ifft2", cplx(3, 4), s=(4, 3)),
    fft_row("rfft2", real(3, 4), axes=(1, 0)),
    fft_row("irfft2", cplx(3, 4), s=(2, 7)),
    fft_row("fftn", cplx(2, 3, 4), s=(3, -1), axes=(0, 2)),
    fft_row("ifftn", cplx(2, 3, 2)),
    fft_row("rfftn", real(2, 3, 4), norm="ortho"),
    fft_row("irfftn", cplx(2, 3, 3)),
    fft_row("fftshift", real(4, 5)),
    fft_row("ifftshift", real(4, 5), axes=1),
    Row("fftfreq", lambda m, x: x * m.fft.fftfreq(5, 0.1), (real(5),)),
    Row("rfftfreq", lambda m, x: x * m.fft.rfftfreq(8, 2), (real(5),)),
]
