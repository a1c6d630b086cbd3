"""The composed functions, through the checks of the op table."""

import numpy as np
import pytest

import locograd as lg
from tests.ops import test_table as battery
from tests.ops.composed_table import COMPOSED
from tests.ops.row import normal_like
from tests.ops.table import ROWS
from tests.ops.test_table import check, generator, in_one_chunk, in_two_chunks
from tests.support import chunked_at_random
from tests.transforms import test_vmap

every_row = pytest.mark.parametrize("row", COMPOSED, ids=lambda row: row.name)


@every_row
def test_value_and_gradient(row, pretend):
    pretend(2)
    check(row, generator(row), in_two_chunks)


@pytest.mark.large
@every_row
class TestInFull:
    def test_in_any_chunks(self, row, pretend):
        battery.test_chunked_at_random_over_three_locales(row, 4, pretend)
        check(row, generator(row), in_one_chunk)

    def test_in_tiles_with_no_memory(self, row, pretend, tune):
        battery.test_in_tiles_with_no_memory_to_keep_anything(row, chunked_at_random, pretend, tune)

    def test_as_a_pickled_graph(self, row):
        battery.test_as_a_pickled_graph(row)

    def test_planned_as_at_scale(self, row, as_at_scale):
        battery.test_planned_as_at_scale(row, as_at_scale)

    def test_with_compiled_kernels(self, row, tune):
        battery.test_with_compiled_kernels(row, tune)

    def test_on_a_real_cluster(self, row, client):
        battery.test_on_a_real_cluster(row, client)

    def test_against_the_reference_evaluator(self, row, pretend):
        battery.test_the_planner_agrees_with_the_reference_evaluator(row, chunked_at_random, pretend)


# A function whose shape depends on values cannot be batched.
BATCHED = "interp map_coordinates segment median quantile nan histogram gradient correlate polyfit cov digamma isin"


@pytest.mark.large
@pytest.mark.parametrize(
    "row", [row for row in COMPOSED if row.name.startswith(tuple(BATCHED.split()))], ids=lambda row: row.name
)
def test_under_vmap(row, pretend):
    test_vmap.test_every_op_and_its_gradient_equal_a_loop_or_are_refused(row, pretend)


def differentiable(row):
    arrays = row.arrays(generator(row))
    return np.result_type(row.expected(arrays)).kind in "fc" and any(np.result_type(x).kind in "fc" for x in arrays)


@pytest.mark.large
@pytest.mark.parametrize(
    "row",
    [
        *filter(differentiable, COMPOSED),
        *(row for row in ROWS if row.name in ("segment_max", "gammaln", "frexp", "convolve")),
    ],
    ids=lambda row: row.name,
)
def test_second_derivatives_along_a_random_line(row):
    random = generator(row)
    arrays = list(map(np.asarray, row.arrays(random)))
    lines = [normal_like(random, x) if x.dtype.kind in "fc" else None for x in arrays]
    weights, tensors = (
        normal_like(random, row.expected(arrays)),
        [chunked_at_random(random, x) for x in arrays],
    )

    def loss(t):
        result = row.function(
            lg, *(x if line is None else x + t * line for x, line in zip(tensors, lines, strict=True))
        )
        return lg.real(lg.where(lg.isfinite(result), result, 0) ** 2 * weights).sum()

    slope = lg.grad(loss)
    numerical = (slope(lg.tensor(1e-6)) - slope(lg.tensor(-1e-6))).item() / 2e-6
    assert lg.grad(slope)(lg.tensor(0.0)).item() == pytest.approx(numerical, rel=1e-5, abs=1e-6)
