"""Random expressions, and their first and second derivatives, do not depend on their inputs' chunks.

Zeros, ties, NaN and infinities are among the inputs. Each case is a seed, which replays it.
"""

import numpy as np
import pytest

import locograd as lg
from tests.functions.expressions import some_expression, some_values, with_derivatives
from tests.functions.generators import some_shape
from tests.support import chunked_at_random


def seeds(quick, first, count):
    """The `quick` ones in the default tier, and `count` more under `large`."""
    batches = [range(start, min(start + 20, first + count)) for start in range(first, first + count, 20)]
    cases = [pytest.param(batch, id=f"from {batch.start}", marks=pytest.mark.large) for batch in batches]
    return pytest.mark.parametrize("seeds", [pytest.param(quick, id="some"), *cases])


def check(seeds, start=lambda: None):
    """The whole results come first, from the plainest plan: `start` then sets up the planner."""
    cases = []
    for seed in seeds:
        random = np.random.default_rng(seed)
        shape = some_shape(random)
        names, expression = some_expression(random, shape)
        arrays = [some_values(random, shape) for _ in range(2)]
        directions = tuple(random.uniform(0.5, 1.5, shape) for _ in arrays)
        whole = with_derivatives(expression, tuple(map(lg.tensor, arrays)), directions)
        cases.append((f"seed {seed}, {names}", random, expression, arrays, directions, whole))
    start()
    for case, random, expression, arrays, directions, whole in cases:
        chunked = with_derivatives(expression, tuple(chunked_at_random(random, array) for array in arrays), directions)
        for name, expected in whole.items():
            size = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(
                chunked[name], expected, 1e-7, 1e-9 * size, err_msg=f"{case}: {name}", strict=True
            )


@seeds([22, 37, 42, 77, 99, 185, 271], 0, 500)  # each of these has shown a fault
def test_in_one_process(seeds):
    check(seeds)


@seeds([101, 222], 1000, 100)
def test_over_three_locales(seeds, pretend):
    check(seeds, lambda: pretend(3))


@seeds([101], 5000, 100)
def test_planned_as_at_scale(seeds, as_at_scale):
    check(seeds, lambda: as_at_scale(4))


@seeds([133], 2000, 60)
def test_in_tiles_with_no_memory_to_keep_anything(seeds, pretend, tune):
    check(seeds, lambda: (pretend(2, budget=16), tune(tiled=True)))


@pytest.mark.slow
@seeds([60], 3000, 10)
def test_with_compiled_kernels(seeds, tune):
    check(seeds, lambda: tune(compiled=True))


@seeds([178], 4000, 20)
def test_on_a_real_cluster(seeds, request):
    check(seeds, lambda: request.getfixturevalue("client"))
