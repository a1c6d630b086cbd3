"""Fourier transforms on a GPU, where CuPy computes them."""

import pytest

from tests.ops.fft_table import COMPOSED, OPS
from tests.ops.test_table import check, generator, in_two_chunks

pytestmark = pytest.mark.timeout(600)  # the last test waits for NVRTC


@pytest.mark.parametrize("row", OPS + COMPOSED, ids=lambda row: row.name)
def test_values_and_gradients(row, on_gpu):
    check(row, generator(row), in_two_chunks)
