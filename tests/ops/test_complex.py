"""Each row of real values, given complex ones, has NumPy's value and the right gradient, or is refused by name."""

from dataclasses import replace

import numpy as np
import pytest

import locograd as lg
from locograd.nn import functional
from tests.ops import fft_table, linalg_table
from tests.ops.composed_table import COMPOSED
from tests.ops.table import ROWS
from tests.ops.test_table import check, generator, in_one_chunk
from tests.support import chunked_at_random

Z = np.array([[1 + 2j, -1j], [0.5, 3 - 1j]])
# These have complex rows of their own; the others' oracles, or their own code, hold only for real values.
ELSEWHERE = {*fft_table.OPS, *fft_table.COMPOSED, *linalg_table.OPS, *linalg_table.COMPOSED}
REAL_ORACLES = ("scatter_add", "layer_slice", "sparse product", "an op of one's own", "scan", "inv of cholesky")


def variants(row):
    """The row with all of its real inputs made complex, and with each alone."""

    def turned(make):
        return lambda random: (x := make(random)) + 1j * random.uniform(-0.5, 0.5, np.shape(x))

    reals = [i for i, array in enumerate(row.arrays(generator(row))) if np.result_type(array) == np.float64]
    for chosen in dict.fromkeys([tuple(reals), *((i,) for i in reals)] if reals else []):
        yield replace(row, inputs=tuple(turned(make) if i in chosen else make for i, make in enumerate(row.inputs)))


@pytest.mark.large
@pytest.mark.parametrize(
    "row",
    [row for row in (*ROWS, *COMPOSED) if row not in ELSEWHERE and row.name not in REAL_ORACLES],
    ids=lambda row: row.name,
)
def test_complex_inputs_give_numpys_result_or_are_refused(row, pretend):
    pretend(2)
    for variant in variants(row):
        try:
            variant.function(lg, *map(lg.tensor, variant.arrays(generator(row))))
        except TypeError as error:
            assert "complex" in str(error) and type(error).__module__.startswith("locograd")
        else:
            check(variant, generator(row), in_one_chunk)
            check(variant, generator(row), chunked_at_random)


@pytest.mark.parametrize(
    "function",
    [
        *(lg.fabs, lg.floor, lg.isposinf, lg.unwrap, lg.histogram, lg.logsumexp, lg.special.erfc, lg.bitwise_count),
        *(functional.relu, functional.softplus, functional.leaky_relu),
        lambda z: lg.quantile(z, 0.5),
        lambda z: lg.digitize(z, [0, 1]),
        lambda z: lg.interp(z, [0, 1], [0, 1]),
        lambda z: lg.segment_max(z, [0, 0], 1),
        lambda z: functional.mse_loss(z, z),
        lambda z: z.astype("float32"),
        lambda z: lg.random.permutation(z, dtype="float32"),
    ],
)
def test_what_has_no_meaning_for_complex_values_is_refused(function):
    with pytest.raises(TypeError, match="complex"):
        function(lg.tensor(Z))


def test_questions_about_the_dtype():
    for value in (Z, Z.real, 1j, 2, [1, 2j], [[1.0]]):
        for given in (value, lg.tensor(value)):
            assert (lg.iscomplexobj(given), lg.isrealobj(given)) == (np.iscomplexobj(value), np.isrealobj(value))
    assert lg.real_if_close(Z).dtype == Z.dtype


def test_a_tensor_is_shown_and_converted():
    z = lg.tensor(Z, "complex64")
    assert "complex64" in repr(z) and "complex64" in z._repr_html_()
    assert f"{z[0, 0]:.1f}" == "1.0+2.0j" and complex(z[0, 0]) == 1 + 2j
