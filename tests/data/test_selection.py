"""Which rows `indices`, `weights` and `random_split` give, and what is read to give them."""

import json
import tracemalloc

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import locograd as lg
from locograd._data import random_split
from tests.data.test_reads import Logged, epoch

SOME = np.r_[3:40:3, 200:330, 590, 590, 602]  # with a repeat, and chunks that have none
SCATTERED = np.random.default_rng(0).permutation(SOME)


def rows_of(loader):
    return epoch(loader)[0].astype(int)


@pytest.mark.parametrize("locales", [1, 3])
@pytest.mark.parametrize(
    ("indices", "options"),
    [(SOME, {}), (SCATTERED, {}), (SCATTERED, {"shuffle": True}), (SOME, {"shuffle": True, "lanes": 2})],
)
def test_an_epoch_is_the_given_rows_and_reads_just_their_chunks_once(several_locales, locales, indices, options):
    several_locales(locales)
    first, second = Logged(603, 10), Logged(603, 25)
    inputs = first.tensor(), second.tensor(), np.arange(603)[:, None]
    loader = lg.DataLoader(*inputs, batch_size=40, indices=indices, **options)
    rows, *others = epoch(loader)
    assert len(loader) == 4 and all(np.array_equal(rows, other) for other in others)
    assert np.array_equal(np.sort(rows), SOME) and np.array_equal(rows, indices) != loader.shuffle
    assert set(first.reads) == set(SOME // 10) and first.reads.total() <= 1.1 * len(first.reads)
    assert set(second.reads) >= set(SOME // 25) and second.reads.total() <= 1.5 * len(set(SOME // 25))


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"weights": np.arange(192)}])
def test_rows_of_windows_and_concatenations_may_be_chosen(several_locales, options):
    several_locales(2)
    series = lg.concatenate([Logged(120, 7).tensor(), Logged(80, 16).tensor()])[:, 0]
    expected = np.lib.stride_tricks.sliding_window_view(np.r_[:120, :80][::-1], 9)
    inputs = lg.sliding_window_view(series[::-1], 9), lg.arange(192)
    for batch in lg.DataLoader(*inputs, batch_size=5, indices=[191, 75, 0, 79, 80, 33, 75, 130], **options):
        windows, rows = lg.compute(*batch)
        assert np.array_equal(windows, expected[rows])


def test_indices_come_in_many_forms_and_are_copied():
    x, given = np.arange(300)[:, None], np.array([1, 3, 5])
    loader = lg.DataLoader(x, batch_size=2, indices=given)
    forms = [range(1, 6, 2), [1, -297, 5], given.astype("uint8"), lg.tensor(given), np.isin(x[:, 0], given)]
    given[0] = 0
    for each in (loader, *(lg.DataLoader(x, batch_size=2, indices=form) for form in forms)):
        assert rows_of(each).tolist() == [1, 3, 5]
    assert rows_of(lg.DataLoader(x, batch_size=2, indices=given, drop_last=True)).tolist() == [0, 3]


@pytest.mark.parametrize("is_stored", [False, True])
def test_draws_are_independent_and_in_proportion_to_the_weights(is_stored):
    weights = np.random.default_rng(0).uniform(0.5, 4, 4000) * np.repeat([1, 0, 5, 1], 1000)
    weights[::3] = 0
    file = Logged(4000, 250)
    loader = lg.DataLoader(file.tensor() if is_stored else np.arange(4000)[:, None], batch_size=2000, weights=weights)
    epochs = [rows_of(loader) for _ in range(8)]
    assert {len(rows) for rows in epochs} == {4000}
    counts, expected = np.bincount(np.concatenate(epochs), minlength=4000), 32000 * weights / weights.sum()
    assert not counts[weights == 0].any()
    assert 0.001 < stats.chisquare(counts[weights > 0], expected[weights > 0]).pvalue < 0.999
    assert file.reads == dict.fromkeys([*range(4), *range(8, 16)] * is_stored, 8)


def test_weights_balance_every_batch_of_a_sorted_store(several_locales):
    several_locales(2)
    labels, file = np.repeat([0, 1, 2], [5700, 250, 50]), Logged(6000, 50)
    weights = lg.tensor(1 / np.bincount(labels))[lg.tensor(labels, chunks=1000)]
    for (rows,) in lg.DataLoader(file.tensor(), batch_size=600, weights=weights):
        assert np.abs(np.bincount(labels[rows.compute()[:, 0].astype(int)]) - 200).max() < 50
    assert file.reads_a_chunk() <= 1.1


def test_weights_draw_only_among_the_indices_and_one_given_twice_counts_twice():
    weights = np.array([np.nan, 1, 0, 1, 9]) * 1e307
    rows = rows_of(lg.DataLoader(np.arange(5)[:, None], batch_size=999, indices=[3, 1, 2, 3] * 750, weights=weights))
    assert np.abs(np.bincount(rows, minlength=5) - [0, 1000, 0, 2000, 0]).max() < 100 and set(rows) == {1, 3}


CHOICES = [{"indices": SCATTERED, "shuffle": True}, {"indices": SOME, "weights": np.arange(603) % 7}]


