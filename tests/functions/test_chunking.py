"""Random expressions, and their first and second derivatives, are the same however their inputs are cut.

Zeros, ties, NaN and infinities are among the inputs. Each case is a seed, which replays it.
"""

import numpy as np
import pytest

import locograd as lg
from tests.functions.expressions import some_expression, some_values, with_derivatives
from tests.functions.generators import some_shape
from tests.support import cut_at_random


def seeds(first, quick, long):
    """A few in the default tier, and many more under `large`."""
    batches = [range(start, start + 20) for start in range(first + quick, first + quick + long, 20)]
    cases = [range(first, first + quick), *(pytest.param(batch, marks=pytest.mark.large) for batch in batches)]
    return pytest.mark.parametrize("seeds", cases, ids=lambda batch: f"from {batch.start}")


def check(seeds, start=lambda: None):
    """The uncut results come first, from the plainest plan: `start` then sets up the planner."""
    cases = []
    for seed in seeds:
        random = np.random.default_rng(seed)
        shape = some_shape(random)
        names, expression = some_expression(random, shape)
        arrays = [some_values(random, shape) for _ in range(2)]
        directions = tuple(random.uniform(0.5, 1.5, shape) for _ in arrays)
        uncut = with_derivatives(expression, tuple(map(lg.tensor, arrays)), directions)
        cases.append((f"seed {seed}, {names}", random, expression, arrays, directions, uncut))
    start()
    for case, random, expression, arrays, directions, uncut in cases:
        cut = with_derivatives(expression, tuple(cut_at_random(random, array) for array in arrays), directions)
        for name, expected in uncut.items():
            size = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(cut[name], expected, 1e-7, 1e-9 * size, err_msg=f"{case}: {name}", strict=True)


@seeds(0, 10, 500)
def test_in_one_process(seeds):
    check(seeds)


@seeds(1000, 5, 100)
def test_over_three_locales(seeds, pretend):
    check(seeds, lambda: pretend(3))


@seeds(2000, 3, 60)
def test_in_tiles_with_no_room_to_keep_anything(seeds, pretend, tune):
    check(seeds, lambda: (pretend(2, budget=16), tune(tiled=True)))


@pytest.mark.parametrize("seed", [3000, *(pytest.param(seed, marks=pytest.mark.large) for seed in range(3001, 3012))])
def test_with_compiled_kernels(seed, tune):
    check([seed], lambda: tune(compiled=True))


@seeds(4000, 1, 20)
def test_on_a_real_cluster(seeds, request):
    check(seeds, lambda: request.getfixturevalue("client"))
