"""Statistics and interpolation, with their gradients, of a vector that is larger than a worker's memory."""

import numpy as np
import pytest

import locograd as lg
from tests.support import peak_resident_bytes

pytestmark = [pytest.mark.large, pytest.mark.timeout(600)]
LIMIT, LENGTH, STRIDE = 500_000_000, 1 << 26, 1_000_003


@pytest.fixture(scope="module")
def small_workers():
    with lg.local_cluster(2, memory_limit=LIMIT) as client:
        yield client


CASES = {
    "median": (lg.median, (LENGTH - 1) / 2, 1),
    "interp": (lambda x: lg.interp(x, [0, 5, LENGTH], [0, 10, 2 * LENGTH]).mean(), LENGTH - 1, 2),
    "map_coordinates": (
        lambda x: lg.map_coordinates(lg.arange(1025.0), [x / 65536]).mean() * 65536,
        (LENGTH - 1) / 2,
        1,
    ),
    "segment_max": (lambda x: lg.segment_max(x, x.astype("int64") % 4, 4).mean(), LENGTH - 2.5, 1),
    "histogram": (lambda x: lg.histogram(x, 8, (0, LENGTH), weights=x)[0][0] / (LENGTH / 8), (LENGTH / 8 - 1) / 2, 1),
    "convolve": (lambda x: lg.convolve(x, [0.25, 0.5, 0.25]).sum() / LENGTH, (LENGTH - 1) / 2, 1),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name, small_workers):
    function, value, total_slope = CASES[name]
    x = (lg.arange(LENGTH, chunks=1 << 19) * STRIDE % LENGTH).astype("float64")  # each of range(LENGTH) once
    result, slope = lg.value_and_grad(function)(x)
    np.testing.assert_allclose(lg.compute(result, slope.sum()), [value, total_slope], rtol=1e-9)
    print(name, peaks := small_workers.run(peak_resident_bytes))
    assert x.nbytes > LIMIT > max(peaks.values())
