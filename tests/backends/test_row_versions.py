"""Replacing rows reuses the memory of dead versions, and never changes a live one."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from locograd._backends import row_versions
from locograd._backends.namespace import HOST
from locograd._backends.row_versions import with_rows


@pytest.fixture
def allocations(monkeypatch):
    sizes, allocate = [], row_versions.fresh_memory
    monkeypatch.setattr(row_versions, "_SMALLEST", 0)
    monkeypatch.setattr(row_versions, "fresh_memory", lambda nbytes: sizes.append(nbytes) or allocate(nbytes))
    return sizes


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.complex128])
def test_versions_that_branch_and_die_at_random_keep_their_values(dtype, allocations):
    random = np.random.default_rng(0)
    live = [(np.zeros((60, 60), dtype), np.zeros((60, 60), dtype))]
    views = [lambda x: x] * 20 + [lambda x: x[:], lambda x: x.T, lambda x: x[::-1]]
    for step in range(400):
        view = random.choice(views)
        array, expected = map(view, live[-1 if random.random() < 0.95 else random.integers(len(live))])
        rows = random.choice(60, random.integers(0, 40 if step % 50 == 0 else 3), replace=False)
        expected = expected.copy()
        expected[rows] = values = random.standard_normal((len(rows), 60)).astype(dtype)
        live.append((with_rows(array, rows, values)[...], expected))  # a view alone must keep its memory
        while len(live) > random.integers(2, 6):
            del live[random.integers(len(live) - 1) if random.random() < 0.1 else -2]
        assert all(np.array_equal(*pair) for pair in live)
    assert len(allocations) < 200


def test_a_loop_copies_only_the_rows_that_changed(allocations):
    table = np.zeros((100, 2))
    for row in range(3):
        table = with_rows(table, np.array([row]), np.ones((1, 2)))
    table[99] = 7  # against the rules, to show that this row is never looked at
    assert with_rows(table, np.array([3]), np.ones((1, 2))).sum() == 8
    assert len(allocations) == 2


def test_versions_that_die_many_at_a_time_are_all_used_again(allocations):
    table = np.zeros((1000, 2))
    for row in range(200):
        if row % 32 == 0:
            held = []  # as by the steps of one message
        held.append(table := with_rows(table, np.array([row]), np.ones((1, 2))))
    assert np.array_equal(table[:, 0], np.arange(1000) < 200)
    assert len(allocations) <= 33


def test_idle_memory_is_given_up_when_memory_is_short(allocations):
    table = np.zeros((100, 2))
    for row in range(5):
        table = with_rows(table, np.array([row]), np.ones((1, 2)))
        HOST.release_idle_memory()
    assert len(allocations) == 5
