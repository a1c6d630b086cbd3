"""How much of NumPy the op tables cover, by the functions that JAX shares with it."""

import numpy as np
import pytest

import locograd as lg
from tests.ops.composed_table import COMPOSED
from tests.ops.table import ROWS
from tests.ops.test_table import generator

pytestmark = pytest.mark.peers


class Recorder(set):
    """Stands for `lg`, and holds what was asked of it."""

    def __getattribute__(self, name):
        set.add(self, value := getattr(lg, name))
        return value


def test_at_least_300_of_them_have_a_row():
    import jax.numpy

    shared = {name: getattr(np, name, None) for name in dir(jax.numpy) if not name.startswith("_")}
    names = {name for name, value in shared.items() if callable(value) and not isinstance(value, type)}
    used = Recorder()
    for row in (*ROWS, *COMPOSED):
        row.function(used, *map(lg.tensor, row.arrays(generator(row))))
    present = names & set(lg.__all__)
    tested = {name for name in present if getattr(lg, name) in used}
    print(f"of {len(names)}, {len(present)} are there and {len(tested)} have a row; not", *sorted(present - tested))
    assert len(tested) >= 300