@pytest.mark.parametrize("options", [{"indices": SCATTERED}, *CHOICES])
def test_the_order_does_not_depend_on_the_locales_and_resumes(several_locales, options):
    whole, first, second = (lg.DataLoader(Logged(603, 10).tensor(), batch_size=40, **options) for _ in range(3))
    expected, batches, rows = rows_of(whole), iter(first), []
    for count in (3, 2):
        several_locales(count)
        rows += next(batches)[0].compute()[:, 0].tolist()
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [*rows, *rows_of(second)] == expected.tolist()
    assert np.array_equal(rows_of(second), expected) != whole.shuffle


def test_the_orders_are_pinned_for_good():
    firsts = [rows_of(lg.DataLoader(Logged(603, 10).tensor(), batch_size=200, seed=5, **o))[:6] for o in CHOICES]
    assert [rows.tolist() for rows in (*firsts, random_split(20, [0.25, 0.75], 5)[0])] == [
        [6, 3, 9, 18, 12, 15],
        [6, 6, 12, 12, 12, 24],
        [12, 13, 14, 16, 19],
    ]


def test_a_state_of_other_indices_or_weights_is_refused():
    choices = [{}, {"indices": [0, 1]}, {"indices": [0, 2]}, {"weights": [1, 2, 3]}, {"weights": [1, 2, 4]}]
    loaders = [lg.DataLoader(np.ones(3), batch_size=2, shuffle=True, **options) for options in choices]
    for one in loaders:
        for other in set(loaders) - {one}:
            with pytest.raises(ValueError, match=r"of a loader with(out)? (indices|weights)"):
                one.load_state_dict(other.state_dict())
    assert (
        lg.DataLoader(np.ones(3), batch_size=2, weights=[0.1, 0.2, 0.1 + 0.2]).state_dict() == loaders[3].state_dict()
    )


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"weights": np.arange(2048)}])
def test_memory_is_bounded_on_data_larger_than_it(several_locales, options):
    (locale,) = several_locales(1, memory=0)  # the smallest budget, 32 MiB
    file, indices = Logged(2048, 16, width=1 << 12), np.random.default_rng(0).permutation(2048)[:300]  # 64 MiB
    file.read = lambda region, read=file.read: read(region).copy()
    loader = lg.DataLoader(file.tensor()[:, :1], np.arange(2048)[:, None], batch_size=100, indices=indices, **options)
    tracemalloc.start()
    try:
        rows, expected = epoch(loader)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(rows, expected) and peak < locale._budget
    assert set(file.reads) == set(expected // 16) and max(file.reads.values()) <= (1 if options else len(loader))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"indices": []}, "indices choose no rows"),
        ({"indices": [0, 4]}, "index 4 is out of range for 4 rows"),
        ({"indices": [-5]}, "index -5 is out of range"),
        ({"indices": [0.0]}, "must be integers or a mask, not float64"),
        ({"indices": [True]}, "one value for each of 4 rows, not 1"),
        ({"indices": [[0, 1]]}, r"one dimension, not the shape \(1, 2\)"),
        ({"indices": [0], "drop_last": True}, "drop_last leaves nothing of 1 rows"),
        ({"weights": [1, 2], "indices": [0, 1]}, "each of the tensors' 4 rows, with or without indices, not 2"),
        ({"weights": [1, 1, -1, 1]}, "that of row 2 is -1.0"),
        ({"weights": [1, np.inf, 1, 1]}, "that of row 1 is inf"),
        ({"weights": [1j] * 4}, "must be real"),
        ({"weights": [0, 0, 1, 1], "indices": [0, 1]}, "weights are all 0"),
        ({"weights": xr.DataArray(np.ones(4), {"time": [3, 2, 1, 0]})}, "in different orders"),
    ],
)
def test_bad_indices_and_weights_are_refused_by_name(options, message):
    with pytest.raises(lg.LocogradError, match=message):
        lg.DataLoader(xr.DataArray(np.ones(4), {"time": range(4)}), batch_size=2, **options)


@pytest.mark.parametrize(
    ("n", "fractions", "sizes"),
    [
        (11, [0.5, 0.25, 0.25], [6, 3, 2]),
        (7, (2, 0, 5), [2, 0, 5]),
        (3, [0, 0.5, 0.5], [0, 2, 1]),
        (0, [1], [0]),
        (100, [0.71, 0.29], [71, 29]),
        (100, [0.43, 0.57], [43, 57]),
    ],
)
def test_a_split_gives_each_row_to_one_part(n, fractions, sizes):
    parts = random_split(n, fractions)
    assert [len(part) for part in parts] == sizes and sorted(np.concatenate(parts)) == list(range(n))
    assert all(part.dtype == np.int64 and (np.diff(part) > 0).all() for part in parts)


def test_a_split_is_uniform_and_follows_only_its_seed():
    firsts = [random_split(10, [3, 7], seed)[0] for seed in range(300)]
    assert stats.chisquare(np.bincount(np.concatenate(firsts))).pvalue > 0.001
    lg.random.seed(9)
    assert np.array_equal(random_split(10, np.array([0.3, 0.7]))[0], firsts[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(4), [1]), "n must be an integer"),
        ((4, [1], -1), "seed must be an integer"),
        ((4, 0.8), "fractions must be numbers"),
        ((4, [1.5, -0.5]), "fractions must be numbers"),
        ((4, [0.5, 0.4]), "add up to 1, or be counts that add up to 4, not to 0.9"),
    ],
)
def test_a_bad_split_is_refused_by_name(arguments, message):
    with pytest.raises(lg.LocogradError, match=message):
        random_split(*arguments)
